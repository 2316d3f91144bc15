"""The machine code that each thread of a team runs: every launch of a program, in order.

Threads do not wait for each other, only for the work. A launch is over when nobody is inside its kernel, since a
thread leaves only once all tasks are claimed. So a thread that wakes late, or never, delays nothing.

A *call* is its `CallWord`s, the addresses of the arrays, and then rows of counters with a word for each launch: how
many threads are inside it, and for each thread the tasks claimed from its share. A program's *image* is its
`ImageWord`s, then for each launch its `StepWord`s and an (address, offset) for each operand, and then the plans.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.frame import MOST_OPERANDS, FrameWord
from slidewin._cpu.jit.values import Pointer, Value


class CallWord:
    """THREAD_NUMBER is OpenMP's function, or 0. WORKER and MAILBOX serve our own pool. Address 0 is the workspace's."""

    FAILED, FLOAT_MODE, IMAGE, THREADS, THREAD_NUMBER, WORKER, MAILBOX, ADDRESSES = range(8)


class ImageWord:
    """COUNTERS is an offset in the call, and SCRATCH one in the workspace."""

    LAUNCHES, COUNTERS, COUNTER_PITCH, SCRATCH, SCRATCH_BYTES, STEPS = range(6)


class StepWord:
    """PLAN is an offset in the image."""

    KERNEL, PLAN, OPERAND_COUNT, OPERANDS = range(4)


_PUBLISHED = 1 << 62


def work(k: Builder, *_: object) -> None:
    """Takes the call and, in our own pool, the thread's number."""
    call, seat = k.frame, k.parameter()
    image = Pointer(call[CallWord.IMAGE], "int64")
    threads, ask_openmp = call[CallWord.THREADS], call[CallWord.THREAD_NUMBER]
    (thread,) = k.branch(
        ask_openmp.differs(0),
        lambda: [k.call_address(ask_openmp).to("int32").to("int64")],
        lambda: [k.select(threads > 1, seat, 0)],
    )
    frame = k.spill([k.value(0)] * (FrameWord.OPERANDS + MOST_OPERANDS))
    frame[FrameWord.THREADS], frame[FrameWord.THREAD] = threads, thread
    frame[FrameWord.FAILED] = call.at(CallWord.FAILED).address
    frame[FrameWord.COUNTER_PITCH] = image[ImageWord.COUNTER_PITCH]
    scratch = call[CallWord.ADDRESSES] + image[ImageWord.SCRATCH]
    frame[FrameWord.SCRATCH] = scratch + thread * image[ImageWord.SCRATCH_BYTES]
    cursor = k.variable(image.at(ImageWord.STEPS).address)
    launches = image[ImageWord.LAUNCHES]
    with _in_callers_float_mode(k, call.at(CallWord.FLOAT_MODE), thread):
        with k.loop(launches, (call + image[ImageWord.COUNTERS], 8)) as (launch, inside):
            step = Pointer(cursor.value, "int64")
            frame[FrameWord.PLAN] = image.address + step[StepWord.PLAN]
            frame[FrameWord.COUNTERS] = inside.address + image[ImageWord.COUNTER_PITCH]
            with k.loop(step[StepWord.OPERAND_COUNT], (step.at(StepWord.OPERANDS), 16)) as (number, operand):
                frame[FrameWord.OPERANDS + number] = call[CallWord.ADDRESSES + operand[0]] + operand[1]
            cursor.value = step.at(StepWord.OPERANDS + 2 * step[StepWord.OPERAND_COUNT]).address
            k.atomic("add", inside, 1)
            k.call_address(step[StepWord.KERNEL], frame.address)
            k.atomic("sub", inside, 1)
            with k.when(launch + 1 < launches), k.repeat_while(lambda: k.load_shared(inside) > 0):
                k.pause()


@contextmanager
def _in_callers_float_mode(k: Builder, shared: Pointer, thread: Value) -> Iterator[None]:
    """The caller is thread 0. If it alone flushed denormals, results would depend on who ran which task."""
    own = _read_float_mode(k)
    with k.when(thread.equals(0)):
        k.atomic("xchg", shared, own | _PUBLISHED)
    with k.repeat_while(lambda: k.load_shared(shared).equals(0)):
        k.pause()
    callers = k.load_shared(shared) ^ _PUBLISHED
    with k.when(callers.differs(own)):
        _write_float_mode(k, callers)
    yield
    with k.when(callers.differs(own)):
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
