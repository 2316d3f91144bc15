"""From Dynamo's graph to what a call runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from slidewin._core.locks import fork_safe_lock
from slidewin.torch._backend.attention_rules import keep_batches_whole
from slidewin.torch._backend.decompositions import DECOMPOSITIONS
from slidewin.torch._backend.formats import correct_formats, keep_instance_norms_whole
from slidewin.torch._backend.freezing import Arguments, FrozenGraph, frozen_places
from slidewin.torch._backend.interpolation import keep_interpolation_whole
from slidewin.torch._backend.layer_rules import keep_plain_sums
from slidewin.torch._backend.partition import partitioned
from slidewin.torch._backend.patches import patch_pytorch
from slidewin.torch._backend.timeline import run_graph
from slidewin.torch._backend.training import forward_and_backward


class Options(NamedTuple):
    freeze: bool = False
    winograd: bool = True
    """Whether 3x3 convolutions may use that method."""


_lock = fork_safe_lock()

patch_pytorch()


def compile_graph(
    module: GraphModule, examples: Sequence[object], options: Mapping[str, object] | None = None, mode: str = "default"
) -> Callable[..., object]:
    chosen = _checked_options(options or {}, mode)
    for part in module.modules():  # a checkpoint, for one, has a graph of its own
        if isinstance(part, GraphModule):
            keep_interpolation_whole(part)
            keep_instance_norms_whole(part)
            correct_formats(part)
            part.recompile()
    compiler = aot_autograd(
        inference_compiler=partial(_Graph, options=chosen),
        fw_compiler=partial(_forward_graph, options=chosen._replace(freeze=False)),
        bw_compiler=partial(_Graph, options=chosen._replace(freeze=False)),
        partition_fn=forward_and_backward,
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )
    compiled = compiler(module, examples)
    may_train = torch.is_grad_enabled() and any([getattr(each, "requires_grad", False) for each in examples])
    return partial(_without_second_derivatives, compiled) if may_train else compiled


def _checked_options(options: Mapping[str, object], mode: str) -> Options:
    if mode != "default":
        raise ValueError(f"mode={mode!r} is not one of slidewin's, which has only the default")
    if unknown := [name for name in options if name not in Options._fields]:
        raise ValueError(f"options has {unknown}, but slidewin's only options are 'freeze' and 'winograd'")
    flags = {}
    for name, value in options.items():
        if not isinstance(value, bool):
            raise TypeError(f"the option {name}={value!r} must be True or False")
        flags[name] = value
    return Options(**flags)


class _Graph:
    """It is functional, but for its last operators, which store the new values of inputs that the model changes."""

    def __init__(self, module: GraphModule, examples: Sequence[object], options: Options) -> None:
        self._boxed_call = True  # it takes a list. Dynamo's wrappers copy only an instance's attributes
        keep_batches_whole(module.graph)
        module.graph.eliminate_dead_code()
        if not options.winograd:
            keep_plain_sums(module.graph)
        self._module, self._places = module, frozen_places(module) if options.freeze else None
        self._run: Callable[[Arguments], object] | None = None

    def __call__(self, arguments: Arguments) -> object:
        return (self._run or self._prepare(arguments))(arguments)

    def _prepare(self, arguments: Arguments) -> Callable[[Arguments], object]:
        """It waits for the first call, since only real arguments tell parameters from buffers."""
        with _lock:
            if self._run is None and self._places is not None:
                self._run = FrozenGraph(self._module, self._places, arguments)
            elif self._run is None:
                self._run = partial(run_graph, partitioned(self._module))
            return self._run


def _forward_graph(module: GraphModule, examples: Sequence[object], options: Options) -> _Graph:
    """AOTAutograd need not refuse `retain_graph`: with it, our backward pass overwrites nothing that is saved."""
    facts = torch._guards.TracingContext.get().fw_metadata
    if facts is not None and facts.bw_donated_idxs:
        facts.bw_donated_idxs.clear()
    return _Graph(module, examples, options)


def _without_second_derivatives(compiled: Callable[..., object], *arguments: object) -> object:
    """AOTAutograd's own error is skipped by a second derivative that asks for certain inputs, which then get zero."""
    inputs = [each for each in arguments if isinstance(each, Tensor) and type(each) is not torch.nn.Parameter]
    histories = [each.grad_fn for each in inputs]
    earlier = {_history_of(each) for each in inputs}
    results = compiled(*arguments)
    new = {_history_of(each) for each in tree_leaves(results) if isinstance(each, Tensor)} - earlier
    nodes = {node for node in new if isinstance(node, BackwardCFunction)}
    of_written_inputs = {each.grad_fn for each, old in zip(inputs, histories, strict=True) if each.grad_fn is not old}
    for node in filter(None, nodes | of_written_inputs):
        node.register_prehook(_refuse_create_graph)
    return results


def _history_of(tensor: Tensor) -> Node | None:
    """Returns the node of autograd's graph that made the tensor, or the one that it is a view of."""
    return (tensor if tensor._base is None else tensor._base).grad_fn


def _refuse_create_graph(gradients: object) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "torch.compile cannot differentiate a backward pass, as create_graph=True asks: "
            "call the model without torch.compile for that"
        )
