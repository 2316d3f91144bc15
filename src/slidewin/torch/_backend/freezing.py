"""With `freeze`, whatever depends only on a model's parameters and buffers is computed once for each model.

They arrive as arguments, and two models of one class share a graph. So each call tells its model by the identity of the
weights: the parameters, and batch norm's statistics. A model whose weights have changed is frozen again. Any other
buffer that changes is state rather than a weight, and is an argument from then on. So, for a while, is a weight
that keeps changing.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from slidewin._core.locks import fork_safe_lock
from slidewin._cpu.constants import SharedArrays
from slidewin.torch._backend.partition import partitioned
from slidewin.torch._backend.region import Region
from slidewin.torch._backend.rules import VIEWS, name_of, tensors_of
from slidewin.torch._backend.timeline import run_graph
from slidewin.torch._backend.watching import Watch, can_be_watched
from slidewin.torch._picking import picker

Arguments = Sequence[object]

_LEAST_CALLS = 10
"""A weight that changes twice within so many calls is not worth freezing, which takes as long as dozens of them."""
_RETRY_CALLS = 1000
"""After so many calls such a weight is frozen again, in case it has come to rest."""

_lock = fork_safe_lock()
_frozen_models: weakref.WeakValueDictionary[tuple[int, ...], weakref.WeakSet[_FrozenModel]] = (
    weakref.WeakValueDictionary()
)
"""The keys are the identities of the frozen tensors. Each set lasts as long as its members."""


class _Frozen(NamedTuple):
    """Which of a graph's arguments are frozen. Each field has their places."""

    frozen: frozenset[int]
    changed: frozenset[int] = frozenset()
    """These had changed when the choice was made."""
    restless: frozenset[int] = frozenset()
    """These are the weights that are not frozen, because they keep changing."""


class _FrozenModel:
    def __init__(self, module: GraphModule, arguments: Arguments, choice: _Frozen) -> None:
        places = [place for place in sorted(choice.frozen) if can_be_watched(arguments[place])]
        self.places, self._choice, self._calls = places, choice, 0
        self._pick_frozen = picker(places)
        self._pick_variables = picker(sorted(set(range(len(arguments))).difference(places)))
        self._watch = Watch(self._tensors(arguments))
        whole = folded(module, dict(zip(places, self._tensors(arguments), strict=True)))
        self._module = partitioned(whole)
        self._share_packed_weights(self._tensors(arguments))
        self.weak_weights: list[weakref.ref[object]] = []
        weakref.finalize(self, _drop_contents, whole, self._module).atexit = False

    def _share_packed_weights(self, tensors: Sequence[Tensor]) -> None:
        """Each shape of input may have a graph of its own. Those that froze the same values share one copy."""
        self._siblings = _frozen_models.setdefault(tuple(map(id, tensors)), weakref.WeakSet())
        twin = next((each for each in self._siblings if each._watch.is_current(tensors)), None)
        self._shared: SharedArrays = weakref.WeakValueDictionary() if twin is None else twin._shared
        self._siblings.add(self)
        for region in self._module.children():
            if isinstance(region, Region):
                region.memory.shared = self._shared

    def __call__(self, arguments: Arguments) -> object:
        self._calls += 1
        return run_graph(self._module, self._pick_variables(arguments))

    def is_current(self, arguments: Arguments) -> bool:
        is_time_to_retry = self._choice.restless and self._calls >= _RETRY_CALLS
        return not is_time_to_retry and self._watch.is_current(self._tensors(arguments))

    def next_choice(self, arguments: Arguments, weights: Collection[int]) -> _Frozen:
        """Returns what to freeze once this model is no longer current."""
        frozen, changed_before, restless = self._choice
        changed = frozenset([self.places[number] for number in self._watch.changed(self._tensors(arguments))])
        frozen -= changed.difference(weights)
        if self._calls >= _RETRY_CALLS:
            return _Frozen(frozen | restless, changed | restless)
        if self._calls < _LEAST_CALLS:
            restless |= changed.intersection(changed_before, weights)
        return _Frozen(frozen - restless, changed, restless)

    def _tensors(self, arguments: Arguments) -> Sequence[Tensor]:
        return cast(Sequence[Tensor], self._pick_frozen(arguments))


def _drop_contents(*modules: GraphModule) -> None:
    """A graph refers to itself, and would keep its constants and packed weights until Python's next full collection."""
    for module in modules:
        for name, _ in [*module.named_children(), *module.named_buffers(recurse=False, remove_duplicate=False)]:
            delattr(module, name)


