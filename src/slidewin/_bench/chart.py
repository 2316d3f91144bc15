"""The chart of some runs: our lead over the fastest peer, by case or by kind of work, or else the scaling."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING, NamedTuple

from slidewin._bench.networks.cases import NETWORK_SUITES
from slidewin._bench.peers import PEERS
from slidewin._bench.results import PASSES, ResultRow, Results
from slidewin._bench.scaling.report import draw_scaling
from slidewin._bench.table import grouped

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUBJECTS = {
    "max": "Max pooling",
    "pool": "Other pooling layers",
    "depthwise": "Depthwise convolution",
    "conv": "Other convolutions",
    "norm": "Norms",
    "shuffle": "Shuffles",
}
_MOST_CASES = 60
_INCHES_A_BAR = 0.3
_AHEAD, _BEHIND = "#0072b2", "#d55e00"


class Bar(NamedTuple):
    label: str
    lead: float
    peers: str


def draw(runs: Sequence[Results], path: Path) -> None:
    """Writes the chart in the format that `path` ends in."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"font.size": 10, "svg.fonttype": "none", "svg.hashsalt": "slidewin"}):
        matplotlib.rcParams["text.parse_math"] = False  # a name with dollar signs stays text
        figure = Figure(figsize=(10, 6), layout="constrained")
        hardware = "; ".join(dict.fromkeys(run.hardware for run in runs))
        if all([run.suite == "scaling" and run.measured for run in runs]):
            draw_scaling(figure.subplots(), [row for run in runs for row in run.measured])
            figure.suptitle(f"How slidewin scales: simulated from tasks that were timed on {hardware}")
        else:
            _draw_leads(figure, runs)
            figure.suptitle(f"How many times as fast slidewin is, on {hardware}")
        figure.savefig(path, dpi=130, metadata={"Date": None} if path.suffix == ".svg" else None)


def _draw_leads(figure: Figure, runs: Sequence[Results]) -> None:
    by_case = len(runs) == 1 and len(runs[0].measured) <= _MOST_CASES
    bars = [bar for run in runs for bar in _bars(run, by_case)]
    if not bars:
        raise ValueError("there is nothing to chart: no case was compared with a peer")
    leads, places = [bar.lead for bar in bars], range(len(bars))
    figure.set_figheight(1.2 + _INCHES_A_BAR * len(bars))
    axes = figure.subplots()
    axes.barh(places, leads, color=[_AHEAD if lead >= 1 else _BEHIND for lead in leads])
    for place, bar in enumerate(bars):
        axes.text(max(bar.lead, 1), place, f"  {bar.lead:.2f}x {bar.peers}", va="center", fontsize=8)
    axes.set_yticks(places, [bar.label for bar in bars])
    axes.set_ylim(len(bars) - 0.4, -0.6)
    axes.set_xlim(0, 2 * max(*leads, 1))
    axes.set_xticks([1], ["as fast as the fastest peer"])
    axes.axvline(1, color="black", linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)


def _bars(run: Results, by_case: bool) -> list[Bar]:
    """Returns bars, each of which is the geometric mean of its rows."""
    rows = [row for row in run.measured if row.leads]
    return [
        Bar(label, geometric_mean([row.lead or 1 for row in group]), _peers_of(group))
        for label, group in grouped(rows, lambda row: _label(run.suite, row, by_case)).items()
    ]


def _label(suite: str, row: ResultRow, by_case: bool) -> str:
    subject = row.name if by_case else _SUBJECTS.get(suite, suite)
    dtype = "" if row.dtype == "float32" else row.dtype
    if suite in ("models", *NETWORK_SUITES):
        work = "inference" if row.direction == "forward" else "training"
        traits = [row.name if by_case else "Whole networks", work, row.what, row.layout * (suite == "models")]
    else:
        direction = "" if row.direction == "forward" else PASSES.get(row.direction, "")
        traits = [subject, direction, dtype, row.layout and f"channels-{row.layout}"]
    return ", ".join(filter(None, traits))


def _peers_of(rows: Sequence[ResultRow]) -> str:
    titles = [peer.title for name, peer in PEERS.items() if any(name in row.leads for row in rows)]
    return titles[0] if len(titles) == 1 else f"the best of {', '.join(titles)}"
