"""What runs inside a foreign Python, which has no pytest.

As a script it reads a call of one of these functions and prints the result, both as JSON.
"""

import ctypes
import json
import platform
import sys
import threading
from pathlib import Path

if __name__ == "__main__":
    CALL = json.load(sys.stdin)
    sys.path[:0] = CALL["path"]

import numpy as np

import accuracy
import filter_trials
import geometry
import reference
import slidewin
import statistics_trials
import trials
from slidewin._core.memory import contiguous
from slidewin._core.program import Program
from slidewin._cpu.jit import KernelPlan
from slidewin._runtime import compiler, system
from slidewin._runtime.linker import link
from slidewin._runtime.machine import host_target

MEM_RESERVE, MEM_RELEASE, PAGE_NOACCESS = 0x2000, 0x8000, 1

PLANE = (11, 21)
STEM = {"kernel_size": (3, 3), "stride": 2, "padding": 1}
LARGE = {"kernel_size": (9, 11), "stride": 1, "padding": "same"}
ADAPTIVE = {"output_size": (2, 3)}
POOLS = [
    ("max_pool", STEM, "float32", "uint8"),
    ("max_pool", LARGE, "int16", "float32"),
    ("min_pool", STEM, "bool", "float16"),
    ("avg_pool", {**STEM, "count_include_pad": False}, "float32", "int8"),
    ("avg_pool", LARGE, "float64", "float32"),
    ("lp_pool", {**STEM, "p": 3}, "float16", "float32"),
    ("adaptive_max_pool", ADAPTIVE, "int64", "bfloat16"),
    ("adaptive_avg_pool", ADAPTIVE, "bfloat16", "int32"),
]
"""Each with its dtype for channels-first and for channels-last."""
CONVOLUTIONS = [
    # channels, size, options, and the two dtypes
    (3, 3, {"padding": 1}, "float32", "float32"),
    (19, 3, {"stride": 2, "activation": "silu"}, "float16", "bfloat16"),
    (5, 9, {"padding": "same", "activation": "relu6"}, "float32", "float64"),
]
DENSE_LAYERS = [
    ((2, 19, 5, 11), 21, (3, 3), {"stride": 2, "padding": 1, "activation": "gelu"}),
    ((2, 9, 3, 11), 19, (3, 4), {"stride": 2, "padding": 1, "output_padding": 1}),
]
NORMS = [({"training": True}, "float32", "float16"), ({"num_groups": 4, "activation": "gelu"}, "bfloat16", "float32")]
SHUFFLES = {"channel_shuffle": "uint8", "pixel_shuffle": "float32", "pixel_unshuffle": "int16"}


def describe():
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "numpy": np.__version__,
        "installed": Path(slidewin.__file__).parents[1].samefile(sys.path[0]),
    }


def check_every_function(channels_last):
    """Returns the names of the functions that it checked."""
    rng, checked = geometry.generator("platforms", channels_last), set()
    shape, axes = geometry.in_layout((2, 19, *PLANE), channels_last)
    for name, options, *dtypes in POOLS:
        x, options = geometry.hard_values(rng, shape, dtypes[channels_last]), {**options, "axes": axes}
        accuracy.check_pool(name, x, options, getattr(slidewin, name)(x, **options))
        checked.add(name)

    x = geometry.hard_values(rng, shape, "float32")
    for name, options in [("adaptive_max_pool", ADAPTIVE), ("max_pool", STEM)]:
        y, indices = getattr(slidewin, name)(x, **options, axes=axes, return_indices=True)
        accuracy.check_pool(name, x, {**options, "axes": axes}, y, indices)
    accuracy.assert_exact(slidewin.max_unpool(y, indices, PLANE, axes=axes), reference.unpool(y, indices, PLANE, axes))
    checked.add("max_unpool")

    for channels, size, options, *dtypes in CONVOLUTIONS:
        shape, _ = geometry.in_layout((2, channels, 40, 40), channels_last)
        shapes = [shape, (channels, 1, size, size), (channels,)]
        operands = [geometry.values(rng, each, dtypes[channels_last]) for each in shapes]
        options = {**options, "channel_axis": -1 if channels_last else 1}
        accuracy.check_conv(*operands, options, slidewin.depthwise_conv(*operands, **options))
    checked.add("depthwise_conv")

    for *sizes, options in DENSE_LAYERS:
        shape, weight_shape, options = geometry.layer(*sizes, channels_last, **options)
        trials.conv(rng, shape, weight_shape, options, "float32", "dense")
        checked.add(trials.conv_function(options).__name__)

    shape, axis = geometry.in_layout((2, 20, 6, 22), channels_last)[0], -1 if channels_last else 1
    for options, *dtypes in NORMS:
        trials.norm(rng, shape, {**options, "channel_axis": axis}, dtypes[channels_last], "dense")
        checked.add(trials.norm_function(options).__name__)
    for name, dtype in SHUFFLES.items():
        trials.shuffle(rng, name, shape, 2, dtype, "dense", channel_axis=axis)
        checked.add(name)

    filter_trials.check_pools(channels=3 if channels_last else 1)
    filter_trials.check_filters(channels=3 if channels_last else 1)
    checked.update(statistics_trials.check_kernels(channels=3 if channels_last else 1))
    return sorted(checked | {name for name, *_ in filter_trials.POOLS})


