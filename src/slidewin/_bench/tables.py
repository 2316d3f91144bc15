"""The tables of each suite. A function returns those of the cases, and those of the summary."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from slidewin._bench.columns import CELLS, RATIOS, Rows, Summary, listing, megabytes, summary
from slidewin._bench.networks.cases import (
    FILE,
    FIRST_CALL,
    MOBILE,
    NEW_SIZES,
    PEAK_MEMORY,
    PEER_TITLES,
    TRAINING_TITLES,
)
from slidewin._bench.peers import PEERS
from slidewin._bench.results import AGAINST, BEYOND, MULTIPLY, OURS, OURS_OUT, PASSES, ResultRow, Results
from slidewin._bench.scaling.report import scaling_tables
from slidewin._bench.table import Table, figure, grouped, mean_ratio, milliseconds

Sections = tuple[list[Table], list[Table]]

_SWEEPS = ("sweep", "conv-sweep")
_RANKED = 15
_MOST_LOSSES = 12
_LEAST_TAKEN_LEAD = 0.9  # the drop-in aims at this lead, in every call that it takes
_NOTICEABLE = 30e-6  # seconds of a peer's time, below which a call is mostly overhead
_LOSS_COLUMNS = "case", "call", "dtype", "pass", "to", "its ms", "lead"


def tables(results: Results) -> Sections:
    return _against(results) if AGAINST in results.versions else _TABLES.get(results.suite, _layers)(results)


def contender_title(name: str) -> str:
    return PEERS[name].title if name in PEERS else name


def _layers(results: Results) -> Sections:
    rows = results.measured
    in_float32 = {(row.label, row.direction): row.seconds[OURS] for row in rows if row.dtype == "float32"}
    over_peers = [f"vs {peer.title}" for peer in PEERS.values()]
    over_fastest = ["vs fastest"] if len({name for row in rows for name in row.leads}) > 1 else []

    def gain(row: ResultRow) -> float | None:
        base = in_float32.get((row.label, row.direction))
        return base / row.seconds[OURS] if base and row.dtype != "float32" else None

    name = "case", CELLS["network"]
    call = ["call"] if results.suite in (*_SWEEPS, "own") else []
    speed = "layout", "ms", "out= ms", "GB/s", "GFLOP/s", "floor", ("vs float32", lambda row: figure(gain(row), "x"))
    cases = []
    for title, group in grouped(rows, lambda row: f"{row.dtype}, {PASSES[row.direction]}").items():
        parts = {title: group}
        if results.suite in _SWEEPS and len(group) > 2 * _RANKED:
            noticeable = [row for row in group if row.in_place > _NOTICEABLE]
            by_floor = sorted(noticeable, key=lambda row: row.floor / row.in_place)
            parts = {
                f"{title}, smallest leads": _by_lead(group)[:_RANKED],
                f"{title}, furthest from the floor, above 30 µs": by_floor[:_RANKED],
            }
        for subtitle, part in parts.items():
            cases.append(listing(subtitle, part, name, *call, *speed, "PyTorch ms", *over_peers, *over_fastest))
        cases.append(Table(f"{title}, µs of launch cost", [_launch_costs(row) for row in group if row.launch]))
    rates = [row.flops / row.seconds[MULTIPLY] for row in rows if MULTIPLY in row.seconds]
    basis = f" (the floor's matrix product ran at {figure(max(rates) / 1e9)} GFLOP/s)" if rates else ""
    groups = grouped(rows, _group).values()
    means = summary(
        f"Geometric means{basis}",
        [part for group in groups for _, part in sorted(grouped(group, CELLS["layout"]).items())],
        ("group", lambda rows: _group(rows[0])),
        "layout",
        ("cases", _count),
        "floor",
        ("floor, allocating", _floor_when_allocating),
        ("vs float32", lambda rows: mean_ratio(map(gain, rows))),
        *((heading, partial(_mean_lead, heading)) for heading in over_peers),
        *over_fastest,
        ("lost", _count_lost),
    )
    return cases, [means, _losses("Cases lost", _by_lead(rows, below=1))]


def _beside_eager(counted: str, results: Results) -> Sections:
    means = summary(
        "Geometric means",
        grouped(results.measured, _group).values(),
        ("group", lambda rows: _group(rows[0])),
        (counted, _count),
        "vs PyTorch",
        ("least", lambda rows: figure(_by_lead(rows)[0].lead, "x")),
        (f"below {_LEAST_TAKEN_LEAD}x", lambda rows: _count(_by_lead(rows, _LEAST_TAKEN_LEAD))),
    )
    slowed = _losses(f"Calls below {_LEAST_TAKEN_LEAD}x", _by_lead(results.measured, _LEAST_TAKEN_LEAD))
    return [listing("Smallest leads", _by_lead(results.measured)[:_RANKED], *_LOSS_COLUMNS)], [means, slowed]


def _models(results: Results) -> Sections:
    def line(row: ResultRow, off: float, on: float, operator: str = "") -> dict[str, str]:
        case = {"model": row.name, "work": row.what, "layout": row.layout, "operator": operator}
        speed_up = figure(off / on if off and on else None, "x")
        return case | {"ms off": milliseconds(off), "ms on": milliseconds(on), "speed-up": speed_up}

    rows = results.measured
    operators = [line(row, off, on, kind) for row in rows for kind, (off, on) in row.operators.items()]
    whole = [line(row, row.seconds["torch"], row.seconds[OURS]) for row in rows]
    return [Table("Operators, under the profiler", operators)], [Table("Whole models, drop-in off and on", whole)]


def _startup(results: Results) -> Sections:
    return [], [listing("In a fresh process", results.measured, "case", "what", "ms")]


def _streams(results: Results) -> Sections:
    planned = [row for row in results.measured if BEYOND in row.seconds]
    others = [row for row in results.measured if BEYOND not in row.seconds]
    columns = "ms", "times out=", "PyTorch ms", "vs PyTorch", "vs SciPy", "kernels compiled"
    beyond = "ms", "repeated ms", "beyond its run, mean ms", "beyond its run, median ms", "kernels compiled"
    return [], [
        listing("For each call or request", others, "case", "what", *columns),
        listing("What a new size costs", planned, "case", "what", *beyond),
    ]


def _networks(results: Results) -> Sections:
    cases, means = [], []
    files, modules = _files_and_modules(results)
    for direction, measured in grouped(modules, lambda row: row.direction).items():
        batches = grouped(measured, CELLS["input"])
        columns: list[str | tuple[str, Summary]] = ["input", ("networks", _count), "vs eager"]
        if direction == "forward":
            work, title = "Inference", "Geometric means (the best runtime is the faster of ONNX Runtime and OpenVINO)"
            best, unfrozen = "vs best runtime", "not frozen vs eager"
            program, session = f"program {best}", f"session {best}"
            headings = [*PEER_TITLES.values(), "slidewin", "program alone", "session", "not frozen", "vs eager"]
            headings += best, program, session, unfrozen
            columns += "vs Inductor", best, (f"worst {best}", partial(_worst, best))
            columns += program, ("the program's worst", partial(_worst, program))
            columns += session, ("the session's worst", partial(_worst, session)), unfrozen, _mobile(unfrozen)
        else:
            work, title, best = "A training step", "Geometric means in training", "vs fastest"
            headings = [*TRAINING_TITLES.values(), "slidewin", "vs eager", best]
            columns += best, _mobile(best), (f"worst {best}", partial(_worst, best))
        cases += [listing(f"{work} at {batch}, in ms", rows, "network", *headings) for batch, rows in batches.items()]
        means.append(summary(title, batches.values(), *columns))
    headings = ["network", "input", "ONNX Runtime", "OpenVINO", "slidewin", "vs best runtime"]
    return cases, [*means, listing("ONNX files as sessions, in ms", files, *headings)]


def _bfloat16(results: Results) -> Sections:
    rows, title = results.measured, "Inference in bfloat16, in ms (OpenVINO has its default precision)"
    ratios = "vs eager", "vs our float32", "vs OpenVINO", "session vs OpenVINO", "error over eager's"
    cases = listing(title, rows, "network", "input", "eager", "OpenVINO", "slidewin", "in float32", "session", *ratios)
    means = summary("Geometric means", grouped(rows, CELLS["input"]).values(), "input", ("networks", _count), *ratios)
    return [cases], [means]


def _files_and_modules(results: Results) -> tuple[Rows, Rows]:
    files, modules = ([row for row in results.measured if (row.layout == FILE) == wanted] for wanted in (True, False))
    return files, modules


def _zoo(results: Results) -> Sections:
    batch = ["input"] if len({row.what for row in results.rows}) > 1 else []
    columns = "network", "kind", *batch, "agrees", "eager ms", "ms", "speed-up", "left to PyTorch"
    kinds = list(grouped(results.rows, CELLS["kind"]).values())
    means = summary(
        "Geometric means",
        [*kinds, results.rows] if len(kinds) > 1 else kinds,
        ("kind", lambda rows: "all" if rows is results.rows else CELLS["kind"](rows[0])),
        ("networks", _count),
        ("agree", lambda rows: str(sum(not row.failed for row in rows))),
        "speed-up",
        ("worst", partial(_worst, "speed-up")),
        ("slower than eager", lambda rows: _count(_by_lead(rows, below=1))),
    )
    return [listing("Frozen, beside eager PyTorch", results.rows, *columns)], [means]


_FIRST_CALL_COLUMNS = "s", "Inductor s", "vs Inductor"
_COST_TABLES = {
    (FIRST_CALL, "forward"): ("The first call, with empty caches", _FIRST_CALL_COLUMNS),
    (NEW_SIZES, "forward"): (
        "With dynamic shapes, the first call at a new size, and resident memory",
        ("median ms", "worst ms", "graphs"),
    ),
    (PEAK_MEMORY, "forward"): (
        "Peak memory of inference, beyond the model and its input",
        ("MB", "eager MB", "weights MB", "packed MB", "of eager plus packed"),
    ),
    (FIRST_CALL, "both"): ("The first training step, with empty caches", _FIRST_CALL_COLUMNS),
    (PEAK_MEMORY, "both"): (
        "Peak memory of training, beyond the model and its input",
        ("MB", "eager MB", "of eager", "set-up MB", "of eager, with set-up"),
    ),
}


_FILE_COST_TABLES = {
    FIRST_CALL: (
        "From a process's start to a session's first result",
        ("s", "ONNX Runtime s", "with an empty cache, s", "peak MB", "ONNX Runtime's peak MB"),
    ),
    NEW_SIZES: (
        "A session's mean call, each at a new width up to the input's",
        ("ms", "ONNX Runtime", "lead", "later half ms", "lead in the later half"),
    ),
}


def _costs(results: Results) -> Sections:
    files, modules = _files_and_modules(results)
    found = [
        listing(title, [row for row in files if row.family == cost], "network", "input", *columns)
        for cost, (title, columns) in _FILE_COST_TABLES.items()
    ]
    for (cost, direction), (title, columns) in _COST_TABLES.items():
        rows = [row for row in modules if (row.family, row.direction) == (cost, direction)]
        found.append(listing(title, rows, "network", "input", *columns))
        for line, row in zip(found[-1].rows, rows, strict=True) if cost == NEW_SIZES else ():
            line |= {f"MB after {count}": megabytes(size) for count, size in row.memory.items()}
    return [], found


def _against(results: Results) -> Sections:
    """Keeps memory apart from time, and gives each of our contenders a line."""
    lines: list[dict[str, str]] = []
    groups: dict[str, list[tuple[float, str]]] = defaultdict(list)
    totals: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for row in results.measured:
        measure, unit, show = ("memory", "MB", megabytes) if OURS in row.memory else ("time", "ms", milliseconds)
        for name in row.against or [OURS]:
            gain = row.gain(name)
            line = {"family": row.family} | {key: CELLS[key](row) for key in ("case", "what", "dtype", "pass")}
            line |= {"of": name, unit: show(row.figures[name]), f"other's {unit}": show(row.against.get(name))}
            lines.append(line | {"ratio": figure(gain, "x")})
            if gain:
                groups[", ".join(filter(None, [row.family, line["pass"], name]))].append((gain, row.label))
                totals[f"all, in {measure}"].append((gain, row.label))
    means = []
    for group, gains in (groups | totals).items():
        mean = mean_ratio(gain for gain, _ in gains)
        means.append({"group": group, "ratios": str(len(gains)), "mean": mean, "worst": _named_least(gains)})
    title = "The other version's figure over this one's (above 1, this one is better)"
    return [Table(title, lines)], [Table("Geometric means", means)]


_TABLES: dict[str, Callable[[Results], Sections]] = {
    "drop-in": partial(_beside_eager, "calls taken"),
    "layer-sweep": partial(_beside_eager, "layers"),
    "models": _models,
    "startup": _startup,
    "streams": _streams,
    "networks": _networks,
    "network-costs": _costs,
    "zoo": _zoo,
    "bfloat16": _bfloat16,
    "scaling": lambda results: scaling_tables(results.measured),
}


def _group(row: ResultRow) -> str:
    family = row.family or ("convolution" if row.flops else "pooling")
    return f"{family}, {row.dtype}, {PASSES[row.direction]}"


def _by_lead(rows: Rows, below: float = float("inf")) -> list[ResultRow]:
    return sorted((row for row in rows if row.lead and row.lead < below), key=lambda row: row.lead or 0)


def _losses(title: str, rows: Rows) -> Table:
    if len(rows) > _MOST_LOSSES:
        title += f" (the worst {_MOST_LOSSES} of {len(rows)})"
    return replace(listing(title, rows[:_MOST_LOSSES], *_LOSS_COLUMNS), lists_losses=True)


def _launch_costs(row: ResultRow) -> dict[str, str]:
    return {"case": row.label} | {contender_title(name): figure(seconds * 1e6) for name, seconds in row.launch.items()}


def _count(rows: Rows) -> str:
    return str(len(rows))


def _count_lost(rows: Rows) -> str:
    lost = _by_lead(rows, below=1)
    small = sum(min(row.seconds[name] for name in row.leads) <= _NOTICEABLE for row in lost)
    return _count(lost) + (f" ({small} under 30 µs)" if small else "") if _by_lead(rows) else ""


def _floor_when_allocating(rows: Rows) -> str:
    differs = any(OURS_OUT in row.seconds for row in rows)
    return mean_ratio(row.seconds[OURS] / row.floor for row in rows) if differs else ""


def _mean_lead(heading: str, rows: Rows) -> str:
    """Returns the mean of a ratio, with the number of rows that have it and of those in which it is below 1."""
    known = list(filter(None, map(RATIOS[heading], rows)))
    lost = sum(lead < 1 for lead in known)
    remarks = [f"in {len(known)}"] * (len(known) < len(rows)) + [f"{lost} lost"] * (lost > 0)
    return mean_ratio(known) + (f" ({', '.join(remarks)})" if known and remarks else "")


def _mobile(heading: str) -> tuple[str, Summary]:
    def mean(rows: Rows) -> str:
        ratios = [RATIOS[heading](row) for row in rows if row.name in MOBILE]
        return f"{mean_ratio(ratios)} (in {len(ratios)})" if any(ratios) else ""

    return "the same, mobile", mean


def _worst(heading: str, rows: Rows) -> str:
    return _named_least([(ratio, row.name) for row in rows if (ratio := RATIOS[heading](row))])


def _named_least(ratios: list[tuple[float, str]]) -> str:
    return f"{figure(min(ratios)[0], 'x')} ({min(ratios)[1]})" if ratios else ""
