"""What a device must do for tensors. Checks, allocation and autograd are shared, and live above it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from slidewin._core.operations import Conv, Pool, Unpool

if TYPE_CHECKING:
    from torch import Tensor


class Backend(Protocol):
    """Each method fills every element of the results that it is handed.

    All tensors are plain, checked against `op`, on one device and of any strides. No result overlaps itself
    or an input. Sums are kept in float32 or wider, rounded once, and added in an order that the shapes fix.
    """

    def pool(self, op: Pool, x: Tensor, y: Tensor, marks: Tensor | None) -> None:
        """Reduce `x` into `y`. `marks` is int64 or of `op.mark_dtype`; see `Pool`."""

    def pool_backward(self, op: Pool, dy: Tensor, marks: Tensor | None, dx: Tensor) -> None:
        """The input's gradient: of max or min from `marks`, or of an average. A mark outside the plane is skipped."""

    def unpool(self, op: Unpool, x: Tensor, indices: Tensor, y: Tensor) -> None:
        """Place `x` at the int64 `indices`, or raise ValueError if one is below -1 or outside the plane."""

    def conv(self, op: Conv, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor) -> None:
        """Correlate, add the bias and apply the activation."""

    def conv_backward(
        self,
        op: Conv,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dy: Tensor,
        dx: Tensor | None,
        dweight: Tensor | None,
        dbias: Tensor | None,
    ) -> None:
        """The gradients that are asked for. `bias` is read only to recompute an activation's input."""
