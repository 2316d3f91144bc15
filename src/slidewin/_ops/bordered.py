"""A pool, statistic or depthwise convolution whose padding repeats elements or holds a constant, as in `numpy.pad`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar, cast

from slidewin._core import Axis, Form, Window, borders
from slidewin._core.borders import Mode, Run
from slidewin._ops.base import Dependence, Differentiable, Operand, Runner
from slidewin._ops.conv import Conv
from slidewin._ops.filter import Filter, number_in
from slidewin._ops.pool import Pool
from slidewin._ops.statistics import Statistic

if TYPE_CHECKING:
    from torch import Tensor

    from slidewin._ops.base import Gradients, Tensors

Inner = TypeVar("Inner", Pool, Conv, Statistic)
NO_BORDER: tuple[Mode, None] = "constant", None
"""The default padding holds no number, and is left out."""


@dataclass(frozen=True, slots=True)
class Bordered(Differentiable):
    """It has the inputs and results of `inner`. An argmax is an index of x, or -1 for the constant."""

    inner: Pool | Conv | Statistic
    mode: Mode
    constant: str

    has_cuda_kernels = False

    @property
    def window(self) -> Window:
        return self.inner.window

    @property
    def border(self) -> tuple[Mode, float]:
        return self.mode, number_in(self.constant)

    def dependence(self, dim: int) -> Dependence | None:
        inner = self.inner.dependence(dim)
        return inner._replace(border=self.mode) if inner and dim in self.window.dims else inner

    def resized(self, dim: int, axis: Axis) -> Bordered:
        return replace(self, inner=self.inner.resized(dim, axis))

    @property
    def on_padded(self) -> Pool | Conv | Statistic:
        """Returns the operation without a border that gives the same values from a padded x."""
        window = self.inner.window
        return replace(self.inner, window=window.with_axes(list(map(borders.padded, window.axes))))

    @property
    def _selecting(self) -> Pool | None:
        """Returns `inner` if it has an argmax. The gradient follows that, whatever the borders."""
        return self.inner if isinstance(self.inner, Pool) and self.inner.argmax else None

    def inputs(self) -> tuple[Form, ...]:
        return self.inner.inputs()

    def results(self) -> tuple[Form, ...]:
        return self.inner.results()

    def for_training(self) -> Bordered:
        if isinstance(self.inner, Pool) and self.inner.definition.selects:
            return replace(self, inner=replace(self.inner, argmax="int64"))
        return self

    def saved(self, inputs: Sequence[Operand], results: Sequence[Operand]) -> Sequence[Operand]:
        return results[1:] if self._selecting else inputs

    def gradients(self, run: Runner, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        if self._selecting:
            return self._selecting.gradients(run, needed, dy, *saved)
        inner, (x, *parameters) = self.on_padded, saved
        if isinstance(inner, Pool) and inner.is_linear:
            dx, *others = inner.gradients(run, needed, dy)
        else:
            dx, *others = inner.gradients(run, needed, dy, *run(self.padding(), x), *parameters)
        return [None if dx is None else self._folded(dx), *others]

    def padding(self) -> Filter:
        """Returns the operation that makes the padded x."""
        op, axes = self.inner, self.inner.window.axes
        copying = [Axis(axis.length, borders.padded(axis).length, before=axis.before) for axis in axes]
        return Filter(
            op.window.with_axes(copying), op.dtype, op.order, op.dtype, (self.mode,) * len(axes), self.constant
        )

    def _folded(self, dx: Tensor) -> Tensor:
        """Adds the gradient of each repeated element, in place, to that of the element itself."""
        from slidewin._ops.standard import in_order

        for dim, axis in zip(self.inner.window.dims, self.inner.window.axes, strict=True):
            inside = dx.narrow(dim, axis.before, axis.length)
            for run in borders.runs_of_padding(axis, self.mode):
                _add_run(inside, dim, run, dx.narrow(dim, run.start + axis.before, run.stop - run.start))
            dx = inside
        return in_order(dx, self.inner.order)

    def standard(self, *inputs: Tensor) -> Tensors:
        from slidewin._ops import standard

        (x, *parameters), window = inputs, self.inner.window
        y, *argmax = self.on_padded.standard(standard.pad(window, self.mode, number_in(self.constant), x), *parameters)
        return y, *[self._indices_of_x(window, x, each) for each in argmax]

    def _indices_of_x(self, window: Window, x: Tensor, argmax: Tensor) -> Tensor:
        from slidewin._ops import standard

        indices = standard.pad(window, self.mode, -1, standard.flat_positions(x, window.dims))
        shape = [indices.shape[dim] if dim in window.dims else size for dim, size in enumerate(x.shape)]
        return standard.take(indices.expand(shape), window.dims, argmax, -1)

    def standard_gradients(self, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        if self._selecting:
            return self._selecting.standard_gradients(needed, dy, *saved)
        return Differentiable.standard_gradients(self, needed, dy, *saved)


def without_border(op: Inner | Bordered) -> Inner:
    return cast(Inner, op.inner if isinstance(op, Bordered) else op)


def _add_run(total: Tensor, dim: int, run: Run, terms: Tensor) -> None:
    count = run.stop - run.start
    if run.step == 0:
        total.narrow(dim, run.first, 1).add_(terms.sum(dim, keepdim=True))
    elif run.step > 0:
        total.narrow(dim, run.first, count).add_(terms.clone())
    else:
        total.narrow(dim, run.first - count + 1, count).add_(terms.flip(dim))
