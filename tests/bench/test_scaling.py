"""The scaling suite, and its simulation on tasks whose best time is known."""

import re

import pytest

from slidewin import _cli
from slidewin._bench.results import WrongResult
from slidewin._bench.scaling import replay
from slidewin._bench.scaling.costs import TRANSFER, WAKE_UP
from slidewin._bench.scaling.simulation import Launch, simulate
from slidewin._runtime.thread_pool import pool_team

MS = 1e-3


def launch(*tasks, set_up=0):
    return Launch([(task + set_up) * MS for task in tasks], [task * MS for task in tasks])


@pytest.mark.parametrize(
    ("segments", "threads", "milliseconds"),
    [
        ([[[launch(1, 1, 1, set_up=2)]]], 1, 5),
        ([[[launch(*[1] * 64)]]], 32, 2),
        ([[[launch(*[1] * 33)]]], 32, 2),
        ([[[launch(1, 1, 1, 1, set_up=2)]]], 2, 4),
        ([[[launch(9, 1, 1, 1, 1, 1, 1, 1)]]], 2, 9),
        ([[[launch(*[10] * 4, *[0.1] * 108)]]], 28, 10.4),
        ([[[launch(1, 1), launch(3), launch(), launch(2), launch(1, 1)]]], 2, 7),
        ([[[launch(1), launch(2)]] * 4], 2, 6),
        ([[[launch(1, 1), launch(2, 2)]] * 3], 2, 9),
        ([[[launch(1, 1), launch(2, 2)]] * 2, [[launch(1, 1, 1, 1)]]], 4, 4),
    ],
    ids=["alone", "even", "one over", "set-up", "stolen", "stolen from afar", "tiny", "turns", "a turn left", "spread"],
)
def test_the_simulation_of_long_tasks(segments, threads, milliseconds):
    assert simulate(segments, threads).seconds == pytest.approx(milliseconds * MS, rel=0.01)


@pytest.mark.parametrize("threads", [2, 8, 28, 64])
@pytest.mark.parametrize("tasks_per_thread", [1, 5])
def test_what_synchronisation_costs(threads, tasks_per_thread):
    seconds, atomics, barriers = simulate([[[launch(*[0.002] * threads * tasks_per_thread), launch(0)] * 10]], threads)
    assert barriers == 10
    assert threads <= atomics / barriers <= 4 * threads
    assert 10 * 3 * TRANSFER < seconds - WAKE_UP - 10 * tasks_per_thread * 2e-6 < 10 * 3e-6 + 2 * threads * TRANSFER


@pytest.mark.parametrize("kind", ["", "--numpy"])
def test_a_case_of_ones_own(bench, tmp_path, kind):
    chart = tmp_path / "chart.svg"
    case = "--shape 2x32x90x90 --kernel 3 --layout last"
    status, (row,), printed = bench(f"scaling {case} {kind} --threads 3 --simulate 2 16 --peers torch --chart {chart}")
    assert status == 0
    assert set(row["scaling"]["slidewin"]) == set(row["scaling"]["program"]) == {"1", "2", "3"}
    assert set(row["scaling"]["simulated"]) == {"1", "2", "3", "16"}
    assert ("torch" in row["scaling"]) == (not kind)
    with_sixteen = [table for table in printed.out.split("\n\n") if re.search(r" 16\n", table)]
    assert len(with_sixteen) == 2
    for text in *with_sixteen, chart.read_text():
        assert "Simulated" in text and "bandwidth" in text


@pytest.mark.slow
def test_a_network(bench):
    pytest.importorskip("torchvision")
    status, (row,), _ = bench("scaling --model squeezenet1_1 --batch 2 --threads 1 --simulate 4 --peers none")
    assert (status, row["family"], set(row["scaling"]["simulated"])) == (0, "networks, batch 2", {"1", "4"})
    assert 0 < row["scaling"]["atomics"]["4"] <= 4


def test_a_plan_that_gives_other_bits_is_a_failure():
    import numpy as np

    import slidewin
    from slidewin._runtime.threads import own_team

    def call():
        return slidewin.max_pool(np.full((8, 8), own_team().size, np.float32), 2)

    with pytest.raises(WrongResult, match="for 4 threads"):
        replay.programs_on_threads(call, [pool_team(1)], [pool_team(4)], 0)


@pytest.mark.parametrize("arguments", ["max --simulate 4", "scaling --simulate 5000", "scaling --against HEAD"])
def test_bad_requests(arguments, capsys):
    assert _cli.main(["bench", *arguments.split()]) == 2
    assert "scaling suite" in capsys.readouterr().err
