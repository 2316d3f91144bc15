"""What pools and convolutions share: a window, and how it is written."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

from slidewin._bench.cases.base import Case
from slidewin._bench.cases.text import brief, joined
from slidewin._core import Shape
from slidewin._ops.conv import Conv
from slidewin._ops.pool import Pool


@dataclass(frozen=True)
class WindowCase(Case):
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @property
    @abstractmethod
    def operation(self) -> Pool | Conv:
        """The checked geometry. Asking for it raises if the window does not fit."""

    @property
    def out_shape(self) -> Shape:
        return self.operation.out_shape

    def as_2d(self) -> Self:
        return replace(
            super().as_2d(),
            kernel=(1, *self.kernel),
            stride=(1, *self.stride),
            padding=(0, *self.padding),
            dilation=(1, *self.dilation),
        )

    def __str__(self) -> str:
        text = f"{self.op} {joined(self.shape)} k{joined(self.kernel)} s{brief(self.stride)} p{brief(self.padding)}"
        return f"{text} d{brief(self.dilation)}" if max(self.dilation) > 1 else text
