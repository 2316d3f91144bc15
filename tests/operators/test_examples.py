"""The `>>>` examples in docstrings, the README and docs/ print what they claim to."""

import doctest
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fresh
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


@pytest.mark.slow
def test_the_readmes_three_uses_run():
    pytest.importorskip("torch")
    (script,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"))
    script += "print(*features.shape, *pooled.shape, *blurred.shape)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=fresh.PATIENCE)
    assert done.stdout == "1 64 111 111 1 64 56 56 1080 1920\n", done.stderr
