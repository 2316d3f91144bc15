"""From Dynamo's graph to what a call runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from functorch.compile import make_boxed_func
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from slidewin.torch._backend.decompositions import DECOMPOSITIONS
from slidewin.torch._backend.formats import correct_formats
from slidewin.torch._backend.freezing import Arguments, FrozenGraph, frozen_places
from slidewin.torch._backend.guards import drop_convolution_guards
from slidewin.torch._backend.interpolation import keep_interpolation_whole
from slidewin.torch._backend.partition import partitioned
from slidewin.torch._backend.timeline import TIMELINE


def compile_graph(
    module: GraphModule, examples: Sequence[object], options: Mapping[str, object] | None = None, mode: str = "default"
) -> Callable[..., object]:
    freeze = _wants_freezing(options or {}, mode)
    results = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    if any([isinstance(result, Tensor) and result.requires_grad for result in results]):
        return module.forward
    keep_interpolation_whole(module)
    correct_formats(module)
    module.recompile()
    compiler = aot_autograd(
        inference_compiler=partial(_InferenceGraph, freeze=freeze),
        fw_compiler=lambda graph, _: make_boxed_func(graph.forward),
        decompositions=DECOMPOSITIONS,
        keep_inference_input_mutations=True,
    )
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


class _InferenceGraph:
    """It is functional, but for its last operators, which store the new values of inputs that the model changes."""

    _boxed_call = True

    def __init__(self, module: GraphModule, examples: Sequence[object], freeze: bool) -> None:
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
