"""Every op on the mock CUDA driver, alone and in larger programs. Kernels run as three GPUs."""

from absl.testing import parameterized
from kernels import runtime_test

OPS_WITH_KERNEL = [x for x in runtime_test.OPS if x not in runtime_test.OPS_WITHOUT_KERNEL]


class A100Test(runtime_test.MockGpuTestCase):
    capability = "8.0"

    @parameterized.named_parameters([(name, name) for name in OPS_WITH_KERNEL])
    def test_op_runs_alone_and_in_a_loop(self, name):
        self.check_alone_and_in_a_loop(name)


class Rtx3090Test(A100Test):
    capability = "8.6"


class H100Test(runtime_test.MockGpuTestCase):
    @runtime_test.parameterize_ops
    def test_op_runs_alone_and_in_a_loop(self, name):
        self.check_alone_and_in_a_loop(name)

    @runtime_test.parameterize_ops
    def test_gradient_runs_in_shard_map(self, name):
        self.check_gradient_in_shard_map(name)
