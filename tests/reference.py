"""Every operator by its definition: gather each window whole, then reduce it in float64 or exact integers.

Nothing here comes from slidewin. `name` is a public function's name and `options` are its keyword arguments;
without `axes`, the size must be a tuple and covers the last axes. Memory is outputs times taps.
"""

import math
from dataclasses import dataclass

import numpy as np

PADDING = -1


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def widened(x):
    return x.astype(np.float64) if is_float(x.dtype) else x


def _each(value, rank):
    return list(value) if isinstance(value, (tuple, list)) else [value] * rank


def _dims(shape, size, axes):
    axes = range(-len(size), 0) if axes is None else _each(axes, 1)
    return [axis % len(shape) for axis in axes]


def _to_planes(array, dims):
    """`array` with `dims` flattened into one last axis."""
    moved = np.moveaxis(array, dims, range(-len(dims), 0))
    return moved.reshape(*moved.shape[: -len(dims)], math.prod(moved.shape[-len(dims) :]))


def _from_planes(planes, dims, sizes):
    return np.moveaxis(planes.reshape(*planes.shape[:-1], *sizes), range(-len(dims), 0), dims)


def padding_pair(padding, length, span, stride):
    if not isinstance(padding, str):
        return tuple(_each(padding, 2))
    total = max(0, (math.ceil(length / stride) - 1) * stride + span - length)
    small, large = total // 2, total - total // 2
    return {"valid": (0, 0), "same": (small, large), "same_lower": (large, small), "causal": (total, 0)}[padding]


def _fixed_taps(length, size, stride, padding, dilation, ceil_mode):
    """Per output and tap: the position, whether it is in the input, and whether in the declared padding or input."""
    span = (size - 1) * dilation + 1
    before, after = padding_pair(padding, length, span, stride)
    overhang = stride - 1 if ceil_mode else 0
    starts = np.arange(-before, length + after + overhang - span + 1, stride)
    if ceil_mode and starts.size and starts[-1] >= length:
        starts = starts[:-1]
    positions = starts[:, None] + dilation * np.arange(size)
    return positions, (positions >= 0) & (positions < length), positions < length + after


def _adaptive_taps(length, outputs):
    outputs = length if outputs is None else outputs
    steps = np.arange(outputs)
    starts, ends = steps * length // outputs, ((steps + 1) * length + outputs - 1) // outputs
    positions = starts[:, None] + np.arange((ends - starts).max())
    real = positions < ends[:, None]
    return positions, real, real


@dataclass
class Windows:
    """`table[output, tap]` is a flat index into the plane, or PADDING. Outputs and taps are row-major."""

    dims: list
    lengths: list
    outputs: list
    table: np.ndarray
    declared: np.ndarray

    @classmethod
    def from_axes(cls, shape, dims, taps):
        table, declared, outputs = np.zeros((1, 1), np.int64), np.ones(1, np.int64), []
        for dim in sorted(dims):
            positions, real, counted = taps[dims.index(dim)]
            outer, inner = table[:, None, :, None], np.where(real, positions, PADDING)[None, :, None, :]
            table = np.where((outer == PADDING) | (inner == PADDING), PADDING, outer * shape[dim] + inner)
            table = table.reshape(table.shape[0] * table.shape[1], table.shape[2] * table.shape[3])
            declared = np.outer(declared, counted.sum(1)).ravel()
            outputs.append(len(positions))
        return cls(sorted(dims), [shape[dim] for dim in sorted(dims)], outputs, table, declared)

    @property
    def real(self):
        return self.table != PADDING

    def gather(self, x, fill=0):
        """(..., output, tap), with `fill` for padding."""
        return np.where(self.real, _to_planes(x, self.dims)[..., self.table], np.array(fill, x.dtype))

    def scatter(self, taps):
        """The adjoint of `gather`: each element sums the taps that read it."""
        dx = np.zeros((*taps.shape[:-2], math.prod(self.lengths)))
        rows = np.arange(0, dx.size, dx.shape[-1])[:, None]
        targets = rows + self.table[self.real]
        sums = np.bincount(targets.ravel(), taps[..., self.real].ravel(), dx.size)
        return _from_planes(sums.astype(np.float64).reshape(dx.shape), self.dims, self.lengths)

    def per_output(self, y):
        """(..., output, 1), to broadcast against gathered taps."""
        return _to_planes(y, self.dims)[..., None]

    def result(self, values):
        return _from_planes(values, self.dims, self.outputs)


