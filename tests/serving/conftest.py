import pytest

from slidewin._core import reuse
from slidewin._graph import verifier
from slidewin.onnx import _region, _runner


class Watched:
    """This is what has run where."""

    def __init__(self):
        self.networks, self.in_numpy = [], []


@pytest.fixture
def watched(monkeypatch):
    """It lists the networks that are planned and the operators that calls run in NumPy."""
    seen, optimised, in_numpy = Watched(), _region.optimised, _runner.in_numpy

    def watched_optimised(network):
        seen.networks.append(optimised(network))
        return seen.networks[-1]

    def watched_in_numpy(node, *arguments):
        seen.in_numpy.append(node.operator)
        return in_numpy(node, *arguments)

    monkeypatch.setattr(_region, "optimised", watched_optimised)
    monkeypatch.setattr(_runner, "in_numpy", watched_in_numpy)
    return seen


@pytest.fixture
def kernels(watched, monkeypatch):
    """Even the smallest region is ours, its network is verified, and results and temporaries start out as NaN."""
    optimised, aligned_array, new_workspace = _region.optimised, _region.aligned_array, reuse.new_workspace

    def verified(network):
        verifier.verify(network)
        verifier.verify(result := optimised(network))
        return result

    def poisoned_array(*arguments):
        array = aligned_array(*arguments)
        array.base.fill(255)
        return array

    def poisoned_workspace(size):
        workspace = new_workspace(size)
        workspace[2].fill(255)
        return workspace

    monkeypatch.setattr(_region, "LEAST_ELEMENTS", 0)
    monkeypatch.setattr(_region, "optimised", verified)
    monkeypatch.setattr(_region, "aligned_array", poisoned_array)
    monkeypatch.setattr(reuse, "new_workspace", poisoned_workspace)
    monkeypatch.setattr(reuse, "KEPT_WORKSPACE", -1)
    reuse.release_memory()
    return watched
