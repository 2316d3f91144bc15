"""Seeded random calls of the filters, and what they should give."""

import numpy as np
import scipy.ndimage

import geometry
from geometry import between, pick
from slidewin import ndimage

MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}
"""With their names in `numpy.pad`."""
DTYPES = ("uint8", "uint8", "float32", "float32", "float64", "bool", *geometry.INTEGERS)

FILTERS = sorted(set(ndimage._OWN) - {"generate_binary_structure"})
RANKS = {"median_filter": None, "percentile_filter": "percentile", "rank_filter": "rank"}
"""With the argument that says which."""
CONTRASTS = "white_tophat", "black_tophat", "morphological_gradient", "morphological_laplace"
DERIVATIVES = "sobel", "prewitt", "laplace", "gaussian_laplace", "gaussian_gradient_magnitude"


def disk(radius):
    return np.hypot(*np.ogrid[-radius : radius + 1, -radius : radius + 1]) <= radius


def random_dtype(rng, name):
    """Terms of bools cannot be subtracted, and SciPy rounds wrapped terms of 64 bits to float64."""
    if name in CONTRASTS + DERIVATIVES:
        return pick(rng, ("float32", "float64") if "gaussian" in name else ("uint8", "int16", "int32", "float32"))
    return pick(rng, DTYPES)


def random_input(rng, dtype, layouts=("dense", "dense", *geometry.LAYOUTS)):
    """Integers stay below 2^31, where SciPy is exact. Flat ones put every weighted sum on the edge of an integer."""
    rank = pick(rng, (1, 2, 2, 2, 3, 3, 4))
    longest = (2000, 140, 30, 9)[rank - 1]
    shape = [pick(rng, (between(rng, 1, 5), between(rng, 1, longest), longest)) for _ in range(rank)]
    if rank <= 2 and rng.random() < 0.4:
        shape[-1] = pick(rng, geometry.LANE_EDGES) * pick(rng, (1, 4))
    x = geometry.values(rng, shape, dtype)
    if dtype in ("int64", "uint64"):
        x >>= 33
    if rng.random() < 0.2:
        x[rng.random(shape) < 0.98] = x.flat[0]
    return geometry.arranged(rng, x, pick(rng, layouts))


def random_options(rng, name, x):
    if name.startswith("binary"):
        return _binary_options(rng, x)
    if name in DERIVATIVES:
        return _derivative_options(rng, name, x)
    if name in CONTRASTS:
        return {key: value for key, value in _options(rng, "grey_opening", x).items() if key != "output"}
    if name not in RANKS:
        return _options(rng, name, x)
    options = _binary_options(rng, x)
    footprint = options["structure"]
    options = {"footprint": footprint, "origin": options["origin"], "axes": options["axes"]}
    options |= {"mode": pick(rng, list(MODES)), "cval": pick(rng, (0, 1))}
    if x.ndim == 1 or footprint.all():  # on a series, SciPy ignores the footprint's holes
        options["size"] = options.pop("footprint").shape
    wanted = rng.uniform(-100, 100) if name == "percentile_filter" else between(rng, -1, footprint.sum() - 1)
    return options | ({RANKS[name]: wanted} if RANKS[name] else {})


