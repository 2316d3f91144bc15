"""The tables of the three suites. Each function gives those of the cases, and those of the summary."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from slidewin._bench.networks.cases import (
    FIRST_CALL,
    KINDS,
    MOBILE,
    NEW_SIZES,
    PACKED,
    PEAK_MEMORY,
    PEER_TITLES,
    SETUP,
    TRAINING_TITLES,
    WEIGHTS,
    WORST,
)
from slidewin._bench.results import OURS, OURS_UNFROZEN, Results, Row
from slidewin._bench.table import Table, figure, grouped, mean_ratio, milliseconds

_RUNTIMES = ("onnxruntime", "openvino")


def networks(results: Results) -> tuple[list[Table], list[Table]]:
    by_work = grouped(results.measured, lambda row: row.direction)
    parts = [(_inference if direction == "forward" else _training)(rows) for direction, rows in by_work.items()]
    return [table for cases, _ in parts for table in cases], [summary for _, summary in parts]


def _training(measured: Sequence[Row]) -> tuple[list[Table], Table]:
    def line(row: Row) -> dict[str, str]:
        return {
            "network": row.name,
            **{title: milliseconds(row.seconds.get(name)) for name, title in TRAINING_TITLES.items()},
            "slidewin": milliseconds(row.seconds[OURS]),
            "vs eager": figure(row.leads.get("torch"), "x"),
            "vs fastest": figure(row.lead, "x"),
        }

    def means(batch: str, rows: Sequence[Row]) -> dict[str, str]:
        mobile = [row for row in rows if row.name in MOBILE]
        mobile_mean = mean_ratio(row.lead for row in mobile)
        return {
            "input": batch,
            "networks": str(len(rows)),
            "vs eager": mean_ratio(row.leads.get("torch") for row in rows),
            "vs fastest": mean_ratio(row.lead for row in rows),
            "the same, mobile": mobile_mean and f"{mobile_mean} (in {len(mobile)})",
            "worst vs fastest": _worst((row.lead, row.name) for row in rows),
        }

    batches = grouped(measured, lambda row: row.what)
    cases = [Table(f"A training step at {batch}, in ms", list(map(line, rows))) for batch, rows in batches.items()]
    return cases, Table("Geometric means in training", [means(batch, rows) for batch, rows in batches.items()])


def _inference(measured: Sequence[Row]) -> tuple[list[Table], Table]:
    def line(row: Row) -> dict[str, str]:
        return {
            "network": row.name,
            **{title: milliseconds(row.seconds.get(name)) for name, title in PEER_TITLES.items()},
            "slidewin": milliseconds(row.seconds[OURS]),
            "not frozen": milliseconds(row.seconds[OURS_UNFROZEN]),
            "vs eager": figure(row.leads.get("torch"), "x"),
            "vs best runtime": figure(_lead_over_runtimes(row), "x"),
            "not frozen vs eager": figure(_unfrozen_lead(row), "x"),
        }

    def means(batch: str, rows: Sequence[Row]) -> dict[str, str]:
        mobile = [row for row in rows if row.name in MOBILE]
        mobile_mean = mean_ratio(map(_unfrozen_lead, mobile))
        return {
            "input": batch,
            "networks": str(len(rows)),
            "vs eager": mean_ratio(row.leads.get("torch") for row in rows),
            "vs Inductor": mean_ratio(row.leads.get("compile") for row in rows),
            "vs best runtime": mean_ratio(map(_lead_over_runtimes, rows)),
            "worst vs best runtime": _worst((_lead_over_runtimes(row), row.name) for row in rows),
            "not frozen vs eager": mean_ratio(map(_unfrozen_lead, rows)),
            "the same, mobile": mobile_mean and f"{mobile_mean} (in {len(mobile)})",
        }

    batches = grouped(measured, lambda row: row.what)
    cases = [Table(f"Inference at {batch}, in ms", [line(row) for row in rows]) for batch, rows in batches.items()]
    title = "Geometric means (the best runtime is the faster of ONNX Runtime and OpenVINO)"
    return cases, Table(title, [means(batch, rows) for batch, rows in batches.items()])


def zoo(results: Results) -> tuple[list[Table], list[Table]]:
    def line(row: Row) -> dict[str, str]:
        return {
            "network": row.name,
            "kind": _kind(row),
            "input": row.what * several_batches,
            "agrees": "no" if row.failed else "yes",
            "eager ms": milliseconds(row.seconds.get("torch")),
            "ms": milliseconds(row.seconds.get(OURS)),
            "speed-up": figure(row.lead, "x"),
            "left to PyTorch": "" if row.share_left is None else f"{row.share_left:.0%}",
        }

    def means(kind: str, rows: Sequence[Row]) -> dict[str, str]:
        return {
            "kind": kind,
            "networks": str(len(rows)),
            "agree": str(sum(not row.failed for row in rows)),
            "speed-up": mean_ratio(row.lead for row in rows),
            "worst": _worst((row.lead, row.name) for row in rows),
            "slower than eager": str(sum((row.lead or 1) < 1 for row in rows)),
        }

    several_batches = len({row.what for row in results.rows}) > 1
    kinds = grouped(results.rows, _kind)
    if len(kinds) > 1:
        kinds["all"] = results.rows
    summary = Table("Geometric means", [means(kind, rows) for kind, rows in kinds.items()])
    return [Table("Frozen, beside eager PyTorch", [line(row) for row in results.rows])], [summary]


def costs(results: Results) -> tuple[list[Table], list[Table]]:
    tables = []
    for cost, direction, title, cells in (
        (FIRST_CALL, "forward", "The first call, with empty caches", _first_call),
        (NEW_SIZES, "forward", "With dynamic shapes, the first call at a new size, and resident memory", _new_sizes),
        (PEAK_MEMORY, "forward", "Peak memory of inference, beyond the model and its input", _peak_memory),
        (FIRST_CALL, "both", "The first training step, with empty caches", _first_call),
        (PEAK_MEMORY, "both", "Peak memory of training, beyond the model and its input", _peak_memory_of_training),
    ):
        rows = [row for row in results.measured if (row.family, row.direction) == (cost, direction)]
        tables.append(Table(title, [{"network": row.name, "input": row.what} | cells(row) for row in rows]))
    return [], tables


def _first_call(row: Row) -> dict[str, str]:
    return {
        "s": figure(row.seconds[OURS]),
        "Inductor s": figure(row.seconds.get("compile")),
        "vs Inductor": figure(row.lead, "x"),
    }


def _new_sizes(row: Row) -> dict[str, str]:
    return {
        "median ms": milliseconds(row.seconds[OURS]),
        "worst ms": milliseconds(row.seconds[WORST]),
        "graphs": str(row.graphs),
        **{f"MB after {count}": _megabytes(size) for count, size in row.memory.items()},
    }


def _peak_memory(row: Row) -> dict[str, str]:
    ours, eager, weights = row.memory[OURS], row.memory.get("torch"), row.memory[WEIGHTS]
    return {
        "MB": _megabytes(ours),
        "eager MB": _megabytes(eager),
        "weights MB": _megabytes(weights),
        "packed MB": _megabytes(row.memory[PACKED]),
        "of eager plus packed": "" if eager is None else f"{ours / (eager + row.memory[PACKED]):.0%}",
    }


def _peak_memory_of_training(row: Row) -> dict[str, str]:
    ours, eager = row.memory[OURS], row.memory.get("torch")
    setup, eager_setup = (row.memory.get(f"{side}, {SETUP}", 0) for side in (OURS, "torch"))
    return {
        "MB": _megabytes(ours),
        "eager MB": _megabytes(eager),
        "of eager": f"{ours / eager:.0%}" if eager else "",
        "set-up MB": _megabytes(setup),
        "of eager, with set-up": f"{(ours + setup) / (eager + eager_setup):.0%}" if eager else "",
    }


def _lead_over_runtimes(row: Row) -> float | None:
    return min((lead for name, lead in row.leads.items() if name in _RUNTIMES), default=None)


def _unfrozen_lead(row: Row) -> float | None:
    return row.seconds["torch"] / row.seconds[OURS_UNFROZEN] if "torch" in row.seconds else None


def _worst(leads: Iterable[tuple[float | None, str]]) -> str:
    known = sorted((lead, name) for lead, name in leads if lead)
    return f"{figure(known[0][0], 'x')} ({known[0][1]})" if known else ""


def _kind(row: Row) -> str:
    return KINDS.get(row.name, "other")


def _megabytes(size: int | None) -> str:
    return "" if size is None else f"{size / 2**20:.1f}"
