"""From Dynamo's graph to what a call runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as autograd_config
from torch.fx import GraphModule

from slidewin.torch._backend.decompositions import DECOMPOSITIONS
from slidewin.torch._backend.formats import correct_formats, keep_instance_norms_whole
from slidewin.torch._backend.freezing import Arguments, FrozenGraph, frozen_places
from slidewin.torch._backend.guards import drop_convolution_guards
from slidewin.torch._backend.interpolation import keep_interpolation_whole
from slidewin.torch._backend.partition import partitioned
from slidewin.torch._backend.timeline import TIMELINE
from slidewin.torch._backend.training import forward_and_backward


def compile_graph(
    module: GraphModule, examples: Sequence[object], options: Mapping[str, object] | None = None, mode: str = "default"
) -> Callable[..., object]:
    freeze = _wants_freezing(options or {}, mode)
    keep_interpolation_whole(module)
    keep_instance_norms_whole(module)
    correct_formats(module)
    module.recompile()
    compiler = aot_autograd(
        inference_compiler=partial(_Graph, freeze=freeze),
        fw_compiler=_Graph,
        bw_compiler=_BackwardGraph,
        partition_fn=forward_and_backward,
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )
    with autograd_config.patch(donated_buffer=False):  # we overwrite nothing that is saved, so `retain_graph` works
        compiled = compiler(module, examples)
    drop_convolution_guards(module)
    return compiled


def _wants_freezing(options: Mapping[str, object], mode: str) -> bool:
    if mode != "default":
        raise ValueError(f"mode={mode!r} is not one of slidewin's, which has only the default")
    if unknown := [name for name in options if name != "freeze"]:
        raise ValueError(f"options has {unknown}, but slidewin's only option is 'freeze'")
    freeze = options.get("freeze", False)
    if not isinstance(freeze, bool):
        raise TypeError(f"the option freeze={freeze!r} must be True or False")
    return freeze


class _Graph:
    """It is functional, but for its last operators, which store the new values of inputs that the model changes."""

    def __init__(self, module: GraphModule, examples: Sequence[object], freeze: bool = False) -> None:
        self._boxed_call = True  # it takes a list. Dynamo's wrappers copy only an instance's attributes
        module.graph.eliminate_dead_code()
        self._module, self._places = module, frozen_places(module) if freeze else None
        self._select: Callable[[Arguments], tuple[GraphModule, Arguments]] = self._select_first

    def _select_first(self, arguments: Arguments) -> tuple[GraphModule, Arguments]:
        """Only real arguments tell parameters from buffers."""
        if self._places is None:
            whole = partitioned(self._module)
            self._select = lambda arguments: (whole, arguments)
        else:
            self._select = FrozenGraph(self._module, self._places, arguments).select
        return self._select(arguments)

    def __call__(self, arguments: Arguments) -> object:
        module, arguments = self._select(arguments)
        timeline = TIMELINE.get()
        return module.forward(*arguments) if timeline is None else timeline.run(module, arguments)


class _BackwardGraph(_Graph):
    def __call__(self, arguments: Arguments) -> object:
        """AOTAutograd objects to a second derivative only if some argument needs a gradient. It would else be zero."""
        if torch.is_grad_enabled():
            raise RuntimeError(
                "torch.compile cannot differentiate a backward pass, as create_graph=True asks: "
                "call the model without torch.compile for that"
            )
        return super().__call__(arguments)