def _binary_options(rng, x):
    dims = sorted(rng.permutation(x.ndim)[: pick(rng, (x.ndim, between(rng, 1, x.ndim)))].tolist())
    shape = [between(rng, 1, min((30, 7, 4, 3)[len(dims) - 1], x.shape[dim])) for dim in dims]
    structure = rng.random(shape) < pick(rng, (0.5, 0.9, 1))
    structure.flat[0] = True
    options = {"structure": structure, "axes": tuple(dims), "border_value": pick(rng, (0, 1)), "brute_force": True}
    options |= {"origin": [between(rng, -(size // 2), (size - 1) // 2) for size in shape]}
    return options | {"iterations": pick(rng, (1, 1, 2, 5)), "mask": pick(rng, (None, rng.random(x.shape) < 0.7))}


def _derivative_options(rng, name, x):
    modes = [pick(rng, list(MODES)) for _ in x.shape]
    options = {"mode": pick(rng, (modes, modes[0])), "cval": pick(rng, (0.0, 3))}
    if "gaussian" in name:
        return options | {"sigma": [pick(rng, (0.5, 1, 2.3)) for _ in x.shape]}
    options["output"] = pick(rng, (None, "float32", "float64"))
    return options if name == "laplace" else options | {"axis": between(rng, -x.ndim, x.ndim - 1)}


def _options(rng, name, x):
    options = {"mode": pick(rng, list(MODES)), "cval": pick(rng, (0.0, 0.0, 3, 2.5))}
    if x.dtype.kind == "b" and name in ("grey_opening", "grey_closing"):  # SciPy's bools between the two can be 2
        options["cval"] = min(options["cval"], 1)
    if rng.random() < 0.15 or (x.dtype.kind == "b" and "imum" not in name):  # SciPy's bools can be any byte
        options["output"] = pick(rng, ("float32", "float64", "int32", "uint8"))

    def size():
        return pick(rng, (between(rng, 1, 8), between(rng, 1, 40), between(rng, 1, 300 if x.ndim < 3 else 3)))

    def origin(size):
        return between(rng, -(size // 2), (size - 1) // 2)

    def weights(shape):
        return rng.integers(-3, 4, shape) if rng.random() < 0.5 else rng.random(shape) / np.prod(shape)

    if name.endswith("1d"):
        taps, options["axis"] = size(), between(rng, -x.ndim, x.ndim - 1)
        if "gaussian" in name:
            return options | {"sigma": rng.uniform(0.3, 9), "order": pick(rng, (0, 0, 1, 2, 3))}
        if "filter" in name:
            return options | {"size": taps, "origin": origin(taps)}
        line = weights(taps)
        return options | {"weights": line + pick(rng, (0, 1, -1)) * line[::-1], "origin": origin(taps)}

    dims = rng.permutation(x.ndim)[: between(rng, 1, x.ndim)].tolist() if rng.random() < 0.5 else range(x.ndim)
    if name in ("gaussian_filter", "uniform_filter") or (name not in ("correlate", "convolve") and rng.random() < 0.4):
        options["axes"] = tuple(dims)
        if rng.random() < 0.3:
            options["mode"] = [pick(rng, list(MODES)) for _ in dims]
        if name == "gaussian_filter":
            return options | {"sigma": [pick(rng, (0, 0.5, 1, 2.3, 7)) for _ in dims], "order": pick(rng, (0, 0, 1, 2))}
        sizes = [size() for _ in dims]
        return options | {"size": sizes, "origin": list(map(origin, sizes))}

    # Where such a window passes the far end of a reflection, SciPy reads outside the array.
    shape = [between(rng, 1, min((30, 12, 5, 3)[len(dims) - 1], 2 * x.shape[dim])) for dim in sorted(dims)]
    options |= {"axes": tuple(sorted(dims)), "origin": list(map(origin, shape))}
    if name in ("correlate", "convolve"):
        return options | {"weights": weights(shape)}
    options["footprint"] = rng.random(shape) < pick(rng, (0.5, 0.9))
    options["footprint"].flat[0] = True
    if "grey" in name and x.dtype.name not in ("bool", "uint64") and rng.random() < 0.5:
        options["structure"] = rng.integers(0, 5, shape) * pick(rng, (1, 1.1))
    return options


def assert_as_scipy(name, x, options, y):
    """Integers are exact. Floats may be off by some roundings of the largest value met.

    In a linear filter those are float64's roundings, and then a float32 result may be the neighbour of SciPy's.
    """
    expected = getattr(scipy.ndimage, name)(x.copy(), **options)  # SciPy misreads some broadcast arrays
    assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
    if y.dtype.kind != "f":
        np.testing.assert_array_equal(y, expected.view("u1") > 0 if y.dtype.kind == "b" else expected)
        return
    is_linear = "imum" not in name and "grey" not in name and name not in (*RANKS, *CONTRASTS, *DERIVATIVES)
    epsilon = 2.0**-52 if is_linear else max(np.finfo(each.dtype).eps for each in (x, y) if each.dtype.kind == "f")
    last_place = 2.0**-23 if is_linear and y.dtype == np.float32 else 0
    largest = max(abs(x.astype(float)).max(), abs(expected).max(), 3) * abs(np.asarray(options.get("weights", 1))).sum()
    roundings = (64 if epsilon < 1e-9 else 16) * epsilon * max(largest, 1)
    np.testing.assert_allclose(y, expected, rtol=last_place, atol=roundings)
