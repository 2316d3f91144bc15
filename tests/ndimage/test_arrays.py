"""The layout of a filter's result, masked arrays, and the bytes of bools."""

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage

import accuracy
import geometry
from ndimage.calls import FILTERS, RANKS
from slidewin import ndimage

CROSS = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]])
CALLS = [
    ("gaussian_filter", {"sigma": 1}),
    ("gaussian_filter", {"sigma": 0}),
    ("uniform_filter1d", {"size": 9, "axis": 0}),
    ("correlate", {"weights": CROSS, "axes": (0, 1)}),
    ("correlate", {"weights": 0 * CROSS, "axes": (0, 1)}),
    ("grey_opening", {"size": 3}),
    ("median_filter", {"size": 3}),
    ("white_tophat", {"size": 3}),
]


@pytest.mark.parametrize(
    ("shape", "order"), [((33, 70, 3), (2, 1, 0)), ((17, 9, 65), (2, 1, 0)), ((17, 9, 65), (1, 0, 2))]
)
def test_the_result_is_in_c_order(shape, order, any_plan):
    dense = geometry.values(geometry.generator(shape), shape, "uint8")
    x = np.ascontiguousarray(dense.transpose(order)).transpose(np.argsort(order))
    for name, options in CALLS:
        function, expected = getattr(ndimage, name), getattr(scipy.ndimage, name)(x, **options)
        y, out = function(x, **options), np.full_like(x, 77)
        assert y.flags.c_contiguous
        assert function(x, output=out, **options) is out
        assert out.strides == x.strides
        accuracy.assert_exact(y, expected, x.dtype)
        accuracy.assert_exact(out, expected)


@pytest.mark.parametrize("chunks", [-1, 20])
def test_a_lazy_result_has_chunks_in_c_order(chunks):
    x = geometry.values(geometry.generator(), (30, 40), "uint8")
    lazy = da.from_array(x, chunks).map_blocks(np.asfortranarray)
    for name, options in CALLS:
        y = getattr(ndimage, name)(lazy, **options)
        assert y.to_delayed()[0, 0].compute(scheduler="synchronous").flags.c_contiguous
        accuracy.assert_exact(y.compute(scheduler="synchronous"), getattr(scipy.ndimage, name)(x, **options))


def arguments_of(name):
    """Each array that the function takes, with a value for it, and its other arguments."""
    arrays, others = {"input": np.arange(20.0).reshape(4, 5), "output": np.zeros((4, 5))}, {}
    if "gaussian" in name:
        others["sigma"] = 1
    elif name in ("sobel", "prewitt", "laplace"):
        pass
    elif name.startswith("binary"):
        arrays |= {"structure": CROSS, "mask": np.arange(20).reshape(4, 5) % 3}
    elif RANKS.get(name):
        arrays["footprint"], others[RANKS[name]] = CROSS, 3
    elif name.startswith("co"):
        arrays["weights"] = CROSS[1] if name.endswith("1d") else CROSS
    elif "uniform" in name or name.endswith("1d"):
        others["size"] = 3
    else:
        arrays |= {"footprint": CROSS, "structure": CROSS} if "grey" in name else {"footprint": CROSS}
    return arrays, others


@pytest.mark.parametrize("name", FILTERS)
def test_masked_elements_are_refused(name):
    (arrays, others), function = arguments_of(name), getattr(ndimage, name)
    for argument, array in arrays.items():
        masked = np.ma.array(array, mask=np.arange(array.size) == 1)
        ignores_lists = argument == "output" and name.startswith(("binary", "morphological"))  # as SciPy does
        for given in [masked] if ignores_lists else [masked, list(masked)]:
            with pytest.raises(TypeError, match=rf"^{argument} has masked elements.*{argument}\.filled\("):
                function(**arrays | others | {argument: given})
    assert not arrays["output"].any()
    if not name.startswith("binary"):
        with pytest.raises(TypeError, match=r"^cval has masked elements"):
            function(**arrays | others, cval=np.ma.masked)


@pytest.mark.parametrize("mask", [np.ma.nomask, False], ids=["no mask", "all false"])
@pytest.mark.parametrize("name", FILTERS)
def test_a_masked_array_with_nothing_masked_is_its_data(name, mask):
    arrays, others = arguments_of(name)
    masked = {argument: np.ma.array(array, mask=mask, copy=True) for argument, array in arrays.items()}
    getattr(ndimage, name)(**masked | others)
    np.testing.assert_allclose(masked["output"].data, getattr(scipy.ndimage, name)(**arrays | others), rtol=1e-14)


def test_an_object_that_is_read_as_a_masked_array_is_refused():
    class Variable:
        def __array__(self, dtype=None, copy=None):
            return np.ma.masked_equal([1.0, -999.0, 3.0], -999)

    with pytest.raises(TypeError, match="input has masked elements"):
        ndimage.uniform_filter(Variable())


@pytest.mark.parametrize(("name", "options"), CALLS)
def test_a_lazy_masked_array_is_refused_at_the_call(name, options):
    with pytest.raises(TypeError, match=r"dask\.array\.ma\.filled\(input"):
        getattr(ndimage, name)(da.ma.masked_less(da.ones((4, 5)), 0), **options)


@pytest.mark.parametrize("name", ["uniform_filter", "gaussian_filter"])
def test_any_true_byte_counts_as_one(name):
    stored, function = np.tile(np.uint8([0, 255, 0, 0, 1, 128, 0]), 10), getattr(ndimage, name)
    expected = getattr(scipy.ndimage, name)(stored > 0, 3, output=np.float64)
    np.testing.assert_allclose(function(stored.view(bool), 3, output=np.float32), expected, rtol=2**-23)
