"""Runs compiled PTX on the CPU, so that the tests see what Triton's compiler made of a kernel.

Every register is a NumPy array with one element for each thread of the grid, so one NumPy operation executes an
instruction for all the threads that have reached it.

| File            | Job                                                         |
|-----------------|-------------------------------------------------------------|
| parsing.py      | PTX text to a list of instructions                          |
| memory.py       | global and shared memory, with bounds and alignment checks  |
| threads.py      | the registers of all threads                                |
| arithmetic.py   | the opcodes that compute one value from values of its type  |
| instructions.py | all other opcodes, and decoding                             |
| execution.py    | branches and barriers: which threads run next               |

Only what slidewin's kernels compile to is known, and anything else raises `UnsupportedError`. To add an opcode, follow
NVIDIA's "Parallel Thread Execution ISA". Threads advance in step, so races between them go unseen.
"""

from .execution import run
from .memory import AccessError
from .parsing import UnsupportedError

__all__ = ["AccessError", "UnsupportedError", "run"]
