"""Two worker processes on loopback."""

import threading

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

import accuracy
import geometry
import reference
import slidewin
import trials

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=tmp_path_factory.mktemp("dask"),
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


def test_results_equal_those_in_memory(client):
    rng = geometry.generator("cluster")
    x, weight = geometry.values(rng, (3, 21, 34, 45), "float32"), geometry.values(rng, (6, 1, 3, 3, 3), "float32")
    lazy = da.from_array(x, (2, 8, 15, 16))
    window = {"kernel_size": (3, 3, 3), "stride": 2, "padding": 1, "ceil_mode": True}
    results = [
        *slidewin.max_pool(lazy, **window, return_indices=True),
        slidewin.avg_pool(lazy, **window),
        slidewin.depthwise_conv(lazy, weight, padding="same"),
    ]
    largest, indices, means, correlated = client.compute(results, sync=True)
    accuracy.check_pool("max_pool", x, window, largest, indices)
    accuracy.check_pool("avg_pool", x, window, means)
    accuracy.check_conv(x, weight, None, {"padding": "same"}, correlated)


@pytest.mark.parametrize("options", [{}, {"training": True}, {"num_groups": 4}], ids=str)
def test_norms_equal_those_in_memory(client, options):
    given = ("weight", "bias") if options else geometry.NORM_PARAMETERS
    operands = trials.norm_operands(geometry.generator("cluster"), (3, 8, 5), options, "float32", given)
    lazy = {**operands, "x": da.from_array(operands["x"], (3, 2, 5)), "bias": da.from_array(operands["bias"], 3)}
    y = client.compute(trials.norm_function(options)(**lazy, **options), sync=True)
    accuracy.check_norm(operands, options, y)


@pytest.mark.parametrize("name", ["channel_shuffle", "pixel_shuffle", "pixel_unshuffle"])
def test_shuffles_of_a_dtype_that_is_new_to_the_workers(client, name):
    x = np.arange(2 * 12 * 4 * 6).reshape(2, 12, 4, 6).astype("S3")
    y = client.compute(getattr(slidewin, name)(da.from_array(x, (1, 5, 3, 6)), 2), sync=True)
    np.testing.assert_array_equal(y, reference.shuffle(name, x, 2))


def test_a_chain_from_persisted_chunks(client):
    x = geometry.values(geometry.generator("cluster"), (20, 30), "float32")
    first = client.persist(slidewin.max_pool(client.persist(da.from_array(x, (7, 4))), 3, 1, 1, pad_mode="wrap"))
    found = client.compute(slidewin.min_pool(first, 9, 2)[1:4, 5:], sync=True)
    expected = slidewin.min_pool(slidewin.max_pool(x, 3, 1, 1, pad_mode="wrap"), 9, 2)[1:4, 5:]
    np.testing.assert_array_equal(found, expected)


def test_workers_start_no_threads_of_ours(client):
    def our_threads():
        return sum(thread.name.startswith("slidewin") for thread in threading.enumerate())

    def pool_one_chunk():
        slidewin.max_pool(np.ones((2048, 2048)), 3, 1)

    client.run(slidewin.set_num_threads, 4)
    lazy = slidewin.max_pool(da.ones((4096, 4096), chunks=2048), 3, 1)
    assert client.compute(lazy.min(), sync=True) == 1
    assert set(client.run(our_threads).values()) == {0}
    client.run(pool_one_chunk)  # the same work outside a Dask array does start some
    assert min(client.run(our_threads).values()) > 0
