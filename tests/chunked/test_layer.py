"""A call makes no task, and Dask can do with its layer all that it does with one of its own."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
from dask.graph_manipulation import bind, clone

import geometry
import slidewin
from slidewin import ndimage
from slidewin._arrays.chunked import graphs

ONES = np.ones(64)
CALLS = {
    "pool": lambda x: slidewin.avg_pool(x, 3, 2, 1),
    "indices": lambda x: slidewin.max_pool(x, 3, 2, 1, return_indices=True)[1],
    "wrap": lambda x: slidewin.sum_pool(x, 21, 1, 10, pad_mode="wrap", skipna=True),
    "adaptive": lambda x: slidewin.adaptive_max_pool(x, (2,), return_indices=True)[0],
    "unpool": lambda x: slidewin.max_unpool(x, da.zeros(x.shape, chunks=5, dtype=int), (9,)),
    "conv": lambda x: slidewin.conv(x, np.ones((64, 2, 3, 3)), ONES, groups=32),
    "conv_transpose": lambda x: slidewin.conv_transpose(x, np.ones((64, 1, 3, 3)), stride=2, groups=64),
    "batch_norm": lambda x: slidewin.batch_norm(x, ONES, ONES),
    "channel_shuffle": lambda x: slidewin.channel_shuffle(x, 4),
    "pixel_shuffle": lambda x: slidewin.pixel_shuffle(x, 2),
    "gaussian": lambda x: ndimage.gaussian_filter(x, 1),
    "opening": lambda x: ndimage.grey_opening(x, 3),
}


@pytest.fixture(autouse=True)
def _in_this_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.fixture
def made(monkeypatch):
    """This list gains the key of each task that slidewin makes."""
    keys, make = [], graphs.Task
    monkeypatch.setattr(graphs, "Task", lambda key, *arguments: keys.append(key) or make(key, *arguments))
    return keys


def chain(x):
    values, indices = slidewin.max_pool(ndimage.maximum_filter(x, 7, mode="wrap"), 3, 2, 1, return_indices=True)
    return slidewin.batch_norm(values, np.arange(6.0), ONES[:6]) + indices


@pytest.fixture
def case():
    """These are a lazy input, and the result of `chain` in memory."""
    x = geometry.values(geometry.generator(), (2, 6, 9, 8), "float64")
    return da.from_array(x, (1, (2, 4), (4, 0, 2, 3), 5)), chain(x)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_makes_no_task(name, made):
    x = da.ones((40, 64, 40, 4), chunks=(4, 4, (3, 7) * 4, 4))
    y = pickle.loads(pickle.dumps(CALLS[name](x)))
    assert len(y.dask) >= y.npartitions
    assert not made
    assert all(len(layer) == 1 for layer in y.dask.layers.values() if layer.is_materialized())


def test_a_slice_makes_only_its_own_tasks(made):
    x = da.ones((4096,) * 3, chunks=4)
    y = ndimage.maximum_filter(ndimage.minimum_filter(x, 3), 3)
    assert y[40:44, 40:44, 40:44].compute().min() == 1
    cuts_and_join = 27 + 1
    assert len(made) == (1 + 27) * cuts_and_join


def test_a_layer_counts_the_tasks_that_it_has(case):
    graph = chain(case[0]).dask
    assert len(graph) == len(graph.to_dict())
    graph.validate()


@pytest.mark.parametrize(
    "through",
    [
        lambda y: y.persist(),
        lambda y: dask.optimize(y)[0],
        lambda y: y.compute(optimize_graph=False),
        lambda y: y.compute(scheduler="threads"),
        pytest.param(lambda y: y.compute(scheduler="processes", num_workers=1), marks=pytest.mark.slow),
        lambda y: y[:, [5, 4, 3, 2, 1, 0]][:, ::-1],
        lambda y: da.concatenate([y.blocks[0], y.blocks[1]]),
        clone,
    ],
    ids=["persist", "optimize", "unoptimised", "threads", "processes", "indexing", "blocks", "clone"],
)
def test_a_chain_keeps_its_values(case, through):
    x, expected = case
    np.testing.assert_allclose(through(chain(x)), expected)


def test_a_clone_shares_no_task_and_can_wait():
    x, events = da.arange(8.0, chunks=4), []
    y = slidewin.max_pool(x, 3, 1)
    assert set(clone(y, omit=x).dask) & set(y.dask) == set(x.dask)
    assert bind(y, dask.delayed(events.append)("first"), omit=x).compute().tolist() == [2, 3, 4, 5, 6, 7]
    assert events == ["first"]


def test_annotations_survive_culling():
    x = da.ones(8, chunks=4)
    with dask.annotate(retries=2):
        y = slidewin.max_pool(x, 3, 1)
    layers = y.dask.cull({(y.name, 1)}).layers.values()
    assert [layer.annotations for layer in layers if (y.name, 1) in layer] == [{"retries": 2}]


def test_unpooling_indices_of_other_chunks():
    values, indices = slidewin.max_pool(
        geometry.values(geometry.generator(), (4, 3, 6), "float32"), 2, axes=(2,), return_indices=True
    )
    found = slidewin.max_unpool(da.from_array(values, ((3, 0, 1), 1, -1)), da.from_array(indices, 2), (6,))
    np.testing.assert_array_equal(found, slidewin.max_unpool(values, indices, (6,)))
