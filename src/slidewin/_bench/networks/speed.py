"""The networks and zoo suites: a network under our back end is checked, and then timed beside the peers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

import slidewin.torch
from slidewin._bench import peers
from slidewin._bench.networks import architectures, training
from slidewin._bench.networks.agreement import Reference, difference
from slidewin._bench.networks.cases import PEER_TITLES, TRAINING_TITLES, NetworkCase
from slidewin._bench.results import EAGER_LAST, OURS, OURS_UNFROZEN, Row, described
from slidewin._bench.timing import Contender, duel, race

_ZOO_ROUNDS = 7


def compiled(model: nn.Module, *, freeze: bool, dynamic: bool | None = None) -> Callable[[Tensor], object]:
    return torch.compile(model, backend="slidewin", options={"freeze": True} if freeze else None, dynamic=dynamic)


def race_peers(case: NetworkCase, peer_names: Sequence[str], seconds: float) -> Row:
    """Our back end, frozen and not, and each peer. A peer that fails is left out, with a note."""
    if case.trains:
        return _race_training(case, peer_names, seconds)
    row = case.row()
    model, reference = _prepare(case)
    contenders = [_ours(model, reference, freeze=freeze) for freeze in (True, False)]
    for name in peer_names:
        try:
            contenders += _peer_variants(name, model, reference, row)
        except Exception as error:
            row.notes[PEER_TITLES[name]] = described(error)
    with torch.inference_mode():
        row.seconds = race(contenders, seconds)
    return row


def _race_training(case: NetworkCase, peer_names: Sequence[str], seconds: float) -> Row:
    torch.compiler.reset()
    row, network = case.row(), architectures.build(case.model)
    x, sides = network.input(case.batch), [*peer_names, EAGER_LAST] if "torch" in peer_names else peer_names
    ours, eager = (training.step_for(side, network.model, x) for side in (OURS, "torch"))
    training.check(training.outcome_of(ours), training.outcome_of(eager))
    contenders = [Contender(OURS, ours)]
    for side in [side for side in TRAINING_TITLES if side in sides]:
        try:
            step = training.step_for(side, network.model, x)
            step()
            contenders.append(Contender(side, step))
        except Exception as error:
            row.notes[TRAINING_TITLES[side]] = described(error)
    row.seconds = race(contenders, seconds)
    return row


def duel_eager(case: NetworkCase, seconds: float) -> Row:
    """Our back end, frozen, beside eager PyTorch, and the share of its time that it leaves to PyTorch."""
    row = case.row()
    model, reference = _prepare(case)
    ours, x = _ours(model, reference, freeze=True), reference.inputs[-1]
    with torch.inference_mode():
        row.seconds = duel(Contender("torch", partial(model, x)), ours, seconds, _ZOO_ROUNDS)
        torch.compiler.reset()
        try:
            row.share_left = slidewin.torch.explain(model, x, freeze=True).share_left
        except Exception as error:
            row.notes["explain"] = described(error)
    return row


def _prepare(case: NetworkCase) -> tuple[nn.Module, Reference]:
    torch.compiler.reset()  # or Dynamo would stop compiling a class that it has met too often
    network = architectures.build(case.model)
    inputs = network.input(case.batch), network.input(case.batch)
    with torch.inference_mode():
        return network.model, Reference(network.model, *inputs)


def _ours(model: nn.Module, reference: Reference, *, freeze: bool) -> Contender:
    """Compiled and checked. The call is that of the compiled module, so Dynamo's guards are timed too."""
    run = compiled(model, freeze=freeze)
    with torch.inference_mode():
        reference.check(run, "frozen" if freeze else "not frozen")
    return Contender(OURS if freeze else OURS_UNFROZEN, partial(run, reference.inputs[-1]), OURS)


def _peer_variants(name: str, model: nn.Module, reference: Reference, row: Row) -> Iterator[Contender]:
    """Each is run once. One whose result differs is timed all the same, and `row` gets a note of it."""
    for variant in peers.network_contenders(name, model, reference.inputs[-1], torch.get_num_threads()):
        with torch.inference_mode():
            fault = difference(variant.call(), reference.outputs[-1])
        if fault:
            row.notes[PEER_TITLES[name]] = f"timed, though {fault}"
        yield variant
