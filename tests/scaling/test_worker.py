"""The worker and the claiming rule, on kernels that only keep count."""

import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import fresh
import geometry
from slidewin._core.memory import contiguous
from slidewin._core.program import Program, Repeat
from slidewin._cpu.jit import KernelPlan
from slidewin._cpu.jit.frame import Flag, raise_flag
from slidewin._runtime import claims, compiler
from slidewin._runtime.executable import counters_offset
from slidewin._runtime.linker import link
from slidewin._runtime.machine import host_target
from slidewin._runtime.thread_pool import PoolTeam
from slidewin._runtime.worker import CounterRow, join
from teams import EagerTeam

ENTRIES, DONE, SEEN, RUNS = range(4)
MOST_TASKS = 200


def keep_count(k, frame, schedule, args):
    """Its operands are its own row of counts, and that of the launch before. Each task notes how far that one is."""
    own, before = frame.pointer(0, "int64"), frame.pointer(1, "int64")
    k.atomic("add", own.at(ENTRIES), 1)
    with frame.tasks() as task:
        k.atomic("add", own.at(SEEN), k.load_shared(before.at(DONE)))
        with k.loop(args[0]):
            k.pause()
        k.atomic("add", own.at(RUNS + task), 1 + (k.atomic("add", own.at(DONE), 1) << 32))
        with k.when(args[1] > 0):
            raise_flag(k, Flag.RANGE_ERROR)


def counting(tasks, raises=0, **options):
    return KernelPlan(host_target(), keep_count, None, (20, raises), scratch=0, tasks=tasks, cycles=1e6, **options)


def run_counting(team, segments):
    """Each segment is its turns and its plans. Gives the counts of each, by turn and launch."""
    counts = [np.zeros((turns, 1 + len(plans), RUNS + MOST_TASKS), np.int64) for turns, plans in segments]
    program = Program([], [contiguous("int64", each.shape).layout() for each in counts])
    for (turns, plans), array in zip(segments, program.results, strict=True):
        first = len(program.launches)
        for row, plan in enumerate(plans, 1):
            program.launch(plan, array.narrowed(1, row, 1), array.narrowed(1, row - 1, 1))
        if turns > 1:
            program.repeats.append(Repeat(range(first, len(program.launches)), turns, {array.number: array.strides[0]}))
    link(program).run(team, [each.ctypes.data for each in counts])
    return [each[:, 1:] for each in counts]


def check_counting(team, rng):
    sizes = 0, 1, 1, 1, 2, 3, 7, 8, 9, 33, 64, MOST_TASKS
    segments = [
        (int(turns), [counting(geometry.pick(rng, sizes), backwards=rng.random() < 0.3) for _ in range(launches)])
        for turns, launches in zip(rng.choice([1, 1, 2, 3, 8, 21], 4), rng.integers(1, 7, 4), strict=True)
    ]
    for (_, plans), counts in zip(segments, run_counting(team, segments), strict=True):
        before = 0
        for plan, rows in zip(plans, counts.transpose(1, 0, 2), strict=True):
            assert ((rows[:, RUNS:] & 0xFFFF) == (np.arange(MOST_TASKS) < plan.tasks)).all()
            assert (rows[:, SEEN] == plan.tasks * before).all()  # so each task saw all of the launch before
            assert (rows[:, ENTRIES] <= plan.tasks).all()  # so no thread ran a prologue for nothing
            before = plan.tasks


@pytest.mark.parametrize("threads", [1, 2, 3, 8, 9, 20])
def test_each_task_runs_once_and_after_the_launch_before(threads):
    rng = geometry.generator("worker", threads)
    for _ in geometry.seeds(25):
        check_counting(EagerTeam(threads), rng)


def join_as(k, *_):
    join(k, k.frame, k.parameter())


class Stragglers(PoolTeam):
    """Only these of its threads ever come, all at once."""

    def __init__(self, size, present):
        super().__init__(size)
        self._present, self.calls = present, []

    def threads_for(self, executable):
        return self.size

    def starter(self, threads):
        return self._start

    def _start(self, call):
        self.calls.append(call)
        work = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)(compiler.load_routine(join_as).address)
        with ThreadPoolExecutor(len(self._present)) as executor:
            list(executor.map(work, [call] * len(self._present), self._present))


@pytest.mark.parametrize(("size", "present"), [(2, [1]), (5, [3]), (28, [0]), (28, [27, 9]), (64, [7, 8, 40])])
def test_threads_that_never_come_delay_nothing(size, present):
    rng = geometry.generator("absent", size)
    for _ in range(5):
        check_counting(Stragglers(size, present), rng)


