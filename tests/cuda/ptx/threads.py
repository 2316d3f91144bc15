"""The state of all the threads of a grid. A register holds 64 bits, which each instruction reads as its own type."""

import ml_dtypes
import numpy as np

from .memory import POISON, GlobalMemory, SharedMemory
from .parsing import UnsupportedError, literal_bits

WARP = 32

DTYPES = {
    "pred": np.dtype(bool),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"u{8 * size}": np.dtype(f"u{size}") for size in (1, 2, 4, 8)},
    **{f"b{8 * size}": np.dtype(f"u{size}") for size in (1, 2, 4, 8)},
}


def width_of(type: str) -> int:
    return 8 * DTYPES[type].itemsize


class Threads:
    """`active` says which threads execute the current instruction. The others keep their registers and memory."""

    def __init__(
        self, programs: int, per_program: int, registers: set[str], memory: GlobalMemory, shared_bytes: int
    ) -> None:
        self.count = programs * per_program
        self.number = np.arange(self.count)
        self.program = self.number // per_program
        self.lane = self.number % WARP
        self.active = np.ones(self.count, bool)
        self.memories = {"global": memory, "shared": SharedMemory(programs, shared_bytes)}
        self.registers = dict.fromkeys(registers, self._everywhere(POISON))
        self.registers["%tid.x"] = (self.number % per_program).astype(np.uint64)
        self.registers["%ctaid.x"] = self.program.astype(np.uint64)
        self.registers["%laneid"] = self.lane.astype(np.uint64)
        self.define("global_smem", 0)  # Triton's name for the start of shared memory

    def _everywhere(self, bits: int) -> np.ndarray:
        return np.full(self.count, bits, np.uint64)

    def define(self, name: str, value: int) -> None:
        """Gives a name the same value in every thread."""
        self.registers[name] = self._everywhere(value % 2**64)

    def _bits(self, operand: str) -> np.ndarray:
        if operand not in self.registers:
            literal = literal_bits(operand)
            if literal is None:
                raise UnsupportedError(f"unknown operand {operand}")
            self.define(operand, literal)
        return self.registers[operand]

    def read(self, operand: str, type: str) -> np.ndarray:
        """The value in every thread. A packed type, such as `f16x2`, gives two columns."""
        if operand.startswith("!"):
            return ~self.read(operand[1:], type)
        if type == "pred":
            return self._bits(operand) != 0
        if type.endswith("x2"):
            element = DTYPES[type.removesuffix("x2")]
            return self.read(operand, f"b{16 * element.itemsize}").view(element).reshape(-1, 2)
        return self._bits(operand).astype(DTYPES[f"b{width_of(type)}"]).view(DTYPES[type])

    def write(self, register: str, type: str, values: np.ndarray) -> None:
        """Converts to `type`, and sets the register in the active threads. Signed integers are sign-extended."""
        if register == "_":
            return
        values = values.astype(DTYPES[type.removesuffix("x2")], order="C")
        if type.endswith("x2"):
            values = values.view(f"u{2 * values.itemsize}")[:, 0]
        elif not type.startswith("s"):
            values = values.view(f"u{values.itemsize}")
        self.registers[register] = np.where(self.active, values.astype(np.uint64), self._bits(register))

    def address(self, operand: str) -> np.ndarray:
        """Where an operand such as `[%rd1+16]` points, in every thread."""
        base, _, offset = operand.strip("[]").partition("+")
        return self.read(base, "s64") + int(offset or 0)

    def load(self, space: str, addresses: np.ndarray, size: int) -> np.ndarray:
        """A row of `size` bytes for every thread. Only the active ones read memory."""
        rows = np.zeros((self.count, size), np.uint8)
        rows[self.active] = self.memories[space].load(self.program[self.active], addresses[self.active], size)
        return rows

    def store(self, space: str, addresses: np.ndarray, values: np.ndarray) -> None:
        """Each active thread writes its row of `values`."""
        rows = values[self.active].view(np.uint8)
        self.memories[space].store(self.program[self.active], addresses[self.active], rows)
