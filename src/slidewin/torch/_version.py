"""The versions of PyTorch that the drop-in knows."""

from __future__ import annotations

import torch

OLDEST = (2, 11)
NEWEST_TESTED = (2, 14)


def version() -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])
