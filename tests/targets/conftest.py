"""Makes the public functions plan and compile for another CPU, and run there under qemu."""

import ctypes
import math
import platform
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from slidewin._arrays import ndarrays
from slidewin._core import cache
from slidewin._core.memory import Layout
from slidewin._core.reuse import PAGE
from slidewin._cpu import lowering
from slidewin._cpu.jit.frame import Flag, FrameWord, pack
from slidewin._cpu.window.pool import choice
from slidewin._runtime import compiler


@pytest.fixture
def use_target(monkeypatch):
    monkeypatch.setattr(choice, "scatter_cycles", lambda *_: math.inf)  # or narrow vectors would skip the gather
    cache.clear()
    yield lambda target: monkeypatch.setattr(lowering, "host_target", lambda: target)
    cache.clear()


def source_of(plan):
    return compiler.Source(plan.target.for_code(), plan.generator, plan.schedule, pack(plan.arguments)[1])


def run_programs_with(monkeypatch, run):
    """`run(program, addresses)` takes the place of this machine's native call."""
    from slidewin._arrays.tensors import programs

    def stand_in(program):
        return SimpleNamespace(nbytes=0, run=lambda team, addresses: run(program, addresses))

    for module in (ndarrays, programs):
        monkeypatch.setattr(module, "link", stand_in)


class Emulator:
    def __init__(self, machine, cpu, folder):
        self._gcc = shutil.which("gcc" if platform.machine() == machine else f"{machine}-linux-gnu-gcc")
        self._qemu = [shutil.which(f"qemu-{machine}"), "-cpu", cpu]
        if platform.system() != "Linux" or not (self._gcc and self._qemu[0]):
            pytest.skip(f"needs Linux, qemu-{machine} and a gcc for {machine}")
        self._folder, self._programs = folder, {}
        driver = Path(__file__).with_name("driver.c")
        options = ["-O1", "-ffreestanding", "-fno-stack-protector"]
        options += f"-DTASK={FrameWord.TASK}", f"-DCLAIM={FrameWord.CLAIM}"
        subprocess.run([self._gcc, *options, "-c", driver, "-o", folder / "driver.o"], check=True)

    def load(self, source, arguments):
        if source not in self._programs:
            program = self._folder / f"kernel{len(self._programs)}"
            code = compiler.target_machine(source.target).emit_object(compiler.build_module(source, arguments))
            program.with_suffix(".o").write_bytes(code)
            objects = [self._folder / "driver.o", program.with_suffix(".o")]
            subprocess.run([self._gcc, "-static", "-nostdlib", *objects, "-o", program], check=True)
            self._programs[source] = program
        return self._programs[source]

    def run(self, program, addresses, resident=None):
        """Each launch in turn, on one image of all the arrays. Returns whether a kernel failed."""
        image = bytearray(PAGE)

        def append(data):
            start = len(image)
            image.extend(data + bytes(-len(data) % PAGE))
            return start

        sizes = [Layout(*buffer[1:4]).bounds[1] for buffer in (*program.inputs, *program.results)]
        places = [append(ctypes.string_at(address, size)) for address, size in zip(addresses, sizes, strict=True)]
        for number, form in enumerate(program.temporaries, len(places)):
            is_resident = number in (resident or ())
            places.append(
                append(ctypes.string_at(resident[number], form.nbytes) if is_resident else b"\xff" * form.nbytes)
            )
        flags = append(bytes(8 * Flag.COUNT))
        for plan, operands in program.launches:
            if not plan.tasks or (plan.only_if != Flag.ALWAYS and not image[flags + 8 * plan.only_if]):
                continue
            pointers = {
                FrameWord.PLAN: append(pack(plan.arguments)[0]),
                FrameWord.SCRATCH: append(b"\xff" * plan.scratch),
                FrameWord.FLAGS: flags,
            }
            for word, operand in enumerate(operands, FrameWord.OPERANDS):
                pointers[word] = places[operand.number] + operand.offset if operand else 0
            frame = np.zeros(FrameWord.OPERANDS + len(operands), np.int64)
            frame[list(pointers)] = list(pointers.values())
            start = append(frame.tobytes())
            header = np.array(
                [len(image), start, plan.tasks, *(start + 8 * word for word in pointers), 0], np.int64
            ).tobytes()
            image[: len(header)] = header
            command = [*self._qemu, self.load(source_of(plan), plan.arguments)]
            image[:] = subprocess.run(command, input=image, stdout=subprocess.PIPE, check=True).stdout
        for result in program.results:
            place, size = places[result.number], sizes[result.number]
            ctypes.memmove(addresses[result.number], bytes(image[place : place + size]), size)
        return image[flags + 8 * Flag.FAILED]


@pytest.fixture
def emulator_for(tmp_path):
    return lambda target, cpu: Emulator(target.triple.split("-")[0], cpu, tmp_path)


@pytest.fixture
def emulate(monkeypatch, use_target, emulator_for):
    """Sends the kernels of calls on tensors to qemu. Gives the list of kernel plans that ran there."""

    def start(target, cpu):
        emulator, plans = emulator_for(target, cpu), []

        def run(program, addresses):
            plans.extend(plan for plan, _ in program.launches)
            return emulator.run(program, addresses)

        use_target(target)
        run_programs_with(monkeypatch, run)
        return plans

    return start


@pytest.fixture
def compile_only(monkeypatch, use_target):
    """Records what would be compiled, and runs nothing."""

    def start(target):
        kernels = {}

        def record(program, addresses):
            kernels.update({source_of(plan): plan.arguments for plan, _ in program.launches})

        use_target(target)
        run_programs_with(monkeypatch, record)
        return kernels

    return start
