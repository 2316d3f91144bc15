"""The machine code that each thread of a team runs: every launch of a program, in order.

Threads do not wait for each other, only for the work. A launch is over when nobody is inside its kernel, since a
thread leaves only once all tasks are claimed. So a thread that wakes late, or never, delays nothing.

    a call:    CALL's words, the addresses of the arrays, then rows of counters with a word for each launch:
               how many threads are inside it, and for each thread the tasks claimed from its share
    an image:  IMAGE's words, then for each launch STEP's words and an (array, offset) for each operand, then the plans
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.frame import FRAME, MOST_OPERANDS
from slidewin._cpu.jit.values import Pointer, Value

CALL = IntEnum("CALL", "FAILED FLOAT_MODE IMAGE THREADS THREAD_NUMBER WORKER MAILBOX ADDRESSES", start=0)
"""THREAD_NUMBER is OpenMP's function, or 0. WORKER and MAILBOX serve our own pool. Address 0 is the workspace's."""
IMAGE = IntEnum("IMAGE", "LAUNCHES COUNTERS COUNTER_PITCH SCRATCH SCRATCH_BYTES STEPS", start=0)
"""COUNTERS is an offset in the call, and SCRATCH one in the workspace."""
STEP = IntEnum("STEP", "KERNEL PLAN OPERAND_COUNT OPERANDS", start=0)
"""PLAN is an offset in the image."""

_PUBLISHED = 1 << 62


def work(k: Builder, *_: object) -> None:
    """Takes the call and, in our own pool, the thread's number."""
    call, seat = k.frame, k.parameter()
    image, threads, ask_openmp = Pointer(call[CALL.IMAGE], "int64"), call[CALL.THREADS], call[CALL.THREAD_NUMBER]
    (thread,) = k.branch(
        ask_openmp.differs(0),
        lambda: [k.call_address(ask_openmp).to("int32").to("int64")],
        lambda: [k.select(threads > 1, seat, 0)],
    )
    frame = k.spill([k.value(0)] * (FRAME.OPERANDS + MOST_OPERANDS))
    frame[FRAME.THREADS], frame[FRAME.THREAD] = threads, thread
    frame[FRAME.FAILED] = call.at(CALL.FAILED).address
    frame[FRAME.COUNTER_PITCH] = image[IMAGE.COUNTER_PITCH]
    frame[FRAME.SCRATCH] = call[CALL.ADDRESSES] + image[IMAGE.SCRATCH] + thread * image[IMAGE.SCRATCH_BYTES]
    cursor = k.variable(image.at(IMAGE.STEPS).address)
    launches = image[IMAGE.LAUNCHES]
    with _in_callers_float_mode(k, call.at(CALL.FLOAT_MODE), thread):
        with k.loop(launches, (call + image[IMAGE.COUNTERS], 8)) as (launch, inside):
            step = Pointer(cursor.value, "int64")
            frame[FRAME.PLAN] = image.address + step[STEP.PLAN]
            frame[FRAME.COUNTERS] = inside.address + image[IMAGE.COUNTER_PITCH]
            with k.loop(step[STEP.OPERAND_COUNT], (step.at(STEP.OPERANDS), 16)) as (number, operand):
                frame[FRAME.OPERANDS + number] = call[CALL.ADDRESSES + operand[0]] + operand[1]
            cursor.value = step.at(STEP.OPERANDS + 2 * step[STEP.OPERAND_COUNT]).address
            k.atomic("add", inside, 1)
            k.call_address(step[STEP.KERNEL], frame.address)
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
