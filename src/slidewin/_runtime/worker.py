"""The machine code that each thread of a team runs: every launch of a program, in order.

Threads do not wait for each other, only for the work. A launch is over when nobody is inside its kernel, since a
thread leaves only once all tasks are claimed. So a thread that wakes late, or never, delays nothing.

Launches come in *segments*, each of which runs for some turns. While there are turns for all, each thread takes whole
ones and runs their launches alone, in its own cache. Over the turns that are left, as in a segment of only one, the
threads spread evenly and share each launch. Then they help with the others.

A *call* is its `CallWord`s, the addresses of the workspace and the arrays, and then rows of counters with a word for
each piece of shared work: how many threads are inside it, and for each thread the tasks claimed from its share. A
program's *table* is its `TableWord`s, then each segment, and then the plans. A segment is its `SegmentWord`s, and for
each launch its `LaunchWord`s and the `OperandWord`s of each operand.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from slidewin._cpu.jit import Builder, Pointer, Value, quotient
from slidewin._cpu.jit.frame import MOST_OPERANDS, FrameWord, shared_tasks
from slidewin._cpu.jit.registers import read_register, write_register


class CallWord:
    """TEAM is `GOMP_parallel` or our pool's mailbox, and THREAD_NUMBER `omp_get_thread_num` or 0."""

    FAILED, RANGE_ERROR, FLOAT_MODE, TABLE = range(4)
    THREADS, THREAD_NUMBER, WORKER, TEAM, COUNTER_PITCH, SCRATCH, ADDRESSES = range(4, 11)


class TableWord:
    """TASKS is the most that a launch has, or a segment's turns. COUNTERS is an offset in the call."""

    SEGMENTS, LAUNCHES, TASKS, COUNTERS, SCRATCH_BYTES, FIRST_SEGMENT = range(6)


class SegmentWord:
    """WORDS counts all of it."""

    TURNS, LAUNCHES, WORDS, FIRST_LAUNCH = range(4)


class LaunchWord:
    """PLAN is an offset in the table."""

    KERNEL, PLAN, OPERAND_COUNT, OPERANDS = range(4)


class OperandWord:
    """ADDRESS is a place among the call's. PER_COPY separates the temporaries of turns that run at once."""

    ADDRESS, OFFSET, PER_TURN, PER_COPY, WORDS = range(5)


_PUBLISHED = 1 << 62


def work(k: Builder, *_: object) -> None:
    """Takes the call and, in our own pool, the thread's number. An OpenMP team's caller first starts the others."""
    call, pool_index = k.frame, k.parameter()
    threads = call[CallWord.THREADS]
    with k.either((threads > 1) & call[CallWord.FLOAT_MODE].equals(0)) as (starting, started):
        with starting:
            publish_float_mode(k, call)
            k.call_address(call[CallWord.TEAM], call[CallWord.WORKER], call.address, threads, k.value(0))
        with started, _in_callers_float_mode(k, call):
            _run_segments(k, call, pool_index)


