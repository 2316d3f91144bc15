"""What the kernels compile to. This needs no GPU.

Run as a script, it prints the figures of docs/cuda.md: `python tests/cuda/test_compilation.py [dtype [layer ...]]`.
"""

import random
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton", reason="the CUDA kernels need Triton")

import torch
import triton
from triton.backends.compiler import GPUTarget

sys.path.append(str(Path(__file__).parents[1]))  # for `operations`, when this is run as a script

from operations import conv_op, pool_op
from slidewin._cuda import correlation_backward
from slidewin._cuda.lowering import lower
from slidewin._ops.conv import ConvGradient
from slidewin._ops.pool import PoolGradient

pytestmark = pytest.mark.triton


def with_layout(op, shape, last):
    return replace(op, order=(0, *range(2, len(shape)), 1)) if last else op


def launches_of(op):
    """The kernels of an operation on dense arrays, but for the copies that repack a weight."""
    program = lower(op, [form.layout() for form in op.inputs()], [form.layout() for form in op.results()])
    return [call for call, _ in program.launches if call.kernel.__name__ != "copy_kernel"]


def conv(shape, kernel, multiplier=1, **options):
    def launches(dtype, last, training):
        op = with_layout(conv_op(shape, (shape[1] * multiplier, 1, *kernel), dtype, options), shape, last)
        return launches_of(ConvGradient(op, True, True, True) if training else op)

    return launches


def pool(reduction, shape, size, adaptive=False, return_indices=False, **options):
    def launches(dtype, last, training):
        if adaptive:
            op = pool_op(f"adaptive_{reduction}_pool", shape, dtype, dict(options, output_size=size))
        else:
            op = pool_op(f"{reduction}_pool", shape, dtype, dict(options, kernel_size=size))
        op = with_layout(op, shape, last)
        if not training or reduction == "lp":
            return launches_of(op)
        if reduction == "avg":
            return launches_of(PoolGradient(op))
        op = replace(op, argmax="int64") if return_indices else op.for_training()
        return launches_of(op) + launches_of(PoolGradient(op))

    return launches


LAYERS = {
    "conv 3x3": conv((64, 128, 64, 84), (3, 3), padding=1),
    "conv 3x3/2": conv((128, 96, 112, 112), (3, 3), stride=2, padding=1),
    "conv 5x5": conv((96, 96, 112, 112), (5, 5), padding=2),
    "conv 7x7": conv((128, 96, 56, 56), (7, 7), padding=3),
    "conv 6x1, odd width": conv((4, 48, 720, 539), (6, 1), padding=(3, 0)),
    "conv 31x31": conv((4, 3, 712, 542), (31, 31), padding=15),
    "conv 4": conv((16, 1536, 2048), (4,), padding=3),
    "conv 3x3x3": conv((32, 54, 16, 56, 56), (3, 3, 3), padding=1),
    "conv 4, silu, multiplier": conv((64, 32, 500), (4,), 2, padding="causal", activation="silu"),
    "conv 3x3, huge": conv((2, 8, 20000, 20000), (3, 3), padding=1),
    "max 3x3/2": pool("max", (128, 64, 112, 112), (3, 3), stride=2, padding=1),
    "max 3x3/2, indices": pool("max", (128, 64, 112, 112), (3, 3), stride=2, padding=1, return_indices=True),
    "max 3x3/1": pool("max", (32, 56, 264, 264), (3, 3), stride=1),
    "max 2x2/2": pool("max", (64, 128, 112, 112), (2, 2)),
    "max 3x3x3": pool("max", (16, 192, 40, 28, 28), (3, 3, 3), stride=1, padding=1),
    "avg 3x3/1": pool("avg", (256, 64, 56, 56), (3, 3), stride=1, padding=1, count_include_pad=False),
    "avg global 7x7": pool("avg", (256, 2048, 7, 7), (1, 1), adaptive=True),
    "avg global, huge": pool("avg", (1, 4, 30000, 30000), (1, 1), adaptive=True),
    "max adaptive": pool("max", (64, 256, 38, 50), (7, 7), adaptive=True),
    "max global 512x512": pool("max", (2, 8, 512, 512), (1, 1), adaptive=True),
    "lp 3x3/2": pool("lp", (4, 64, 112, 112), (3, 3), stride=2, p=3),
}


def compiled(launch, capability=90):
    return launch.compile(GPUTarget("cuda", capability, 32))