def test_a_launch_wastes_few_atomics_and_tiny_ones_take_none():
    """Each counter holds how often it was added to. Those of the groups and of the launch hold its tasks."""
    threads, plans = 16, [counting(MOST_TASKS), *[counting(1)] * 5, counting(40)]
    team = Stragglers(threads, range(threads))
    (counts,) = run_counting(team, [(1, plans)])
    pitch = host_target().line_bytes
    counters = np.frombuffer(team.calls[0], np.int64, offset=counters_offset(1)).reshape(-1, pitch // 8)[:, 1:]
    claimed = counters[CounterRow.SHARES : CounterRow.SHARES + threads].sum(axis=0)
    assert not counters[:, 1:6].any()
    for number in 0, 6:
        wasted, reports = claimed[number] - plans[number].tasks, counts[0, number, ENTRIES]
        assert 0 <= wasted + reports + threads // claims.SHARES_PER_GROUP + 1 <= 4 * threads


@pytest.mark.parametrize("backwards", [False, True])
def test_a_thread_starts_on_its_own_share(backwards):
    (counts,) = run_counting(Stragglers(3, [1]), [(1, [counting(6, backwards=backwards)])])
    order = np.argsort(counts[0, 0, RUNS : RUNS + 6] >> 32).tolist()
    assert order == ([3, 2, 5, 4, 1, 0] if backwards else [2, 3, 4, 5, 0, 1])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("raises", [0, 1])
def test_a_launch_waits_for_its_flag(threads, raises):
    plans = [counting(5, raises), counting(9, only_if=Flag.RANGE_ERROR), counting(9, only_if=Flag.FAILED), counting(4)]
    (counts,) = run_counting(EagerTeam(threads), [(1, plans)])
    assert counts[0, :, DONE].tolist() == [5, 9 * raises, 0, 4]


def test_many_callers_at_once():
    def call(caller):
        rng = geometry.generator("callers", caller)
        for _ in range(10):
            check_counting(EagerTeam(geometry.pick(rng, (2, 4, 12))), rng)

    with ThreadPoolExecutor(5) as executor:
        list(executor.map(call, range(5)))


def meet(k, frame, schedule, args):
    """Each task says that it has begun, and then waits until the second word says that it may end."""
    words = frame.pointer(0, "int64")
    with frame.tasks():
        k.atomic("add", words, 1)
        wait = claims.Wait(k, args[0])
        with k.repeat_while(lambda: k.load_shared(words.at(1)).equals(0)):
            wait.spin()


class Meeting:
    """A call whose tasks hold on to their threads, so that those can be counted."""

    def __init__(self, team):
        self._words, program = np.zeros(2, np.int64), Program([], [contiguous("int64", (2,)).layout()])
        program.launch(KernelPlan(host_target(), meet, None, (claims.yield_address(),), 0, 64, 1e9), *program.results)
        self._caller = threading.Thread(target=link(program).run, args=(team, [self._words.ctypes.data]), daemon=True)
        self._caller.start()

    def threads_once(self, expected):
        """Waits for so many threads, and then a little longer for any more."""
        deadline = time.monotonic() + fresh.PATIENCE / 4
        while self._words[0] < expected and time.monotonic() < deadline:
            time.sleep(0.001)
        time.sleep(0.02)
        return self._words[0]

    def end(self):
        self._words[1] = 1
        self._caller.join()


def test_sleepers_wake_each_other():
    for _ in range(3):
        meeting = Meeting(PoolTeam(13))
        assert meeting.threads_once(13) == 13
        meeting.end()
        time.sleep(0.05)


def threads_after_a_refusal():
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with mock.patch.object(threading.Thread, "start", refuse):
        check_counting(EagerTeam(3), geometry.generator())
    check_counting(EagerTeam(3), geometry.generator())
    return threading.active_count()


@pytest.mark.slow
def test_a_thread_that_the_system_refuses_is_asked_for_again():
    assert fresh.run(threads_after_a_refusal) == 3


def test_callers_share_the_pool():
    team = PoolTeam(8)
    first = Meeting(team)
    assert first.threads_once(8) == 8
    second = Meeting(team)
    assert second.threads_once(1) >= 1
    first.end()
    assert second.threads_once(4) == 4  # helpers join a call that is under way, as far as its part goes
    third = Meeting(team)
    assert third.threads_once(4) == 4
    second.end(), third.end()
