"""The tables and the chart of the scaling suite. Whatever is simulated says so."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import geometric_mean
from typing import TYPE_CHECKING

from slidewin._bench.peers import PEERS
from slidewin._bench.results import OURS, PASSES, ResultRow
from slidewin._bench.scaling.costs import ATOMICS, CAVEAT, LEAST_SECONDS, PROGRAM, SIMULATED
from slidewin._bench.table import Table, figure, grouped, mean_ratio, milliseconds

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Rows = Sequence[ResultRow]


def scaling_tables(rows: Rows) -> tuple[list[Table], list[Table]]:
    """Returns the tables of the cases, and those of the summary."""
    shares = "programs' share of a perfect speed-up, by threads"
    cases = [
        Table("Measured: ms a call, by threads", [line for row in rows for line in _measured(row)]),
        Table(
            f"Simulated, and leaving out memory bandwidth: the {shares}",
            [_named(row) | _simulated([row]) for row in rows],
        ),
    ]
    groups = _groups(rows).items()
    means = [{"work": name, "cases": str(len(group))} | _simulated(group) for name, group in groups]
    return cases, [
        Table("Measured: the mean speed-up of a call over one thread", [_speed_ups(*each) for each in groups]),
        Table(f"{CAVEAT}. The mean of the {shares}", means),
        Table("The simulation beside the real threads", [line for each in groups for line in _checks(*each)]),
    ]


def draw_scaling(axes: Axes, rows: Rows) -> None:
    """Draws the mean speed-up of each group's programs."""
    most = max([int(threads) for row in rows for threads in row.scaling[SIMULATED]])
    axes.plot([1, most], [1, most], color="black", linewidth=1, label="perfect")
    for name, group in _groups(rows).items():
        simulated, measured = (_mean_speed_ups(group, kind) for kind in (SIMULATED, PROGRAM))
        (line,) = axes.plot(list(simulated), list(simulated.values()), "--", marker=".", label=f"{name}: simulated")
        axes.plot(list(measured), list(measured.values()), "o", color=line.get_color())
    axes.plot([], [], "o", color="grey", label="measured")
    axes.set(xlabel="threads", ylabel="speed-up of the programs", xlim=(0, most + 1), ylim=(0, most + 1))
    axes.set_title(f"{CAVEAT}.", fontsize=8, wrap=True)
    axes.legend(frameon=False)


def _groups(rows: Rows) -> dict[str, list[ResultRow]]:
    """Short calls are left out, unless there are no others."""
    long = [row for row in rows if row.scaling[PROGRAM]["1"] > LEAST_SECONDS]
    return grouped(long or rows, _group_of)


def _group_of(row: ResultRow) -> str:
    direction = PASSES[row.direction] if row.layout and row.direction != "forward" else ""
    return ", ".join(filter(None, [row.family, "" if row.dtype == "float32" else row.dtype, direction]))


def _named(row: ResultRow) -> dict[str, str]:
    return {"work": _group_of(row), "case": row.label}


def _title(name: str) -> str:
    return PEERS[name].title if name in PEERS else name


def _contenders(rows: Rows) -> list[str]:
    names = dict.fromkeys([OURS, *[name for row in rows for name in row.scaling]])
    return [name for name in names if name not in (PROGRAM, SIMULATED, ATOMICS)]


def _measured(row: ResultRow) -> list[dict[str, str]]:
    return [
        _named(row) | {"of": _title(name)} | {count: milliseconds(time) for count, time in _by_threads(row, name)}
        for name in _contenders([row])
    ]


def _by_threads(row: ResultRow, name: str) -> list[tuple[str, float]]:
    return sorted(row.scaling[name].items(), key=lambda each: int(each[0]))


def _mean_speed_ups(rows: Rows, name: str) -> dict[int, float]:
    ratios: dict[int, list[float]] = {}
    for times in [row.scaling[name] for row in rows if "1" in row.scaling.get(name, ())]:
        for threads, time in times.items():
            ratios.setdefault(int(threads), []).append(times["1"] / time)
    return {threads: geometric_mean(ratios[threads]) for threads in sorted(ratios)}


def _simulated(rows: Rows) -> dict[str, str]:
    speed_ups = _mean_speed_ups(rows, SIMULATED).items()
    return {str(threads): f"{speed_up / threads:.0%}" for threads, speed_up in speed_ups if threads > 1}


def _speed_ups(name: str, rows: Rows) -> dict[str, str]:
    return {"work": name} | {
        f"{_title(contender)} on {threads}": figure(speed_up, "x")
        for contender in _contenders(rows)
        for threads, speed_up in _mean_speed_ups(rows, contender).items()
        if threads > 1
    }


def _checks(name: str, rows: Rows) -> list[dict[str, str]]:
    lines = []
    for threads in map(str, _mean_speed_ups(rows, PROGRAM)):
        ratios = [row.scaling[SIMULATED][threads] / row.scaling[PROGRAM][threads] for row in rows]
        spread = {"least": figure(min(ratios), "x"), "most": figure(max(ratios), "x")}
        lines.append({"work": name, "threads": threads, "simulated time over measured": mean_ratio(ratios)} | spread)
    return lines
