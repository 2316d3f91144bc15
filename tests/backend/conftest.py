import copy
import math
import operator

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_map_only

from slidewin._core import reuse
from slidewin._network import depth_first
from slidewin.torch._backend import entry, freezing, partition, region, saved
from slidewin.torch._backend.rules import name_of

TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""Of a result's largest magnitude."""


class Backend:
    """Compiles, compares with eager PyTorch, and remembers what ran where."""

    def __init__(self):
        self.left = []
        """The operators that were left to PyTorch, each with its reason."""
        self.networks = []

    @property
    def steps(self):
        return [step for network in self.networks for step in network.steps]

    def compile(self, model, freeze=False, **options):
        return torch.compile(model, backend="slidewin", options={"freeze": freeze}, **options)

    def check(self, model, *inputs, left=(), scale=1, **options):
        """`left` names the operators that PyTorch must run, or is None if they may be any."""
        compiled = self.compile(model, **options)
        self.compare(compiled, model, *inputs, scale=scale)
        assert left is None or ({name for name, _ in self.left} == set(left) and self.networks), self.left
        return compiled

    def compare(self, compiled, model, *inputs, scale=1):
        ours, theirs = (tree_map_only(torch.Tensor, _twin, inputs) for _ in range(2))
        with torch.no_grad():
            self.assert_same((compiled(*ours), ours), (model(*theirs), theirs), scale)

    def check_training(self, model, *inputs, left=(), scale=1, **options):
        """One step. The count of batches and the stores to buffers are always left to PyTorch."""
        twin, compiled = copy.deepcopy(model), self.compile(model, **options)
        self.assert_same(self.step(compiled, model, inputs), self.step(twin, twin, inputs), scale)
        declined = {name for name, reason in self.left if name != "copy" and "int64" not in reason}
        assert left is None or (declined == set(left) and self.networks), self.left
        return compiled

    @staticmethod
    def step(run, model, inputs):
        """The results, the buffers, and all gradients as one vector, since some are nothing but rounding."""
        torch.manual_seed(1)
        inputs = [_twin(x).requires_grad_(x.is_floating_point()) for x in inputs]
        results = tree_flatten(run(*inputs))[0]
        module = model if isinstance(model, torch.nn.Module) else torch.nn.Module()
        leaves = [leaf for leaf in (*inputs, *module.parameters()) if leaf.requires_grad]
        ends = [result for result in results if result.requires_grad]
        seeds = [torch.randn(end.shape).to(end.dtype) for end in ends]
        gradients = torch.autograd.grad(ends, leaves, seeds, materialize_grads=True)
        return [each.detach() for each in results], list(module.buffers()), torch.cat([g.flatten() for g in gradients])

    @staticmethod
    def assert_same(actual, expected, scale=1):
        (actual, structure), (expected, expected_structure) = tree_flatten(actual), tree_flatten(expected)
        assert structure == expected_structure
        for got, wanted in zip(actual, expected, strict=True):
            if not isinstance(wanted, torch.Tensor):
                assert got == wanted
                continue
            assert _telling_strides(got) == _telling_strides(wanted)
            finite = wanted[wanted.isfinite()].double()
            tolerance = scale * TOLERANCES.get(wanted.dtype, 0) * (float(finite.abs().max()) if len(finite) else 0)
            torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance, equal_nan=True)


def _telling_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def _twin(tensor):
    """With the same strides, gaps and all."""
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _poisoned(tensor):
    tensor.untyped_storage().fill_(255)
    return tensor


@pytest.fixture
def backend(monkeypatch):
    """Results and temporaries start out as NaN, and even the smallest region is ours."""
    watched = Backend()
    new_tensor, new_workspace, optimised = saved.new_tensor, reuse.new_workspace, region.optimised

    def partitioned(module):
        result = partition.partitioned(module)
        nodes = [node for node in result.graph.nodes if node.target is not operator.getitem]
        watched.left += [(name_of(node), why) for node in nodes if (why := node.meta.get(partition.REASON))]
        return result

    def watched_optimised(network):
        watched.networks.append(optimised(network))
        return watched.networks[-1]

    def poisoned_workspace(size):
        workspace = new_workspace(size)
        workspace[2].fill(255)
        return workspace

    for module in entry, freezing:
        monkeypatch.setattr(module, "partitioned", partitioned)
    monkeypatch.setattr(region, "optimised", watched_optimised)
    monkeypatch.setattr(saved, "new_tensor", lambda blueprint: _poisoned(new_tensor(blueprint)))
    monkeypatch.setattr(reuse, "new_workspace", poisoned_workspace)
    monkeypatch.setattr(reuse, "KEPT_WORKSPACE", -1)
    monkeypatch.setattr(partition, "LEAST_ELEMENTS", 0)
    reuse.release_memory()
    torch.compiler.reset()
    torch.manual_seed(0)
    return watched


@pytest.fixture
def small_turns(monkeypatch):
    """Even the smallest batch runs depth-first."""
    monkeypatch.setattr(depth_first, "TURN_BYTES", 256)
    monkeypatch.setattr(depth_first, "_MOST_PARAMETER_SHARE", math.inf)
    monkeypatch.setattr(depth_first, "_MOST_SLOTS", math.inf)
