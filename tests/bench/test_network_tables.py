"""The tables of the network suites, from results made up for the purpose."""

from dataclasses import replace
from pathlib import Path

import pytest

from slidewin._bench.networks.cases import NetworkCase
from slidewin._bench.report import refreshed, render
from slidewin._bench.results import OURS, OURS_UNFROZEN, Results


def row(*case, **fields):
    return replace(NetworkCase(*case).row(), **fields)


def run(suite, *rows):
    return Results(suite, f"slidewin bench {suite}", "A CPU, 2 threads", {"slidewin": "0.1"}, list(rows))


@pytest.fixture
def lines(tmp_path):
    """Of the Markdown, after saving and loading."""

    def rendered(results):
        results.save(tmp_path / "run.json")
        return render(Results.load(tmp_path / "run.json"), markdown=True).splitlines()

    return rendered


def test_networks_meet_the_faster_runtime(lines):
    ours = {OURS: 2e-3, OURS_UNFROZEN: 4e-3, "compile": 6e-3}
    table = lines(
        run(
            "networks",
            row("mobilenet_v2", seconds=ours | {"torch": 16e-3, "onnxruntime": 4e-3, "openvino": 9e-3}),
            row("resnet18", seconds=ours | {"torch": 4e-3, "onnxruntime": 9e-3, "openvino": 1e-3}),
            row("resnet18", 8, seconds=ours),
            row("googlenet", 8, notes={OURS: "off"}),
        )
    )
    assert "| mobilenet_v2 | 16.0 | 6.00 | 4.00 | 9.00 | 2.00 | 4.00 | 8.00x | 2.00x | 4.00x |" in table
    assert "| batch 1 | 2 | 4.00x | 3.00x | 1.00x | 0.500x (resnet18) | 2.00x | 4.00x (in 1) |" in table
    assert "| batch 8 | 1 |  | 3.00x |  |  |  |  |" in table
    assert "| googlenet, batch 8 | float32 | forward | slidewin | off |" in table


def test_costs_have_a_table_each(lines):
    megabyte = 2**20
    sizes = {"seconds": {OURS: 0.02, "worst": 0.1}, "memory": {"0": 500 * megabyte, "100": 510 * megabyte}, "graphs": 2}
    peaks = {OURS: 15 * megabyte, "torch": 20 * megabyte, "weights": 9 * megabyte, "packed": 10 * megabyte}
    first = row("a", 1, "first-call", seconds={OURS: 4.0, "compile": 10.0})
    table = lines(
        run("network-costs", first, row("b", 1, "new-sizes", **sizes), row("c", 8, "peak-memory", memory=peaks))
    )
    assert "| a | batch 1 | 4.00 | 10.0 | 2.50x |" in table
    assert "| b | batch 1 | 20.0 | 100 | 2 | 500.0 | 510.0 |" in table
    assert "| c | batch 8 | 15.0 | 20.0 | 9.0 | 10.0 | 50% |" in table


@pytest.fixture
def zoo_rows():
    return [
        row("resnet18", seconds={OURS: 1e-3, "torch": 8e-3}, share_left=0.0),
        row("swin_t", seconds={OURS: 4e-3, "torch": 2e-3}, share_left=0.25),
        row("s3d", notes={OURS: "off"}),
    ]


def test_the_zoo_counts_failures_and_losses(lines, zoo_rows):
    table = lines(run("zoo", *zoo_rows))
    assert "| resnet18 | classic | yes | 8.00 | 1.00 | 8.00x | 0% |" in table
    assert "| s3d | video | no |  |  |  |  |" in table
    assert "| all | 3 | 2 | 2.00x | 0.500x (swin_t) | 1 |" in table


def test_a_region_joins_the_pieces_of_a_run(zoo_rows):
    page = "<!-- bench zoo-* summary -->\n<!-- /bench -->"
    pieces = {"zoo-1": run("zoo", zoo_rows[0]), "zoo-2": run("zoo", *zoo_rows[1:]), "max": run("max")}
    assert "| all | 3 | 2 |" in refreshed(page, pieces)
    for misfit in (pieces["zoo-1"], replace(run("zoo"), hardware="Another CPU")):
        with pytest.raises(ValueError, match="joined only"):
            refreshed(page, pieces | {"zoo-3": misfit})


def test_the_published_results_load():
    paths = list((Path(__file__).parents[2] / "benchmarks").glob("*.json"))
    assert paths and all(render(Results.load(path)) for path in paths)
