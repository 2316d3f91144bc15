"""Measures a call's programs task by task, and has them simulated."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice

import numpy as np

from slidewin._bench.results import Scaling, WrongResult
from slidewin._bench.scaling.costs import ATOMICS, PROGRAM, SIMULATED
from slidewin._bench.scaling.simulation import Launch, Segment, simulate
from slidewin._bench.scaling.stopwatch import ProgramLog, ProgramTimer, TaskTimer
from slidewin._bench.timing import let_threads_sleep, no_collection, warm_up
from slidewin._cpu.jit.frame import NO_TASK
from slidewin._runtime.executable import Team
from slidewin._runtime.thread_pool import pool_team
from slidewin._runtime.threads import running_on

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 15
_SHORT_CALL = 0.05
"""A call of fewer seconds is warmed up whenever the threads change."""

Logs = list[list[ProgramLog]]
"""Each round has a log for each of the call's programs."""


def team_for(device: str, size: int) -> Team:
    if device == "numpy":
        return pool_team(size)
    from slidewin._arrays.tensors.threads import team_of_size

    return team_of_size(size)


def programs_on_threads(
    call: Callable[[], object], real: Sequence[Team], simulated: Sequence[Team], seconds: float
) -> Scaling:
    """Times the call's programs on the `real` teams, and simulates them on all, in rounds that each meet every team."""
    teams = [*real, *simulated]
    lasts = _check_same_bits(call, teams)
    times: dict[Team, list[float]] = defaultdict(list)
    logs: dict[tuple[Team, bool], Logs] = defaultdict(list)
    with no_collection():
        for _ in range(min(_MOST_ROUNDS, max(_LEAST_ROUNDS, int(seconds / lasts / len(teams))))):
            for team in reversed(real):
                times[team].append(_time_programs(call, team, lasts))
                if team.size > 1:
                    let_threads_sleep()
            for team in teams:
                for is_cold in False, True:
                    with running_on(timer := TaskTimer(team, is_cold)):
                        call()
                    logs[team, is_cold].append(timer.logs)
    figures: Scaling = {PROGRAM: {str(team.size): statistics.median(times[team]) for team in real}}
    figures |= {SIMULATED: {}, ATOMICS: {}}
    for team in teams:
        programs = zip(zip(*logs[team, True], strict=True), zip(*logs[team, False], strict=True), strict=True)
        outcomes = [simulate(_segments(cold, warm), cold[0].threads) for cold, warm in programs]
        total, atomics, barriers = np.sum(outcomes, axis=0).tolist()
        figures[SIMULATED][str(team.size)] = total
        figures[ATOMICS][str(team.size)] = atomics / max(1, barriers) / team.size
    return figures


def _check_same_bits(call: Callable[[], object], teams: Sequence[Team]) -> float:
    """Has the programs planned for each team. Returns the least seconds that they then take on one thread."""
    expected, shortest = None, float("inf")
    for team in teams:
        with running_on(timer := TaskTimer(team, is_cold=False)):
            found = _bytes_of(call())
        if not timer.logs:
            raise ValueError("none of it runs on slidewin's kernels")
        expected = expected or found
        if found != expected:
            raise WrongResult(f"the plan for {team.size} threads gives other bits than that for {teams[0].size}")
        shortest = min(shortest, sum([log.seconds.sum() for log in timer.logs]))
    return shortest


def _bytes_of(result: object) -> list[bytes]:
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, (tuple, list)):
        return [part for each in result for part in _bytes_of(each)]
    if result is None or isinstance(result, np.ndarray):
        return [] if result is None else [result.tobytes()]
    import torch

    assert isinstance(result, torch.Tensor)
    return [result.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()]


def _time_programs(call: Callable[[], object], team: Team, lasts: float) -> float:
    with running_on(timer := ProgramTimer(team)):
        if lasts < _SHORT_CALL:
            warm_up(call)
        timer.seconds = 0
        call()
    return timer.seconds


def _segments(cold: Sequence[ProgramLog], warm: Sequence[ProgramLog]) -> list[Segment]:
    """Each task has its median over the rounds, which leaves out the system's interruptions."""
    cold_seconds, warm_seconds = (np.median([log.seconds for log in logs], axis=0).tolist() for logs in (cold, warm))
    ends = np.flatnonzero(cold[0].tasks == NO_TASK).tolist()
    spans = map(slice, [0, *[end + 1 for end in ends]], ends)
    launches = (Launch(cold_seconds[span], warm_seconds[span]) for span in spans)
    return [[list(islice(launches, each.launches)) for _ in range(each.turns)] for each in cold[0].segments]
