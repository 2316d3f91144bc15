"""What each heading of a table means, for one row of results and for a group of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from slidewin._bench.networks.cases import (
    EMPTY_CACHE,
    KINDS,
    LATER,
    PACKED,
    PEER_TITLES,
    SETUP,
    TRAINING_TITLES,
    WEIGHTS,
    WORST,
)
from slidewin._bench.peers import PEERS
from slidewin._bench.results import (
    BEYOND,
    OURS,
    OURS_FLOAT32,
    OURS_OUT,
    OURS_PROGRAM,
    OURS_SESSION,
    OURS_UNFROZEN,
    PASSES,
    REPEATED,
    ResultRow,
)
from slidewin._bench.table import Table, figure, mean_ratio, milliseconds

Rows = Sequence[ResultRow]
Cell = Callable[[ResultRow], str]
Summary = Callable[[Rows], str]

_RUNTIMES = "onnxruntime", "openvino"


def listing(title: str, rows: Iterable[ResultRow], *columns: str | tuple[str, Cell]) -> Table:
    """Returns a line for each row. A column is a heading of `RATIOS` or `CELLS`, or a heading with its function."""
    cells = dict((column, _cell(column)) if isinstance(column, str) else column for column in columns)
    return Table(title, [{heading: cell(row) for heading, cell in cells.items()} for row in rows])


def summary(title: str, groups: Iterable[Rows], *columns: str | tuple[str, Summary]) -> Table:
    """Returns a line for each group. It has the geometric mean of a ratio, and any other cell of its first row."""
    cells = dict((column, _summary(column)) if isinstance(column, str) else column for column in columns)
    return Table(title, [{heading: cell(rows) for heading, cell in cells.items()} for rows in groups])


def megabytes(size: float | None) -> str:
    return "" if size is None else f"{size / 2**20:.1f}"


def _cell(heading: str) -> Cell:
    return CELLS.get(heading) or (lambda row: figure(RATIOS[heading](row), "x"))


def _summary(heading: str) -> Summary:
    if heading in RATIOS:
        return lambda rows: mean_ratio(map(RATIOS[heading], rows))
    return lambda rows: CELLS[heading](rows[0])


def _lead(names: Sequence[str], row: ResultRow) -> float | None:
    return min((lead for name, lead in row.leads.items() if name in names), default=None)


def _quotient(above: str, below: str, row: ResultRow) -> float | None:
    return row.seconds[above] / row.seconds[below] if above in row.seconds and below in row.seconds else None


def _over_best_runtime(ours: str, row: ResultRow) -> float | None:
    return min(filter(None, [_quotient(name, ours, row) for name in _RUNTIMES]), default=None)


def _milliseconds(name: str, row: ResultRow) -> str:
    return milliseconds(row.seconds.get(name))


def _megabytes(name: str, row: ResultRow) -> str:
    return megabytes(row.memory.get(name))


def _share_of_eager(ours: Sequence[str], eager: Sequence[str], row: ResultRow) -> str:
    """Returns the sum of some entries of the row's memory, as a percentage of that of others."""
    above, below = (sum(row.memory.get(name, 0) for name in names) for names in (ours, eager))
    return f"{above / below:.0%}" if "torch" in row.memory and below else ""


def _fastest_peer(row: ResultRow) -> str:
    return min(row.leads, key=row.leads.__getitem__)


