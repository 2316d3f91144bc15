"""Figures, tables, pages and charts, from results made up for the purpose."""

import json
from pathlib import Path

import pytest

from slidewin import _cli
from slidewin._bench import chart
from slidewin._bench.report import refreshed, render
from slidewin._bench.results import ResultRow, Results
from slidewin._bench.table import figure

ROOT = Path(__file__).parents[2]
STORED = sorted(Path(__file__).with_name("stored").glob("*.json"))
"""These are files of benchmarks/ at the commits in their names, cut down to one row of each form."""


def row(name, torch, openvino, **fields):
    seconds = {"slidewin": 2e-3, "slidewin out=": 1e-3, "copy": 5e-4, "torch": torch, "openvino": openvino}
    return ResultRow(name, "a call", "first", "float32", "forward", 4_000_000, seconds=seconds, **fields)


@pytest.fixture
def results():
    rows = [
        row("won", 32e-3, 8e-3),
        row("beaten", 2e-3, 5e-4),
        ResultRow("broken", "", notes={"slidewin": "wrong: off"}),
    ]
    return Results("max", "slidewin bench max", "A CPU, 2 threads", {"slidewin": "0.1"}, rows)


def test_each_peer_meets_the_like_call():
    both = row("", 6e-3, 4e-3)
    assert both.leads == pytest.approx({"torch": 3, "openvino": 4})
    assert both.lead == pytest.approx(3)


def test_the_floor_is_the_larger_bound():
    bounded = row("", 1, 1)
    assert bounded.floor == 5e-4
    bounded.seconds["multiply"] = 8e-4
    assert bounded.floor == 8e-4


def test_tables_show_means_losses_and_failures(results):
    lines = render(results, markdown=True).splitlines()
    assert lines[0] == "`slidewin bench max` on A CPU, 2 threads; slidewin 0.1."
    assert "| won | first | 2.00 | 1.00 | 4.00 | 2.00x | 32.0 | 16.0x | 8.00x | 8.00x |" in lines
    assert "| pooling, float32, forward | first | 2 | 2.00x | 4.00x | 4.00x | 2.00x (1 lost) | 2.00x | 1 |" in lines
    assert "| beaten first | a call | float32 | forward | OpenVINO | 0.500 | 0.500x |" in lines
    assert "| broken | slidewin | wrong: off |" in lines


def test_means_are_grouped_by_family(results):
    results.rows = [row("a", 1, 1, family="norm"), row("b", 1, 1, family="shuffle")]
    results.rows += [row("older pool", 1, 1), row("older convolution", 1, 1, flops=9)]
    text = render(results, markdown=True)
    assert all(
        f"| {name}, float32, forward | first | 1 |" in text for name in ("norm", "shuffle", "pooling", "convolution")
    )


def test_a_sweep_is_ranked(results):
    results.suite, results.rows = "sweep", [row(f"case-{number}", 1 - number / 100, 9) for number in range(40)]
    results.rows[7].seconds["copy"] = 1e-6
    by_lead, by_floor = render(results).split("\n\n")[1:3]
    assert by_lead.splitlines()[2].split()[0] == "case-39"
    assert by_floor.splitlines()[2].split()[0] == "case-7"


def test_figures_have_three_digits():
    assert [figure(value) for value in (0.01234, 1, 9.996, 99.96, 12345.6)] == [
        "0.0123",
        "1.00",
        "10.0",
        "100",
        "12346",
    ]


def test_results_survive_saving(results, tmp_path):
    results.save(tmp_path / "max.json")
    assert Results.load(tmp_path / "max.json") == results


def test_pages_are_updated_and_checked(results, tmp_path):
    saved, page = tmp_path / "max.json", tmp_path / "page.md"
    results.save(saved)
    page.write_text("before\n<!-- bench max summary -->\nstale\n<!-- /bench -->\nafter\n")
    assert [_cli.main(["report", str(saved), verb, str(page)]) for verb in ("--check", "--update", "--check")] == [
        1,
        0,
        0,
    ]
    text = page.read_text(encoding="utf-8")
    assert text.startswith("before\n<!-- bench max summary -->\n") and text.endswith("<!-- /bench -->\nafter\n")
    assert "| beaten first |" in text and "stale" not in text and "| won |" not in text
    assert _cli.main(["report", str(page)]) == 2


def test_the_view_of_the_means_lists_no_case(results):
    page = refreshed("<!-- bench max means -->\n<!-- /bench -->", {"max": results})
    assert f"`{results.command}`" in page and "| vs PyTorch |" in page and "| lost |" in page
    assert "beaten" not in page and results.hardware not in page


@pytest.mark.parametrize(
    "page",
    [
        "<!-- bench pool -->\n<!-- /bench -->",
        "<!-- bench max everything -->\n<!-- /bench -->",
        "<!-- bench max -->\nprose that must not be lost\n<!-- bench max -->\n<!-- /bench -->",
    ],
)
def test_a_bad_region_is_refused(results, page):
    with pytest.raises(ValueError, match="a region"):
        refreshed(page, {"max": results})


def test_a_users_text_stays_text(results, tmp_path):
    results.command = "slidewin bench -k '`x` <!-- /bench -->'"
    results.rows[0].name = "$\\nope$ | *a* [b](c) <i>"
    results.rows[2].notes["slidewin"] = "two\nlines <!-- /bench -->"
    page = refreshed("<!-- bench max -->\n<!-- /bench -->", {"max": results})
    assert r"| \$\\nope\$ \| \*a\* [b]\(c) &lt;i> |" in page and "| two lines &lt;!--" in page
    assert refreshed(page, {"max": results}) == page
    pytest.importorskip("matplotlib")
    chart.draw([results], tmp_path / "leads.svg")
    assert "$\\nope$ | *a*" in (tmp_path / "leads.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_files_of_earlier_versions_open_whole(path, tmp_path):
    results = Results.load(path)
    assert results.rows[0].name in render(results)
    results.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_bytes()) == json.loads(path.read_bytes())


def test_the_published_tables_follow_from_the_published_results():
    files = [str(path) for path in sorted((ROOT / "benchmarks").glob("*.json"))]
    assert STORED and _cli.main(["report", *files, "--check", str(ROOT / "docs" / "performance.md")]) == 0


def test_the_chart_names_cases_peers_and_hardware(results, tmp_path):
    pytest.importorskip("matplotlib")
    results.save(tmp_path / "max.json")
    assert _cli.main(["report", str(tmp_path / "max.json"), "--chart", str(tmp_path / "leads.svg")]) == 0
    drawing = (tmp_path / "leads.svg").read_text(encoding="utf-8")
    assert all(words in drawing for words in ("beaten, channels-first", "OpenVINO", "A CPU, 2 threads"))


def test_a_chart_of_several_runs_has_a_bar_for_each_layout(results, tmp_path):
    pytest.importorskip("matplotlib")
    results.save(tmp_path / "max.json")
    results.rows[0].layout = "last"
    results.suite = "depthwise"
    results.save(tmp_path / "depthwise.json")
    files = [str(tmp_path / name) for name in ("max.json", "depthwise.json")]
    assert _cli.main(["report", *files, "--chart", str(tmp_path / "leads.svg")]) == 0
    drawing = (tmp_path / "leads.svg").read_text(encoding="utf-8")
    labels = "Max pooling, channels-first", "Depthwise convolution, channels-last", "2.00x", "8.00x", "0.50x"
    assert all(label in drawing for label in labels)
    assert "beaten" not in drawing
