"""Racing another version, end to end on tiny cases. The only speeds asserted on are those of calls made to sleep."""

import shutil
import subprocess
from pathlib import Path

import pytest

import slidewin
from slidewin import _cli
from slidewin._bench import against

PACKAGE = Path(slidewin.__file__).parent
OWN = "--shape 1x2x8x8 --kernel 2 --layout first"
SLEEPY = """
import time
def max_pool(*arguments, _right=max_pool, **keywords):
    time.sleep(0.02)
    return _right(*arguments, **keywords)
"""


@pytest.fixture
def other(tmp_path):
    """Makes a tree whose package ends in some more code, and has no benchmark."""

    def tree(code):
        package = tmp_path / "other" / "src" / "slidewin"
        shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__", "_bench"))
        with (package / "__init__.py").open("a") as file:
            file.write(code)
        return tmp_path / "other"

    return tree


def needs_commit(commit):
    if not shutil.which("git") or subprocess.run(["git", "-C", PACKAGE, "cat-file", "-e", commit]).returncode:
        pytest.skip(f"needs a checkout with the commit {commit}")


@pytest.mark.slow
def test_a_slower_version_has_the_larger_time(bench, other, tmp_path, capsys):
    status, (row,), printed = bench(f"{OWN} --numpy --against {other(SLEEPY)}")
    assert status == 0
    assert row["seconds"].keys() == row["against"].keys() == {"slidewin", "slidewin out="}
    assert all(row["against"][name] >= 0.02 > seconds for name, seconds in row["seconds"].items())
    assert "all, in time" in printed.out and "against the folder" in printed.out
    assert _cli.main(["report", str(tmp_path / "run.json")]) == 0
    assert "all, in time" in capsys.readouterr().out


@pytest.mark.slow
def test_first_calls_are_raced_in_fresh_processes(bench, other, monkeypatch):
    monkeypatch.setattr(against, "_FRESH_ROUNDS", 1)
    tree = other("import sys, time; time.sleep(2 * ('first_call' in sys.argv))")
    status, (row,), _ = bench(f"startup -k first-call --numpy --against {tree}")
    assert status == 0 and row["against"]["slidewin"] > 2 and row["seconds"]["slidewin"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "note"),
    [
        ("max_pool = avg_pool", "TypeError"),
        ("max_pool = min_pool", "wrong: result 0 is off"),
        ("import os; max_pool = lambda *_, **__: os._exit(1)", "crashed"),
    ],
)
def test_a_failure_of_the_other_version_is_only_noted(bench, other, code, note):
    status, (row,), _ = bench(f"{OWN} --numpy --against {other(code)}")
    assert status == 0 and note in row["notes"]["against"]
    assert "against" not in row and row["seconds"]["slidewin"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("commit", "arguments"),
    [
        ("953b8de", f"--op conv {OWN} --pass both"),
        ("f1c0d06", "large -k view-bgr-halve --dtype uint8"),
        ("f1c0d06", "networks --model squeezenet1_1 --batch 1"),
    ],
)
def test_an_old_commit_is_raced(bench, commit, arguments):
    needs_commit(commit)
    status, (row,), printed = bench(f"{arguments} --against {commit}")
    assert (status, row.get("notes")) == (0, None)
    assert row["against"].keys() == row["seconds"].keys()
    assert f"against {commit}" in printed.out


@pytest.mark.slow
def test_a_version_that_cannot_be_imported_is_refused(bench, other):
    status, rows, printed = bench(f"{OWN} --numpy --against {other('raise ImportError')}")
    assert (status, rows) == (2, None) and "cannot run this suite" in printed.err


def test_an_unknown_revision_is_refused(bench):
    needs_commit("HEAD")
    status, rows, printed = bench("--against no-such-revision")
    assert (status, rows) == (2, None) and "has no such revision" in printed.err


def test_a_revision_needs_git_and_a_checkout(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(against, "_PACKAGE", tmp_path / "site-packages" / "slidewin")
    for git, message in (None, "needs git"), ("git", "needs a git checkout"):
        monkeypatch.setattr(against.shutil, "which", lambda name, git=git: git)
        status, _, printed = bench("--against HEAD")
        assert status == 2 and message in printed.err


@pytest.mark.parametrize("arguments", ["--against HEAD --peers torch", "--against HEAD --chart a.svg", "--against="])
def test_a_race_has_no_peers_and_no_chart(bench, arguments):
    status, _, printed = bench(arguments)
    assert status == 2 and "--against needs" in printed.err