RATIOS: dict[str, Callable[[ResultRow], float | None]] = {
    "floor": lambda row: row.in_place / row.floor,
    **{f"vs {peer.title}": partial(_lead, [name]) for name, peer in PEERS.items()},
    **{f"vs {title}": partial(_lead, [name]) for name, title in PEER_TITLES.items()},
    **dict.fromkeys(("vs fastest", "lead", "speed-up"), lambda row: row.lead),
    "vs best runtime": partial(_lead, _RUNTIMES),
    "program vs best runtime": partial(_over_best_runtime, OURS_PROGRAM),
    "session vs best runtime": partial(_over_best_runtime, OURS_SESSION),
    "lead in the later half": partial(_quotient, f"onnxruntime, {LATER}", f"{OURS}, {LATER}"),
    "not frozen vs eager": partial(_quotient, "torch", OURS_UNFROZEN),
    "vs our float32": partial(_quotient, OURS_FLOAT32, OURS),
    "session vs OpenVINO": partial(_quotient, "openvino", OURS_SESSION),
    "error over eager's": lambda row: row.errors[OURS] / row.errors["torch"],
    "times out=": partial(_quotient, OURS, OURS_OUT),
}

CELLS: dict[str, Cell] = {
    "case": lambda row: row.label,
    "network": lambda row: row.name,
    "kind": lambda row: KINDS.get(row.name, "other"),
    **dict.fromkeys(("call", "what", "input"), lambda row: row.what),
    "layout": lambda row: row.layout,
    "dtype": lambda row: row.dtype,
    "pass": lambda row: PASSES.get(row.direction, ""),
    **dict.fromkeys(("ms", "median ms", "slidewin"), partial(_milliseconds, OURS)),
    **dict.fromkeys(("PyTorch ms", "eager ms"), partial(_milliseconds, "torch")),
    **{title: partial(_milliseconds, name) for name, title in (PEER_TITLES | TRAINING_TITLES).items()},
    "out= ms": partial(_milliseconds, OURS_OUT),
    "program alone": partial(_milliseconds, OURS_PROGRAM),
    "in float32": partial(_milliseconds, OURS_FLOAT32),
    "session": partial(_milliseconds, OURS_SESSION),
    "later half ms": partial(_milliseconds, f"{OURS}, {LATER}"),
    "ONNX Runtime s": lambda row: figure(row.seconds.get("onnxruntime")),
    "with an empty cache, s": lambda row: figure(row.seconds.get(EMPTY_CACHE)),
    "peak MB": partial(_megabytes, f"{OURS}, peak"),
    "ONNX Runtime's peak MB": partial(_megabytes, "onnxruntime, peak"),
    "not frozen": partial(_milliseconds, OURS_UNFROZEN),
    "repeated ms": partial(_milliseconds, REPEATED),
    "beyond its run, mean ms": lambda row: milliseconds(row.seconds[OURS] - row.seconds[REPEATED]),
    "beyond its run, median ms": partial(_milliseconds, BEYOND),
    "worst ms": partial(_milliseconds, WORST),
    "s": lambda row: figure(row.seconds[OURS]),
    "Inductor s": lambda row: figure(row.seconds.get("compile")),
    "GB/s": lambda row: figure(row.bytes / row.in_place / 1e9),
    "GFLOP/s": lambda row: figure(row.flops / row.in_place / 1e9 or None),
    "to": lambda row: PEERS[_fastest_peer(row)].title,
    "its ms": lambda row: milliseconds(row.seconds[_fastest_peer(row)]),
    "kernels compiled": lambda row: str(row.kernels or ""),
    "agrees": lambda row: "no" if row.failed else "yes",
    "left to PyTorch": lambda row: "" if row.share_left is None else f"{row.share_left:.0%}",
    "graphs": lambda row: str(row.graphs),
    "MB": partial(_megabytes, OURS),
    "eager MB": partial(_megabytes, "torch"),
    "weights MB": partial(_megabytes, WEIGHTS),
    "packed MB": partial(_megabytes, PACKED),
    "set-up MB": partial(_megabytes, f"{OURS}, {SETUP}"),
    "of eager": partial(_share_of_eager, [OURS], ["torch"]),
    "of eager plus packed": partial(_share_of_eager, [OURS], ["torch", PACKED]),
    "of eager, with set-up": partial(_share_of_eager, [OURS, f"{OURS}, {SETUP}"], ["torch", f"torch, {SETUP}"]),
}
