"""What `explain` gives."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """A step is some of a model's `operators`, which run as one and give a tensor of this `shape`.

    `floor` is the time in seconds that its bytes or its multiply-adds alone would take, and is None for a step that is
    left to PyTorch or NumPy. Only such a step has a `reason`.
    """

    operators: tuple[str, ...]
    shape: tuple[int, ...] | None
    seconds: float
    floor: float | None
    reason: str


class Explanation(list[Step]):
    """An explanation is a list of steps that prints as a table."""

    def __init__(self, steps: Iterable[Step] = (), fallback: str = "PyTorch") -> None:
        super().__init__(steps)
        self._fallback = fallback

    @property
    def seconds(self) -> float:
        return sum([step.seconds for step in self])

    @property
    def share_left(self) -> float:
        """Returns the fraction of the time that no kernel of ours takes."""
        return sum([step.seconds for step in self if step.reason]) / (self.seconds or 1)

    def __repr__(self) -> str:
        rows = [("operators", "shape", "µs", "x floor", f"left to {self._fallback}"), *map(_cells, self)]
        widths = [max([len(row[column]) for row in rows]) for column in range(4)]
        lines = [
            f"{names:{widths[0]}}  {shape:{widths[1]}}  {time:>{widths[2]}}  {distance:>{widths[3]}}  {reason}".rstrip()
            for names, shape, time, distance, reason in rows
        ]
        total = f"{self.seconds * 1e3:.2f} ms, of which {self.share_left:.0%} is left to {self._fallback}"
        return "\n".join([*lines, total])


def _cells(step: Step) -> tuple[str, str, str, str, str]:
    shape = "x".join(map(str, step.shape or ()))
    distance = f"{step.seconds / step.floor:.1f}" if step.floor else ""
    return " + ".join(step.operators), shape, f"{step.seconds * 1e6:.1f}", distance, step.reason