class FrozenGraph:
    def __init__(self, module: GraphModule, places: list[int], arguments: Arguments) -> None:
        """`places` are those of the `arguments` that may be frozen."""
        self._module, self._places = module, places
        nodes = module.graph.find_nodes(op="placeholder")
        self._weights = {place for place in places if _is_weight(nodes[place], arguments[place])}
        self._pick_weights = picker(sorted(self._weights))
        self._models: dict[tuple[int, ...], _FrozenModel] = {}
        self._latest: Callable[[], _FrozenModel | None] = lambda: None
        """This is a weak reference to the model of the last call. If its tensors are this call's, no key is needed."""

    def __call__(self, arguments: Arguments) -> object:
        model = self._latest()
        if model is None or not model.is_current(arguments):
            model = self._model_for(arguments)
            if self._weights.issubset(model.places):  # or it would not notice another model's weights
                self._latest = weakref.ref(model)
        return model(arguments)

    def _model_for(self, arguments: Arguments) -> _FrozenModel:
        key = tuple(map(id, self._pick_weights(arguments)))
        model = self._models.get(key)
        return model if model is not None and model.is_current(arguments) else self._freeze(key, arguments)

    def _freeze(self, key: tuple[int, ...], arguments: Arguments) -> _FrozenModel:
        with _lock:
            model = self._models.get(key)
            if model is not None and model.is_current(arguments):  # another thread has just frozen it
                return model
            choice = _Frozen(frozenset(self._places)) if model is None else model.next_choice(arguments, self._weights)
            model = _FrozenModel(self._module, arguments, choice)
            forget = partial(_forget, self._models, key)
            model.weak_weights += [weakref.ref(weight, forget) for weight in self._pick_weights(arguments)]
            self._models[key] = model
            return model


def _is_weight(node: Node, tensor: object) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or {name_of(user) for user in node.users} == {"batch_norm"}


def _forget(models: dict[tuple[int, ...], _FrozenModel], key: tuple[int, ...], _: object) -> None:
    models.pop(key, None)


def folded(module: GraphModule, frozen: dict[int, Tensor]) -> GraphModule:
    """Returns the graph without the `frozen` arguments. Each tensor that depends on no other is an attribute."""
    nodes, returned = list(module.graph.nodes), _returned(module.graph)
    values: dict[Node, object] = {}
    for place, tensor in frozen.items():
        values[nodes[place]] = tensor.data  # which does not keep the parameter itself alive
    graph, attributes = Graph(), dict[str, object]()
    copies: dict[Node, Node] = {}

    def copy(node: Node) -> Node:
        if node not in copies:
            attributes[node.name], copies[node] = values[node], graph.get_attr(node.name)
            copies[node].meta = node.meta
        return copies[node]

    for node in nodes:
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        elif node in values:
            continue
        elif node not in returned and _is_foldable(node, values):
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)  # type: ignore[arg-type,type-var]
            values[node] = node.target(*args, **kwargs)
        else:
            copies[node] = graph.node_copy(node, copy)
    return GraphModule(attributes, graph)


def _is_foldable(node: Node, known: Collection[Node]) -> bool:
    if not tensors_of(node) or not all([source in known for source in node.all_input_nodes]):
        return False
    if not isinstance(node.target, torch._ops.OpOverload):
        return node.target is operator.getitem
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    return node.target.namespace in ("aten", "slidewin") and not is_random and not node.target._schema.is_mutable


def _returned(graph: Graph) -> set[Node]:
    """Returns the nodes whose memory a caller gets, and may write to. Each call must make them anew."""
    found, waiting = set(), list(graph.output_node().all_input_nodes)
    while waiting:
        node = waiting.pop()
        found.add(node)
        is_view = isinstance(node.target, torch._ops.OpOverload) and node.target.is_view
        if is_view or node.target is operator.getitem or node.target in VIEWS:
            waiting.append(cast(Node, node.args[0]))
    return found


def frozen_places(module: GraphModule) -> list[int]:
    """Returns the places of the parameters and buffers that the graph, which is being compiled, does not write to."""
    facts = torch._guards.TracingContext.get().fw_metadata
    assert facts is not None
    if len(facts.input_info) != len(module.graph.find_nodes(op="placeholder")):  # some are tokens of side effects
        return []
    inputs = {place: facts.input_info[place] for place in facts.static_input_indices}
    return [
        place
        for place, use in inputs.items()
        if not (use.mutates_data or use.mutates_metadata or use.mutates_storage_metadata)
    ]
