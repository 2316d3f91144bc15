"""The hardware and the libraries at hand, in words."""

from __future__ import annotations

import platform
import re
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path


def hardware(device: str, threads: int) -> str:
    return gpu() if device == "cuda" else f"{processor()}, {threads} thread{'s' * (threads > 1)}"


def processor() -> str:
    listing = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)$", listing.read_text(), re.MULTILINE) if listing.exists() else None
    name = named[1] if named else platform.processor() or platform.machine()
    return " ".join(re.sub(r"\((R|TM)\)", "", name).split())


def package_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


def cuda_obstacle() -> str | None:
    """Returns why our CUDA kernels cannot run, if they cannot."""
    if not find_spec("torch"):
        return "needs PyTorch and Triton"
    import torch

    from slidewin._cuda.support import obstacle

    if not torch.cuda.is_available():
        return "no device"
    return obstacle() and f"slidewin has no kernels {obstacle()}"


def gpu() -> str:
    import torch

    return str(torch.cuda.get_device_name())
