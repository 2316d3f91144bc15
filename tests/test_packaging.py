"""The package as a user gets it: installed elsewhere, with NumPy and llvmlite and nothing more. No network is used."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import fresh
import slidewin

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
DEPENDENCIES = ("numpy", "llvmlite")
USE = """
import importlib.util, numpy, slidewin
assert importlib.util.find_spec("torch") is None
print(slidewin.__file__)
print(slidewin.max_pool(numpy.arange(16.0).reshape(4, 4), 2).tolist())
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def pip(verb, *arguments):
    run(sys.executable, "-m", "pip", verb, "--isolated", "--no-index", "--no-deps", "--no-build-isolation", *arguments)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the working tree's package, so that what is tested need not have been committed."""
    pytest.importorskip("hatchling")
    copy = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    pip("wheel", "--wheel-dir", directory, source)
    return next(directory.iterdir())


@pytest.fixture(scope="module")
def git_url(source):
    if shutil.which("git") is None:
        pytest.skip("needs git")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "--message", "Copy"]):
        run(*git, *arguments)
    return f"git+{source.as_uri()}"


def requirements(wheel, system, machine, extra=""):
    (distribution,) = importlib.metadata.distributions(path=[str(wheel)])
    environment = {"sys_platform": system, "platform_machine": machine, "extra": extra}
    declared = map(Requirement, distribution.requires)
    return [each for each in declared if each.marker is None or each.marker.evaluate(environment)]


def test_the_wheel_is_pure_and_typed_and_needs_little(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    assert "slidewin/py.typed" in zipfile.ZipFile(wheel).namelist()
    assert wheel.name.startswith(f"slidewin-{slidewin.__version__}-")
    assert sorted(each.name for each in requirements(wheel, "linux", "x86_64")) == sorted(DEPENDENCIES)


@pytest.mark.parametrize(
    ("system", "machine", "has_new_llvmlite", "has_triton"),
    [
        ("linux", "x86_64", True, True),
        ("linux", "aarch64", True, True),
        ("darwin", "x86_64", False, False),
        ("darwin", "arm64", True, False),
        ("win32", "AMD64", True, False),
    ],
)
def test_a_platform_is_asked_only_for_wheels_that_it_has(wheel, system, machine, has_new_llvmlite, has_triton):
    needed = requirements(wheel, system, machine, extra="cuda")
    llvmlite = [each.specifier for each in needed if each.name == "llvmlite"]
    assert all("0.45.1" in versions for versions in llvmlite)
    assert all("0.46.0" in versions for versions in llvmlite) == has_new_llvmlite
    assert any(each.name == "triton" for each in needed) == has_triton


@pytest.mark.parametrize(("system", "machine"), [("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64")])
@pytest.mark.parametrize("python", ["3.11", "3.14"])
def test_every_dependency_of_the_make_targets_has_one_pin_that_fits(wheel, system, machine, python):
    lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    environment = {"sys_platform": system, "platform_machine": machine, "python_full_version": f"{python}.0"}
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    pins = [pin for pin in pins if pin.marker is None or pin.marker.evaluate(environment)]
    for needed in requirements(wheel, system, machine, "test") + requirements(wheel, system, machine, "bench"):
        matches = [pin.specifier for pin in pins if pin.name == canonicalize_name(needed.name)]
        assert len(matches) == 1, f"run `make constraints` to pin {needed}"
        (exact,) = matches[0]
        assert exact.operator == "==" and exact.version in needed.specifier


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_installed_without_pytorch(origin, request, tmp_path):
    site = tmp_path / "site"
    pip("install", "--target", site, request.getfixturevalue(origin))
    for distribution in map(importlib.metadata.distribution, DEPENDENCIES):
        for top in {file.parts[0] for file in distribution.files} - {".."}:
            (site / top).symlink_to(distribution.locate_file(top))

    def python(*arguments):
        return run(sys.executable, "-S", *arguments, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})

    location, result = python("-c", USE).splitlines()
    assert Path(location).is_relative_to(site)
    assert result == "[[5.0, 7.0], [13.0, 15.0]]"
    assert slidewin.__version__ in python("-m", "slidewin", "info")
    assert slidewin.__version__ in python(site / "bin" / "slidewin", "info")


def optional_modules_imported():
    y, indices = slidewin.max_pool([[1.0, 2.0]], (2,), return_indices=True)
    slidewin.depthwise_conv(slidewin.avg_pool(slidewin.max_unpool(y, indices, (2,)), 1), [[[1.0]]])
    return [name for name in ("torch", "triton", "dask", "ml_dtypes", "scipy") if name in sys.modules]


def test_numpy_use_imports_nothing_optional():
    assert fresh.run(optional_modules_imported) == []
