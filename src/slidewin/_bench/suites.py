"""The suites, and how a choice of cases and options becomes a list of measurements."""

from __future__ import annotations

import fnmatch
import itertools
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple, Protocol, TypeVar

from slidewin._bench import peers
from slidewin._bench.cases import Case, listed_cases
from slidewin._bench.conv_sweep import conv_sweep_cases
from slidewin._bench.drop_in import measure_drop_in
from slidewin._bench.images import ImageCase, image_cases, measure_image
from slidewin._bench.kernels import Method, measure_case
from slidewin._bench.models import MODELS, ModelCase, measure_model
from slidewin._bench.networks import worker
from slidewin._bench.networks.cases import (
    COSTS,
    FIRST_CALL,
    KINDS,
    NETWORK_SUITES,
    NETWORKS,
    PEAK_MEMORY,
    PEER_TITLES,
    TRAINED,
    ZOO,
    NetworkCase,
)
from slidewin._bench.results import Row
from slidewin._bench.startup import measure_startup, startup_cases
from slidewin._bench.streams import measure_stream, stream_cases
from slidewin._bench.sweep import sweep_cases

_WORKLOADS = ("max", "pool", "depthwise", "options")
_UNCOMPILED = ("torch", "onnxruntime", "openvino")
_COMPILED = ("torch", "compile", "onnxruntime", "openvino")
_FILTERS = ("opencv", "scipy", "bottleneck", "copying")


class _Named(Protocol):
    @property
    def name(self) -> str: ...


AnyCase = TypeVar("AnyCase", bound=_Named)


class Suite(NamedTuple):
    about: str
    peers: tuple[str, ...] = ()
    seconds: float = 0.2
    directions: tuple[str, ...] = ("forward",)


SUITES = {
    "stem": Suite("ResNet-18's pooling layer (the default)", _UNCOMPILED, 0.5),
    "max": Suite("max pooling", _COMPILED),
    "pool": Suite("the pooling layers of well-known networks", _COMPILED),
    "depthwise": Suite("depthwise convolution", _UNCOMPILED, 0.15),
    "options": Suite("indices, unpooling, dilation, multipliers, activations and slices", _UNCOMPILED),
    "workloads": Suite("max, pool, depthwise and options together (the default on a GPU)", _COMPILED),
    "conv": Suite("pointwise, dense, grouped and transposed convolution", _UNCOMPILED),
    "norm": Suite("batch norm and group norm", ("torch",)),
    "shuffle": Suite("channel shuffle and the pixel shuffles", ("torch",)),
    "large": Suite("images, volumes and series, beside SciPy, OpenCV and bottleneck", _FILTERS, 0.3),
    "sweep": Suite("320 seeded random calls, forward and backward", ("torch",), 0.02, ("forward", "backward")),
    "conv-sweep": Suite(
        "60 seeded random calls like those of conv, forward and backward", ("torch",), 0.05, ("forward", "backward")
    ),
    "drop-in": Suite(
        "the calls of both sweeps that the drop-in takes, off and on", ("torch",), 0.04, ("forward", "both")
    ),
    "models": Suite("torchvision models, with the drop-in off and on", ("torch",), 6.0),
    "networks": Suite("inference and training under our torch.compile back end, beside others", _COMPILED, 2.0),
    "network-costs": Suite("the back end's first call, new image sizes, and memory", ("torch", "compile")),
    "zoo": Suite(f"{len(KINDS)} architectures of all kinds under the back end, beside eager PyTorch", ("torch",), 0.5),
    "startup": Suite("importing, compiling and the overhead of a call"),
    "streams": Suite("new shapes, many shapes in rotation, and results that are allocated"),
    "own": Suite("the case that --shape and its neighbours describe", (*_UNCOMPILED, "opencv", "scipy"), 0.5),
}


@dataclass(frozen=True)
class Choice:
    """What the user asked for. An empty field leaves the matter to the suite."""

    suite: str
    device: str
    threads: int
    own: Case | None = None
    patterns: Sequence[str] = ()
    layouts: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    directions: Sequence[str] = ()
    peers: Sequence[str] = ()
    seconds: float | None = None
    seed: int = 0
    models: Sequence[str] = ()
    batches: Sequence[int] = ()
    compiled: bool = False


class Job(NamedTuple):
    label: str
    measure: Callable[[], list[Row]]


