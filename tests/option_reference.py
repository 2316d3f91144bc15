"""Borders, missing values, sums and the result's type, by their definitions. Nothing here comes from slidewin."""

from fractions import Fraction

import numpy as np

import accuracy
import geometry
import reference

NEW_OPTIONS = ("pad_mode", "pad_value", "skipna", "min_count", "dtype")
MODES = ("reflect", "symmetric", "edge", "wrap", "constant")


class Padded:
    """x after `numpy.pad`, the options that then remain, and for each element its index in the plane of x, or -1."""

    def __init__(self, x, options, kernel_size=None, axes=None):
        self.shape, mode = x.shape, options.get("pad_mode")
        self.options = {key: value for key, value in options.items() if key not in NEW_OPTIONS}
        kernel_size = kernel_size or options.get("kernel_size")
        dims = [axis % x.ndim for axis in axes or options["axes"]]
        plane = [size if dim in dims else 1 for dim, size in enumerate(x.shape)]
        self.x, self.indices = x, np.arange(np.prod(plane)).reshape(plane)
        self.sources = np.arange(x.size).reshape(x.shape)
        if mode is None:
            return
        widths = [(0, 0)] * x.ndim
        for dim, size, stride, padding, dilation in zip(
            dims, kernel_size, options["stride"], options["padding"], options["dilation"], strict=True
        ):
            widths[dim] = reference.padding_pair(padding, x.shape[dim], (size - 1) * dilation + 1, stride)

        def pad(array, constant):
            return np.pad(array, widths, mode, **({"constant_values": constant} if mode == "constant" else {}))

        self.indices, self.sources = pad(self.indices, -1), pad(self.sources, -1)
        self.x = np.append(x.ravel(), np.array(options.get("pad_value", 0)).astype(x.dtype))[self.sources]
        self.options["padding"] = 0

    def folded(self, gradient):
        sums = np.bincount(self.sources.ravel() + 1, gradient.ravel(), 1 + np.prod(self.shape))
        return sums[1:].reshape(self.shape)


def result_type(name, dtype, options):
    if options.get("dtype"):
        return geometry.dtype_of(options["dtype"])
    if name == "sum_pool" and not reference.is_float(dtype):
        return np.dtype(np.uint64 if dtype.name == "uint64" else np.int64)
    return dtype.newbyteorder("=")


