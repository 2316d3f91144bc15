"""The libraries that we are compared with. Each has a module here, imported only if it is asked for."""

from __future__ import annotations

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from slidewin._bench.feeds import Feeds
from slidewin._bench.timing import Contender
from slidewin._bench.trial import Trial

if TYPE_CHECKING:
    from torch import Tensor, nn

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


class Peer(NamedTuple):
    title: str
    needs: tuple[str, ...]
    reuses_buffers: bool = False
    """Whether it meets our call with `out=`. If so it runs only windows, only forward and only on the CPU."""
    calls: str = ""
    """This function yields a call for each setting worth trying on a trial. Without it, `images.py` has the calls."""
    network_calls: str = ""
    """This function does the same for a PyTorch model, its input and a number of threads."""
    file_calls: str = ""
    """This function does the same for an ONNX model, its feeds and a number of threads."""


PEERS = {
    "torch": Peer("PyTorch", ("torch",), False, "pytorch:eager", "pytorch:eager_network"),
    "compile": Peer("torch.compile", ("torch",), False, "pytorch:compiled", "pytorch:compiled_network"),
    "onnxruntime": Peer(
        "ONNX Runtime", ("onnxruntime", "onnx"), True, "onnx_runtime:calls", "onnx_runtime:network", "onnx_runtime:file"
    ),
    "openvino": Peer("OpenVINO", ("openvino",), True, "open_vino:calls", "open_vino:network", "open_vino:file"),
    "opencv": Peer("OpenCV", ("cv2",), True, "filters:opencv"),
    "scipy": Peer("SciPy", ("scipy",), True, "filters:scipy"),
    "bottleneck": Peer("bottleneck", ("bottleneck",)),
    "copying": Peer("copying first", ("numpy",), True),
}


def prepare_environment() -> None:
    """Makes the settings that the peers read as they load."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # a pool of compilers would start up during timing
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # PyTorch's profiler would write over our progress
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # Importing OpenVINO sends an event through this package. With its import made to fail, OpenVINO uses a stub.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def keep_freed_memory() -> None:
    """Spares a peer the page faults of each large result, since we reuse ours."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def installed(name: str) -> bool:
    return all(find_spec(module) for module in PEERS[name].needs)


def version(name: str) -> str:
    prepare_environment()
    return str(import_module(PEERS[name].needs[0]).__version__).partition("-")[0]


def contenders(name: str, trial: Trial) -> Iterator[Contender]:
    """Yields the peer's variants. A 1-D trial is also offered as 2-D, for which peers often have better kernels."""
    peer = PEERS[name]
    is_window_forward = trial.case.kernel and trial.direction == "forward" and trial.storage.device != "cuda"
    if not peer.calls or (peer.reuses_buffers and not is_window_forward):
        return
    prepare_environment()
    calls = resolve_name(f"{__name__}.{peer.calls}")
    for form in [trial, trial.as_2d()] if trial.case.rank == 1 else [trial]:
        for call in calls(form):
            yield Contender(name, call, name if peer.reuses_buffers else "pytorch")


def file_contenders(name: str, path: str, feeds: Feeds, threads: int) -> Iterator[Contender]:
    prepare_environment()
    calls = PEERS[name].file_calls
    for number, call in enumerate(resolve_name(f"{__name__}.{calls}")(path, feeds, threads) if calls else ()):
        yield Contender(name, call, f"{name} {number}")


def network_contenders(name: str, model: nn.Module, x: Tensor, threads: int) -> Iterator[Contender]:
    """Yields the peer's variants, to be called in inference mode. Each of a runtime's has its own worker threads."""
    peer = PEERS[name]
    prepare_environment()
    calls = resolve_name(f"{__name__}.{peer.network_calls}")
    for number, call in enumerate(calls(model, x, threads)):
        yield Contender(name, call, f"{name} {number}" if peer.reuses_buffers else "pytorch")
