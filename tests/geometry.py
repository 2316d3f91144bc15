"""Seeded random calls: their shapes and options, their values, and how those lie in memory."""

import math
import os
import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np

import reference

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
POOL_DTYPES = {
    "max_pool": (*FLOATS, *INTEGERS, "bool"),
    "min_pool": (*FLOATS, *INTEGERS, "bool"),
    "avg_pool": (*FLOATS, *INTEGERS),
    "lp_pool": FLOATS,
    "adaptive_max_pool": (*FLOATS, *INTEGERS, "bool"),
    "adaptive_avg_pool": (*FLOATS, *INTEGERS),
}
TENSOR_LAYOUTS = ("dense", "permuted", "sliced", "stepped", "broadcast")
LAYOUTS = (*TENSOR_LAYOUTS, "fortran", "reversed", "unaligned", "swapped")
NORM_PARAMETERS = ("running_mean", "running_var", "weight", "bias")
LANE_EDGES = tuple(sorted({lanes + offset for lanes in (4, 8, 16, 32, 64) for offset in (-1, 0, 1)}))


def seeds(count):
    """`count` seeds, times the environment's SLIDEWIN_TEST_SCALE."""
    return range(math.ceil(count * float(os.environ.get("SLIDEWIN_TEST_SCALE", 1))))


def generator(*key):
    """A generator whose stream depends on all of `key`, and is the same on every run."""
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def between(rng, low, high):
    return int(rng.integers(low, high + 1))


class Case(NamedTuple):
    """An input's shape, and keyword arguments that both slidewin and the reference take."""

    shape: tuple
    options: dict


class ConvCase(NamedTuple):
    shape: tuple
    weight_shape: tuple
    options: dict


def _shape(rng, rank, channels_last, elements):
    """(N, C, *lengths) of about `elements` at most, whose innermost axis in memory is often at a lane's edge."""
    small = (1, 2, 3, 5, 6, 7, 10, 14)
    lengths = [pick(rng, small) for _ in range(rank - 1)] + [pick(rng, (*small, 28, *LANE_EDGES))]
    sizes = [between(rng, 1, 3), pick(rng, (1, 2, 3, 6, *LANE_EDGES)), *lengths]
    kept = 1 if channels_last else rank + 1
    others = [dim for dim in range(len(sizes)) if dim != kept]
    while math.prod(sizes) > max(elements, sizes[kept]):
        largest = max(others, key=sizes.__getitem__)
        sizes[largest] = (sizes[largest] + 1) // 2
    return sizes


