"""The Pythons of other platforms, as `.ci/fetch-pythons` leaves them, each with this package's wheel installed."""

import json
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import fresh

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PYTHONS = Path(os.environ.get("SLIDEWIN_TEST_PYTHONS") or ROOT / ".pythons").absolute()
ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")


@dataclass
class Guest:
    """A foreign Python. The processes of one test share a folder, and with it a kernel cache."""

    command: list
    environment: dict
    packages: Path
    installed: Path
    folder: Path

    def run(self, name, *arguments, also=()):
        """The result of a function of guest.py, in a new process. `also` names further folders of packages."""
        path = [self.installed, self.packages, *map(fetched, also), HERE.parent]
        call = {"path": path, "name": name, "arguments": arguments}
        process = subprocess.run(
            [*self.command, "-I", "-X", "faulthandler", HERE / "guest.py"],
            input=json.dumps(call, default=str),
            capture_output=True,  # Python in Wine starts with pipes as its streams, but not with pytest's files
            text=True,
            errors="replace",
            cwd=self.folder,
            env={**self.environment, "SLIDEWIN_CACHE_DIR": "cache"},
            timeout=fresh.PATIENCE,
        )
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)


def fetched(name):
    if not (PYTHONS / name / "fetched").exists():
        pytest.skip(f"needs {PYTHONS / name}, from .ci/fetch-pythons")
    return PYTHONS / name


def program(name):
    if platform.system() != "Linux" or shutil.which(name) is None:
        pytest.skip(f"needs Linux and {name}")
    return name


def host_environment():
    return {name: value for name, value in os.environ.items() if not name.startswith("SLIDEWIN_")}


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """The folder into which pip has installed a wheel of the working tree."""
    pytest.importorskip("hatchling")
    dist, site = tmp_path_factory.mktemp("dist"), tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "--quiet", "--isolated"]
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *offline, "--wheel-dir", dist, ROOT], check=True)
    subprocess.run([*pip, "install", *offline, "--target", site, *dist.iterdir()], check=True)
    return site


@pytest.fixture(scope="session")
def wine_environment(tmp_path_factory):
    """For a Windows of the tests' own, which is shut down and removed afterwards."""
    wine, server, prefix = program("wine"), program("wineserver"), tmp_path_factory.mktemp("wine")
    environment = {
        **host_environment(),
        "WINEPREFIX": str(prefix),
        "WINEDEBUG": "-all",
        "KMP_AFFINITY": "disabled",  # or PyTorch's OpenMP asks about NUMA nodes, which Wine cannot answer
        # No .NET, browser or debugger, which would wait for a click. NumPy 2 needs Python's C runtime, not Wine's.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe,winemenubuilder.exe=;ucrtbase=n,b",
    }
    subprocess.run([server, "-p60"], env=environment, check=True)  # it outlives its last process by so many seconds
    subprocess.run([wine, "wineboot", "--init"], env=environment, timeout=fresh.PATIENCE, check=True)
    yield environment
    subprocess.run([server, "--kill"], env=environment, check=False)  # fails if it has ended by itself
    subprocess.run([server, "--wait"], env=environment, check=True)
    shutil.rmtree(prefix)


@pytest.fixture
def guest(request, tmp_path):
    """Its parameter is the name of a folder of packages, such as "windows-oldest"."""
    system = request.param.partition("-")[0]
    python, packages = fetched(f"{system}-python"), fetched(request.param)
    if system == "windows":
        command, environment = ["wine", python / "python.exe"], request.getfixturevalue("wine_environment")
    else:
        if platform.machine() != "aarch64" and not (ARM_LIBRARIES / "lib" / "libc.so.6").exists():
            pytest.skip(f"needs a C library for AArch64 in {ARM_LIBRARIES}")
        command = [program("qemu-aarch64"), "-cpu", "neoverse-n1", "-L", ARM_LIBRARIES, python / "bin" / "python"]
        environment = host_environment()
    return Guest(command, environment, packages, request.getfixturevalue("installed"), tmp_path)
