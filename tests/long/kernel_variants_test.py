"""Every variant of the histogram kernels, compiled for each architecture."""

from absl.testing import parameterized
from kernels import histogram_compile_test as variants

SAMPLE_VARIANTS = ("values_float32", "slices", "weights_hot_bins")


class MosaicTest(variants.MosaicTestCase):
    # In the order of the capabilities, because each has its own process.
    @parameterized.named_parameters(
        (f"{capability.replace('.', '_')}_{name}", name, capability)
        for capability in ("8.0", "8.6", "8.9", "9.0", "10.0", "10.3", "12.0", "12.1")
        for name in (variants.MOSAIC_VARIANTS if capability in ("8.0", "9.0") else SAMPLE_VARIANTS)
    )
    def test_variant(self, name, capability):
        self.check_variant(name, capability)


class TritonTest(variants.TritonTestCase):
    @parameterized.product(name=list(variants.VARIANTS), capability=["8.0", "9.0"])
    def test_variant(self, name, capability):
        self.check_variant(name, capability)
