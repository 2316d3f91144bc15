"""These checks stand between any array and a kernel."""

from __future__ import annotations

from collections.abc import Sequence

from slidewin._core import ITEMSIZE, Form, Layout, opaque
from slidewin._core.memory import may_overlap_itself
from slidewin._ops.base import Operation


class BrokenOperandError(ValueError, RuntimeError):
    """An array is not what it claims or was known to be. That is bad input, and for PyTorch a RuntimeError."""


def check_forms(forms: Sequence[Form], inputs: Sequence[Layout]) -> None:
    """Checks inputs that reach an operation after it was made, such as saved tensors and Dask's chunks."""
    for form, layout in zip(forms, inputs, strict=True):
        if (layout.dtype, layout.shape) != (form.dtype, form.shape):
            raise BrokenOperandError(
                f"an operand has shape {layout.shape} and dtype {layout.dtype}, where the operation was declared "
                f"with {form.shape} and {form.dtype}; has it been changed or replaced since?"
            )


def check_out(op: Operation, out: Layout) -> None:
    result, shape = op.results()[0], op.inputs()[0].shape
    if out.shape != result.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {result.shape} (input shape {shape})")
    if out.dtype != result.dtype:
        raise TypeError(f"out has dtype {out.dtype}, but the result has dtype {result.dtype} (input shape {shape})")
    if may_overlap_itself(out.shape, out.strides, ITEMSIZE[out.dtype]):
        raise ValueError(
            f"out, of shape {out.shape} and strides {out.strides} in bytes, has elements that share memory"
        )


def overlaps_with(out: Layout, inputs: Sequence[Layout]) -> list[tuple[int, range]]:
    """Returns each input's number, and the distances from its address to that of `out` at which they may overlap."""
    low, end = out.bounds
    bounds = [each.bounds for each in inputs]
    return [(number, opaque(range)(start - end + 1, stop - low)) for number, (start, stop) in enumerate(bounds)]