def jobs(choice: Choice) -> list[Job]:
    """The measurements to make, or ValueError if the choice cannot be met."""
    if (
        choice.suite in ("drop-in", "models", *NETWORK_SUITES, "startup", "streams", "large")
        and choice.device == "cuda"
    ):
        raise ValueError(f"the {choice.suite} suite runs only on the CPU")
    if choice.suite == "startup":
        cases = _matching(startup_cases(), choice.patterns)
        return [Job(case.name, partial(measure_startup, case, choice.threads)) for case in cases]
    if choice.suite == "streams":
        streams = _matching(stream_cases(), choice.patterns)
        return [
            Job(f"{case.name} {case.layout}".strip(), partial(measure_stream, case, choice.threads)) for case in streams
        ]
    if choice.suite == "network-costs":
        return _cost_jobs(choice)
    peers.keep_freed_memory()  # not for the suites above, which measure what allocating costs
    seconds = choice.seconds or SUITES[choice.suite].seconds
    if choice.suite in NETWORK_SUITES:
        return _network_jobs(choice, seconds)
    if choice.suite == "models":
        return _model_jobs(choice, seconds)
    if choice.suite == "drop-in":
        return _drop_in_jobs(choice, seconds)
    if choice.suite == "large" and not choice.own:
        return _large_jobs(choice, seconds)
    return _kernel_jobs(choice, _matching(_cases(choice), choice.patterns), seconds)


def _drop_in_jobs(choice: Choice, seconds: float) -> list[Job]:
    if choice.device != "cpu" or not all("float" in dtype for dtype in choice.dtypes):
        raise ValueError("the drop-in suite needs PyTorch's tensors, of a floating-point dtype")
    cases = _matching([*sweep_cases(choice.seed), *conv_sweep_cases(choice.seed)], choice.patterns)
    return [
        Job(
            f"{case.name} {layout} {direction}",
            partial(measure_drop_in, case, layout, dtype, direction, choice.threads, seconds),
        )
        for case in cases
        for direction in choice.directions or SUITES[choice.suite].directions
        for layout in choice.layouts or case.layouts
        for dtype in choice.dtypes or case.dtypes
    ]


def _large_jobs(choice: Choice, seconds: float) -> list[Job]:
    """The calls of `images.py` take NumPy arrays of their own layouts and types, and have no backward pass."""
    candidates: list[Case | ImageCase] = [*listed_cases("large"), *image_cases()]
    cases = _matching(candidates, choice.patterns)
    found = _kernel_jobs(choice, [case for case in cases if isinstance(case, Case)], seconds)
    for case in [case for case in cases if isinstance(case, ImageCase)]:
        dtypes = [dtype for dtype in case.dtypes if dtype in (choice.dtypes or case.dtypes)]
        has_peer = bool({case.peer, "all"} & set(choice.peers or ["all"])) and peers.installed(case.peer)
        if dtypes and "forward" in (choice.directions or ["forward"]):
            found.append(Job(case.name, partial(measure_image, case, dtypes, has_peer, choice.threads, seconds)))
    return found


def _kernel_jobs(choice: Choice, cases: Sequence[Case], seconds: float) -> list[Job]:
    on_arrays, on_gpu = choice.device == "numpy", choice.device == "cuda"
    if on_arrays and set(choice.directions) - {"forward"}:
        raise ValueError("NumPy arrays have no gradients: a backward pass needs PyTorch's tensors")
    directions = ("forward",) if on_arrays else choice.directions or SUITES[choice.suite].directions
    if set(directions) - {"forward"} and not all("float" in dtype for dtype in choice.dtypes):
        raise ValueError("integers have no gradients: a backward pass needs a floating-point dtype")
    found = []
    for case, direction in itertools.product(cases, directions):
        method = Method(choice.device, choice.threads, seconds, _peers(choice, direction))
        dtypes = choice.dtypes or case.dtypes
        groups = [[dtype] for dtype in dtypes] if on_gpu else [dtypes]  # together they may not fit a GPU
        for layout, group in itertools.product(choice.layouts or case.layouts, groups):
            measure = partial(measure_case, case.on_gpu() if on_gpu else case, layout, group, direction, method)
            found.append(Job(f"{case.name} {layout} {direction}", measure))
    return found


def _cases(choice: Choice) -> Sequence[Case]:
    if choice.own:
        return [choice.own]
    if choice.suite == "sweep":
        return sweep_cases(choice.seed)
    if choice.suite == "conv-sweep":
        return conv_sweep_cases(choice.seed)
    if choice.suite == "stem":
        return _matching(listed_cases("max"), ["resnet-stem-1", "resnet-stem-10"])
    return listed_cases(*(_WORKLOADS if choice.suite == "workloads" else [choice.suite]))


def _peers(choice: Choice, direction: str) -> list[str]:
    named = [name for name in choice.peers if name in peers.PEERS]
    if missing := [name for name in named if not peers.installed(name)]:
        raise ValueError(f"the peer {missing[0]} needs {' and '.join(peers.PEERS[missing[0]].needs)} to be installed")
    if choice.peers:
        wanted = list(peers.PEERS) if "all" in choice.peers else named
    elif choice.device == "cuda":
        wanted = ["torch", "compile"]
    else:
        wanted = list(SUITES[choice.suite].peers) if direction == "forward" else ["torch"]
    usable = [name for name in wanted if choice.device != "numpy" or peers.PEERS[name].reuses_buffers]
    return [name for name in dict.fromkeys(usable) if peers.installed(name)]


