"""The contenders of the networks and zoo suites. A peer that fails is left out, with a note."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

import slidewin.torch
from slidewin._bench import peers
from slidewin._bench.job import Request
from slidewin._bench.networks import architectures, training
from slidewin._bench.networks.agreement import Reference, difference
from slidewin._bench.networks.cases import PEER_TITLES, TRAINING_TITLES, NetworkCase
from slidewin._bench.networks.sessions import session_of
from slidewin._bench.peers.exporting import exported
from slidewin._bench.results import EAGER_LAST, OURS, OURS_PROGRAM, OURS_SESSION, OURS_UNFROZEN, ResultRow
from slidewin._bench.timing import Contender
from slidewin.torch._backend.timeline import TIMELINE, Timeline


def compiled(model: nn.Module, *, freeze: bool, dynamic: bool | None = None) -> Callable[[Tensor], object]:
    return torch.compile(model, backend="slidewin", options={"freeze": True} if freeze else None, dynamic=dynamic)


class _Recorder(Timeline):
    def __init__(self) -> None:
        self.graphs: list[Callable[[], object]] = []

    def run(self, module: GraphModule, arguments: Sequence[object]) -> object:
        self.graphs.append(partial(module.forward, *arguments))
        return self.graphs[-1]()


def without_dynamo(call: Callable[[], object]) -> Callable[[], object]:
    """Returns what runs the back end's graphs of a compiled call, and none of the Python around them."""
    token = TIMELINE.set(recorder := _Recorder())
    try:
        call()
    finally:
        TIMELINE.reset(token)
    return lambda: [graph() for graph in recorder.graphs]


def in_inference(
    case: NetworkCase, peer_names: Sequence[str], row: ResultRow, unfrozen_too: bool = True
) -> Iterator[Contender]:
    """Yields our contenders and the peers. A peer whose result differs is timed all the same."""
    model, reference = _prepare(case)
    yield (frozen := _ours(model, reference, freeze=True))
    if unfrozen_too:
        with torch.inference_mode():
            program = without_dynamo(frozen.call)
        yield replace(frozen, name=OURS_PROGRAM, call=program, turns=[])
        yield _ours(model, reference, freeze=False)
        if "onnxruntime" in peer_names:
            with row.noting_failure(OURS_SESSION):
                yield _as_session(model, reference)
    for name in peer_names:
        with row.noting_failure(PEER_TITLES[name]):
            for variant in peers.network_contenders(name, model, reference.inputs[-1], torch.get_num_threads()):
                with torch.inference_mode():
                    if fault := difference(variant.call(), reference.outputs[-1]):
                        row.notes[PEER_TITLES[name]] = f"timed, though {fault}"
                yield replace(variant, setting=torch.inference_mode)


def in_training(case: NetworkCase, peer_names: Sequence[str], row: ResultRow) -> Iterator[Contender]:
    network = architectures.build(case.model)
    x = network.input(case.batch)
    ours, eager = (training.step_for(side, network.model, x) for side in (OURS, "torch"))
    training.check(training.outcome_of(ours), training.outcome_of(eager))
    yield Contender(OURS, ours)
    for side, title in TRAINING_TITLES.items():
        if ("torch" if side == EAGER_LAST else side) in peer_names:
            with row.noting_failure(title):
                step = training.step_for(side, network.model, x)
                step()
                yield Contender(side, step)


def beside_eager(request: Request, case: NetworkCase, row: ResultRow) -> Iterator[Contender]:
    """Yields eager PyTorch and our back end, frozen, and notes the share of its time that it leaves to PyTorch."""
    model, reference = _prepare(case)
    x = reference.inputs[-1]
    if not request.against:
        with torch.inference_mode(), row.noting_failure("explain"):
            row.share_left = slidewin.torch.explain(model, x, freeze=True).share_left
        torch.compiler.reset()
    yield Contender("torch", partial(model, x), setting=torch.inference_mode)
    yield _ours(model, reference, freeze=True)


def _prepare(case: NetworkCase) -> tuple[nn.Module, Reference]:
    network = architectures.build(case.model)
    inputs = network.input(case.batch), network.input(case.batch)
    with torch.inference_mode():
        return network.model, Reference(network.model, *inputs)


def _as_session(model: nn.Module, reference: Reference) -> Contender:
    """Runs the very file that ONNX Runtime gets."""
    session = session_of(exported(model, reference.inputs[-1]))
    with torch.inference_mode():
        reference.check(lambda x: session.run(None, {"x": x.numpy()}), "as an ONNX session")
    return Contender(OURS_SESSION, partial(session.run, None, {"x": reference.inputs[-1].numpy()}), OURS_SESSION)


def _ours(model: nn.Module, reference: Reference, *, freeze: bool) -> Contender:
    """Compiles and checks the model. The call is that of the compiled module, so Dynamo's guards are timed too."""
    run = compiled(model, freeze=freeze)
    with torch.inference_mode():
        reference.check(run, "frozen" if freeze else "not frozen")
    return Contender(OURS if freeze else OURS_UNFROZEN, partial(run, reference.inputs[-1]), OURS, torch.inference_mode)
