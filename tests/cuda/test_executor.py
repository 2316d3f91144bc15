"""The PTX executor itself, on short programs: that it computes what PTX defines, and that it can fail."""

import numpy as np
import ptx
import pytest

THREADS = 64

KERNEL = """
.visible .entry kernel(
    .param .u64 .ptr .global .align 1 data
)
{
    .reg .pred %p<3>;
    .reg .b16 %rs<3>;
    .reg .b32 %r<4>;
    .reg .b64 %rd<5>;
    ld.param.b64 %rd0, [data];
    mov.u32 %r0, %tid.x;
    mad.wide.u32 %rd1, %r0, 4, %rd0;
    BODY
    st.global.b32 [%rd1], %r1;
    ret;
}
"""


def execute(body):
    """What each thread leaves in %r1. Its number is in %r0, and %rd1 points to its word, which holds that number."""
    words = np.arange(THREADS, dtype=np.uint32)
    source = KERNEL.replace("BODY", body)
    ptx.run(source, [words.ctypes.data], [words.view(np.uint8)], programs=1, threads=THREADS, shared_bytes=4 * THREADS)
    return words


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.b32 %r1, [%rd1+4];", "out-of-bounds"),
        ("ld.global.b32 %r1, [%rd1+-4];", "out-of-bounds"),
        ("st.global.b32 [%rd1+4], %r0;", "out-of-bounds"),
        ("ld.shared.b32 %r1, [global_smem+256];", "out-of-bounds"),
        ("st.shared.b32 [global_smem+-4], %r0;", "out-of-bounds"),
        ("ld.global.b32 %r1, [%rd0+2];", "misaligned"),
        ("st.global.v2.b32 [%rd0+4], {%r0, %r0};", "misaligned"),
        ("ld.shared.v2.b32 {%r1, %r2}, [global_smem+4];", "misaligned"),
    ],
)
def test_a_bad_access_raises(body, message):
    with pytest.raises(ptx.AccessError, match=message):
        execute(body)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("popc.b32 %r1, %r0;", "unknown instruction popc.b32"),
        ("add.sat.s32 %r1, %r0, 1;", "unknown instruction add.sat.s32"),
        ("ret; fma.rz.f32 %r1, %r0, %r0, %r0;", "unknown instruction fma.rz.f32"),
        ("mov.u32 %r1, %clock;", "unknown operand %clock"),
        ("setp.lt.u32 %p1, %r0, 5; @%p1 shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1;", "part of a warp"),
    ],
)
def test_what_is_unknown_raises(body, message):
    with pytest.raises(ptx.UnsupportedError, match=message):
        execute(body)


@pytest.mark.parametrize("body", ["", "ld.shared.b32 %r1, [global_smem];"], ids=["register", "shared memory"])
def test_what_nothing_wrote_is_nan(body):
    words = execute(body)
    assert np.isnan(words.view(np.float32)).all()
    assert np.isnan(words.view(np.float16)).all()


def test_a_guarded_load_neither_reads_nor_writes_where_it_is_off():
    words = execute("mov.b32 %r1, 7; setp.lt.u32 %p1, %r0, 63; @%p1 ld.global.b32 %r1, [%rd1+4];")
    assert words.tolist() == [*range(1, THREADS), 7]


@pytest.mark.parametrize(
    "instruction",
    ["atom.global.gpu.relaxed.max.s32 %r3, [%rd0], %r2;", "red.global.gpu.relaxed.max.s32 [%rd0], %r2;"],
    ids=["atom", "red"],
)
def test_an_atomic_maximum_keeps_the_largest_signed_value(instruction):
    words = execute(f"sub.s32 %r2, 40, %r0; {instruction} bar.sync 0; ld.global.b32 %r1, [%rd0];")
    assert (words == 40).all()


def test_a_barrier_waits_for_the_threads_that_loop_longest():
    words = execute("""
        mov.b32 %r1, 0;
    $again:
        add.s32 %r1, %r1, 1;
        setp.le.s32 %p1, %r1, %r0;
        @%p1 bra $again;
        shl.b32 %r2, %r0, 2;
        st.shared.b32 [%r2], %r1;
        bar.sync 0;
        sub.s32 %r2, 252, %r2;
        ld.shared.b32 %r1, [%r2];
    """)
    assert words.tolist() == list(range(THREADS, 0, -1))


@pytest.mark.parametrize(
    ("body", "bits"),
    [
        ("div.s32 %r1, -7, 2;", -3),
        ("rem.s32 %r1, -7, 2;", -1),
        ("mul.hi.s32 %r1, -2, 3;", -1),
        ("shr.s32 %r1, -8, 40;", -1),
        ("shl.b32 %r1, 1, 32;", 0),
        ("shf.l.wrap.b32 %r1, 0xA0000000, 1, 36;", 0x1A),
        ("bfe.s32 %r1, 0xCE00, 8, 8;", -50),
        ("bfi.b32 %r1, 0x1AB, 0x11111111, 8, 8;", 0x1111AB11),
        ("prmt.b32 %r1, 0x0000CE01, 0x7F, 0x9410U;", 0xFF7FCE01),
        ("cvt.s32.s8 %r1, 0xCE;", -50),
        ("cvt.rni.f32.f32 %r1, 0f40200000;", 0x40000000),
        ("max.f32 %r1, 0f80000000, 0f00000000;", 0),
        ("max.f32 %r1, 0f7FC00000, 0f3F800000;", 0x3F800000),
        ("abs.f16x2 %r1, 0xBC004000;", 0x3C004000),
        ("setp.lt.f16x2 %p1|%p2, 0x40003C00, 0x3C004000; selp.b32 %r2, 1, 0, %p1; selp.b32 %r1, 2, %r2, %p2;", 1),
        ("cvt.rn.bf16x2.f32 %r1, 0f3F80C000, 0f40000000;", 0x3F814000),
        ("ex2.approx.ftz.f32 %r1, 0fC3020000;", 0),
        # (1 + 2^-52)^2 - (1 + 2^-51) is 2^-104, which a rounded product would lose.
        (
            "fma.rn.f64 %rd2, 0d3FF0000000000001, 0d3FF0000000000001, 0dBFF0000000000002; mov.b64 {_, %r1}, %rd2;",
            919 << 20,
        ),
    ],
)
def test_the_corners_of_instructions(body, bits):
    assert (execute(body) == bits % 2**32).all()


@pytest.mark.parametrize(
    ("instruction", "function"),
    [("div.full.f32 %r1, 0f40E00000, %r2;", lambda x: 7 / x), ("ex2.approx.f32 %r1, %r2;", np.exp2)],
)
def test_approximate_instructions_are_close_but_not_exact(instruction, function):
    found = execute(f"cvt.rn.f32.u32 %r2, %r0; fma.rn.f32 %r2, %r2, 0f3E800000, 0f3F800000; {instruction}")
    nearest = function(np.arange(THREADS) / 4 + 1).astype(np.float32)
    assert abs(found.view(np.int32) - nearest.view(np.int32)).max() == 1
