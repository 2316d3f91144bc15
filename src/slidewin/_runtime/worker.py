"""The machine code that each thread of a team runs: every launch of a program, in order.

Threads do not wait for each other, only for the work. A thread enters a kernel only once it has claimed a task, and on
leaving adds its tasks to those that are done. The one that completes the count ends the launch. So a thread that wakes
late, or never, delays nothing. Before it lets the others go on, that thread also runs the launches of one task that
follow, which thus need no barrier of their own.

Launches come in *segments*, each of which runs for some turns. While there are turns for all, each thread takes whole
ones and runs their launches alone, in its own cache. Over the turns that are left, as in a segment of only one, the
threads spread evenly and share each launch. Then they help with the others.

A *call* is its `CallWord`s, the addresses of the workspace and the arrays, and then counters. Those have a column for
each segment and each launch, and the rows that `CounterRow` lists for each turn that threads share. A program's *table*
is its `TableWord`s, then each segment, and then the plans. A segment is its `SegmentWord`s, and for each launch its
`LaunchWord`s and the `OperandWord`s of each operand.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from slidewin._cpu.jit import Builder, Operand, Pointer, Value, quotient
from slidewin._cpu.jit.frame import NO_TASK, Flag, FrameWord
from slidewin._cpu.jit.registers import read_register, write_register
from slidewin._runtime.claims import SPINS_PER_CLAIM, ClaimWord, Wait, begin_round, claim_into, report, rows_for


class CallWord:
    """A call begins with its `Flag`s. THREADS of the TEAM_SIZE work on it. TEAM is the address of the team's words."""

    FLOAT_MODE, TABLE, THREADS, TEAM_SIZE, TEAM, SCRATCH, ADDRESSES = range(Flag.COUNT, Flag.COUNT + 7)


class TableWord:
    """The first three are addresses of functions. COUNTERS is an offset in the call, and PITCH that from row to row."""

    WORKER, CLAIM, YIELD, SEGMENTS, COUNTERS, PITCH, SCRATCH_BYTES, FIRST_SEGMENT = range(8)


class SegmentWord:
    """WORDS counts all of it."""

    TURNS, LAUNCHES, WORDS, FIRST_LAUNCH = range(4)


class LaunchWord:
    """PLAN is an offset in the table. TASKS, BACKWARDS and ONLY_IF are those of the `KernelPlan`."""

    KERNEL, PLAN, TASKS, BACKWARDS, ONLY_IF, OPERAND_COUNT, OPERANDS = range(7)


class OperandWord:
    """ADDRESS is a place among the call's. PER_COPY separates the temporaries of turns that run at once."""

    ADDRESS, OFFSET, PER_TURN, PER_COPY, WORDS = range(5)


class CounterRow:
    """OVER counts a turn's launches that are over, and DONE a launch's tasks. Then come the rows of `claims`."""

    OVER, DONE, SHARES = range(3)


_PUBLISHED = 1 << 62


def work(k: Builder, *_: object) -> None:
    """Takes the call and, if that has several threads, the number of this one."""
    call, number = k.frame, k.parameter()
    with _in_callers_float_mode(k, call):
        _Worker(k, call, thread=k.select(call[CallWord.THREADS] > 1, number, 0)).run_segments()


def join(k: Builder, call: Pointer, thread: Value) -> None:
    """Has this thread work on a call, and returns when all of that is done."""
    k.call_address(table_of(call)[TableWord.WORKER], call.address, thread)


def table_of(call: Pointer) -> Pointer:
    return Pointer(call[CallWord.TABLE], "int64")


class _Turn(NamedTuple):
    segment: Pointer
    number: Value
    copy: Value
    """A turn's own temporaries exist once for each turn that runs at once, and it uses this copy."""