class Pooled:
    """Each window's taps, and which of them count."""

    def __init__(self, name, x, options):
        self.name, self.options, self.padded = name, options, Padded(x, options)
        self.dtype = result_type(name, x.dtype, options)
        self.window = window = reference.windows(self.padded.x.shape, **self.padded.options)
        self.taps = window.gather(reference.widened(self.padded.x))
        self.counted = np.broadcast_to(window.real, self.taps.shape)
        self.is_missing = np.zeros(self.taps.shape[:-1], bool)
        self.divisors = window.declared if options.get("count_include_pad", True) else window.real.sum(-1)
        if options.get("skipna"):
            self.counted = self.counted & (self.taps == self.taps)
            self.divisors = self.counted.sum(-1)
            self.is_missing = self.divisors < options.get("min_count", 1)
        self.divisors = 1 if name == "sum_pool" else options.get("divisor_override") or self.divisors
        self.terms = np.where(self.counted, self.taps, np.zeros((), self.taps.dtype))

    def winners(self):
        """Each window's tap, or -1."""
        taps, largest = self.taps, self.name == "max_pool"
        worst = (taps.min() if largest else taps.max()) if taps.dtype.kind != "f" else -np.inf if largest else np.inf
        values = np.where(self.counted, taps, worst)
        best = values.max(-1) if largest else values.min(-1)
        first = ((values == best[..., None]) & self.counted).argmax(-1)
        last_nan = taps.shape[-1] - 1 - (values != values)[..., ::-1].argmax(-1)
        return np.where(self.is_missing | ~self.counted.any(-1), -1, np.where(best != best, last_nan, first))

    @np.errstate(all="ignore")
    def check(self, y, indices=None):
        result, roundings = self.window.result, self.taps.shape[-1] + 6
        if self.name == "lp_pool":
            accuracy.check_pool(self.name, self.padded.x, self.padded.options, y)
        elif self.name in ("max_pool", "min_pool"):
            self._check_extreme(y, indices)
        elif reference.is_float(self.dtype):
            terms = self.terms.astype(np.float64)
            exact, magnitude = (each.sum(-1) / self.divisors for each in (terms, abs(terms)))
            accuracy.assert_rounded(
                y, result(np.where(self.is_missing, np.nan, exact)), result(magnitude), roundings, self.dtype
            )
        else:
            accuracy.assert_exact(y, result(self._integers()), self.dtype)

    def _integers(self):
        sums, limits = self.terms.astype(object).sum(-1) + 0, np.iinfo(self.dtype)
        if self.name == "sum_pool":
            return ((sums - limits.min) % 2**limits.bits + limits.min).astype(self.dtype)
        means = np.frompyfunc(lambda total, by: round(Fraction(total, int(by) or 1)), 2, 1)(sums, self.divisors)
        return np.clip(means, limits.min, limits.max).astype(self.dtype)

    def _check_extreme(self, y, indices):
        winners, window = self.winners(), self.window
        values = np.take_along_axis(self.taps, winners[..., None], -1)[..., 0]
        is_nan = self.options.get("skipna") and values.dtype.kind == "f"
        values[winners < 0] = np.nan if is_nan else reference._identity(values.dtype, self.name == "max_pool")
        accuracy.assert_exact(y, window.result(values), self.dtype)
        if indices is not None:
            places = self.padded.indices.ravel()[window.table[np.arange(len(window.table)), winners]]
            accuracy.assert_exact(indices, window.result(np.where(winners < 0, -1, places)), np.int64)

    @np.errstate(all="ignore")
    def gradient(self, dy):
        if self.name == "lp_pool":
            return self.padded.folded(reference.pool_backward(self.name, self.padded.x, dy, **self.padded.options))
        dy = self.window.per_output(reference.widened(dy))
        if self.name in ("max_pool", "min_pool"):
            shares = np.where(np.arange(self.taps.shape[-1]) == self.winners()[..., None], dy, 0)
        else:
            shares = np.where(self.counted & ~self.is_missing[..., None], dy / np.asarray(self.divisors)[..., None], 0)
        return self.padded.folded(self.window.scatter(shares))


def random_call(rng, name, dtype, elements=3000):
    """A shape and options, with at least one of the new ones. Half of the windows have a stride and a dilation of 1."""
    shape, options = geometry.pool_case(rng, "avg_pool" if name == "sum_pool" else name, elements=elements)
    pick, rank, is_float = lambda *choices: geometry.pick(rng, choices), len(options["axes"]), dtype in geometry.FLOATS
    if name == "sum_pool":
        del options["count_include_pad"], options["divisor_override"]
    if rng.random() < 0.5:
        sizes = tuple(
            pick(size, size, geometry.between(rng, 1, (40, 14, 5)[rank - 1])) for size in options["kernel_size"]
        )
        padding = tuple(pick("same", "causal", (size, size + 2)) for size in sizes)
        options |= {"kernel_size": sizes, "stride": (1,) * rank, "dilation": (1,) * rank, "padding": padding}
    if name != "lp_pool" and rng.random() < 0.4:
        options |= {"skipna": True, "min_count": pick(1, 1, 0, 2, 5) if is_float else 0}
    if name in ("sum_pool", "avg_pool") and (rng.random() < 0.5 or (name, dtype) == ("avg_pool", "bool")):
        options["dtype"] = pick(*geometry.FLOATS) if is_float or rng.random() < 0.5 else pick(*geometry.INTEGERS)
        if options.get("skipna") and options["dtype"] in geometry.FLOATS:
            options["min_count"] = pick(0, 1, 3)
    if rng.random() < 0.6 or not options.keys() & set(NEW_OPTIONS):
        options["pad_mode"] = pick(*MODES)
        if options["pad_mode"] == "constant":
            options["pad_value"] = pick(0, 1, 0.3, np.nan, -np.inf) if is_float else pick(0, 1, 100)
    return shape, options
