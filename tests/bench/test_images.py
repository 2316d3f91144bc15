"""The cases of the `large` suite that have calls of their own."""

import numpy as np
import pytest

from slidewin._bench import image_cases, suites
from slidewin._bench.job import Request

CASES = {case.name: case for case in image_cases.image_cases()}


def shrunk(name):
    case = CASES[name]
    return case._replace(shape=tuple(min(size, 300 if len(case.shape) == 1 else 40) for size in case.shape))


@pytest.fixture
def measure(bench, monkeypatch):
    def run(case):
        monkeypatch.setattr(suites, "image_cases", lambda: [case._replace(dtypes=case.dtypes[:1])])
        _, (row,), _ = bench(f"large -k {case.name}")
        return row

    return run


@pytest.mark.parametrize(
    "name",
    [
        "ndimage-erosion-volume",
        "cv-blur-rgb-15",
        "cv-gaussian-grey-5",
        "move-mean-10",
        "view-rgba-halve",
        "median-cube-3-photo",
        "cv-median-7-flat",
        "move-std-10",
        "binary-repeated-image-photo",
    ],
)
def test_a_case_agrees_with_its_peer(measure, name):
    row = measure(shrunk(name))
    assert "notes" not in row
    assert row["seconds"].keys() == {"slidewin", "slidewin out=", "copy", CASES[name].peer}


def test_a_wrong_result_is_not_timed(measure):
    row = measure(shrunk("cv-dilate-grey-3")._replace(ours=lambda x, out: np.zeros_like(x)))
    assert "seconds" not in row and row["notes"]["slidewin"].startswith("wrong")


def test_the_suite_has_both_kinds_of_case(monkeypatch):
    monkeypatch.setattr(suites.peers, "keep_freed_memory", lambda: None)
    jobs = suites.jobs(Request("large", "numpy", 1, patterns=["dilate-3", "move-max-10"]))
    assert [job.label for job in jobs] == ["dilate-3 first forward", "move-max-10", "move-max-10"]
