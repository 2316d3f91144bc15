"""Markdown pages whose marked regions are generated from saved results."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Mapping

from slidewin._bench.report import VIEWS, render
from slidewin._bench.results import Results, joined

_OPENING = r"^<!-- bench (?P<name>\S+)(?: (?P<view>\S+))? -->\n"
_CLOSING = "<!-- /bench -->"
_REGION = re.compile(rf"(?P<opening>{_OPENING})(?:(?!<!-- bench ).)*?{_CLOSING}", re.MULTILINE | re.DOTALL)


def refreshed(page: str, runs: Mapping[str, Results]) -> str:
    """`page`, with the tables of `runs[NAME]` between each `<!-- bench NAME [VIEW] -->` and `<!-- /bench -->`.

    A NAME that is a glob stands for all the runs that it matches, as if they were one.
    """

    def region(match: re.Match[str]) -> str:
        name, view = match["name"], match["view"] or "all"
        pieces = [name] if name in runs else fnmatch.filter(runs, name)
        if not pieces:
            raise ValueError(f"a region asks for {name}.json, which is not among the results: {', '.join(runs)}")
        if view not in VIEWS:
            raise ValueError(f"a region asks for the view {view!r}, which is not one of {VIEWS}")
        results = joined([runs[piece] for piece in pieces])
        return f"{match['opening']}{render(results, markdown=True, view=view)}\n\n{_CLOSING}"

    new_page, regions = _REGION.subn(region, page)
    if regions != len(re.findall("^<!-- bench ", page, re.MULTILINE)):
        raise ValueError(f"a region's opening is malformed, or it lacks its {_CLOSING}")
    return new_page