def windows(
    shape, kernel_size=None, stride=None, padding=0, dilation=1, ceil_mode=False, output_size=None, axes=None, **_
):
    dims = _dims(shape, kernel_size or output_size, axes)
    lengths = [shape[dim] for dim in dims]
    if kernel_size is None:
        return Windows.from_axes(shape, dims, list(map(_adaptive_taps, lengths, _each(output_size, len(dims)))))
    arguments = (kernel_size, kernel_size if stride is None else stride, padding, dilation, ceil_mode)
    return Windows.from_axes(shape, dims, list(map(_fixed_taps, lengths, *(_each(a, len(dims)) for a in arguments))))


def pool_shape(shape, **options):
    window = windows(shape, **options)
    return tuple(window.outputs[window.dims.index(dim)] if dim in window.dims else n for dim, n in enumerate(shape))


def _identity(dtype, largest):
    if dtype.kind == "f":
        return -np.inf if largest else np.inf
    if dtype.kind == "b":
        return not largest
    return np.iinfo(dtype).min if largest else np.iinfo(dtype).max


def _extreme(x, window, largest):
    """Each window's extreme, and the tap that supplies it: the last NaN, or else the first of equals."""
    taps = window.gather(x, _identity(x.dtype, largest))
    values = taps.max(-1) if largest else taps.min(-1)
    nans = taps != taps
    first_equal = ((taps == values[..., None]) & window.real).argmax(-1)
    last_nan = taps.shape[-1] - 1 - nans[..., ::-1].argmax(-1)
    return values, np.where(nans.any(-1), last_nan, first_equal)


def _divisors(window, count_include_pad=True, divisor_override=None, **_):
    if divisor_override is not None:
        return np.full(len(window.table), divisor_override)
    return window.declared if count_include_pad else window.real.sum(-1)


def _integer_average(taps, divisors):
    sums = taps.astype(object if taps.itemsize == 8 else np.int64).sum(-1)
    divisors = np.where(divisors == 0, 1, divisors).astype(sums.dtype)
    sums, divisors = np.where(divisors < 0, -sums, sums), abs(divisors)
    floors, twice_remainders = sums // divisors, 2 * (sums % divisors)
    rounded = floors + ((twice_remainders > divisors) | ((twice_remainders == divisors) & (floors % 2 == 1)))
    return np.clip(rounded, np.iinfo(taps.dtype).min, np.iinfo(taps.dtype).max).astype(taps.dtype)


def _norm(taps, p):
    return abs(taps).max(-1) if p == np.inf else (abs(taps) ** p).sum(-1) ** (1 / p)


@np.errstate(all="ignore")
def pool(name, x, **options):
    """The result: float64 for any float, and of the input's dtype otherwise."""
    x, window = widened(x), windows(x.shape, **options)
    if name == "lp_pool":
        return window.result(_norm(window.gather(x), options.get("p", 2)))
    if "avg" not in name:
        return window.result(_extreme(x, window, "max" in name)[0])
    taps, divisors = window.gather(x), _divisors(window, **options)
    return window.result(taps.sum(-1) / divisors if is_float(x.dtype) else _integer_average(taps, divisors))


@np.errstate(all="ignore")
def indices(name, x, **options):
    window = windows(x.shape, **options)
    winners = _extreme(widened(x), window, "max" in name)[1]
    return window.result(window.table[np.arange(len(window.table)), winners])


@np.errstate(all="ignore")
def pool_backward(name, x, dy, **options):
    """The gradient of `x`, in float64."""
    x, window = widened(x), windows(x.shape, **options)
    dy, taps, p = window.per_output(widened(dy)), window.gather(x), options.get("p", 2)
    if "avg" in name:
        return window.scatter(np.broadcast_to(dy / _divisors(window, **options)[:, None], taps.shape))
    if name == "lp_pool" and p != np.inf:
        slopes = np.sign(taps) * (abs(taps) / _norm(taps, p)[..., None]) ** (p - 1)
        return window.scatter(np.where(taps == 0, 0, slopes) * dy)
    if name == "lp_pool":
        x, dy = abs(x), dy * np.sign(taps)
    winners = _extreme(x, window, name != "min_pool")[1]
    return window.scatter(np.where(np.arange(taps.shape[-1]) == winners[..., None], dy, 0))