def _model_jobs(choice: Choice, seconds: float) -> list[Job]:
    _check_models(choice, choice.models)
    if "backward" in choice.directions or set(choice.dtypes) - {"float32"}:
        raise ValueError("models run in float32, with --pass forward (inference) or both (a training step)")
    batches: Sequence[int | None] = choice.batches or [None]
    cases = [
        replace(case, direction=direction, layout=layout, batch=batch, compiled=compiled)
        for case in _matching([ModelCase(name) for name in choice.models] or MODELS, choice.patterns)
        for direction in choice.directions or [case.direction]
        for layout in choice.layouts or [case.layout]
        for batch in batches
        for compiled in (False, True)[: 1 + choice.compiled]
    ]
    return [Job(f"{case.name} {case.layout}, {case}", partial(measure_model, case, seconds)) for case in cases]


def _network_jobs(choice: Choice, seconds: float) -> list[Job]:
    if choice.suite == "zoo":
        patterns = [name for pattern in choice.patterns for name in ZOO.get(pattern, [pattern])]  # a kind's members
        names, batches = list(KINDS), [1]
    else:
        patterns, names, batches = list(choice.patterns), list(NETWORKS), [1, 8]
    cases = [NetworkCase(name, batch) for batch in choice.batches or batches for name in choice.models or names]
    if choice.suite == "networks":
        cases = _with_training(choice, cases, costs=[""])
    cases = _checked_networks(choice, _matching(cases, patterns))
    from slidewin._bench.networks import speed

    if choice.suite == "zoo":
        measure = partial(speed.duel_eager, seconds=seconds)
    else:
        peer_names = [name for name in _peers(choice, "forward") if name in PEER_TITLES]
        measure = partial(speed.race_peers, peer_names=peer_names, seconds=seconds)
    return [Job(str(case), partial(worker.measure_apart, measure, case, choice.threads)) for case in cases]


def _cost_jobs(choice: Choice) -> list[Job]:
    cases = [
        NetworkCase(name, batch, cost)
        for cost in COSTS
        for batch in choice.batches or ([1, 8] if cost == PEAK_MEMORY else [1])
        for name in choice.models or NETWORKS
    ]
    cases = _with_training(choice, cases, costs=[FIRST_CALL, PEAK_MEMORY])
    cases = _checked_networks(choice, _matching(cases, choice.patterns))
    if platform.libc_ver()[0] != "glibc" and any(case.cost != FIRST_CALL for case in cases):
        raise ValueError(f"memory is measured only on Linux with glibc; -k {FIRST_CALL} runs anywhere")
    from slidewin._bench.networks.costs import measure_cost

    measure = partial(measure_cost, peer_names=_peers(choice, "forward"), threads=choice.threads)
    return [Job(str(case), partial(worker.measure_here, measure, case)) for case in cases]


def _with_training(choice: Choice, inference: list[NetworkCase], costs: Sequence[str]) -> list[NetworkCase]:
    """A model that is named is trained only if that is asked for."""
    directions = choice.directions or (["forward"] if choice.models else ["forward", "both"])
    training = [
        NetworkCase(name, batch, cost, trains=True)
        for cost in costs
        for batch in choice.batches or [8]
        for name in choice.models or TRAINED
    ]
    return inference * ("forward" in directions) + training * ("both" in directions)


def _checked_networks(choice: Choice, cases: list[NetworkCase]) -> list[NetworkCase]:
    work, directions = "inference", {"forward"}
    if choice.suite != "zoo":
        work, directions = "training steps (both) and inference", {"forward", "both"}
    if set(choice.directions) - directions or set(choice.dtypes) - {"float32"} or set(choice.layouts) - {"first"}:
        raise ValueError(f"the {choice.suite} suite runs {work} in float32, from a channels-first input")
    _check_models(choice, [case.model for case in cases])
    return cases


def _check_models(choice: Choice, names: Sequence[str]) -> None:
    if choice.device != "cpu" or not find_spec("torchvision"):
        raise ValueError(f"the {choice.suite} suite needs PyTorch's tensors and torchvision")
    from slidewin._bench.networks.architectures import check_name

    for name in names:
        check_name(name)


def _matching(cases: Sequence[AnyCase], patterns: Sequence[str]) -> list[AnyCase]:
    """A pattern picks the names that it matches as a glob or, failing that, those that contain it."""
    names = [case.name for case in cases]
    picked = set() if patterns else set(names)
    for pattern in patterns:
        matches = fnmatch.filter(names, pattern) or [name for name in names if pattern in name]
        if not matches:
            raise ValueError(f"no case matches {pattern!r}; the cases are {', '.join(dict.fromkeys(names))}")
        picked.update(matches)
    return [case for case in cases if case.name in picked]
