"""The tables that a run's results make."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from slidewin._bench.networks import tables as network_tables
from slidewin._bench.networks.cases import NETWORK_SUITES
from slidewin._bench.peers import PEERS
from slidewin._bench.results import MULTIPLY, OURS, OURS_OUT, Results, Row
from slidewin._bench.table import Table, figure, grouped, mean_ratio, milliseconds

VIEWS = ("all", "summary", "cases")
PASSES = {"forward": "forward", "backward": "backward", "both": "forward plus backward"}

_SWEEPS = ("sweep", "conv-sweep")
_RANKED = 15
_MOST_LOSSES = 12
_LEAST_TAKEN_LEAD = 0.9
"""What the drop-in aims at, for every call that it takes."""
_NOTICEABLE = 30e-6  # seconds of a peer's time, below which a call is mostly overhead


def render(results: Results, markdown: bool = False, view: str = "all") -> str:
    """The run's origin, then its cases and their summary, or one of the two. Failures are always shown."""
    tabulate = {
        "drop-in": _drop_in,
        "models": _models,
        "startup": _startup,
        "streams": _streams,
        "networks": network_tables.networks,
        "network-costs": network_tables.costs,
        "zoo": network_tables.zoo,
    }.get(results.suite, _kernels)
    cases, summary = tabulate(results)
    shown = {"all": cases + summary, "summary": summary, "cases": cases}[view]
    tables = [table for table in [*shown, _notes(results)] if table.rows]
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    origin = f"`{results.command}`" if markdown else results.command
    return "\n\n".join(
        [f"{origin} on {results.hardware}; {versions}.", *map(Table.markdown if markdown else Table.text, tables)]
    )


def _kernels(results: Results) -> tuple[list[Table], list[Table]]:
    rows = results.measured
    in_float32 = {(row.label, row.direction): row.seconds[OURS] for row in rows if row.dtype == "float32"}

    def gain(row: Row) -> float | None:
        base = in_float32.get((row.label, row.direction))
        return base / row.seconds[OURS] if base and row.dtype != "float32" else None

    def line(row: Row, describe: bool) -> dict[str, str]:
        leads = row.leads
        return {
            "case": row.name,
            "call": row.what * describe,
            "layout": row.layout,
            "ms": milliseconds(row.seconds[OURS]),
            "out= ms": milliseconds(row.seconds.get(OURS_OUT)),
            "GB/s": figure(row.bytes / row.in_place / 1e9),
            "GFLOP/s": figure(row.flops / row.in_place / 1e9 or None),
            "floor": figure(row.in_place / row.floor, "x"),
            "vs float32": figure(gain(row), "x"),
            "PyTorch ms": milliseconds(row.seconds.get("torch")),
            **{f"vs {peer.title}": figure(leads.get(name), "x") for name, peer in PEERS.items()},
            "vs fastest": figure(row.lead, "x") * several_peers,
        }

    several_peers = len({name for row in rows for name in row.leads}) > 1
    cases = []
    for title, group in grouped(rows, lambda row: f"{row.dtype}, {PASSES[row.direction]}").items():
        if results.suite in _SWEEPS and len(group) > 2 * _RANKED:
            by_lead = sorted((row for row in group if row.lead), key=lambda row: row.lead or 0)
            by_floor = sorted(group, key=lambda row: row.floor / row.in_place)
            by_floor = [row for row in by_floor if row.in_place > _NOTICEABLE]
            for ranking, ranked in (("smallest leads", by_lead), ("furthest from the floor, above 30 µs", by_floor)):
                cases.append(Table(f"{title}, {ranking}", [line(row, True) for row in ranked[:_RANKED]]))
        else:
            cases.append(Table(title, [line(row, results.suite in (*_SWEEPS, "own")) for row in group]))
        cases.append(Table(f"{title}, µs of launch cost", [_launch(row) for row in group if row.launch]))
    groups = grouped(rows, lambda row: f"{_family(row)}, {row.dtype}, {PASSES[row.direction]}")
    means = [
        {"group": title, "layout": layout} | _means(part, map(gain, part), several_peers)
        for title, group in groups.items()
        for layout, part in sorted(grouped(group, lambda row: row.layout).items())
    ]
    losses = sorted((row for row in rows if (row.lead or 1) < 1), key=lambda row: row.lead or 0)
    rates = [row.flops / row.seconds[MULTIPLY] for row in rows if MULTIPLY in row.seconds]
    basis = f" (the floor's matrix product ran at {figure(max(rates) / 1e9)} GFLOP/s)" if rates else ""
    return cases, [Table(f"Geometric means{basis}", means), _worst("Cases lost", losses)]


