"""What a run measured, the figures that follow from it, and its form on disk."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from slidewin._bench.peers import PEERS

OURS = "slidewin"
OURS_OUT = "slidewin out="
OURS_UNFROZEN = "slidewin, not frozen"
OURS_PROGRAM = "slidewin, program alone"
OURS_SESSION = "slidewin, ONNX session"
OURS_FLOAT32 = "slidewin, float32"
OUR_CONTENDERS = (OURS, OURS_OUT, OURS_UNFROZEN, OURS_PROGRAM)
AGAINST = "against"
"""The other version of slidewin goes by this name in notes and among the versions."""
EAGER_LAST = "torch, channels-last"
REPEATED, BEYOND = "repeated", "beyond"
"""In a stream of new sizes, these name the mean of the same calls made again, and the median difference from those."""
COPY = "copy"
MULTIPLY = "multiply"
PASSES = {"forward": "forward", "backward": "backward", "both": "forward plus backward"}

Scaling = dict[str, dict[str, float]]
"""These are figures, mostly seconds, by contender and then by the number of threads."""


class WrongResult(Exception):
    """A result of ours differs from the right one."""


@dataclass
class ResultRow:
    """A row is one case in one layout, dtype and pass. Saved files hold its fields, so none may be renamed."""

    name: str
    what: str = ""
    layout: str = ""
    dtype: str = ""
    direction: str = ""
    bytes: int = 0
    flops: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    """A call takes so long, by contender. For a model, "torch" is the drop-in off."""
    launch: dict[str, float] = field(default_factory=dict)
    """The host spends so many seconds in a call to a GPU."""
    operators: dict[str, list[float]] = field(default_factory=dict)
    """A model spends so many seconds in each kind of operator, with the drop-in off and on."""
    kernels: int = 0
    """So many kernels were compiled, from an empty cache."""
    notes: dict[str, str] = field(default_factory=dict)
    """A note says why a contender failed, or how its result differs."""
    family: str = ""
    """A kernel's row is averaged with its family. Files that hold only pools and convolutions may name none."""
    share_left: float | None = None
    """This fraction of a compiled network's time is spent in steps left to PyTorch."""
    memory: dict[str, int] = field(default_factory=dict)
    """So many bytes are resident, by contender or by the number of sizes seen."""
    graphs: int = 0
    """Dynamo traced so many graphs."""
    against: dict[str, float] = field(default_factory=dict)
    """The other version of slidewin has these `figures`."""
    scaling: Scaling = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    """A result differs from float64's by this share of its norm, by contender."""

    @contextmanager
    def noting_failure(self, name: str) -> Iterator[None]:
        """Turns an exception into a note on this contender."""
        try:
            yield
        except Exception as error:
            self.notes[name] = described(error)

    @property
    def figures(self) -> dict[str, Any]:
        """Returns what the row is about, by contender: bytes if it has ours, and otherwise seconds."""
        return self.memory if OURS in self.memory else self.seconds

    def gain(self, name: str) -> float | None:
        """Returns the other version's figure over ours, for one of our contenders."""
        theirs, ours = self.against.get(name, 0), self.figures[name]
        return theirs / ours if theirs > 0 and ours > 0 else None

    @property
    def failed(self) -> bool:
        return OURS not in self.figures

    @property
    def label(self) -> str:
        return f"{self.name} {self.layout}".strip()

    @property
    def in_place(self) -> float:
        """Returns our time without allocation, where that can be measured."""
        return self.seconds.get(OURS_OUT, self.seconds[OURS])

    @property
    def floor(self) -> float:
        return max(self.seconds.get(COPY, 0), self.seconds.get(MULTIPLY, 0))

    @property
    def leads(self) -> dict[str, float]:
        """Returns each peer's time over that of the call of ours which it meets."""
        return {
            name: self.seconds[name] / (self.in_place if peer.reuses_buffers else self.seconds[OURS])
            for name, peer in PEERS.items()
            if name in self.seconds
        }

    @property
    def lead(self) -> float | None:
        """Returns the lead over the fastest peer."""
        others = [self.seconds[EAGER_LAST] / self.seconds[OURS]] if EAGER_LAST in self.seconds else []
        return min([*self.leads.values(), *others], default=None)


@dataclass
class Results:
    suite: str
    command: str
    hardware: str
    versions: dict[str, str]
    rows: list[ResultRow]
    remarks: list[str] = field(default_factory=list)
    """They concern the whole run, such as how much of it was completed."""

    @property
    def measured(self) -> list[ResultRow]:
        return [row for row in self.rows if not row.failed]

    def save(self, path: Path) -> None:
        """Writes JSON with a row to a line, four significant digits and no empty fields."""
        content = _rounded(asdict(self))
        if not self.remarks:
            del content["remarks"]
        rows = [
            {key: value for key, value in row.items() if value or isinstance(value, float)}  # a share may be 0.0
            for row in content.pop("rows")
        ]
        lines = ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows)
        path.write_text(f'{json.dumps(content)[:-1]}, "rows": [\n{lines}\n]}}\n', encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Results:
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
            return cls(**content | {"rows": [ResultRow(**row) for row in content["rows"]]})
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} was not written by slidewin bench --json ({error})") from None


def joined(pieces: Sequence[Results]) -> Results:
    """Returns one run, from runs of different cases of a suite."""
    first = pieces[0]
    origins = [(piece.suite, piece.hardware, piece.versions) for piece in pieces]
    if any(origin != origins[0] for origin in origins):
        raise ValueError("runs can be joined only if their suite, hardware and versions are the same")
    cases = [{(row.label, row.what, row.dtype, row.direction, row.family) for row in piece.rows} for piece in pieces]
    if sum(map(len, cases)) > len(set().union(*cases)):
        raise ValueError("runs can be joined only if no case is in two of them")
    command = "; ".join(piece.command for piece in pieces)
    return replace(first, command=command, rows=[row for piece in pieces for row in piece.rows])


def require_right(fault: str | None) -> None:
    if fault:
        raise WrongResult(fault)


def described(error: Exception) -> str:
    """Returns a text that is short enough for a row's note."""
    return textwrap.shorten(f"{'wrong' if isinstance(error, WrongResult) else type(error).__name__}: {error}", 300)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value
