import copy
import math
import operator
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_map_only

from slidewin._core import reuse
from slidewin._graph import verifier
from slidewin._graph.passes import bands, depth_first
from slidewin._graph.passes import order as passes
from slidewin._runtime.machine import host_target
from slidewin.torch._backend import entry, freezing, partition, region, saved
from slidewin.torch._backend.rules import name_of

TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""Of a result's largest magnitude."""


class Step(NamedTuple):
    """What one step of training gives."""

    results: list
    buffers: list
    gradients: list
    noises: list
    """For each gradient, how far rounding moves it. Some, as that of a bias before a norm, are nothing else."""


class Backend:
    """Compiles, compares with eager PyTorch, and remembers what ran where."""

    def __init__(self):
        self.left = []
        """The operators that were left to PyTorch, each with its reason."""
        self.networks = []
        self.calls = []
        """For each call of a region, whether our kernels ran it."""
        self.compares_strides = True

    @property
    def steps(self):
        return [step for network in self.networks for step in network.steps]

    def compile(self, model, freeze=False, **options):
        return torch.compile(model, backend="slidewin", options={"freeze": freeze}, **options)

    def check(self, model, *inputs, left=(), scale=1, **options):
        """`left` names the operators that PyTorch must run, or is None if they may be any."""
        compiled = self.compile(model, **options)
        self.compare(compiled, model, *inputs, scale=scale)
        assert left is None or {name for name, _ in self.left} == set(left), self.left
        self.assert_kernels_ran()
        return compiled

    def assert_kernels_ran(self):
        assert self.calls and all(self.calls), (self.calls, self.left)

    def compare(self, compiled, model, *inputs, scale=1):
        ours, theirs = (tree_map_only(torch.Tensor, _twin, inputs) for _ in range(2))
        with torch.no_grad():
            self.assert_same((compiled(*ours), ours), (model(*theirs), theirs), scale)

    def check_training(self, model, *inputs, left=(), scale=1, **options):
        """One step. The count of batches and the stores to buffers are always left to PyTorch."""
        twin, compiled = copy.deepcopy(model), self.compile(model, **options)
        self.compare_training(compiled, model, twin, *inputs, scale=scale)
        declined = {name for name, reason in self.left if name != "copy" and "int64" not in reason}
        assert left is None or declined == set(left), self.left
        self.assert_kernels_ran()
        return compiled

    def compare_training(self, compiled, model, twin, *inputs, scale=1):
        """Each gradient is judged on its own scale, unless it is lost in eager's rounding."""
        ours, theirs = self.step(compiled, model, inputs), self.step(twin, twin, inputs, repeats=(1.37, 0.61))
        self.assert_same(ours[:2], theirs[:2], scale)
        largest = max(map(_largest, theirs.gradients))
        for got, wanted, noise in zip(ours.gradients, theirs.gradients, theirs.noises, strict=True):
            share = scale * TOLERANCES[wanted.dtype]
            rounding = max(scale * 64 * noise, torch.finfo(wanted.dtype).eps * largest)
            tolerance = max(share * _largest(wanted), min(rounding, share * largest))
            torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance, equal_nan=True)

    @staticmethod
    def step(run, model, inputs, repeats=()):
        """The backward pass is linear. So when it is repeated with a multiple of its seeds, only rounding differs."""
        torch.manual_seed(1)
        inputs = [_twin(x).requires_grad_(x.is_floating_point()) for x in inputs]
        results = tree_flatten(run(*inputs))[0]
        module = model if isinstance(model, torch.nn.Module) else torch.nn.Module()
        leaves = [leaf for leaf in (*inputs, *module.parameters()) if leaf.requires_grad]
        ends = [result for result in results if result.requires_grad]
        seeds = [torch.randn(end.shape).to(end.dtype) for end in ends]

        def gradients_for(factor):
            scaled = [seed * factor for seed in seeds]
            found = torch.autograd.grad(ends, leaves, scaled, retain_graph=bool(repeats), materialize_grads=True)
            return [gradient.detach() / factor for gradient in found]

        gradients, *others = map(gradients_for, (1, *repeats))
        noises = [max([_largest(a - b) for b in bs], default=0) for a, *bs in zip(gradients, *others, strict=True)]
        return Step([each.detach() for each in results], list(module.buffers()), gradients, noises)

    def assert_same(self, actual, expected, scale=1):
        (actual, structure), (expected, expected_structure) = tree_flatten(actual), tree_flatten(expected)
        assert structure == expected_structure
        for got, wanted in zip(actual, expected, strict=True):
            if not isinstance(wanted, torch.Tensor):
                assert got == wanted
                continue
            assert _telling_strides(got) == _telling_strides(wanted) or not self.compares_strides
            tolerance = scale * TOLERANCES.get(wanted.dtype, 0) * _largest(wanted)
            torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance, equal_nan=True)


def _largest(tensor):
    """The largest finite magnitude."""
    finite = tensor[tensor.isfinite()].double()
    return float(finite.abs().max()) if len(finite) else 0


def _verified(transform):
    def verified(network):
        verifier.verify(network)
        result = transform(network)
        verifier.verify(result)
        verifier.verify_types(network, result)
        return result

    return verified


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
    """Results and temporaries start out as NaN, even the smallest region is ours, and each pass is verified."""
    watched = Backend()
    new_tensor, new_workspace, optimised = saved.new_tensor, reuse.new_workspace, region.optimised
    find = region.Region.find

    def partitioned(module):
        result = partition.partitioned(module)
        nodes = [node for node in result.graph.nodes if node.target is not operator.getitem]
        watched.left += [(name_of(node), why) for node in nodes if (why := node.meta.get(partition.REASON))]
        return result

    def watched_optimised(network):
        watched.networks.append(optimised(network))
        return watched.networks[-1]

    def watched_find(self, arguments):
        found = find(self, arguments)
        watched.calls.append(found is not None)
        return found

    def poisoned_workspace(size):
        workspace = new_workspace(size)
        workspace[2].fill(255)
        return workspace

    for module in entry, freezing:
        monkeypatch.setattr(module, "partitioned", partitioned)
    monkeypatch.setattr(region, "optimised", watched_optimised)
    monkeypatch.setattr(region.Region, "find", watched_find)
    monkeypatch.setattr(passes, "PASSES", tuple(map(_verified, passes.PASSES)))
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
    monkeypatch.setattr(depth_first, "TURN_SHARE", 256 / host_target().cache_budget)
    monkeypatch.setattr(depth_first, "_MOST_PARAMETER_SHARE", math.inf)
    monkeypatch.setattr(depth_first, "_MOST_SLOTS", math.inf)


@pytest.fixture
def small_bands(monkeypatch):
    """Even the smallest image runs in bands, whatever that costs."""
    monkeypatch.setattr(bands, "_SPILLED_SHARE", 0)
    monkeypatch.setattr(bands, "_MULTIPLY_ADDS_PER_BYTE", 1e9)
    monkeypatch.setattr(bands, "_LEAST_TURNS", 2)