def _means(rows: Sequence[Row], gains: Iterable[float | None], several_peers: bool) -> dict[str, str]:
    def versus(leads: Iterable[float | None]) -> str:
        known = [lead for lead in leads if lead]
        lost = sum(lead < 1 for lead in known)
        remarks = [f"in {len(known)}"] * (len(known) < len(rows)) + [f"{lost} lost"] * (lost > 0)
        return mean_ratio(known) + (f" ({', '.join(remarks)})" if known and remarks else "")

    allocates = any(OURS_OUT in row.seconds for row in rows)
    lost = [row for row in rows if (row.lead or 1) < 1]
    small = sum(min(row.seconds[name] for name in row.leads) <= _NOTICEABLE for row in lost)
    return {
        "cases": str(len(rows)),
        "floor": mean_ratio(row.in_place / row.floor for row in rows),
        "floor, allocating": mean_ratio(row.seconds[OURS] / row.floor for row in rows) * allocates,
        "vs float32": mean_ratio(gains),
        **{f"vs {peer.title}": versus(row.leads.get(name) for row in rows) for name, peer in PEERS.items()},
        "vs fastest": mean_ratio(row.lead for row in rows) * several_peers,
        "lost": (str(len(lost)) + f" ({small} under 30 µs)" * (small > 0)) * any(row.leads for row in rows),
    }


def _worst(title: str, rows: Sequence[Row]) -> Table:
    """They are in order of their leads."""
    if len(rows) > _MOST_LOSSES:
        title += f" (the worst {_MOST_LOSSES} of {len(rows)})"
    return Table(title, [_loss(row) for row in rows[:_MOST_LOSSES]])


def _loss(row: Row) -> dict[str, str]:
    winner = min(row.leads, key=row.leads.__getitem__)
    return {
        "case": row.label,
        "call": row.what,
        "dtype": row.dtype,
        "pass": PASSES[row.direction],
        "to": PEERS[winner].title,
        "its ms": milliseconds(row.seconds[winner]),
        "lead": figure(row.lead, "x"),
    }


def _launch(row: Row) -> dict[str, str]:
    return {"case": row.label} | {_title(name): figure(seconds * 1e6) for name, seconds in row.launch.items()}


def _drop_in(results: Results) -> tuple[list[Table], list[Table]]:
    def lead(row: Row) -> float:
        return row.leads["torch"]

    def means(title: str, rows: Sequence[Row]) -> dict[str, str]:
        return {
            "group": title,
            "calls taken": str(len(rows)),
            "vs PyTorch": mean_ratio(map(lead, rows)),
            "least": figure(min(map(lead, rows)), "x"),
            f"below {_LEAST_TAKEN_LEAD}x": str(sum(lead(row) < _LEAST_TAKEN_LEAD for row in rows)),
        }

    rows = sorted(results.measured, key=lead)
    groups = grouped(results.measured, lambda row: f"{row.family}, {row.dtype}, {PASSES[row.direction]}")
    slowed = [row for row in rows if lead(row) < _LEAST_TAKEN_LEAD]
    return [Table("Smallest leads", [_loss(row) for row in rows[:_RANKED]])], [
        Table("Geometric means", [means(title, group) for title, group in groups.items()]),
        _worst(f"Calls below {_LEAST_TAKEN_LEAD}x", slowed),
    ]


def _models(results: Results) -> tuple[list[Table], list[Table]]:
    def line(row: Row, off: float, on: float, operator: str = "") -> dict[str, str]:
        return {
            "model": row.name,
            "work": row.what,
            "layout": row.layout,
            "operator": operator,
            "ms off": milliseconds(off),
            "ms on": milliseconds(on),
            "speed-up": figure(off / on if off and on else None, "x"),
        }

    rows = results.measured
    operators = [line(row, off, on, kind) for row in rows for kind, (off, on) in row.operators.items()]
    whole = [line(row, row.seconds["torch"], row.seconds[OURS]) for row in rows]
    return [Table("Operators, under the profiler", operators)], [Table("Whole models, drop-in off and on", whole)]


def _startup(results: Results) -> tuple[list[Table], list[Table]]:
    rows = [{"case": row.name, "what": row.what, "ms": milliseconds(row.seconds[OURS])} for row in results.measured]
    return [], [Table("In a fresh process", rows)]


def _streams(results: Results) -> tuple[list[Table], list[Table]]:
    def line(row: Row) -> dict[str, str]:
        ours, given_out = row.seconds[OURS], row.seconds.get(OURS_OUT)
        return {
            "case": row.label,
            "what": row.what,
            "ms": milliseconds(ours),
            "times out=": figure(given_out and ours / given_out, "x"),
            "PyTorch ms": milliseconds(row.seconds.get("torch")),
            "vs PyTorch": figure(row.leads.get("torch"), "x"),
            "kernels compiled": str(row.kernels or ""),
        }

    return [], [Table("For each call or request", [line(row) for row in results.measured])]


def _notes(results: Results) -> Table:
    def case(row: Row) -> str:
        if results.suite not in NETWORK_SUITES:
            return row.label
        return f"{row.family} {row.name}, {row.what}".lstrip()

    rows = [
        {"case": case(row), "dtype": row.dtype, "pass": PASSES.get(row.direction, ""), "of": _title(name), "note": note}
        for row in results.rows
        for name, note in row.notes.items()
    ]
    return Table("Failures and differences", rows)


def _family(row: Row) -> str:
    return row.family or ("convolution" if row.flops else "pooling")


def _title(name: str) -> str:
    return PEERS[name].title if name in PEERS else name
