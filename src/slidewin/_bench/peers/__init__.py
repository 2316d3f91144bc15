"""The libraries that we are compared with. Each has a module here, imported only if it is asked for."""

from __future__ import annotations

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from slidewin._bench.cases import Case, WindowCase
from slidewin._bench.problem import Problem
from slidewin._bench.timing import Contender

if TYPE_CHECKING:
    from torch import Tensor, nn

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


class Peer(NamedTuple):
    title: str
    needs: tuple[str, ...]
    reuses_buffers: bool = False
    """If so it meets our call with `out=`, runs only forward and only on the CPU."""
    module: str = ""
    """Of this package. A peer without one meets only the cases of `images.py`, which hold its calls."""
    function: str = "calls"
    """Yields a call for each setting that is worth trying on a problem, or none if the peer has no such operator."""
    network_function: str = "network_calls"
    """As `function`, for a PyTorch model, its input and a number of threads. Only some peers have it."""


PEERS = {
    "torch": Peer("PyTorch", ("torch",), module="pytorch", function="eager", network_function="eager_network"),
    "compile": Peer(
        "torch.compile", ("torch",), module="pytorch", function="compiled", network_function="compiled_network"
    ),
    "onnxruntime": Peer("ONNX Runtime", ("onnxruntime", "onnx"), reuses_buffers=True, module="onnx_runtime"),
    "openvino": Peer("OpenVINO", ("openvino",), reuses_buffers=True, module="open_vino"),
    "opencv": Peer("OpenCV", ("cv2",), reuses_buffers=True, module="filters", function="opencv"),
    "scipy": Peer("SciPy", ("scipy",), reuses_buffers=True, module="filters", function="scipy"),
    "bottleneck": Peer("bottleneck", ("bottleneck",)),
    "copying": Peer("copying first", ("numpy",), reuses_buffers=True),
}


def prepare_environment() -> None:
    """Settings that the peers read as they load."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # a pool of compilers would start up during timing
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # PyTorch's profiler would write over our progress
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # Importing OpenVINO sends an event through this package. With its import made to fail, OpenVINO uses a stub.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def keep_freed_memory() -> None:
    """We reuse large results. Left to itself, glibc would have a peer fault in the pages of each of its own."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def installed(name: str) -> bool:
    return all(find_spec(module) for module in PEERS[name].needs)


def version(name: str) -> str:
    prepare_environment()
    return str(import_module(PEERS[name].needs[0]).__version__).partition("-")[0]


def contenders(name: str, problem: Problem[Case]) -> Iterator[Contender]:
    """The peer's variants. A 1-D problem is also offered as 2-D, for which peers often have better kernels."""
    peer = PEERS[name]
    if not peer.module:
        return
    if peer.reuses_buffers and (problem.direction != "forward" or problem.storage.device == "cuda"):
        return
    if peer.module != "pytorch" and not isinstance(problem.case, WindowCase):
        return  # the other peers are written only for windows
    prepare_environment()
    calls = getattr(import_module(f"{__name__}.{peer.module}"), peer.function)
    for form in [problem, problem.as_2d()] if problem.case.rank == 1 else [problem]:
        for call in calls(form):
            yield Contender(name, call, name if peer.reuses_buffers else "pytorch")


def network_contenders(name: str, model: nn.Module, x: Tensor, threads: int) -> Iterator[Contender]:
    """The peer's variants, to be called in inference mode. Each of a runtime's has worker threads of its own."""
    peer = PEERS[name]
    prepare_environment()
    calls = getattr(import_module(f"{__name__}.{peer.module}"), peer.network_function)
    for number, call in enumerate(calls(model, x, threads)):
        yield Contender(name, call, f"{name} {number}" if peer.reuses_buffers else "pytorch")
