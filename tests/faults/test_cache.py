"""Whatever state the disk cache is in, results are right. Each use is a new process, with nothing in memory."""

import compileall
import errno
import os
import platform
import shutil
import signal
import stat
import sys
import tracemalloc
from pathlib import Path
from unittest import mock

import llvmlite.binding
import pytest

import accuracy
import fresh
import geometry
import slidewin
from slidewin._runtime import compiler, disk_cache

pytestmark = pytest.mark.slow

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and limits")

WORKER = 2
ALL = WORKER + 2
"""The kernels of `use`: the two that run every program and claim its tasks, and one for each pool."""
AVERAGE = 2
"""The kernels of an average: the pool, and the one that mends an overflow."""


def use(names=("max_pool", "min_pool")):
    """Checks some pools, and returns how many kernels had to be compiled."""
    x, options = geometry.values(geometry.generator(), (3, 20, 40), "float32"), {"kernel_size": (2, 2)}
    with mock.patch.object(compiler, "build_module", wraps=compiler.build_module) as build:
        for name in names:
            accuracy.check_pool(name, x, options, getattr(slidewin, name)(x, **options))
    return build.call_count


def compiles(directory, function=use, *arguments, **environment):
    return fresh.run(function, *arguments, SLIDEWIN_CACHE_DIR=directory, **environment)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    assert compiles(directory) == len(list(directory.iterdir())) == ALL
    return directory


@pytest.fixture
def filled(template, tmp_path):
    return shutil.copytree(template, tmp_path / "cache")


def test_a_second_process_compiles_nothing(filled):
    assert compiles(filled) == 0


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-100], lambda data: data + b"\0", flip_a_bit],
    ids=["empty", "truncated", "extended", "flipped"],
)
def test_a_damaged_file_is_replaced(template, filled, damage):
    file = min(filled.iterdir())
    file.write_bytes(damage(file.read_bytes()))
    assert compiles(filled) == 1
    assert file.read_bytes() == (template / file.name).read_bytes()


def test_one_kernel_cannot_pass_for_another(filled):
    shutil.copy(*sorted(filled.iterdir())[:2])
    assert compiles(filled) == 1


@posix_only
@pytest.mark.parametrize("make", ["mkdir", "mkfifo"])
def test_an_entry_that_is_no_file(filled, make):
    file = min(filled.iterdir())
    file.unlink()
    getattr(os, make)(file)
    assert compiles(filled) == 1


def use_another_version():
    compiler._generator_digest = lambda: "another"
    return use()


def use_another_llvm():
    llvmlite.binding.llvm_version_info = (1, 0, 0)
    return use()


@pytest.mark.parametrize("function", [use_another_version, use_another_llvm])
def test_kernels_of_another_version_are_not_used(filled, function):
    assert compiles(filled, function) == ALL


def without_sources(folder, version, zipped):
    """A copy of the package that claims to be `version`, in which no source file can be found. Gives its path."""
    package = shutil.copytree(Path(slidewin.__file__).parent, folder / version / "slidewin")
    (package / "_core" / "version.py").write_text(f"__version__ = {version!r}")
    if zipped:
        return shutil.make_archive(folder / version, "zip", folder / version)
    compileall.compile_dir(package, quiet=1, legacy=True)
    for source in list(package.rglob("*.py")):
        source.unlink()
    return folder / version


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "pyc"])
def test_versions_without_sources_are_told_apart(tmp_path, zipped):
    old, new = (without_sources(tmp_path, version, zipped) for version in ("1.0", "1.1"))
    assert [compiles(tmp_path / "cache", PYTHONPATH=path) for path in (old, old, new)] == [ALL, 0, ALL]


def test_reading_takes_memory_for_the_kernel_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("SLIDEWIN_CACHE_DIR", str(tmp_path))
    disk_cache.write("key", b"code")
    tracemalloc.start()
    try:
        assert disk_cache.read("key") == b"code"
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(platform.machine().lower() not in ("x86_64", "amd64"), reason="needs two targets that run here")
def test_kernels_of_another_cpu_are_not_used(tmp_path):
    assert compiles(tmp_path, SLIDEWIN_TARGET="sse2") == ALL
    assert compiles(tmp_path, SLIDEWIN_TARGET=None) == ALL


def use_after_removal():
    use(["max_pool"])
    shutil.rmtree(disk_cache.directory())
    return use()


def test_a_missing_directory_is_made_and_made_again(tmp_path):
    assert compiles(tmp_path / "a" / "b", use_after_removal) == 1
    assert compiles(tmp_path / "a" / "b") == WORKER + 1


def test_a_directory_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    assert compiles(tmp_path / "file" / "cache") == ALL


def use_read_only():
    """Permissions do not bind root, so writes are refused as a read-only file system would."""
    real_open = os.open

    def open_for_reading(path, flags, *rest, **options):
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)
        return real_open(path, flags, *rest, **options)

    os.open = open_for_reading
    return use(["max_pool", "min_pool", "avg_pool"])


def test_a_read_only_cache_is_still_read(filled):
    assert compiles(filled, use_read_only) == AVERAGE
    assert len(list(filled.iterdir())) == ALL


def use_a_full_disk():
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    return use()


@posix_only
def test_a_full_disk_leaves_no_partial_file(tmp_path):
    assert compiles(tmp_path, use_a_full_disk, PYTHONDONTWRITEBYTECODE=1) == ALL
    assert list(tmp_path.iterdir()) == []


def test_several_processes_fill_one_cache(tmp_path):
    directory = tmp_path / "cache"
    processes = [fresh.start(use, SLIDEWIN_CACHE_DIR=directory) for _ in range(3)]
    assert sum(map(fresh.finish, processes)) >= ALL
    assert len(list(directory.iterdir())) == ALL
    assert compiles(directory) == 0


def use_without_a_umask():
    os.umask(0)
    return use()


@posix_only
def test_the_default_cache_is_private(tmp_path):
    assert compiles(None, use_without_a_umask, HOME=tmp_path, XDG_CACHE_HOME=None) == ALL
    (directory,) = tmp_path.rglob("slidewin")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (directory, *directory.iterdir())] == [0o700] + [0o600] * ALL


@posix_only
def test_a_file_that_others_may_write_is_not_run(filled):
    min(filled.iterdir()).chmod(0o666)
    assert compiles(filled) == 1


def use_as_another_user():
    other = os.geteuid() + 1
    os.geteuid = lambda: other
    return use()


@posix_only
def test_another_users_file_is_not_run(filled):
    assert compiles(filled, use_as_another_user) == ALL


def test_the_oldest_kernels_make_room_and_nothing_else_does(filled):
    old, notes = min(filled.iterdir()).with_stem("old"), filled / "notes.txt"
    for file in (old, notes):
        with file.open("wb") as stream:
            stream.truncate(disk_cache.MAX_BYTES)
        os.utime(file, (0, 0))
    assert compiles(filled, use, ["avg_pool"]) == AVERAGE
    assert (old.exists(), notes.exists()) == (False, True)
    assert compiles(filled) == 0
