"""What the operating system says of this machine: its cores, its caches, and the features of an Arm CPU.

Each system has one function here. A fact that it withholds, as a sandbox may, is 0 or missing from the result.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import platform
import struct
import sys
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Hardware(NamedTuple):
    line_bytes: int = 0
    cache_bytes: int = 0
    """A performance core has so much of the second-level cache to itself."""
    slow_cores: frozenset[int] = frozenset()
    """These are the numbers of the efficiency cores. Each would hold up the others with its last task."""
    arm_features: tuple[str, ...] = ()
    """The features have LLVM's names."""


_CPUS = Path("/sys/devices/system/cpu")
_LEAST_CAPACITY = 0.5
"""A core with less than this share of the fastest one's speed is an efficiency core."""
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_LINUX_FEATURES = {"lse": (_AT_HWCAP, 1 << 8), "bf16": (_AT_HWCAP2, 1 << 14)}
_MACOS_FEATURES = {"lse": "hw.optional.arm.FEAT_LSE", "bf16": "hw.optional.arm.FEAT_BF16"}
_WINDOWS_FEATURES = {"lse": 34, "bf16": 68}
_WINDOWS_RECORD = struct.Struct("<Qi4xBxHI8x")
"""This is a SYSTEM_LOGICAL_PROCESSOR_INFORMATION: a mask of CPUs, a kind, and a cache's level, line and size."""
_RELATION_CORE, _RELATION_CACHE = 0, 2
_MOST_RECORDS = 1024


@cache
def system_library() -> ctypes.CDLL:
    """On 64 bits, Windows calls its own functions as it does those of C."""
    return ctypes.CDLL("kernel32" if sys.platform == "win32" else None)


def address_of_function(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


@cache
def hardware() -> Hardware:
    is_arm = platform.machine().lower() in ("aarch64", "arm64")
    if sys.platform == "win32":
        return _on_windows(is_arm)
    if sys.platform == "darwin":
        return on_macos(_sysctl)
    return on_linux(_CPUS)._replace(arm_features=_features_on_linux() if is_arm and sys.platform == "linux" else ())


def on_linux(cpus: Path) -> Hardware:
    """The caches are those of the first of the fastest cores, so that they do not depend on where the process runs."""
    capacities = {int(file.parent.name[3:]): _number_in(file) for file in cpus.glob("cpu[0-9]*/cpu_capacity")}
    fastest = max(sorted(capacities), key=capacities.__getitem__, default=0)
    slow = [cpu for cpu, capacity in capacities.items() if capacity < _LEAST_CAPACITY * capacities[fastest]]
    found, core = Hardware(slow_cores=frozenset(slow)), cpus / f"cpu{fastest}"
    for level in core.glob("cache/index*"):
        if _number_in(level / "level") == 2:
            sharers = _cpus_in(level / "shared_cpu_map") // _cpus_in(core / "topology" / "thread_siblings")
            nbytes = 1024 * _number_in(level / "size") // max(1, sharers)
            found = found._replace(line_bytes=_number_in(level / "coherency_line_size"), cache_bytes=nbytes)
    return found


def _number_in(file: Path, base: int = 10) -> int:
    """A size ends in K, and a mask has commas."""
    with contextlib.suppress(OSError, ValueError):
        return int(file.read_text().strip().removesuffix("K").replace(",", ""), base)
    return 0


def _cpus_in(mask: Path) -> int:
    return max(1, _number_in(mask, 16).bit_count())


def _features_on_linux() -> tuple[str, ...]:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", system_library()))
    return tuple([name for name, (word, bit) in _LINUX_FEATURES.items() if getauxval(word) & bit])


def on_macos(sysctl: Callable[[str], int]) -> Hardware:
    """A process cannot choose its cores there, so only the count of the slow ones means anything."""
    shared_bytes, sharers = sysctl("hw.perflevel0.l2cachesize"), sysctl("hw.perflevel0.cpusperl2")
    cores = sysctl("hw.logicalcpu")
    return Hardware(
        line_bytes=sysctl("hw.cachelinesize"),
        cache_bytes=shared_bytes // sharers if sharers else sysctl("hw.l2cachesize"),
        slow_cores=frozenset(range(sysctl("hw.perflevel0.logicalcpu") or cores, cores)),
        arm_features=tuple([name for name, key in _MACOS_FEATURES.items() if sysctl(key)]),
    )


def _sysctl(name: str) -> int:
    value, size = ctypes.c_int64(0), ctypes.c_size_t(8)
    system_library().sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def _on_windows(is_arm: bool) -> Hardware:
    kernel32, buffer = system_library(), ctypes.create_string_buffer(_MOST_RECORDS * _WINDOWS_RECORD.size)
    size = ctypes.c_uint32(len(buffer))
    kernel32.GetLogicalProcessorInformation(buffer, ctypes.byref(size))
    records = list(_WINDOWS_RECORD.iter_unpack(buffer.raw[: size.value]))
    cores = [mask for mask, kind, *_ in records if kind == _RELATION_CORE]
    caches = [
        (nbytes // max(1, sum([bool(core & mask) for core in cores])), line)
        for mask, kind, level, line, nbytes in records
        if (kind, level) == (_RELATION_CACHE, 2)
    ]
    cache_bytes, line_bytes = max(caches, default=(0, 0))
    features = [name for name, key in _WINDOWS_FEATURES.items() if is_arm and kernel32.IsProcessorFeaturePresent(key)]
    return Hardware(line_bytes, cache_bytes, arm_features=tuple(features))


def usable_cores() -> int:
    """Returns how many cores this process may use, within its container's quota. Efficiency cores count only alone."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    return min([len(allowed - hardware().slow_cores or allowed), *cpu_quotas()])


def cpu_quotas(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> Iterator[int]:
    """Returns the CPU quotas of this process's control group and its ancestors, in whole cores."""
    groups = {Path()}
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            group = Path(line.split(":", 2)[-1].lstrip("/"))
            groups.update([group, *group.parents])
    for group in groups:
        for files in (
            [root / group / "cpu.max"],
            [root / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")],
        ):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)
