"""The rank filters, beside SciPy and beside sorted windows."""

import numpy as np
import pytest
import scipy.ndimage

import accuracy
import geometry
from fence import Fence
from filter_trials import windows_of
from geometry import between, pick
from ndimage.calls import MODES, disk
from slidewin import ndimage


@pytest.mark.parametrize("dtype", [*geometry.FLOATS, *geometry.INTEGERS, "bool"])
def test_any_type_and_footprint(dtype, any_statistics_plan):
    """A NaN reaches exactly the windows that hold it, and integers of 64 bits stay exact."""
    rng = geometry.generator("ranks", dtype, any_statistics_plan)
    rank, mode = between(rng, 1, 3), pick(rng, list(MODES))
    shape = [*[between(rng, 1, 12) for _ in range(rank - 1)], pick(rng, geometry.LANE_EDGES)]
    x = geometry.hard_values(rng, shape, dtype)
    footprint = rng.random([between(rng, 1, (40, 7, 4)[rank - 1]) for _ in shape]) < pick(rng, (0.6, 1))
    footprint.flat[0] = True
    wanted = between(rng, 0, footprint.sum() - 1)
    taps = windows_of(x.astype(float) if dtype in geometry.FLOATS else x, footprint.shape, MODES[mode])[..., footprint]
    expected = np.sort(taps)[..., wanted]
    if dtype in geometry.FLOATS:
        expected[np.isnan(taps).any(-1)] = np.nan
    x = Fence(at_end=True).array(geometry.arranged(rng, x, pick(rng, ("dense", "permuted", "stepped", "reversed"))))
    accuracy.assert_exact(ndimage.rank_filter(x, wanted, footprint=footprint, mode=mode), expected, x.dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize(
    ("shape", "footprint"),
    [
        ((301, 517), np.ones((3, 3))),
        ((130, 333, 3), np.ones((5, 5, 1))),
        ((301, 517), disk(3)),
        ((301, 517), disk(20)),
        ((301, 517), np.ones((151, 151))),
        ((40, 50, 90), np.ones((3, 3, 3))),
        ((40, 50, 90), np.ones((15, 15, 15))),
        ((200, 50, 90), np.ones((101, 1, 1))),
    ],
    ids=lambda each: "x".join(map(str, getattr(each, "shape", each))),
)
def test_arrays_of_many_tiles(shape, footprint, dtype):
    rng = geometry.generator(shape, dtype)
    x, footprint = geometry.values(rng, shape, dtype), footprint > 0
    x[:30, :100] = 200
    samples = tuple(rng.integers(-size // 8, size + size // 8, 400).clip(0, size - 1) for size in shape)
    expected = np.median(windows_of(x, footprint.shape)[samples][:, footprint], axis=1)
    accuracy.assert_exact(ndimage.median_filter(x, footprint=footprint)[samples], expected, x.dtype)


@pytest.mark.parametrize("cval", [2.5, 300, -7])
@pytest.mark.parametrize("output", ["uint8", "float32"])
@pytest.mark.parametrize("shape", [(9, 20), (30,)])
def test_a_constant_that_the_input_cannot_hold(shape, cval, output):
    x = geometry.values(geometry.generator(), shape, "uint8")
    options = {"size": 5, "origin": -2, "mode": "constant", "cval": cval, "output": output}
    accuracy.assert_exact(ndimage.median_filter(x, **options), scipy.ndimage.median_filter(x, **options))


@pytest.mark.parametrize("axes", [(2, 0, 1), (2, 0)])
def test_the_lowest_rank_takes_a_mode_for_each_axis(axes):
    x, count = geometry.values(geometry.generator(), (6, 7, 8), "uint8"), len(axes)
    options = {"size": (3, 5, 4)[:count], "mode": ["wrap", "nearest", "constant"][:count], "origin": (1, 0, -1)[:count]}
    accuracy.assert_exact(*[each.rank_filter(x, 0, axes=axes, **options) for each in (ndimage, scipy.ndimage)])


def test_a_window_past_the_limit_is_refused_at_once():
    with pytest.raises(ValueError, match="exceeds the limit"):
        ndimage.median_filter(np.ones((4, 4)), 10**6)
