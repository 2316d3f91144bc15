"""What a run measured, the figures that follow from it, and its form on disk."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from slidewin._bench.peers import PEERS

OURS = "slidewin"
OURS_OUT = "slidewin out="
OURS_UNFROZEN = "slidewin, not frozen"
EAGER_LAST = "torch, channels-last"
COPY = "copy"
MULTIPLY = "multiply"


@dataclass
class Row:
    """One case in one layout, dtype and pass. A model's `seconds` has "torch" for the drop-in off."""

    name: str
    what: str = ""
    layout: str = ""
    dtype: str = ""
    direction: str = ""
    bytes: int = 0
    flops: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    launch: dict[str, float] = field(default_factory=dict)
    """Seconds of the host's time in a call to a GPU."""
    operators: dict[str, list[float]] = field(default_factory=dict)
    """A model's seconds in each kind of operator, with the drop-in off and on."""
    kernels: int = 0
    """How many were compiled, from an empty cache."""
    notes: dict[str, str] = field(default_factory=dict)
    """Why a contender failed, or how its result differs."""
    family: str = ""
    """The group that a kernel's row is averaged in. Older files, which hold only pools and convolutions, have none."""
    share_left: float | None = None
    """Of a compiled network's time, the fraction that is spent in steps left to PyTorch."""
    memory: dict[str, int] = field(default_factory=dict)
    """Resident bytes, by contender or by the number of sizes seen."""
    graphs: int = 0
    """How many Dynamo traced."""

    @property
    def failed(self) -> bool:
        return OURS not in self.seconds and OURS not in self.memory

    @property
    def label(self) -> str:
        return f"{self.name} {self.layout}".strip()

    @property
    def in_place(self) -> float:
        """Our time without allocation, where that can be measured."""
        return self.seconds.get(OURS_OUT, self.seconds[OURS])

    @property
    def floor(self) -> float:
        return max(self.seconds[COPY], self.seconds.get(MULTIPLY, 0))

    @property
    def leads(self) -> dict[str, float]:
        """Each peer's time over that of the call of ours which it meets."""
        return {
            name: self.seconds[name] / (self.in_place if peer.reuses_buffers else self.seconds[OURS])
            for name, peer in PEERS.items()
            if name in self.seconds
        }

    @property
    def lead(self) -> float | None:
        """The lead over the fastest peer."""
        others = [self.seconds[EAGER_LAST] / self.seconds[OURS]] if EAGER_LAST in self.seconds else []
        return min([*self.leads.values(), *others], default=None)


@dataclass
class Results:
    suite: str
    command: str
    hardware: str
    versions: dict[str, str]
    rows: list[Row]

    @property
    def measured(self) -> list[Row]:
        return [row for row in self.rows if not row.failed]

    def save(self, path: Path) -> None:
        """JSON with a row to a line, four significant digits and no empty fields."""
        content = _rounded(asdict(self))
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
            return cls(**content | {"rows": [Row(**row) for row in content["rows"]]})
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} was not written by slidewin bench --json ({error})") from None


def joined(pieces: Sequence[Results]) -> Results:
    """One run, from runs of different cases of a suite."""
    first = pieces[0]
    origins = [(piece.suite, piece.hardware, piece.versions) for piece in pieces]
    if any(origin != origins[0] for origin in origins):
        raise ValueError("runs can be joined only if their suite, hardware and versions are the same")
    cases = [{(row.label, row.what, row.dtype, row.direction, row.family) for row in piece.rows} for piece in pieces]
    if sum(map(len, cases)) > len(set().union(*cases)):
        raise ValueError("runs can be joined only if no case is in two of them")
    command = "; ".join(piece.command for piece in pieces)
    return replace(first, command=command, rows=[row for piece in pieces for row in piece.rows])


def described(error: Exception) -> str:
    """Short enough for a row's note."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value
