"""A chart of our lead over each peer in every case, with a panel for each run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from slidewin._bench.networks.cases import NETWORK_SUITES
from slidewin._bench.peers import PEERS
from slidewin._bench.report import PASSES
from slidewin._bench.results import Results, Row

_COLOURS = dict(
    zip(PEERS, ["#d55e00", "#e69f00", "#009e73", "#0072b2", "#cc79a7", "#56b4e9", "#f0e442", "#999999"], strict=True)
)
_MARKERS = dict(zip(PEERS, "oDs^vPX*", strict=True))
_MOST_LABELS = 60
_INCHES_A_ROW = 0.15


def draw(runs: Sequence[Results], path: Path) -> None:
    """Write the chart in the format that `path` ends in."""
    import matplotlib
    from matplotlib.figure import Figure

    panels = [(run, rows) for run in runs if (rows := [row for row in run.measured if row.leads])]
    if not panels:
        raise ValueError("there is nothing to chart: no case was compared with a peer")
    heights = [min(len(rows), _MOST_LABELS) + 3 for _, rows in panels]
    with matplotlib.rc_context({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "slidewin"}):
        figure = Figure(figsize=(8, 1.2 + _INCHES_A_ROW * sum(heights)), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
        for axes, (run, rows) in zip(grid, panels, strict=True):
            _draw_panel(axes, run.suite, rows)
        grid[-1].set_xlabel("the peer's time over slidewin's (right of the line, slidewin is faster)")
        legend = {handle.get_label(): handle for axes in grid for handle in axes.collections}
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
        figure.suptitle("\n".join(dict.fromkeys(run.hardware for run, _ in panels)))
        figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)


def _draw_panel(axes: Any, suite: str, rows: list[Row]) -> None:
    """What all the rows share goes in the title, and the rest in their labels."""
    of_models = suite in ("models", *NETWORK_SUITES)
    traits = [(row.dtype, PASSES.get(row.direction, ""), row.what * of_models) for row in rows]
    shared = [trait for trait in traits[0] if trait and all(trait in others for others in traits)]
    if len(rows) > _MOST_LABELS:
        rows = sorted(rows, key=lambda row: row.lead or 0)
        axes.set_yticks([])
        axes.set_ylabel(f"{len(rows)} cases, by lead")
    else:
        own = [[trait for trait in others if trait and trait not in shared] for others in traits]
        axes.set_yticks(range(len(rows)), [", ".join([row.label, *rest]) for row, rest in zip(rows, own, strict=True)])
    for name, peer in PEERS.items():
        if points := [(row.leads[name], place) for place, row in enumerate(rows) if name in row.leads]:
            axes.scatter(*zip(*points, strict=True), s=16, c=_COLOURS[name], marker=_MARKERS[name], label=peer.title)
    axes.set_title(", ".join([suite, *shared]), loc="left")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_ylim(len(rows) - 0.3, -0.7)
    axes.set_axisbelow(True)
    axes.grid(color="#e4e4e4")
    axes.spines[["top", "right"]].set_visible(False)
