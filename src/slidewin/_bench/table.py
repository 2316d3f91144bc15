"""A table of text, for a terminal or for Markdown."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass
class Table:
    """Each row maps headings to cells. Columns that no row fills are left out, and figures align to the right."""

    title: str
    rows: list[dict[str, str]]

    def text(self) -> str:
        columns = []
        for cells, is_figures in self._columns():
            width = max(map(len, cells))
            columns.append([cell.rjust(width) if is_figures else cell.ljust(width) for cell in cells])
        return "\n".join([self.title, *("  " + "  ".join(line).rstrip() for line in zip(*columns, strict=True))])

    def markdown(self) -> str:
        columns = [[cells[0], "--:" if is_figures else "---", *cells[1:]] for cells, is_figures in self._columns()]
        lines = (" | ".join(cell.replace("|", "\\|") for cell in line) for line in zip(*columns, strict=True))
        return "\n".join([f"{self.title}:", "", *(f"| {line} |" for line in lines)])

    def _columns(self) -> Iterable[tuple[list[str], bool]]:
        for heading in dict.fromkeys(heading for row in self.rows for heading in row):
            cells = [row.get(heading, "") for row in self.rows]
            if any(cells):
                yield [heading, *cells], all(cell[0].isdigit() for cell in cells if cell)
