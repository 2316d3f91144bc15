"""The machine code that each thread of a team runs: every launch of a program, in order.

Threads do not wait for each other, only for the work. A launch is over when nobody is inside its kernel, since a
thread leaves only once all tasks are claimed. So a thread that wakes late, or never, delays nothing.

A *call* is its `CallWord`s, the addresses of the workspace and the arrays, and then rows of counters with a word for
each launch: how many threads are inside it, and for each thread the tasks claimed from its share. A program's *image*
is its `ImageWord`s, then for each launch its `StepWord`s and an (address, offset) per operand, and then the plans.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.frame import MOST_OPERANDS, FrameWord
from slidewin._cpu.jit.values import Pointer, Value


class CallWord:
    """TEAM is `GOMP_parallel` or our pool's mailbox, and THREAD_NUMBER `omp_get_thread_num` or 0."""

    FAILED, FLOAT_MODE, IMAGE, THREADS, THREAD_NUMBER, WORKER, TEAM, ADDRESSES = range(8)


class ImageWord:
    """TASKS is the most that a launch has. COUNTERS is an offset in the call, and SCRATCH one in the workspace."""

    LAUNCHES, TASKS, COUNTERS, COUNTER_PITCH, SCRATCH, SCRATCH_BYTES, STEPS = range(7)


class StepWord:
    """PLAN is an offset in the image."""

    KERNEL, PLAN, OPERAND_COUNT, OPERANDS = range(4)


_PUBLISHED = 1 << 62


def work(k: Builder, *_: object) -> None:
    """Takes the call and, in our own pool, the thread's number. An OpenMP team's caller first starts the others."""
    call, seat = k.frame, k.parameter()
    threads = call[CallWord.THREADS]
    with k.either((threads > 1) & call[CallWord.FLOAT_MODE].equals(0)) as (starting, started):
        with starting:
            publish_float_mode(k, call)
            k.call_address(call[CallWord.TEAM], call[CallWord.WORKER], call.address, threads, k.value(0))
        with started, _in_callers_float_mode(k, call):
            _run_launches(k, call, seat)


def _run_launches(k: Builder, call: Pointer, seat: Value) -> None:
    image = Pointer(call[CallWord.IMAGE], "int64")
    threads, ask_openmp = call[CallWord.THREADS], call[CallWord.THREAD_NUMBER]
    (thread,) = k.branch(
        ask_openmp.differs(0),
        lambda: [k.call_address(ask_openmp).to("int32").to("int64")],
        lambda: [k.select(threads > 1, seat, 0)],
    )
    busy_threads = k.minimum(threads, image[ImageWord.TASKS])
    frame = k.spill([k.value(0)] * (FrameWord.OPERANDS + MOST_OPERANDS))
    frame[FrameWord.THREADS], frame[FrameWord.THREAD] = busy_threads, thread
    frame[FrameWord.FAILED] = call.at(CallWord.FAILED).address
    frame[FrameWord.COUNTER_PITCH] = image[ImageWord.COUNTER_PITCH]
    scratch = call[CallWord.ADDRESSES] + image[ImageWord.SCRATCH]
    frame[FrameWord.SCRATCH] = scratch + thread * image[ImageWord.SCRATCH_BYTES]
    cursor = k.variable(image.at(ImageWord.STEPS).address)
    launches = k.select(thread < busy_threads, image[ImageWord.LAUNCHES], 0)  # the others have no scratch
    with k.loop(launches, (call + image[ImageWord.COUNTERS], 8)) as (launch, inside):
        step = Pointer(cursor.value, "int64")
        frame[FrameWord.PLAN] = image.address + step[StepWord.PLAN]
        frame[FrameWord.COUNTERS] = inside.address + image[ImageWord.COUNTER_PITCH]
        with k.loop(step[StepWord.OPERAND_COUNT], (step.at(StepWord.OPERANDS), 16)) as (number, operand):
            frame[FrameWord.OPERANDS + number] = call[CallWord.ADDRESSES + operand[0]] + operand[1]
        cursor.value = step.at(StepWord.OPERANDS + 2 * step[StepWord.OPERAND_COUNT]).address
        has_successor = launch + 1 < launches
        with k.when(has_successor):
            k.atomic("add", inside, 1)
        k.call_address(step[StepWord.KERNEL], frame.address)
        with k.when(has_successor):
            k.atomic("sub", inside, 1)
            with k.repeat_while(lambda: k.load_shared(inside) > 0):
                k.pause()


def publish_float_mode(k: Builder, call: Pointer) -> None:
    """If the caller alone flushed denormals, results would depend on who ran which task."""
    call[CallWord.FLOAT_MODE] = _read_float_mode(k) | _PUBLISHED


@contextmanager
def _in_callers_float_mode(k: Builder, call: Pointer) -> Iterator[None]:
    own, published = _read_float_mode(k), call[CallWord.FLOAT_MODE]
    callers = published ^ _PUBLISHED
    differs = published.differs(0) & callers.differs(own)
    with k.when(differs):
        _write_float_mode(k, callers)
    yield
    with k.when(differs):
        _write_float_mode(k, own)


def _read_float_mode(k: Builder) -> Value:
    register = k.target.float_mode
    if not register.through_memory:
        return k.compute(k.call("i64", register.read), "int64")
    place = k.spill([k.value(0, "uint32")])
    k.emit(k.call("void", register.read, place))
    return k.load(place).to("int64")


def _write_float_mode(k: Builder, mode: Value) -> None:
    register = k.target.float_mode
    k.emit(k.call("void", register.write, k.spill([mode.to("uint32")]) if register.through_memory else mode))
