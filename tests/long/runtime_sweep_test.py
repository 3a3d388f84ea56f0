"""Every op on the mock CUDA driver, alone and in larger programs, as three GPUs."""

from kernels import runtime_test


class A100Test(runtime_test.MockGpuTestCase):
    capability = "8.0"

    @runtime_test.parameterize_ops
    def test_op_runs_alone_and_in_a_loop(self, name):
        self.check_alone_and_in_a_loop(name)


class Rtx3090Test(A100Test):
    capability = "8.6"


class H100Test(A100Test):
    capability = "9.0"

    @runtime_test.parameterize_ops
    def test_gradient_runs_in_shard_map(self, name):
        self.check_gradient_in_shard_map(name)
