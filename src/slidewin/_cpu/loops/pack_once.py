"""How a convolution whose parameters will not change has them packed before its program runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from slidewin._core.memory import Form
from slidewin._core.program import Buffer
from slidewin._cpu.jit.kernel import KernelPlan

Transform = Callable[[NDArray[np.generic]], NDArray[np.generic]]


class PackOnce(Protocol):
    def __call__(
        self, kernel: KernelPlan, parameters: Sequence[Buffer], form: Form, /, transform: Transform | None = None
    ) -> Buffer:
        """The result of a kernel that reads the parameters and writes that form. It is there before the program runs.

        With a `transform`, the kernel reads the contiguous array that this makes of the one parameter.
        """