def _fixed_axis(rng, length, largest, ceil_mode):
    """The size, stride, padding and dilation of a window that fits `length`."""
    while True:
        size = pick(rng, (2, 3, 3, between(rng, 1, largest)))
        stride = pick(rng, (1, 1, 2, 2, size, between(rng, 1, 5)))
        dilation = pick(rng, (1, 1, 1, 1, 2, 3))
        span = (size - 1) * dilation + 1
        uneven = (between(rng, 0, span + 1), between(rng, 0, span + 1))
        padding = pick(rng, (0, span // 2, uneven, pick(rng, ("valid", "same", "same_lower", "causal"))))
        if reference.windows((length,), (size,), stride, (padding,), dilation, ceil_mode).outputs[0] > 0:
            return size, stride, padding, dilation


def _fixed_window(rng, lengths, ceil_mode=False):
    largest = (11, 7, 4)[len(lengths) - 1]
    columns = zip(*(_fixed_axis(rng, length, largest, ceil_mode) for length in lengths), strict=True)
    return dict(zip(("kernel_size", "stride", "padding", "dilation"), columns, strict=True))


def pool_case(rng, name, rank=None, channels_last=None, elements=6000):
    """A call of the pool `name` on (N, C, *spatial) or (N, *spatial, C). `axes` is always given, in any order."""
    rank = rank or pick(rng, (1, 2, 2, 3))
    channels_last = bool(rng.random() < 0.5) if channels_last is None else channels_last
    shape, axes = in_layout(_shape(rng, rank, channels_last, elements), channels_last)
    axes = tuple(rng.permutation(axes).tolist()) if rng.random() < 0.25 else axes
    lengths = [shape[axis] for axis in axes]
    if name.startswith("adaptive"):
        sizes = [pick(rng, (1, None, between(rng, 1, n), between(rng, 1, n), between(rng, n, 2 * n))) for n in lengths]
        return Case(shape, {"output_size": tuple(sizes), "axes": axes})
    ceil_mode = bool(rng.random() < 0.3)
    options = {**_fixed_window(rng, lengths, ceil_mode), "ceil_mode": ceil_mode, "axes": axes}
    if name == "avg_pool":
        options["count_include_pad"] = bool(rng.random() < 0.5)
        options["divisor_override"] = pick(rng, (None, None, None, None, 1, 2, 7, -3))
    if name == "lp_pool":
        options["p"] = pick(rng, (1, 2, 2, 3, 0.5, 2.5, math.inf))
    return Case(shape, options)


def conv_case(rng, rank=None, channels_last=None, elements=6000):
    rank = rank or pick(rng, (1, 2, 2, 3))
    channels_last = bool(rng.random() < 0.5) if channels_last is None else channels_last
    _, channels, *lengths = sizes = _shape(rng, rank, channels_last, elements)
    shape, _ = in_layout(sizes, channels_last)
    options = _fixed_window(rng, lengths)
    weight_shape = (channels * pick(rng, (1, 1, 1, 2, 3)), 1, *options.pop("kernel_size"))
    options["activation"] = pick(rng, (None, None, None, *reference.ACTIVATIONS))
    options["channel_axis"] = -1 if channels_last else None
    return ConvCase(shape[1:] if rng.random() < 0.15 else shape, weight_shape, options)


def _transposed_axis(rng, count, largest):
    """The size, stride, padding, dilation and output padding of a window that leaves a result."""
    while True:
        size, stride, padding, dilation = _fixed_axis(rng, 4 * largest, largest, False)
        axis = size, stride, padding, dilation, pick(rng, (0, between(rng, 0, max(stride, dilation) - 1)))
        if reference.transposed_extent(count, *axis)[0] > 0:
            return axis


def dense_case(rng, transposed, rank=None, channels_last=None, elements=3000):
    """A call of `conv` or `conv_transpose`, of any number of groups."""
    rank = rank or pick(rng, (1, 2, 2, 3))
    channels_last = bool(rng.random() < 0.5) if channels_last is None else channels_last
    groups = pick(rng, (1, 1, 1, 2, 3, 5))
    widths = (1, 2, 3, 4, 8, between(rng, 1, 20), *[pick(rng, LANE_EDGES)] * (4 if groups == 1 else 1))
    inputs, outputs = pick(rng, widths), pick(rng, widths)
    room = elements // (groups * max(inputs, outputs)) // (2**rank if transposed else 1)
    batch, _, *lengths = _shape(rng, rank, False, 2**31)
    while batch * math.prod(lengths) > max(room, lengths[-1]):
        batch, *lengths[:-1] = [(size + 1) // 2 for size in (batch, *lengths[:-1])]
    if transposed:
        columns = zip(*(_transposed_axis(rng, length, (9, 5, 3)[rank - 1]) for length in lengths), strict=True)
        options = dict(zip(("kernel_size", "stride", "padding", "dilation", "output_padding"), columns, strict=True))
    else:
        options = _fixed_window(rng, lengths)
    options["activation"] = pick(rng, (None, None, None, *reference.ACTIVATIONS))
    kernel, shape = options.pop("kernel_size"), (batch, groups * inputs, *lengths)
    case = layer(shape, groups * outputs, kernel, channels_last, groups=groups, **options)
    return case._replace(shape=case.shape[1:]) if rng.random() < 0.15 else case


def layer(shape, outputs, kernel, channels_last, transposed=False, groups=1, **options):
    """A call of `conv` or `conv_transpose` that takes (N, C, *spatial) to `outputs` channels."""
    options |= {"groups": groups, "channel_axis": -1 if channels_last else None}
    if transposed:
        options.setdefault("output_padding", 0)
    channels = (shape[1], outputs // groups) if "output_padding" in options else (outputs, shape[1] // groups)
    return ConvCase(in_layout(shape, channels_last)[0], (*channels, *kernel), options)


def conv_shapes(shape, weight_shape, options):
    """Of x, the weight and the bias."""
    return shape, weight_shape, reference.bias_shape(weight_shape, options)


def in_layout(shape, channels_last):
    """The shape (N, C, *spatial), with its channels moved last if asked, and its window axes."""
    batch, channels, *lengths = shape
    axes = tuple(range(2 - channels_last, 2 - channels_last + len(lengths)))
    return ((batch, *lengths, channels) if channels_last else tuple(shape)), axes


def dtype_of(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def values(rng, shape, dtype):
    """Finite values: normal floats, or integers over their whole range."""
    dtype = dtype_of(dtype)
    if reference.is_float(dtype):
        return rng.standard_normal(shape).astype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < pick(rng, (0.1, 0.5, 0.9))
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def coarse_values(rng, shape, dtype):
    """Quarters from -2 to 2. They tie often, and short sums of their products are exact in float32."""
    return (rng.integers(-8, 9, shape) / 4).astype(dtype_of(dtype))


def hard_values(rng, shape, dtype):
    """Values with ties, and with a type's extremes: infinities, signed zeros and NaNs of either sign."""
    x = values(rng, shape, dtype)
    if x.dtype.kind == "b" or x.size == 0:
        return x
    if rng.random() < 0.5:
        x = rng.choice(x.ravel()[:3], shape)
    if x.dtype.kind in "iu":
        extremes = [np.iinfo(x.dtype).min, np.iinfo(x.dtype).max, 0]
    else:
        extremes = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]
    for extreme in extremes:
        x[rng.random(shape) < pick(rng, (0, 0, 0, 0.002, 0.01, 0.05))] = extreme
    if rng.random() < 0.15:
        x[rng.random(shape) < 0.9] = pick(rng, extremes)
    return x


def norm_operands(rng, shape, dtype, channel_axis=1, given=NORM_PARAMETERS, parameter_dtype=None):
    """By name. Each channel and each sample has a mean and a scale of its own, so that mixing them up shows."""
    varying = [size if dim in (0, channel_axis % len(shape)) else 1 for dim, size in enumerate(shape)]
    x = rng.standard_normal(shape) * rng.uniform(0.5, 2, varying) + rng.uniform(-3, 3, varying)
    parameters = {name: 2 * rng.standard_normal(shape[channel_axis]) for name in given}
    if "running_var" in given:
        parameters["running_var"] = abs(parameters["running_var"]) + 0.25
    parameter_dtype = dtype_of(parameter_dtype or dtype)
    return {"x": x.astype(dtype_of(dtype))} | {name: each.astype(parameter_dtype) for name, each in parameters.items()}


def hard_norms():
    """The inputs whose statistics PyTorch loses: (x, options), with the channels at axis 1. Each gives -1 and 1."""

    def alternating(shape, pair, period):
        """Channels-last, changing every `period` elements of memory."""
        x = np.resize(np.repeat(np.float32(pair), period), in_layout(shape, True)[0])
        return np.moveaxis(x, -1, 1)

    return {
        "group of a large mean": (alternating((1, 4, 2, 2), [9999, 10001], 1), {"num_groups": 1}),
        "batch of a large mean": (alternating((8, 2, 128, 128), [999.75, 1000.5], 2), {"training": True}),
        "squares that overflow": (np.float32([[-1e25], [1e25]]), {"training": True}),
        "mean between bfloat16s": (np.array([[3], [3.046875]]).astype(dtype_of("bfloat16")), {"training": True}),
    }


def poisoned(shape, dtype):
    """An array of a large odd value that no test computes, so that an unwritten or wrongly read element shows."""
    array = np.empty(shape, dtype_of(dtype))
    array.reshape(-1).view(np.uint8)[...] = 1 if array.dtype.kind == "b" else 0x6B
    return array


def arranged(rng, x, layout):
    """`x` in one of LAYOUTS, with poison in any gaps. Only "broadcast" changes the values, by repeating a slice."""
    if layout == "broadcast":
        axis = between(rng, 0, x.ndim - 1)
        return np.broadcast_to(x.take([0], axis), x.shape)
    if layout == "swapped":
        return x.copy() if x.dtype.name == "bfloat16" else x.astype(x.dtype.newbyteorder())
    view = _STORAGE[layout](rng, x.shape, x.dtype)
    view[...] = x
    return view


def _permuted(rng, shape, dtype):
    order = rng.permutation(len(shape))
    return poisoned([shape[dim] for dim in order], dtype).transpose(np.argsort(order))


def _sliced(rng, shape, dtype, steps=(1,)):
    cuts = [(between(rng, 0, 2), size, pick(rng, steps)) for size in shape]
    whole = poisoned([start + size * step + between(rng, 0, 1) for start, size, step in cuts], dtype)
    return whole[tuple(slice(start, start + size * step, step) for start, size, step in cuts)]


def _reversed(rng, shape, dtype):
    return np.flip(poisoned(shape, dtype), rng.permutation(len(shape))[: between(rng, 1, len(shape))].tolist())


_STORAGE = {
    "dense": lambda rng, shape, dtype: poisoned(shape, dtype),
    "permuted": _permuted,
    "sliced": _sliced,
    "stepped": lambda rng, shape, dtype: _sliced(rng, shape, dtype, (1, 2)),
    "fortran": lambda rng, shape, dtype: poisoned(shape[::-1], dtype).T,
    "reversed": _reversed,
    "unaligned": lambda rng, shape, dtype: np.ndarray(
        shape, dtype, bytearray(math.prod(shape) * dtype.itemsize + 1), 1
    ),
}


def to_tensor(array, device="cpu"):
    """A tensor with the values and strides of an array in one of TENSOR_LAYOUTS, on memory of its own."""
    import torch

    strides = [stride // array.itemsize for stride in array.strides]
    length = 1 + sum((size - 1) * stride for size, stride in zip(array.shape, strides, strict=True))
    memory = np.lib.stride_tricks.as_strided(
        array.view(f"i{array.itemsize}"), (length * (array.size > 0),), (array.itemsize,)
    )
    flat = torch.from_numpy(memory.copy()).view(getattr(torch, array.dtype.name))
    return flat.to(device).as_strided(array.shape, strides).detach()


def to_array(value):
    """A tensor of any device and dtype as an array. Anything else goes through `numpy.asarray`."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    import torch

    bits = value.detach().cpu().view(getattr(torch, f"int{8 * value.element_size()}"))
    return bits.numpy().view(dtype_of(str(value.dtype).removeprefix("torch.")))
