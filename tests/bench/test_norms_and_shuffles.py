"""The cases without a window, end to end on tiny inputs."""

import pytest

import slidewin

pytestmark = pytest.mark.slow

FLOATS = "--dtype float32 float64 float16 bfloat16"
TRAINING = "batch_norm --shape 3x5x6x7 --options training"
CASES = [
    "batch_norm --shape 2x5x6x7",
    f"{TRAINING} activation=relu",
    "batch_norm --shape 9x5 --options training activation=gelu",
    "group_norm --shape 2x6x11 --options num_groups=3 activation=silu",
    "group_norm --shape 2x4x3x4x5 --options num_groups=4",
    "group_norm --shape 3x16 --options num_groups=2",
    "channel_shuffle --shape 2x6x7 --options groups=2",
    "pixel_shuffle --shape 2x18x4x5 --options factor=3",
    "pixel_unshuffle --shape 2x3x4x6 --options factor=2",
]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("how", ["--numpy", "--pass forward backward both"])
def test_every_dtype_and_pass_is_checked_and_timed(bench, case, how):
    status, rows, printed = bench(f"--op {case} {how} {FLOATS}")
    assert not any(row.get("notes") for row in rows)
    assert status == 0
    family = "norm" if "norm" in case else "shuffle"
    assert f"{family}, float32, forward" in printed.out and "pooling" not in printed.out
    for row in rows:
        assert row["seconds"].keys() - {"slidewin out=", "torch"} == {"slidewin", "copy"}
        assert ("torch" in row["seconds"]) == (how != "--numpy")
        assert ("slidewin out=" in row["seconds"]) == (row["direction"] == "forward")


@pytest.mark.parametrize("arguments", ["norm -k batch-eval-14", "shuffle -k channel"])
def test_the_suites_run_both_layouts(bench, arguments):
    status, rows, _ = bench(arguments)
    assert (status, [row["layout"] for row in rows]) == (0, ["first", "last"])


@pytest.mark.parametrize("how", ["", "--numpy"])
@pytest.mark.parametrize("case", [TRAINING, CASES[4], CASES[7]])
def test_one_wrong_element_is_not_timed(bench, monkeypatch, case, how):
    op = case.split()[0]
    right = getattr(slidewin, op)

    def wrong(*arguments, **keywords):
        y = right(*arguments, **keywords)
        y[-1, -1, -1, -1] += 1e-3
        return y

    monkeypatch.setattr(slidewin, op, wrong)
    status, _, printed = bench(f"--op {case} {how}")
    assert status == 1 and "wrong: result 0 is off by" in printed.out


@pytest.mark.parametrize("how", ["", "--numpy", "--pass backward"])
def test_running_statistics_must_be_updated(bench, monkeypatch, how):
    right = slidewin.batch_norm
    monkeypatch.setattr(slidewin, "batch_norm", lambda x, running_mean, running_var, **others: right(x, **others))
    status, _, printed = bench(f"--op {TRAINING} {how}")
    assert status == 1 and "wrong: running_mean is off by" in printed.out
