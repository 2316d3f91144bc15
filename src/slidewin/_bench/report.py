"""The text of a run's results, and Markdown pages whose marked regions are generated from them."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Mapping

from slidewin._bench.networks.cases import NETWORK_SUITES
from slidewin._bench.peers import PEERS
from slidewin._bench.results import PASSES, Results, joined
from slidewin._bench.table import Table, escaped
from slidewin._bench.tables import contender_title, tables

_VIEWS = ("all", "summary", "cases", "means")
_FINER_COLUMNS = "floor, allocating", "the same, mobile", "the program's worst", "the session's worst"
_OTHER_PEERS = [f"vs {peer.title}" for name, peer in PEERS.items() if name != "torch"]
_OPENING = r"^<!-- bench (?P<name>\S+)(?: (?P<view>\S+))? -->\n"
_CLOSING = "<!-- /bench -->"
_REGION = re.compile(rf"(?P<opening>{_OPENING})(?:(?!<!-- bench ).)*?{_CLOSING}", re.MULTILINE | re.DOTALL)


def render(results: Results, markdown: bool = False, view: str = "all") -> str:
    """Returns the run's origin, then its cases and their summary, or a part of them. Failures are always shown.

    The view of the means alone is for a page that names the hardware and the versions itself.
    """
    cases, summary = tables(results)
    means = [_abridged(table) for table in summary if not table.lists_losses]
    shown = {"all": cases + summary, "summary": summary, "cases": cases, "means": means}[view]
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    command, origin = results.command, f"on {results.hardware}; {versions}."
    if markdown:
        command = escaped(command) if re.search("[`<\r\n]", command) else f"`{command}`"
        origin = escaped(origin)
    heading = command if view == "means" else f"{command} {origin}"
    texts = [table.markdown() if markdown else table.text() for table in [*shown, _notes(results)] if table.rows]
    return "\n\n".join([heading, *map(escaped if markdown else str, results.remarks), *texts])


def _abridged(table: Table) -> Table:
    """Leaves out the finer columns. Where one has the lead over the fastest peer, only PyTorch keeps its own."""
    has_fastest = any(["vs fastest" in row for row in table.rows])
    return table.without(*_FINER_COLUMNS, *(_OTHER_PEERS if has_fastest else ()))


def _notes(results: Results) -> Table:
    lines = []
    for row in results.rows:
        case = f"{row.family} {row.name}, {row.what}".lstrip() if results.suite in NETWORK_SUITES else row.label
        line = {"case": case, "dtype": row.dtype, "pass": PASSES.get(row.direction, "")}
        lines += [line | {"of": contender_title(name), "note": note} for name, note in row.notes.items()]
    return Table("Failures and differences", lines)


def refreshed(page: str, runs: Mapping[str, Results]) -> str:
    """Returns `page` with the tables of `runs[NAME]` between `<!-- bench NAME [VIEW] -->` and `<!-- /bench -->`.

    A NAME that is a glob stands for all the runs that it matches, as if they were one.
    """

    def region(match: re.Match[str]) -> str:
        name, view = match["name"], match["view"] or "all"
        pieces = [name] if name in runs else fnmatch.filter(runs, name)
        if not pieces:
            raise ValueError(f"a region asks for {name}.json, which is not among the results: {', '.join(runs)}")
        if view not in _VIEWS:
            raise ValueError(f"a region asks for the view {view!r}, which is not one of {_VIEWS}")
        results = joined([runs[piece] for piece in pieces])
        return f"{match['opening']}{render(results, markdown=True, view=view)}\n\n{_CLOSING}"

    new_page, regions = _REGION.subn(region, page)
    if regions != len(re.findall("^<!-- bench ", page, re.MULTILINE)):
        raise ValueError(f"a region's opening is malformed, or it lacks its {_CLOSING}")
    return new_page
