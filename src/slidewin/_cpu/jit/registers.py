"""Reading and writing the CPU's floating-point control and status registers."""

from __future__ import annotations

from slidewin._cpu.jit.builder import Builder
from slidewin._cpu.jit.values import Value
from slidewin._runtime.machine import Register


def read_register(k: Builder, register: Register) -> Value:
    if not register.through_memory:
        return k.compute(k.call("i64", register.read), "int64")
    place = k.spill([k.value(0, "uint32")])
    k.emit(k.call("void", register.read, place))
    return k.load(place).to("int64")


def write_register(k: Builder, register: Register, bits: Value) -> None:
    k.emit(k.call("void", register.write, k.spill([bits.to("uint32")]) if register.through_memory else bits))