def check_gradients(channels_last):
    """Needs PyTorch. Returns the names of the functions that it checked."""
    rng = geometry.generator("gradients", channels_last)
    for channels, size, options, *_ in CONVOLUTIONS:
        shape, _ = geometry.in_layout((2, channels, 40, 40), channels_last)
        options = {**options, "channel_axis": -1 if channels_last else 1}
        shapes = [shape, (channels, 1, size, size), (channels,)]
        operands = [
            geometry.to_tensor(geometry.coarse_values(rng, each, "float32")).requires_grad_() for each in shapes
        ]
        y = slidewin.depthwise_conv(*operands, **options)
        dy = geometry.to_tensor(geometry.values(rng, y.shape, "float32"))
        y.backward(dy)
        accuracy.check_conv_backward(*operands, options, dy, *(operand.grad for operand in operands))

    shape, axes = geometry.in_layout((2, 19, *PLANE), channels_last)
    for name, options, *_ in POOLS:
        trials.pool_backward(rng, name, shape, {**options, "axes": axes}, "float32", "dense")
    return sorted({"depthwise_conv", *(name for name, *_ in POOLS)})


def run_session(sizes):
    """Needs onnx. Returns the small network's results at these sizes."""
    from onnx_models import normal, small_network
    from slidewin.onnx import InferenceSession

    session = InferenceSession(small_network().SerializeToString())
    return [session.run(None, {"x": normal(1, 3, *size)})[0].tolist() for size in sizes]


def check_thread_counts(counts):
    """Every count must give the same bits. Returns how many threads the process had after each."""
    rng = geometry.generator("threads")
    x, weight = geometry.values(rng, (2, 16, 150, 150), "float32"), geometry.values(rng, (16, 1, 3, 3), "float32")
    expected, alive = None, []
    for count in counts:
        slidewin.set_num_threads(count)
        assert slidewin.get_num_threads() == count
        for _ in range(5):
            results = slidewin.avg_pool(x, **STEM), slidewin.depthwise_conv(x, weight)
            expected = expected or results
            for found, wanted in zip(results, expected, strict=True):
                accuracy.assert_same_bits(found, wanted)
        alive.append(threading.active_count())
    accuracy.check_pool("avg_pool", x, STEM, expected[0])
    accuracy.check_conv(x, weight, None, {}, expected[1])
    return alive


def describe_machine():
    found, target = system.hardware(), host_target()
    return {"features": found.arm_features, "target": target.features.split(","), "line": found.line_bytes}


def check_pytorchs_team():
    """Needs PyTorch. Returns the kind of team, how many threads met in a kernel, and how many Python has."""
    import torch

    from slidewin._arrays.tensors.threads import team

    x = geometry.to_tensor(geometry.values(geometry.generator("team"), (4, 16, 150, 150), "float32"))
    for count in 1, 3, 2, 4:
        torch.set_num_threads(count)
        accuracy.check_pool("max_pool", x[:1, :1], STEM, slidewin.max_pool(x, **STEM)[:1, :1])
        assert torch.equal(slidewin.max_pool(x, **STEM), torch.nn.functional.max_pool2d(x, **STEM))
    met, program = np.zeros(1, np.int64), Program([], [contiguous("int64", (1,)).layout()])
    program.launch(KernelPlan(host_target(), wait_for_all, None, (4,), 0, 4, 1e9), *program.results)
    link(program).run(team(), [met.ctypes.data])
    return type(team()).__name__, int(met[0]), threading.active_count()


def wait_for_all(k, frame, schedule, args):
    """No task ends before all have begun, so each needs a thread of its own."""
    with frame.tasks():
        k.atomic("add", frame.pointer(0, "int64"), 1)
        with k.repeat_while(lambda: k.load_shared(frame.pointer(0, "int64")) < args[0]):
            k.pause()


def check_one_kernel(p=3):
    """It has constants, which lie in another section than its code."""
    x, options = geometry.values(geometry.generator(), (3, *PLANE), "float32"), {**STEM, "p": p}
    accuracy.check_pool("lp_pool", x, options, slidewin.lp_pool(x, **options))


def look_up_on_the_stack(k, *_):
    """Replaces the frame's first word by that entry of a table of squares, which takes 24 KB of stack."""
    squares = k.spill([k.value(number**2) for number in range(3000)])
    k.frame[0] = squares[k.frame[0]]


def square_in_a_large_frame(number):
    kernel = compiler.load(compiler.Source(host_target(), look_up_on_the_stack, None, ""), None)
    word = ctypes.c_int64(number)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(kernel.address)(ctypes.byref(word))
    return word.value


def check_beside_a_huge_array():
    """Leaves only one free block on this side of a 5 GB array, so that a kernel's two sections land far apart.

    Windows hands out addresses in blocks of 64 KB. Returns the distance between the next two that are free.
    """
    allocate, free = ctypes.windll.kernel32.VirtualAlloc, ctypes.windll.kernel32.VirtualFree
    allocate.restype, block = ctypes.c_size_t, 1 << 16

    def reserve(size):
        return allocate(None, ctypes.c_size_t(size), MEM_RESERVE, PAGE_NOACCESS)

    def release(address):
        free(ctypes.c_size_t(address), ctypes.c_size_t(0), MEM_RELEASE)

    check_one_kernel(p=2)  # loads LLVM
    near = reserve(block)
    huge = np.empty(5 << 30, np.uint8)
    for size in (block << 12, block << 8, block << 4, block):
        while abs((far := reserve(size)) - near) < huge.size:
            assert far, "no address is left"
        release(far)
    release(near)
    check_one_kernel(p=3)
    return abs(far - near)


if __name__ == "__main__":
    print(json.dumps(globals()[CALL["name"]](*CALL["arguments"])))
