"""The first call of a kind lets the user's GPU choose among the schedules, and checks the kernels' result there.

Calls are of one *kind* if they run the same compiled kernels on the same model of GPU, and each of their operands has
a size between the same two powers of two. A kind's verdict names the kernels that won, or says that they are wrong.
"""

from __future__ import annotations

import hashlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial

import torch
import triton
from torch import Tensor
from triton.testing import do_bench

from slidewin._core import Layout
from slidewin._core.version import __version__
from slidewin._cuda import samples, verdicts
from slidewin._cuda.executable import CudaExecutable
from slidewin._cuda.launch import BuildError, CudaProgram
from slidewin._cuda.lowering import lower
from slidewin._cuda.schedule import SCHEDULES
from slidewin._cuda.standard import is_affordable, on_a_new_thread, run_standard
from slidewin._ops.base import Operation

Run = Callable[[Sequence[Tensor], list[int]], None]
"""It takes the inputs and then the results, and their addresses."""

_WRONG = "wrong"
_WARM_UP_MS, _TIMED_MS = 5, 25
_BYTES_PER_LAUNCH = 16 << 10
"""The cache counts this for the Python objects of a launch. Compiled kernels are shared, and not counted."""


class TunedProgram:
    """It runs an operation on certain layouts. Its first call puts what the verdict names in the place of `run`."""

    def __init__(self, op: Operation, inputs: Sequence[Layout], results: Sequence[Layout], device: int) -> None:
        self._op, self._inputs, self._results, self.device = op, inputs, results, device
        self._default = lower(op, inputs, results)
        self.nbytes = _BYTES_PER_LAUNCH * max(1, len(self._default.launches))
        self.run: Run = self._run_first if self._default.launches else lambda tensors, addresses: None

    @cached_property
    def kind(self) -> str:
        sizes = [math.prod(layout.shape).bit_length() for layout in (*self._inputs, *self._results)]
        versions = __version__, torch.__version__, triton.__version__
        return repr((torch.cuda.get_device_name(self.device), versions, _name_of(self._default), sizes))

    def candidates(self) -> Iterator[CudaProgram]:
        """Yields the programs of those schedules whose kernels differ, the default's first."""
        yield self._default
        names = {_name_of(self._default)}
        for schedule in SCHEDULES[1:]:
            program = lower(self._op, self._inputs, self._results, schedule)
            if _name_of(program) not in names:
                names.add(_name_of(program))
                yield program

    def has_failed(self) -> bool:
        """Whether the kernels are known to be wrong on this GPU, or cannot be built in this process."""
        try:
            CudaExecutable(self._default, self.device)
        except BuildError:
            return True
        return verdicts.recall(self.kind) == _WRONG

    def _run_first(self, tensors: Sequence[Tensor], addresses: list[int]) -> None:
        try:
            run = self._run_for(verdicts.settle(self.kind, self.device, partial(self._try_measuring, tensors)))
        except BuildError as error:
            run = self._fall_back(f"could not be built ({error})")
        if verdicts.recall(self.kind) or not verdicts.is_postponed(self.device):
            self.run = run
        run(tensors, addresses)

    def _run_for(self, verdict: str | None) -> Run:
        """At another size of the kind, the winning schedule may give kernels that were never tried. They do not run."""
        if verdict == _WRONG:
            return self._fall_back("gave another result than standard operators")
        winners = (program for program in self.candidates() if verdict in (None, _name_of(program)))
        return CudaExecutable(next(winners, self._default), self.device)

    def _fall_back(self, problem: str) -> Run:
        op, count = self._op, len(self._inputs)
        self._warn(f"{problem} on this GPU, so standard operators run instead")
        return lambda tensors, _: run_standard(op, tensors[:count], tensors[count:])

    def _warn(self, predicate: str) -> None:
        warnings.warn(f"slidewin's kernels for {type(self._op).__name__} {predicate}", RuntimeWarning, stacklevel=3)

    def _try_measuring(self, tensors: Sequence[Tensor]) -> str | None:
        """A call does not fail because standard operators cannot check it."""
        if any(0 in layout.shape for layout in self._inputs) or not is_affordable(self._op):
            return None
        try:
            return self._measure(tensors)
        except (BuildError, torch.OutOfMemoryError):
            raise
        except RuntimeError as error:
            self._warn(f"could not be checked ({error})")
            return None

    @torch.no_grad()
    def _measure(self, tensors: Sequence[Tensor]) -> str:
        """Returns the verdict. The call's own results serve as scratch, since it has yet to write them."""
        inputs = on_a_new_thread(partial(samples.sample_inputs, self._op, tensors[: len(self._inputs)]), self.device)
        results = tensors[len(inputs) :]
        operands = [*inputs, *results]

        def started(program: CudaProgram) -> Callable[[], None]:
            """Returns a call of the program, which has run once, over results that were poisoned."""
            call = partial(CudaExecutable(program, self.device), operands, [each.data_ptr() for each in operands])
            for result in results:
                samples.bits(result).fill_(-1)
            call()
            return call

        default, *others = self.candidates()
        calls = {_name_of(default): started(default)}
        expected = [torch.empty_like(result) for result in results]
        run_standard(self._op, inputs, expected)
        if not all(map(partial(samples.are_close, self._op), results, expected)):
            return _WRONG
        for kept, result in zip(expected, results, strict=True):
            kept.copy_(result)
        for program in others:
            with suppress(BuildError):
                call = started(program)
                if all(map(samples.have_same_bits, results, expected)):
                    calls[_name_of(program)] = call
        if len(calls) == 1:
            return _name_of(default)
        return min(calls, key=lambda name: do_bench(calls[name], _WARM_UP_MS, _TIMED_MS, return_mode="median"))


def _name_of(program: CudaProgram) -> str:
    """Returns a digest of a program's compiled kernels."""
    return hashlib.sha256(" ".join(call.variant for call, _ in program.launches).encode()).hexdigest()
