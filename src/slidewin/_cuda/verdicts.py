"""A verdict is what a measurement on the user's GPU has decided for a kind of call. It is kept in the kernel cache."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress

import torch

from slidewin._runtime import disk_cache

_known: dict[str, str] = {}
_measuring = threading.RLock()
"""Two measurements at once would spoil each other. One may need another, as the drop-in's needs the kernels tuned."""


def is_switched_off() -> bool:
    return os.environ.get("SLIDEWIN_CUDA_TUNING") == "0"


def recall(kind: str) -> str | None:
    if kind not in _known and (stored := disk_cache.read(kind)) is not None:
        _known[kind] = stored.decode()
    return _known.get(kind)


def settle(kind: str, device: int, measure: Callable[[], str | None]) -> str | None:
    """Returns the verdict, from `measure` if there is none yet. It is None if none can be had now.

    Measuring waits for the device, which the capture of a graph forbids. Without the memory for it, a call goes on.
    """
    with torch.cuda.device(device):
        if recall(kind) is not None or is_switched_off() or torch.cuda.is_current_stream_capturing():
            return recall(kind)
        with _measuring:
            if recall(kind) is None:
                with suppress(torch.OutOfMemoryError):
                    _remember(kind, measure())
    return recall(kind)


def _remember(kind: str, verdict: str | None) -> None:
    if verdict is not None:
        _known[kind] = verdict
        disk_cache.write(kind, verdict.encode())


def is_postponed(device: int) -> bool:
    """Whether only the capture of a graph stands in the way of measuring, so that a later call should ask again."""
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing() and not is_switched_off()
