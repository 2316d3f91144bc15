"""The `>>>` examples in docstrings, the README and docs/ print what they claim to."""

import doctest
import re
from pathlib import Path

import pytest

import slidewin

ROOT = Path(__file__).parents[2]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if ">>>" in page.read_text("utf-8")]


def run_examples(text, name, names):
    test = doctest.DocTestParser().get_doctest(text, names, name, name, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS).run(test)
    assert attempted > 0
    assert failed == 0


@pytest.mark.parametrize("name", slidewin.__all__)
def test_docstring(name):
    run_examples(getattr(slidewin, name).__doc__, name, {**vars(slidewin), "slidewin": slidewin})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    run_examples(re.sub(r"(?m)^```.*$", "", page.read_text("utf-8")), page.name, {})
