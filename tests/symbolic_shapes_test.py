"""A program exported with symbolic shapes needs about as much memory as its static counterpart."""

import jax
import numpy as np
import support
from absl.testing import absltest, parameterized
from transformations_test import OPS as EVERY_OP

import jaxops

MANY_SHORT_ROWS, ONE_LONG_ROW = (40_009, 10), (1, 400_009)
MAX_TEMPORARY_RATIO = 10
SCALAR_BYTES = 4096  # of loop counters and the like

# Each takes float values and integer ids of one shape. These ops depend on the length of a row.
ROW_OPS = {
    "run_length_encode": EVERY_OP["run_length_encode"],
    "run_length_decode": EVERY_OP["run_length_decode"],
    "unique_slices": EVERY_OP["unique_slices"],
    "row_counts": lambda x, i: jaxops.number_count(i, 5, axis=1),
    "row_medians": lambda x, i: jaxops.median(x, 1),
    "row_groups": jax.vmap(lambda x, i: jaxops.group_by(i, 4)),
    "feature_maxima": lambda x, i: jaxops.segment_reduce(x, i[:, 0], 3, "max"),
    "symbolic_q_count": lambda x, i: jaxops.quantile(x, abs(x[:, 0]) % 1, method="lower"),
}
OPS = (
    EVERY_OP
    | ROW_OPS
    | {
        "bin_edges": lambda x, i: jaxops.histogram_bin_edges(x, 6),
        "symbolic_group_count": lambda x, i: jaxops.align_groups(jaxops.group_by(i, i.shape[0]), 2),
    }
)


def export_symbolically(jitted):
    shape = jax.export.symbolic_shape("rows, length")
    exported = jax.export.export(jitted)(*(jax.ShapeDtypeStruct(shape, t) for t in ("f4", "i4")))
    return jax.jit(jax.export.deserialize(exported.serialize()).call)


class SymbolicShapesTest(support.TestCase):
    is_sampled = True
    runs_on_gpu = uses_llvm_optimizer = False

    def make_inputs(self, shape):
        return self.rng.standard_normal(shape, np.float32), self.rng.integers(-1, 6, shape, "i4")

    @parameterized.named_parameters((name, name) for name in OPS)
    def test_temporaries_and_results_match_the_static_program(self, name):
        jitted = jax.jit(lambda x, ids: jax.tree.leaves(OPS[name](x, ids)))
        exported = export_symbolically(jitted)
        for shape in (MANY_SHORT_ROWS, ONE_LONG_ROW)[: 1 + (name in ROW_OPS)]:
            arrays = self.make_inputs(shape)
            static, symbolic = (f.lower(*arrays).compile() for f in (jitted, exported))
            self.assert_arrays_equal(symbolic(*arrays), tuple(static(*arrays)), rtol=1e-6)
            usage = static.memory_analysis()
            # A static program may have no temporary array. One copy of the results is then allowed.
            limit = max(MAX_TEMPORARY_RATIO * usage.temp_size_in_bytes, usage.output_size_in_bytes)
            self.assertLessEqual(
                symbolic.memory_analysis().temp_size_in_bytes, limit + SCALAR_BYTES, shape
            )

    def test_a_dimension_that_may_be_zero_is_accepted(self):
        jitted = jax.jit(lambda x, i: (jaxops.median(x[1:]), jaxops.number_count(i[1:], 5)))
        arrays = self.make_inputs((3, 4))
        self.assert_arrays_equal(export_symbolically(jitted)(*arrays), jitted(*arrays))

    def test_a_symbolic_number_of_quantiles_has_a_gradient(self):
        gradient = jax.jit(jax.grad(lambda x, i: jaxops.quantile(x, (i[:, 0] + 1) / 7).sum()))
        arrays = self.make_inputs((5, 900))
        self.assert_arrays_equal(export_symbolically(gradient)(*arrays), gradient(*arrays), 1e-6)


if __name__ == "__main__":
    absltest.main()