def disassembled(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def registers(kernel):
    return int(re.search(r"REG:(\d+)", disassembled(kernel, "-res-usage"))[1])


def instructions(kernel):
    """How often each opcode occurs in the machine code."""
    found = re.findall(r"/\*[0-9a-f]{4,}\*/ +(?:@\S+ )?([A-Z0-9]+)", disassembled(kernel, "-sass"))
    return Counter(opcode for opcode in found if opcode != "NOP")


def spills(opcodes):
    """Loads and stores of local memory. The stack's size would also count frames that nothing uses."""
    assert opcodes["LDG"] > 0
    return opcodes["LDL"] + opcodes["STL"]


def accesses(kernel, verb):
    """How many of the PTX's global loads ("ld") or stores ("st") move each number of bytes."""
    found = re.findall(rf"\b{verb}\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\b", kernel.asm["ptx"])
    return Counter(int(count or 1) * int(bits) // 8 for count, bits in found)


def targets_per_thread(launch):
    tiling = next((item for item in launch.arguments if hasattr(item, "row_taps")), None)
    return tiling and len(tiling.target.rows) * tiling.axes[2].tile.value * tiling.target.vector.value


@pytest.mark.parametrize(
    ("name", "dtype", "last", "training", "capability"),
    [
        ("conv 3x3", "float32", False, False, 90),
        ("conv 3x3/2", "bfloat16", True, False, 80),
        ("conv 3x3", "float16", True, True, 90),
        ("conv 3x3/2", "float32", False, True, 80),
        ("conv 4, silu, multiplier", "float64", True, True, 80),
        ("max 3x3/2", "float16", False, False, 80),
        ("max 2x2/2", "bfloat16", True, True, 90),
        ("max 2x2/2", "float32", False, True, 80),
        *[("max global 512x512", "float32", last, True, 80 + 10 * last) for last in (False, True)],
        *[("avg global, huge", "bfloat16", False, training, 80) for training in (False, True)],
        ("avg 3x3/1", "float32", True, False, 90),
        ("max adaptive", "uint64", True, False, 90),
        ("lp 3x3/2", "float16", True, False, 90),
    ],
)
def test_kernels_compile_without_spills(name, dtype, last, training, capability):
    """Every kernel, for each architecture. The script compiles far more variants."""
    launches = LAYERS[name](dtype, last, training)
    assert launches
    for launch in launches:
        assert spills(instructions(compiled(launch, capability))) == 0


@pytest.mark.parametrize(
    ("name", "dtype", "last", "loads", "stores"),
    [
        ("conv 3x3", "float32", False, {16: 10, 4: 30}, {16: 8}),
        ("max 3x3/2", "float32", True, {16: 25}, {16: 4}),
    ],
)
def test_accesses_are_wide_and_rows_are_reused(name, dtype, last, loads, stores):
    (launch,) = LAYERS[name](dtype, last, False)
    kernel = compiled(launch)
    assert (accesses(kernel, "ld"), accesses(kernel, "st"), kernel.metadata.shared) == (loads, stores, 0)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_narrow_integers_are_loaded_in_vectors(dtype, last):
    """This is the layer of `test_padding_never_wins_in_the_widest_loads`, which relies on it."""
    (launch,) = pool("max", (1, 16, 3, 16), (3, 3), stride=1, padding=1)(dtype, last, False)
    assert max(accesses(compiled(launch), "ld")) >= 8 * getattr(torch, dtype).itemsize


def test_offsets_have_64_bits_only_where_needed():
    for name, layer in LAYERS.items():
        assert layer("float32", False, False)[0].wide == name.endswith("huge")


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_a_stream_of_sizes_shares_a_few_variants(last, training):
    sizes = random.Random(0)
    variants = defaultdict(set)
    for _ in range(60):
        shape = (2, 16, sizes.randint(20, 900), sizes.randint(20, 900))
        for layer in (conv(shape, (3, 3), padding=1), pool("max", shape, (3, 3), stride=2, padding=1)):
            for launch in layer("float32", last, training):
                variants[launch.kernel.__name__].add(launch.source().hash())
    # The input's and the output's rows have three alignments each, and small problems have smaller tiles.
    assert max(map(len, variants.values())) <= 3 * 3 * 2


def test_the_weight_gradients_scratch_does_not_grow_with_the_batch():
    for batch in (1, 100, 10_000):
        launch = conv((batch, 32, 224, 224), (3, 3), padding=1)("float32", False, True)[0]
        assert launch.blocks <= correlation_backward.MAX_WARPS


@pytest.mark.parametrize(
    ("name", "dtype", "last"),
    [("conv 3x3", "float32", True), ("conv 5x5", "float32", False), ("conv 5x5", "float16", True)],
)
def test_the_gradients_of_small_windows_leave_16_warps_on_a_multiprocessor(name, dtype, last):
    for launch in LAYERS[name](dtype, last, True):
        kernel = compiled(launch)
        assert registers(kernel) <= 128
        assert spills(instructions(kernel)) == 0


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_7x7_with_channels_last_loads_16_bytes_at_a_time(dtype):
    launches = LAYERS["conv 7x7"](dtype, True, False) + LAYERS["conv 7x7"](dtype, True, True)
    convolutions = [launch for launch in launches if launch.kernel.__name__.startswith("conv")]
    assert [set(accesses(compiled(launch), "ld")) for launch in convolutions] == [{16}] * 3


def test_adding_the_slots_occupies_the_gpu():
    _, groups, total = conv((32, 32, 112, 112), (3, 3), padding=1)("float32", True, True)
    assert groups.blocks >= 8 * 132
    assert total.operands[0].shape[0] <= 128


def print_table(names, dtypes):
    def listed(counts):
        return " + ".join(f"{count} x {size}" for size, count in sorted(counts.items(), reverse=True))

    titles = "Layer dtype Channels Kernel Blocks Targets Loads Stores Instructions Registers Spills Shared"
    print("|", titles.replace(" ", " | "), "|")
    print("|---" * 12 + "|")
    for name in names:
        for dtype in dtypes:
            for last in (False, True):
                for launch in LAYERS[name](dtype, last, False) + LAYERS[name](dtype, last, True):
                    kernel = compiled(launch)
                    opcodes = instructions(kernel)
                    cells = (
                        name,
                        dtype,
                        "last" if last else "first",
                        kernel.name.removesuffix("_kernel"),
                        launch.blocks,
                        targets_per_thread(launch) or "",
                        listed(accesses(kernel, "ld")),
                        listed(accesses(kernel, "st")),
                        opcodes.total(),
                        registers(kernel),
                        spills(opcodes),
                        kernel.metadata.shared,
                    )
                    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    print_table(sys.argv[2:] or LAYERS, sys.argv[1:2] or ["float32", "float16"])