def _unpool_sources(indices, output_size, axes):
    """For each element of the result, the flat position in its plane of the value that it receives, or -1."""
    dims = _dims(indices.shape, output_size, axes)
    sizes = [_each(output_size, len(dims))[dims.index(dim)] for dim in sorted(dims)]
    targets = _to_planes(indices, sorted(dims))
    sources = np.full((*targets.shape[:-1], math.prod(sizes)), -1)
    *planes, positions = np.nonzero(targets != -1)
    np.maximum.at(sources, (*planes, targets[(*planes, positions)].astype(np.int64)), positions)
    return sorted(dims), sizes, sources


def unpool(x, indices, output_size, axes=None):
    dims, sizes, sources = _unpool_sources(indices, output_size, axes)
    values = np.take_along_axis(_to_planes(widened(x), dims), sources, -1)
    return _from_planes(np.where(sources >= 0, values, np.zeros_like(values)), dims, sizes)


def unpool_backward(indices, dy, output_size, axes=None):
    dims, _, sources = _unpool_sources(indices, output_size, axes)
    dx = np.zeros(_to_planes(indices, dims).shape)
    *planes, targets = np.nonzero(sources >= 0)
    dx[(*planes, sources[(*planes, targets)])] = _to_planes(widened(dy), dims)[(*planes, targets)]
    return _from_planes(dx, dims, [indices.shape[dim] for dim in dims])


def _sigmoid(z):
    return 1 / (1 + np.exp(-z))


def _normal_cdf(z):
    return np.vectorize(math.erfc, [float])(-z / math.sqrt(2)) / 2


# Each activation with its derivative, which at a corner is PyTorch's.
ACTIVATIONS = {
    None: (lambda z: z, np.ones_like),
    "relu": (lambda z: np.maximum(z, 0), lambda z: z > 0),
    "relu6": (lambda z: np.clip(z, 0, 6), lambda z: (z > 0) & (z < 6)),
    "hardswish": (
        lambda z: z * np.clip(z + 3, 0, 6) / 6,
        lambda z: np.where(z <= -3, 0, np.where(z < 3, z / 3 + 0.5, 1)),
    ),
    "silu": (lambda z: z * _sigmoid(z), lambda z: _sigmoid(z) * (1 + z * _sigmoid(-z))),
    "gelu": (lambda z: z * _normal_cdf(z), lambda z: _normal_cdf(z) + z * np.exp(-z * z / 2) / math.sqrt(math.tau)),
}


def conv_name(options):
    """The public function that takes these options."""
    if "output_padding" in options:
        return "conv_transpose"
    return "conv" if "groups" in options else "depthwise_conv"


def bias_shape(weight_shape, options):
    return (weight_shape[1] * options.get("groups", 1) if "output_padding" in options else weight_shape[0],)


def transposed_extent(count, size, stride, padding, dilation, output_padding):
    """The length of a transposed convolution's result, and how much is cropped before it."""
    span = (size - 1) * dilation + 1
    before, after = padding_pair(padding, count * stride, span, stride)
    if padding in ("same", "same_lower", "causal"):
        return count * stride + output_padding, before
    return (count - 1) * stride + span - before - after + output_padding, before


def _transposed_windows(shape, kernel, *options):
    """They lie in the result, one for each element of an input of `shape`."""
    rank, lengths, taps = len(kernel), [], []
    for axis in zip(shape[-rank:], kernel, *(_each(option, rank) for option in options), strict=True):
        (count, size, stride, _, dilation, _), (length, before) = axis, transposed_extent(*axis)
        positions = stride * np.arange(count)[:, None] - before + dilation * np.arange(size)
        real = (positions >= 0) & (positions < length)
        lengths.append(length)
        taps.append((positions, real, real))
    return Windows.from_axes((*shape[:-rank], *lengths), _dims(shape, kernel, None), taps)


