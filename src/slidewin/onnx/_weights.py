"""The constants that a session's kernels read. They are folded and packed once, for all sizes and all threads."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from slidewin._arrays.ndarrays import dtype_name
from slidewin._core import DType, contiguous
from slidewin._core.locks import fork_safe_lock
from slidewin._core.memory import address_of
from slidewin._cpu.constants import ConstantMemory
from slidewin._graph.constants import Constants
from slidewin._runtime.executable import Team
from slidewin._runtime.machine import host_target
from slidewin.onnx._graph import Array

_lock = fork_safe_lock()


class Weights:
    def __init__(self, team: Callable[[], Team], zeroes_denormals: bool, allows_bfloat16: bool) -> None:
        self.target = host_target()._replace(rounds_to_bfloat16=allows_bfloat16)
        """The session's programs are planned for this target."""
        self.team, self.numbered, self._zeroes_denormals = team, Constants(), zeroes_denormals
        self._known: dict[int, tuple[int, Array, Array]] = {}
        """Each array's identity leads to its number, and to itself as given and as kernels read it."""
        self._addresses: dict[int, int] = {}
        self.memory = ConstantMemory(self.numbered, self._addresses.__getitem__, team)

    def number_of(self, array: Array, dtype: DType) -> int:
        """The array is contiguous, and kernels are to read it as this type."""
        with _lock:
            if id(array) not in self._known:
                converted = array if dtype_name(array.dtype) == dtype else array.astype(dtype)
                if self._zeroes_denormals and dtype == "float32":
                    converted = np.where(np.abs(converted) < np.finfo(np.float32).tiny, np.float32(0), converted)
                number = self.numbered.add(contiguous(dtype, array.shape).layout())
                self._known[id(array)], self._addresses[number] = (number, array, converted), address_of(converted)
            return self._known[id(array)][0]
