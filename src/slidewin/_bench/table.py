"""A table of text, for a terminal or for Markdown, and the figures in its cells."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from statistics import geometric_mean

from slidewin._bench.results import ResultRow


@dataclass
class Table:
    """Each row maps headings to cells. Columns that no row fills are left out, and figures align to the right."""

    title: str
    rows: list[dict[str, str]]
    lists_losses: bool = False

    def without(self, *headings: str) -> Table:
        rows = [{heading: cell for heading, cell in row.items() if heading not in headings} for row in self.rows]
        return replace(self, rows=rows)

    def text(self) -> str:
        columns = []
        for cells, is_figures in self._columns():
            width = max(map(len, cells))
            columns.append([cell.rjust(width) if is_figures else cell.ljust(width) for cell in cells])
        return "\n".join([self.title, *("  " + "  ".join(line).rstrip() for line in zip(*columns, strict=True))])

    def markdown(self) -> str:
        columns = [[cells[0], "--:" if is_figures else "---", *cells[1:]] for cells, is_figures in self._columns()]
        lines = (" | ".join(map(escaped, line)) for line in zip(*columns, strict=True))
        return "\n".join([f"{escaped(self.title)}:", "", *(f"| {line} |" for line in lines)])

    def _columns(self) -> Iterable[tuple[list[str], bool]]:
        for heading in dict.fromkeys(heading for row in self.rows for heading in row):
            cells = [row.get(heading, "") for row in self.rows]
            if any(cells):
                yield [heading, *cells], all(cell[0].isdigit() for cell in cells if cell)


def escaped(text: str) -> str:
    """Returns Markdown that shows the text as it is, on one line."""
    text = re.sub(r"[\\|`*$~]|(?<=\])\(|\b_|_\b", r"\\\g<0>", " ".join(text.splitlines()))
    return text.replace("&", "&amp;").replace("<", "&lt;")


def figure(value: float | None, unit: str = "") -> str:
    """Returns three significant digits, without an exponent."""
    if value is None:
        return ""
    if value >= 99.95:
        return f"{value:.0f}{unit}"
    return f"{value:#.3g}{unit}" if value >= 1e-4 else f"{value:.6f}{unit}"


def grouped(rows: Iterable[ResultRow], title: Callable[[ResultRow], str]) -> dict[str, list[ResultRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[title(row)].append(row)
    return groups


def mean_ratio(ratios: Iterable[float | None]) -> str:
    known = [ratio for ratio in ratios if ratio]
    return figure(geometric_mean(known), "x") if known else ""


def milliseconds(seconds: float | None) -> str:
    return figure(seconds * 1e3 if seconds else None)