class _Convolution:
    """The three sums that link an array under the windows, the weight, and an array with an element for each window.

    A transposed convolution exchanges the two arrays. Arrays are (..., channel, *spatial) between `first` and `back`.
    Subscripts are sample, group, filter, channel, output and tap.
    """

    def __init__(self, x, weight, stride=1, padding=0, dilation=1, groups=None, output_padding=None, channel_axis=None):
        kernel, self.transposed = weight.shape[2:], output_padding is not None
        self.axis = x.ndim - len(kernel) - 1
        self.channel = self.axis if channel_axis is None else channel_axis
        self.x = self.first(x)
        if self.transposed:
            self.window = _transposed_windows(self.x.shape, kernel, stride, padding, dilation, output_padding)
        else:
            self.window = windows(self.x.shape, kernel, stride, padding, dilation)
        self.groups = groups or (1 if self.transposed else x.shape[self.channel])
        self.weights = widened(weight).reshape(self.groups, -1, weight.shape[1], math.prod(kernel))

    def first(self, array):
        return np.moveaxis(widened(array), self.channel, self.axis)

    def back(self, array):
        return np.moveaxis(array, self.axis, self.channel)

    def _grouped(self, taps):
        *batch, channels, outputs, size = taps.shape
        return taps.reshape(math.prod(batch), self.groups, channels // self.groups, outputs, size)

    def _ungrouped(self, sums):
        return sums.reshape(*self.x.shape[: self.axis], self.groups * sums.shape[2], *sums.shape[3:])

    def correlate(self, covered):
        sums = np.einsum("ngcot,gfct->ngfo", self._grouped(self.window.gather(covered)), self.weights, optimize=True)
        return self.window.result(self._ungrouped(sums))

    def spread(self, filtered):
        values = self._grouped(self.window.per_output(filtered))[..., 0]
        return self.window.scatter(self._ungrouped(np.einsum("ngfo,gfct->ngcot", values, self.weights, optimize=True)))

    def weight_gradient(self, covered, filtered):
        """A tap over padding adds nothing, whatever it would be multiplied by."""
        values = np.where(self.window.real, self.window.per_output(filtered), 0)
        taps = self.window.gather(covered)
        return np.einsum("ngfot,ngcot->gfct", self._grouped(values), self._grouped(taps), optimize=True)

    def activation_input(self, bias):
        sums = self.spread(self.x) if self.transposed else self.correlate(self.x)
        return sums if bias is None else sums + widened(bias).reshape(-1, *[1] * len(self.window.dims))


@np.errstate(all="ignore")
def conv(x, weight, bias=None, *, activation=None, **options):
    """Of the function that `conv_name` finds for these options."""
    op = _Convolution(x, weight, **options)
    return op.back(ACTIVATIONS[activation][0](op.activation_input(bias)))


@np.errstate(all="ignore")
def conv_backward(x, weight, bias, dy, *, activation=None, **options):
    """The gradients of `x`, `weight` and the bias, in float64."""
    op = _Convolution(x, weight, **options)
    dz = op.first(dy)
    if activation is not None:
        dz = dz * ACTIVATIONS[activation][1](op.activation_input(bias))
    if op.transposed:
        dx, dweight = op.correlate(dz), op.weight_gradient(dz, op.x)
    else:
        dx, dweight = op.spread(dz), op.weight_gradient(op.x, dz)
    return op.back(dx), dweight.reshape(weight.shape), dz.sum((*range(op.axis), *op.window.dims))


def shuffle(name, x, number, channel_axis=None):
    """`number` is the groups or the factor. Each element is fetched by its coordinates."""
    if name == "channel_shuffle":
        axis = 1 if channel_axis is None else channel_axis
        channel = np.arange(x.shape[axis])
        return x.take(channel % number * (len(channel) // number) + channel // number, axis)
    axis = -3 if channel_axis is None else channel_axis
    x = np.moveaxis(x, axis, -3)
    channels, height, width = x.shape[-3:]
    if name == "pixel_shuffle":
        channel, row, column = np.ogrid[: channels // number**2, : height * number, : width * number]
        y = x[..., (channel * number + row % number) * number + column % number, row // number, column // number]
    else:
        channel, row, column = np.ogrid[: channels * number**2, : height // number, : width // number]
        y = x[..., channel // number**2, row * number + channel // number % number, column * number + channel % number]
    return np.moveaxis(y, -3, axis)
