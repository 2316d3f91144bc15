"""A race between this version of slidewin and another.

Both are treated alike. Each is copied to a temporary folder, is given this version's benchmark, and runs in a worker
process with an empty kernel cache. The two take turns, and one is idle while the other is timed.
"""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import tempfile
import tomllib
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from slidewin._bench.bench import Bench, Key, Worker
from slidewin._bench.job import Request
from slidewin._bench.results import AGAINST, OURS, ResultRow
from slidewin._bench.timing import Contender, duel, turn_length

_PACKAGE = Path(__file__).parents[1]
_ROUNDS = 10
_FRESH_ROUNDS = 3  # for what cannot be repeated in a process, after one round that only fills the disk caches


class Versions:
    """The two versions have a worker each, until `cleanup` is closed."""

    def __init__(self, request: Request, cleanup: ExitStack) -> None:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slidewin-against-")))
        other, self.other_name = _find(request.against, folder)
        self._workers = {}
        for side, package, home in (OURS, _PACKAGE, folder / "a"), (AGAINST, other, folder / "b"):
            _install(package, home)
            path = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
            worker = Worker(request, PYTHONPATH=path, SLIDEWIN_CACHE_DIR=str(home / "cache"))
            cleanup.callback(worker.stop)
            self._workers[side] = worker
        try:
            self._workers[AGAINST].call(bool)  # any call starts it
        except ChildProcessError:
            raise ValueError(f"--against {request.against}: that version cannot run this suite; see above") from None

    def measure(self, number: int, seconds: float) -> list[ResultRow]:
        """Checks a job in both versions, and times each of our contenders against its twin."""
        rows, keys = self._workers[OURS].call(Bench.enter, number)
        _, other_keys = self._enter_other(number, rows)
        if not (keys or rows[0].failed or AGAINST in rows[0].notes):
            return [self._in_fresh_processes(number, rows[0])]
        for key in keys:
            row, name = rows[key[0]], key[1]
            if key in other_keys:
                twins = [self._contender(side, key, turn_length(seconds, _ROUNDS)) for side in (AGAINST, OURS)]
                times = duel(twins, seconds, _ROUNDS)
                row.seconds[name], row.against[name] = times[OURS], times[AGAINST]
            else:
                row.seconds[name] = self._workers[OURS].call(Bench.take_turn, key, seconds)
        return rows

    def _contender(self, side: str, key: Key, seconds: float) -> Contender:
        turn = partial(self._workers[side].call, Bench.take_turn, key, seconds)
        return Contender(side, turn, stopwatch=turn)

    def _enter_other(self, number: int, rows: list[ResultRow]) -> tuple[list[ResultRow], list[Key]]:
        """Notes in our rows where the other version fails, which is no failure of the run."""
        try:
            other_rows, keys = self._workers[AGAINST].call(Bench.enter, number)
        except ChildProcessError as error:
            other_rows, keys = [ResultRow(row.name, notes={OURS: str(error)}) for row in rows], []
        for row, other in zip(rows, other_rows, strict=True):
            if OURS in other.notes:
                row.notes[AGAINST] = other.notes[OURS]
        return other_rows, keys

    def _in_fresh_processes(self, number: int, row: ResultRow) -> ResultRow:
        """Returns the row with the medians of alternating rounds, in each of which a version starts afresh."""
        figures: dict[str, list[float]] = {OURS: [], AGAINST: []}
        for lap in range(_FRESH_ROUNDS):
            for side in (AGAINST, OURS) if lap % 2 == 0 else (OURS, AGAINST):
                self._workers[side].stop()
                if side == AGAINST:
                    (measured,), _ = self._enter_other(number, [row])
                else:
                    (measured,), _ = self._workers[OURS].call(Bench.enter, number)
                if measured.failed:
                    return row if side == AGAINST else measured
                figures[side].append(measured.figures[OURS])
        row.figures[OURS], row.against[OURS] = (statistics.median(figures[side]) for side in (OURS, AGAINST))
        return row


def _find(name: str, folder: Path) -> tuple[Path, str]:
    """Returns the package that a folder or a git revision holds, and what to call it. A revision goes into `folder`."""
    for package in Path(name, "src", "slidewin"), Path(name, "slidewin"):
        if (package / "__init__.py").is_file():
            return package.absolute(), f"the folder {name}"
    checkout, problem = _PACKAGE.parents[1], f"--against {name}: that is no folder with slidewin's source, and"
    if not shutil.which("git"):
        raise ValueError(f"{problem} a revision needs git, which is not installed")
    if not (checkout / ".git").exists():
        raise ValueError(f"{problem} a revision needs a git checkout, which {_PACKAGE} is not in")

    def git(failure: str, *arguments: str) -> str:
        done = subprocess.run(["git", "-C", checkout, *arguments], capture_output=True, text=True)
        if done.returncode:
            raise ValueError(f"{problem} {failure}. {done.stderr}".strip())
        return done.stdout.strip()

    lookup = "rev-parse", "--verify", "--quiet", "--short", "--end-of-options", f"{name}^{{commit}}"
    commit = git(f"{checkout} has no such revision", *lookup)
    archive = folder / "other.zip"
    git("the revision lacks it too", "archive", f"--output={archive}", commit, "src/slidewin", "pyproject.toml")
    shutil.unpack_archive(archive, folder)
    return folder / "src" / "slidewin", commit


def _install(package: Path, home: Path) -> None:
    """Copies a package into `home` with our benchmark, and with the entry point by which PyTorch finds its back end."""
    shutil.copytree(package, home / "slidewin", ignore=shutil.ignore_patterns("__pycache__", "_bench"))
    shutil.copytree(_PACKAGE / "_bench", home / "slidewin" / "_bench", ignore=shutil.ignore_patterns("__pycache__"))
    project = package.parents[1] / "pyproject.toml"
    settings = tomllib.loads(project.read_text("utf-8")) if project.is_file() else {}
    if backend := settings.get("project", {}).get("entry-points", {}).get("torch_dynamo_backends", {}).get("slidewin"):
        metadata = home / "slidewin-0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: slidewin\nVersion: 0\n")
        (metadata / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nslidewin = {backend}\n")