class _Worker:
    def __init__(self, k: Builder, call: Pointer, thread: Value) -> None:
        self.k, self.call, self.thread, self.threads = k, call, thread, call[CallWord.THREADS]
        self.table = table = table_of(call)
        self.pitch = table[TableWord.PITCH]
        self.frame, self.frame_of_turns = (k.spill([k.value(0)] * ClaimWord.END) for _ in range(2))
        self.frame[ClaimWord.PITCH], self.frame_of_turns[ClaimWord.PITCH] = self.pitch, self.pitch
        self.frame[FrameWord.TASK] = NO_TASK
        self.frame[FrameWord.FLAGS], self.frame[FrameWord.CLAIM] = call.address, table[TableWord.CLAIM]
        self.frame[FrameWord.SCRATCH] = call[CallWord.SCRATCH] + thread * table[TableWord.SCRATCH_BYTES]

    def run_segments(self) -> None:
        k, table = self.k, self.table
        cursor = k.variable(table.at(TableWord.FIRST_SEGMENT).address)
        next_column = k.variable(self.call.address + table[TableWord.COUNTERS])
        with k.loop(table[TableWord.SEGMENTS]):
            segment, column = Pointer(cursor.value, "int64"), Pointer(next_column.value, "int64")
            cursor.value = segment.at(segment[SegmentWord.WORDS]).address
            next_column.value = column.at(1 + segment[SegmentWord.LAUNCHES]).address
            whole_turns = quotient(segment[SegmentWord.TURNS], self.threads) * self.threads
            with k.when(whole_turns > 0):
                self._share_turns(segment, whole_turns, column)
            with k.when(whole_turns < segment[SegmentWord.TURNS]):
                self._spread_over_turns(segment, whole_turns, column.at(1))

    def _share_turns(self, segment: Pointer, turns: Value, column: Pointer) -> None:
        k, frame, over = self.k, self.frame_of_turns, self._row(column, CounterRow.OVER)
        begin_round(frame, turns, self.threads, self.thread, self._row(column, CounterRow.SHARES))
        with self._while_waiting(over, 0, frame, lambda: claim_into(k, frame)):
            with k.repeat_while(lambda: frame[FrameWord.TASK] >= 0):
                with self._each_launch(segment) as (_, launch):
                    self._run_alone(_Turn(segment, frame[FrameWord.TASK], copy=self.thread), launch)
                claim_into(k, frame)
            with k.when(report(k, frame, self._row(column, CounterRow.DONE))):
                k.atomic("xchg", over, 1)

    def _spread_over_turns(self, segment: Pointer, first_turn: Value, columns: Pointer) -> None:
        k, turns = self.k, segment[SegmentWord.TURNS] - first_turn
        per_turn = quotient(self.threads + turns - 1, turns)
        seat = self.thread - quotient(self.thread, per_turn) * per_turn
        with k.loop(turns, (quotient(self.thread * turns, self.threads), 1)) as (_, copy):
            copy = k.select(copy >= turns, copy - turns, copy)
            own_columns = self._row(columns, copy * (CounterRow.SHARES + rows_for(per_turn)))
            self._share_launches(_Turn(segment, first_turn + copy, copy), own_columns, per_turn, seat)

    def _share_launches(self, turn: _Turn, columns: Pointer, threads: Value, seat: Value) -> None:
        """So many `threads` begin with this turn, and each has a `seat` among them."""
        k, frame, over = self.k, self.frame, self._row(columns, CounterRow.OVER)
        with self._each_launch(turn.segment) as (number, launch):
            # Threads could disagree on a flag. So only the one that ends a launch may leave out the next for its flag.
            tasks, column = launch[LaunchWord.TASKS], columns.at(number)
            with k.when((k.load_shared(over) <= number) & (tasks > 0)):
                shares = k.minimum(threads, tasks)
                own_share = seat - quotient(seat, shares) * shares
                begin_round(frame, tasks, shares, own_share, self._row(column, CounterRow.SHARES))
                frame[ClaimWord.BACKWARDS] = launch[LaunchWord.BACKWARDS]
                with self._while_waiting(over, number, frame, self._claim, has_share=seat < shares):
                    self._run_kernel(turn, launch)
                    with k.when(report(k, frame, self._row(column, CounterRow.DONE))):
                        k.atomic("xchg", over, self._run_tiny_launches(turn, number + 1, _following(launch)))

    @contextmanager
    def _while_waiting(
        self, over: Pointer, number: Operand, frame: Pointer, claim: Callable[[], None], has_share: Operand = 1
    ) -> Iterator[None]:
        """Waits until more than `number` are over, and meanwhile runs its body whenever it has claimed a task."""
        k, wait = self.k, Wait(self.k, self.table[TableWord.YIELD])
        wait.spins.value = 1 - k.value(has_share)  # a thread without a share lets the owners come first
        with k.repeat_while(lambda: k.load_shared(over) <= number):
            frame[FrameWord.TASK] = NO_TASK
            with k.when((wait.spins.value % SPINS_PER_CLAIM).equals(0)):
                claim()
            with k.either(frame[FrameWord.TASK] >= 0) as (working, waiting):
                with working:
                    yield
                with waiting:
                    wait.spin()

    def _run_tiny_launches(self, turn: _Turn, first: Value, launch: Pointer) -> Value:
        """Runs launches until one has tasks to share, and returns the number of that one."""
        k = self.k
        number, cursor = k.variable(first), k.variable(launch.address)

        def is_tiny() -> Value:
            exists = number.value < turn.segment[SegmentWord.LAUNCHES]
            return k.branch(exists, lambda: [self._tasks_of(Pointer(cursor.value, "int64")) <= 1], lambda: [exists])[0]

        with k.repeat_while(is_tiny):
            tiny = Pointer(cursor.value, "int64")
            self._run_alone(turn, tiny)
            number.value, cursor.value = number.value + 1, _following(tiny).address
        return number.value

    def _run_alone(self, turn: _Turn, launch: Pointer) -> None:
        k, frame, tasks = self.k, self.frame, self._tasks_of(launch)
        begin_round(frame, tasks, shares=k.value(1), own_share=0, counters=k.spill([k.value(0)]))
        frame[ClaimWord.BACKWARDS] = launch[LaunchWord.BACKWARDS]
        self._claim()
        with k.repeat_while(lambda: frame[FrameWord.TASK] >= 0):
            self._run_kernel(turn, launch)
            self._claim()

    def _tasks_of(self, launch: Pointer) -> Value:
        """A launch has none while the flag that it waits for is down."""
        flag = launch[LaunchWord.ONLY_IF]
        is_wanted = flag.equals(Flag.ALWAYS) | self.call[self.k.maximum(flag, 0)].differs(0)
        return self.k.select(is_wanted, launch[LaunchWord.TASKS], 0)

    def _claim(self) -> None:
        self.k.call_address(self.frame[FrameWord.CLAIM], self.frame.address)

    def _run_kernel(self, turn: _Turn, launch: Pointer) -> None:
        k, frame, call = self.k, self.frame, self.call
        frame[FrameWord.PLAN] = self.table.address + launch[LaunchWord.PLAN]
        operands = launch.at(LaunchWord.OPERANDS), 8 * OperandWord.WORDS
        with k.loop(launch[LaunchWord.OPERAND_COUNT], operands) as (number, operand):
            start = call[CallWord.ADDRESSES + operand[OperandWord.ADDRESS]] + operand[OperandWord.OFFSET]
            distance = turn.number * operand[OperandWord.PER_TURN] + turn.copy * operand[OperandWord.PER_COPY]
            frame[FrameWord.OPERANDS + number] = start + distance
        k.call_address(launch[LaunchWord.KERNEL], frame.address)

    @contextmanager
    def _each_launch(self, segment: Pointer) -> Iterator[tuple[Value, Pointer]]:
        cursor = self.k.variable(segment.at(SegmentWord.FIRST_LAUNCH).address)
        with self.k.loop(segment[SegmentWord.LAUNCHES]) as (number,):
            launch = Pointer(cursor.value, "int64")
            cursor.value = _following(launch).address
            yield number, launch

    def _row(self, column: Pointer, row: Operand) -> Pointer:
        return column + self.pitch * row


def _following(launch: Pointer) -> Pointer:
    return launch.at(LaunchWord.OPERANDS + OperandWord.WORDS * launch[LaunchWord.OPERAND_COUNT])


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
