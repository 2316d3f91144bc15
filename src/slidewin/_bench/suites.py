"""The suites, and how a choice of cases and options becomes a list of measurements."""

from __future__ import annotations

import fnmatch
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple, TypeVar

from slidewin._bench import peers
from slidewin._bench.cases import Case, listed_cases
from slidewin._bench.conv_sweep import conv_sweep_cases
from slidewin._bench.kernels import Method, measure_case
from slidewin._bench.models import MODELS, ModelCase, measure_model
from slidewin._bench.results import Row
from slidewin._bench.startup import StartupCase, measure_startup, startup_cases
from slidewin._bench.streams import StreamCase, measure_stream, stream_cases
from slidewin._bench.sweep import sweep_cases

_WORKLOADS = ("max", "pool", "depthwise", "options")
_UNCOMPILED = ("torch", "onnxruntime", "openvino")
_COMPILED = ("torch", "compile", "onnxruntime", "openvino")

AnyCase = TypeVar("AnyCase", Case, ModelCase, StartupCase, StreamCase)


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
    "large": Suite("large windows on NumPy arrays, beside OpenCV and SciPy", ("opencv", "scipy"), 0.3),
    "sweep": Suite("200 seeded random calls, forward and backward", ("torch",), 0.02, ("forward", "backward")),
    "conv-sweep": Suite(
        "60 seeded random calls like those of conv, forward and backward", ("torch",), 0.05, ("forward", "backward")
    ),
    "models": Suite("torchvision models, with the drop-in off and on", ("torch",), 6.0),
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
    batch: int | None = None
    compiled: bool = False


class Job(NamedTuple):
    label: str
    measure: Callable[[], list[Row]]


def jobs(choice: Choice) -> list[Job]:
    """The measurements to make, or ValueError if the choice cannot be met."""
    if choice.suite in ("models", "startup", "streams", "large") and choice.device == "cuda":
        raise ValueError(f"the {choice.suite} suite runs only on the CPU")
    if choice.suite == "startup":
        cases = _matching(startup_cases(), choice.patterns)
        return [Job(case.name, partial(measure_startup, case, choice.threads)) for case in cases]
    if choice.suite == "streams":
        streams = _matching(stream_cases(), choice.patterns)
        return [
            Job(f"{case.name} {case.layout}".strip(), partial(measure_stream, case, choice.threads)) for case in streams
        ]
    peers.keep_freed_memory()  # not for the suites above, which measure what allocating costs
    seconds = choice.seconds or SUITES[choice.suite].seconds
    return _model_jobs(choice, seconds) if choice.suite == "models" else _kernel_jobs(choice, seconds)


def _kernel_jobs(choice: Choice, seconds: float) -> list[Job]:
    on_arrays, on_gpu = choice.device == "numpy", choice.device == "cuda"
    if on_arrays and set(choice.directions) - {"forward"}:
        raise ValueError("NumPy arrays have no gradients: a backward pass needs PyTorch's tensors")
    directions = ("forward",) if on_arrays else choice.directions or SUITES[choice.suite].directions
    if set(directions) - {"forward"} and not all("float" in dtype for dtype in choice.dtypes):
        raise ValueError("integers have no gradients: a backward pass needs a floating-point dtype")
    found = []
    for case, direction in itertools.product(_matching(_cases(choice), choice.patterns), directions):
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
    if choice.device != "cpu" or not find_spec("torchvision"):
        raise ValueError("the models suite needs PyTorch's tensors and torchvision")
    if "backward" in choice.directions or set(choice.dtypes) - {"float32"}:
        raise ValueError("models run in float32, with --pass forward (inference) or both (a training step)")
    from torchvision.models import list_models

    if unknown := set(choice.models) - set(list_models()):
        raise ValueError(f"torchvision has no model {min(unknown)!r}; torchvision.models.list_models() names them")
    cases = [
        replace(case, direction=direction, layout=layout, batch=choice.batch, compiled=compiled)
        for case in _matching([ModelCase(name) for name in choice.models] or MODELS, choice.patterns)
        for direction in choice.directions or [case.direction]
        for layout in choice.layouts or [case.layout]
        for compiled in (False, True)[: 1 + choice.compiled]
    ]
    return [Job(f"{case.name} {case.layout}, {case}", partial(measure_model, case, seconds)) for case in cases]


def _matching(cases: Sequence[AnyCase], patterns: Sequence[str]) -> list[AnyCase]:
    """A pattern picks the names that it matches as a glob or, failing that, those that contain it."""
    names = [case.name for case in cases]
    picked = set() if patterns else set(names)
    for pattern in patterns:
        matches = fnmatch.filter(names, pattern) or [name for name in names if pattern in name]
        if not matches:
            raise ValueError(f"no case matches {pattern!r}; the cases are {', '.join(names)}")
        picked.update(matches)
    return [case for case in cases if case.name in picked]