def _run_segments(k: Builder, call: Pointer, pool_index: Value) -> None:
    table = Pointer(call[CallWord.TABLE], "int64")
    team, ask_openmp = call[CallWord.THREADS], call[CallWord.THREAD_NUMBER]
    (thread,) = k.branch(
        ask_openmp.differs(0),
        lambda: [k.call_address(ask_openmp).to("int32").to("int64")],
        lambda: [k.select(team > 1, pool_index, 0)],
    )
    threads = k.minimum(team, table[TableWord.TASKS])
    together, alone = (_new_frame(k, call, thread, sharing) for sharing in (threads, k.value(1)))
    own_counter = k.spill([k.value(0)])
    alone[FrameWord.COUNTERS] = own_counter.address
    counters = k.variable(call.address + table[TableWord.COUNTERS])
    cursor = k.variable(table.at(TableWord.FIRST_SEGMENT).address)

    @contextmanager
    def shared_work(inside: Pointer) -> Iterator[None]:
        must_wait = table[TableWord.LAUNCHES] > 1
        together[FrameWord.COUNTERS] = inside.address + call[CallWord.COUNTER_PITCH]
        with k.when(must_wait):
            k.atomic("add", inside, 1)
        yield
        with k.when(must_wait):
            k.atomic("sub", inside, 1)
            with k.repeat_while(lambda: k.load_shared(inside) > 0):
                k.pause()

    def run_separately(segment: Pointer, turns: Value) -> None:
        with shared_work(Pointer(counters.value, "int64")), shared_tasks(k, together, turns) as turn:
            with _each_launch(k, call, segment, alone, turn, copy=thread) as (_, kernel):
                own_counter[0] = 0
                k.call_address(kernel, alone.address)
        counters.value += 8

    def run_together(segment: Pointer, first_turn: Value, turns: Value) -> None:
        """Each turn has a counter for each launch, and then a flag that says that it is over."""
        launches = segment[SegmentWord.LAUNCHES]
        with k.loop(turns, (quotient(thread * turns, threads), 1)) as (_, number):
            number = k.select(number >= turns, number - turns, number)
            row = Pointer(counters.value, "int64").at(number * (launches + 1))
            with k.when(k.load_shared(row.at(launches)).equals(0)):
                with _each_launch(k, call, segment, together, first_turn + number, copy=number) as (launch, kernel):
                    with shared_work(row.at(launch)):
                        k.call_address(kernel, together.address)
                with k.when(turns > 1):
                    k.atomic("xchg", row.at(launches), 1)
        counters.value += 8 * turns * (launches + 1)

    with k.loop(k.select(thread < threads, table[TableWord.SEGMENTS], 0)):  # the other threads have no scratch
        segment = Pointer(cursor.value, "int64")
        cursor.value = segment.at(segment[SegmentWord.WORDS]).address
        separate_turns = quotient(segment[SegmentWord.TURNS], threads) * threads
        with k.when(separate_turns > 0):
            run_separately(segment, separate_turns)
        run_together(segment, separate_turns, segment[SegmentWord.TURNS] - separate_turns)


def _new_frame(k: Builder, call: Pointer, thread: Value, threads: Value) -> Pointer:
    frame, table = k.spill([k.value(0)] * (FrameWord.OPERANDS + MOST_OPERANDS)), Pointer(call[CallWord.TABLE], "int64")
    frame[FrameWord.THREADS], frame[FrameWord.THREAD] = threads, thread
    frame[FrameWord.FAILED] = call.at(CallWord.FAILED).address
    frame[FrameWord.RANGE_ERROR] = call.at(CallWord.RANGE_ERROR).address
    frame[FrameWord.COUNTER_PITCH] = call[CallWord.COUNTER_PITCH]
    frame[FrameWord.SCRATCH] = call[CallWord.SCRATCH] + thread * table[TableWord.SCRATCH_BYTES]
    return frame


@contextmanager
def _each_launch(
    k: Builder, call: Pointer, segment: Pointer, frame: Pointer, turn: Value, copy: Value
) -> Iterator[tuple[Value, Value]]:
    """Puts its plan and operands in the frame, and gives its number and its kernel.

    The turn's own temporaries exist once for each turn that runs at once, and it uses this `copy`.
    """
    cursor = k.variable(segment.at(SegmentWord.FIRST_LAUNCH).address)
    with k.loop(segment[SegmentWord.LAUNCHES]) as (launch,):
        words = Pointer(cursor.value, "int64")
        operands, count = words.at(LaunchWord.OPERANDS), words[LaunchWord.OPERAND_COUNT]
        cursor.value = operands.at(OperandWord.WORDS * count).address
        frame[FrameWord.PLAN] = call[CallWord.TABLE] + words[LaunchWord.PLAN]
        with k.loop(count, (operands, 8 * OperandWord.WORDS)) as (number, operand):
            start = call[CallWord.ADDRESSES + operand[OperandWord.ADDRESS]] + operand[OperandWord.OFFSET]
            distance = turn * operand[OperandWord.PER_TURN] + copy * operand[OperandWord.PER_COPY]
            frame[FrameWord.OPERANDS + number] = start + distance
        yield launch, words[LaunchWord.KERNEL]


def publish_float_mode(k: Builder, call: Pointer) -> None:
    """If the caller alone flushed denormals, results would depend on who ran which task."""
    call[CallWord.FLOAT_MODE] = read_register(k, k.target.float_mode) | _PUBLISHED


@contextmanager
def _in_callers_float_mode(k: Builder, call: Pointer) -> Iterator[None]:
    own, published = read_register(k, k.target.float_mode), call[CallWord.FLOAT_MODE]
    callers = published ^ _PUBLISHED
    differs = published.differs(0) & callers.differs(own)
    with k.when(differs):
        write_register(k, k.target.float_mode, callers)
    yield
    with k.when(differs):
        write_register(k, k.target.float_mode, own)
