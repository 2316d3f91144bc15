"""Compiled kernels on disk. The cache is disposable: whatever is wrong with it, the kernel is compiled again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import sys
from pathlib import Path

MAX_BYTES = 64 << 20
_SUFFIX = ".kernel"
_DIGEST_BYTES = 32


def directory() -> Path | None:
    chosen = os.environ.get("SLIDEWIN_CACHE_DIR")
    if chosen:
        return Path(chosen)
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    base = base or os.path.expanduser("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
    return Path(base, "slidewin") if os.path.isabs(base) else None


def read(key: str) -> bytes | None:
    path = _path(key)
    if path is None:
        return None
    try:
        with open(os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)), "rb") as file:
            status = os.fstat(file.fileno())
            if not _is_private(status) or status.st_size > MAX_BYTES:
                return None
            digest, code = file.read(_DIGEST_BYTES), file.read(status.st_size)
    except OSError:
        return None
    return code if digest == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    path = _path(key)
    if path is None:
        return
    draft = path.with_name(f"draft-{os.urandom(8).hex()}{_SUFFIX}")
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_digest(key, code) + code)
        os.replace(draft, path)
        _trim()
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


def entries() -> list[tuple[float, int, str]]:
    """Returns the age, size and path of each file, oldest first."""
    found = []
    folder = directory()
    if folder is not None:
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            for entry in listing:
                if entry.name.endswith(_SUFFIX):
                    with contextlib.suppress(OSError):
                        found.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    return sorted(found)


def _trim() -> None:
    files = entries()
    excess = sum(size for _, size, _ in files) - MAX_BYTES
    for _, size, path in files:
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            os.unlink(path)
        excess -= size


def _path(key: str) -> Path | None:
    folder = directory()
    return None if folder is None else folder / (hashlib.sha256(key.encode()).hexdigest()[:40] + _SUFFIX)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_private(status: os.stat_result) -> bool:
    """A file that someone else could have written is never run."""
    if not stat.S_ISREG(status.st_mode):
        return False
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)
