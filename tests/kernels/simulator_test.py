"""The PTX simulator itself: it reports each kind of fault, and follows the PTX ISA."""

import jax
import numpy as np
import support
from absl.testing import absltest, parameterized
from harness import ptx_simulator

# %rd0 points to the input, %rd1 to the output and %rd2 to shared memory. %r0 is the thread index.
_PROLOGUE = """
    ld.param.b64 %rd0, [k_param_0]; ld.param.b64 %rd1, [k_param_1];
    mov.b64 %rd2, __dynamic_shmem__0; mov.u32 %r0, %tid.x;
"""
_STORE_R1 = "mul.wide.u32 %rd8, %r0, 4; add.s64 %rd9, %rd1, %rd8; st.global.b32 [%rd9], %r1;"
_THREAD_0_STORES = "setp.ne.b32 %p1, %r0, 0; @%p1 bra $A; st.shared.b32 [%rd2], 7; $A:"
_LOAD_SHARED = "ld.shared.b32 %r1, [%rd2];"
_WARP_0_ONLY = "setp.gt.u32 %p2, %r0, 31; @%p2 bra $END;"


def run_ptx(body, block_count=1, **options):
    """Returns the 64-element output of blocks of 64 threads."""
    output, scratch = np.zeros(64, np.uint32), jax.ShapeDtypeStruct((2,), np.uint32)
    ptx = f".entry k() {{ {_PROLOGUE} {body} $END: ret; }}"
    inputs = [np.zeros(4, np.uint32)]
    ptx_simulator.run_kernel(ptx, inputs, [output], [scratch], range(block_count), 64, **options)
    return output


class SimulatorTest(support.TestCase):
    runs_on_gpu = False

    @parameterized.parameters(
        ("sqrt.rn.f32 %r1, %r2;", "unknown opcode"),
        ("add.sat.s32 %r1, %r2, 1;", "unknown opcode"),
        ("mov.u32 %r1, %clock;", "unknown opcode"),
        ("vote.sync.ballot.b32 %r1, %p1, 15;", "partial member mask"),
        ("ld.global.b32 %r1, [%rd0+16];", "out of bounds"),
        ("st.global.b32 [%rd1+-4], 0;", "out of bounds"),
        ("st.shared.b32 [%rd2+8], 0;", "out of bounds"),
        ("ld.global.v2.b32 {%r1, %r2}, [%rd1+4];", "misaligned"),
        ("st.global.b32 [%rd0], 0;", "write to an input"),
        ("atom.relaxed.cta.global.add.u32 %r1, [%rd1], 1;", "block scope"),
        ("setp.eq.b32 %p1, %r0, 0; @%p1 bra $END; bar.sync 0;", "different barriers"),
        ("setp.eq.b32 %p1, %r0, 0; @%p1 bra $END; bar.warp.sync -1;", "only some lanes"),
        (f"{_THREAD_0_STORES} bar.warp.sync -1; {_LOAD_SHARED}", "without a block barrier"),
        (f"{_LOAD_SHARED} bar.warp.sync -1; {_THREAD_0_STORES}", "without a block barrier"),
        (f"{_THREAD_0_STORES} atom.shared.add.u32 %r1, [%rd2], 1;", "without a block barrier"),
        (f"{_WARP_0_ONLY} {_THREAD_0_STORES} {_LOAD_SHARED}", "without a warp barrier"),
        (f"{_WARP_0_ONLY} st.shared.b32 [%rd2], %r0;", "without a warp barrier"),
    )
    def test_fault_is_reported(self, body, message):
        self.assertRaisesRegex(ptx_simulator.SimulationError, message, run_ptx, body)

    def test_race_between_blocks_is_reported(self):
        with self.assertRaisesRegex(ptx_simulator.SimulationError, "between blocks"):
            run_ptx(f"mov.u32 %r1, %ctaid.x; {_STORE_R1}", block_count=2)

    @parameterized.parameters(
        (f"{_THREAD_0_STORES} bar.sync 0;", 64),
        (f"{_WARP_0_ONLY} {_THREAD_0_STORES} bar.warp.sync -1;", 32),
        ("st.shared.b32 [%rd2], 7; bar.sync 0;", 64),
    )
    def test_synchronised_accesses_do_not_race(self, body, reader_count):
        actual = run_ptx(f"{body} {_LOAD_SHARED} {_STORE_R1}")
        self.assertEqual(actual.tolist(), [7] * reader_count + [0] * (64 - reader_count))

    @parameterized.parameters(_LOAD_SHARED, "mov.b32 %r1, %r5;")
    def test_shared_memory_and_registers_start_poisoned(self, body):
        self.assertEqual(run_ptx(body + _STORE_R1)[0], 0xABABABAB)

    def test_warp_orders_apply_atomics_differently(self):
        body = "st.shared.b32 [%rd2], 0; bar.sync 0; atom.shared.add.u32 %r1, [%rd2], 1;"
        first, second = (run_ptx(body + _STORE_R1, warp_order=x) for x in ptx_simulator.WARP_ORDERS)
        self.assertEqual(first.tolist(), [*range(64)])
        self.assertEqual(second.tolist(), [*range(32, 64), *range(32)])

    def test_lanes_wait_at_a_collective_for_a_branch_placed_after_it(self):
        actual = run_ptx(f"""
            setp.eq.b32 %p1, %r0, 0; mov.b32 %r2, 1; @%p1 bra $LATE;
            $JOIN: redux.sync.add.s32 %r1, %r2, -1; {_STORE_R1} bra.uni $END;
            $LATE: mov.b32 %r2, 100; bra.uni $JOIN;
        """)
        self.assertEqual(actual.tolist(), [131] * 32 + [32] * 32)

    @parameterized.parameters(
        ("shl.b32 %r1, 1, 32;", 0),
        ("shr.s32 %r1, -8, 40;", -1),
        ("shr.u32 %r1, -8, 32;", 0),
        ("shf.l.wrap.b32 %r1, 0x80000000, 1, 33;", 3),
        ("shf.r.clamp.b32 %r1, 1, 5, 33;", 5),
        ("div.s32 %r1, -7, 2;", -3),
        ("rem.s32 %r1, -7, 2;", -1),
        ("mul.hi.s32 %r1, -2, 0x40000001;", -1),
        ("bfe.s32 %r1, 0xF0, 4, 4;", -1),
        ("bfi.b32 %r1, 0xFF, 1, 4, 4;", 0xF1),
        ("brev.b32 %r1, 0x103;", 0xC0800000),
        ("clz.b32 %r1, 0;", 32),
        ("prmt.b32 %r1, 0x83020100, 0x07060504, 0xB740;", 0xFF070400),
        ("cvt.rzi.s32.f32 %r1, 0f7F800000;", 2**31 - 1),
        ("cvt.rzi.s32.f32 %r1, 0f7FC00000;", 0),
        ("mov.b16 %rs1, 0x180; cvt.s32.s8 %r1, %rs1;", -128),
    )
    def test_edge_case_follows_the_isa(self, body, expected):
        self.assertEqual(run_ptx(body + _STORE_R1)[0], expected % 2**32)


if __name__ == "__main__":
    absltest.main()
