"""The count of calls taken and passed on."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

TAKEN = ""

counts: defaultdict[tuple[str, str], int] = defaultdict(int)
"""Calls are counted by operator, and by the reason for passing them on or else `TAKEN`."""


@dataclass(frozen=True)
class Record:
    """A record says that `count` calls of PyTorch's `op` either `ran` on slidewin, or went to PyTorch for `reason`."""

    op: str
    ran: bool
    reason: str
    count: int


class Report(list[Record]):
    """A report is a list of records that prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no pooling, convolution, norm or shuffle calls since enable()"
        rows = [("op", "calls", "ran on", "reason")]
        rows += [(each.op, str(each.count), "slidewin" if each.ran else "PyTorch", each.reason) for each in self]
        op_width, count_width = (max(len(row[column]) for row in rows) for column in (0, 1))
        lines = [f"{op:{op_width}}  {count:>{count_width}}  {where:8}  {why}" for op, count, where, why in rows]
        return "\n".join(line.rstrip() for line in lines)


def snapshot() -> Report:
    return Report(Record(op, reason == TAKEN, reason, count) for (op, reason), count in sorted(counts.copy().items()))
