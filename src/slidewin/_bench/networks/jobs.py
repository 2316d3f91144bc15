"""The cases and jobs of the suites models, networks, network-costs and zoo."""

from __future__ import annotations

import itertools
import platform
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from slidewin._bench import peers
from slidewin._bench.job import Job, Request
from slidewin._bench.networks import sessions
from slidewin._bench.networks.cases import (
    COSTS,
    FIRST_CALL,
    KINDS,
    MODELS,
    NETWORKS,
    PEAK_MEMORY,
    PEER_TITLES,
    TRAINED,
    NetworkCase,
    is_file,
)
from slidewin._bench.timing import duel

_MODEL_ROUNDS = 15
_ZOO_ROUNDS = 7


def model_cases(request: Request) -> Sequence[NetworkCase]:
    if "backward" in request.directions or set(request.dtypes) - {"float32"}:
        raise ValueError("models run in float32, with --pass forward (inference) or both (a training step)")
    return [NetworkCase(name) for name in request.models] or MODELS


def network_cases(request: Request) -> list[NetworkCase]:
    return _with_training(request, _cases(request, NETWORKS, [1, 8]), _cases(request, TRAINED, [8]))


def cost_cases(request: Request) -> list[NetworkCase]:
    inference, training = [], []
    for cost in COSTS:
        inference += _cases(request, NETWORKS, [1, 8] if cost == PEAK_MEMORY else [1], cost)
    for cost in FIRST_CALL, PEAK_MEMORY:
        training += _cases(request, TRAINED, [8], cost)
    return _with_training(request, inference, training)


def zoo_cases(request: Request) -> list[NetworkCase]:
    _check_options(request, "inference", {"forward"})
    return _cases(request, list(KINDS), [1])


def bfloat16_cases(request: Request) -> list[NetworkCase]:
    if set(request.directions) - {"forward"} or set(request.dtypes) - {"bfloat16"} or set(request.layouts) - {"first"}:
        raise ValueError("the bfloat16 suite runs inference under autocast, from a channels-first input")
    return _cases(request, NETWORKS, [1])


def model_jobs(request: Request, case: NetworkCase) -> Iterator[Job]:
    _check_model(request, case)
    from slidewin._bench.networks.drop_in import off_and_on

    layouts = request.layouts or [case.layout or "first"]
    compilings = (False, True) if request.compiled else (False,)
    for direction, layout in itertools.product(request.directions or [case.direction], layouts):
        work, usual_batch = ("inference", 1) if direction == "forward" else ("training step", 4)
        for batch, compiled in itertools.product(request.batches or [usual_batch], compilings):
            variant = case._replace(batch=batch, direction=direction, layout=layout)
            row = replace(variant.row(), what=f"{work}, batch {batch}{', compiled' * compiled}")
            contenders = partial(off_and_on, request, variant, compiled)
            yield Job(f"{row.label}, {row.what}", [row], contenders, partial(duel, rounds=_MODEL_ROUNDS))


def network_jobs(request: Request, case: NetworkCase) -> Iterator[Job]:
    _check_model(request, case)
    peer_names = [name for name in request.peers_for("forward") if name in PEER_TITLES]
    if case.is_file:
        yield Job(str(case), [case.row()], partial(sessions.in_inference, case, peer_names))
        return
    from slidewin._bench.networks.speed import in_inference, in_training

    yield Job(str(case), [case.row()], partial(in_training if case.trains else in_inference, case, peer_names))


def cost_jobs(request: Request, case: NetworkCase) -> Iterator[Job]:
    _check_model(request, case)
    if platform.libc_ver()[0] != "glibc" and (case.cost == FIRST_CALL) == case.is_file:
        raise ValueError(f"memory is measured only on Linux with glibc; -k {FIRST_CALL} runs anywhere for a module")
    if case.is_file:
        yield Job(str(case), [case.row()], partial(sessions.measure_cost, request, case))
        return
    from slidewin._bench.networks.costs import measure_cost

    yield Job(str(case), [case.row()], partial(measure_cost, request, case, request.peers_for("forward")))


def zoo_jobs(request: Request, case: NetworkCase) -> Iterator[Job]:
    _check_model(request, case)
    from slidewin._bench.networks.speed import beside_eager

    yield Job(str(case), [case.row()], partial(beside_eager, request, case), partial(duel, rounds=_ZOO_ROUNDS))


def bfloat16_jobs(request: Request, case: NetworkCase) -> Iterator[Job]:
    _check_model(request, case)
    from slidewin._bench.networks.bfloat16 import in_bfloat16

    row = replace(case.row(), dtype="bfloat16")
    yield Job(str(case), [row], partial(in_bfloat16, case, request.peers_for("forward")))


def _cases(request: Request, names: Sequence[str], batches: Sequence[int], cost: str = "") -> list[NetworkCase]:
    """Returns these networks at these batch sizes, unless the request names others."""
    names, batches = request.models or names, request.batches or batches
    modules = [NetworkCase(name, batch, cost) for batch in batches for name in names if not is_file(name)]
    files = [name for name in names if is_file(name) and cost != PEAK_MEMORY]  # that of a file's first call is given
    shapes = tuple(request.shapes)
    return modules + [
        NetworkCase(name, batch, cost, shapes=shapes) for batch in request.batches or [1] for name in files
    ]


def _with_training(request: Request, inference: list[NetworkCase], training: list[NetworkCase]) -> list[NetworkCase]:
    """Returns the cases of the passes that are wanted. A model that is named is trained only if that is asked for."""
    _check_options(request, "training steps (both) and inference", {"forward", "both"})
    directions = request.directions or (["forward"] if request.models else ["forward", "both"])
    cases = inference + [case._replace(direction="both") for case in training]
    return [case for case in cases if case.direction in directions]


def _check_options(request: Request, work: str, directions: set[str]) -> None:
    if set(request.directions) - directions or set(request.dtypes) - {"float32"} or set(request.layouts) - {"first"}:
        raise ValueError(f"the {request.suite} suite runs {work} in float32, from a channels-first input")


def _check_model(request: Request, case: NetworkCase) -> None:
    if case.is_file:
        if request.suite not in ("networks", "network-costs") or case.trains:
            raise ValueError("an ONNX file runs only forward, in the suites networks and network-costs")
        if not (Path(case.model).is_file() and peers.installed("onnxruntime")):
            raise ValueError(f"{case.model} must be a file, and needs onnx, and onnxruntime to check it against")
        return
    if request.device != "cpu" or not find_spec("torchvision"):
        raise ValueError(f"the {request.suite} suite needs PyTorch's tensors and torchvision")
    from slidewin._bench.networks.architectures import check_name

    check_name(case.model)
