"""What every case has, whatever its operator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self, cast

from slidewin._core import ITEMSIZE, DType, Shape


@dataclass(frozen=True)
class Case(ABC):
    """One call of slidewin's function `op`, on an (N, C, *spatial) input."""

    name: str
    op: str
    shape: Shape
    _: KW_ONLY
    activation: str | None = None
    layouts: tuple[str, ...] = ("first", "last")
    dtypes: tuple[str, ...] = ("float32",)
    gpu_batch: int | None = None

    @property
    @abstractmethod
    def family(self) -> str:
        """The group that a report averages it in."""

    @property
    @abstractmethod
    def out_shape(self) -> Shape: ...

    @property
    @abstractmethod
    def keywords(self) -> dict[str, object]:
        """The arguments of slidewin's function, apart from the arrays."""

    @abstractmethod
    def least_bytes(self, itemsize: int) -> tuple[int, int]:
        """What the forward pass and the backward pass must read and write."""

    @property
    def rank(self) -> int:
        return len(self.shape) - 2

    def bytes_moved(self, dtype: str, direction: str) -> int:
        """The least that must be read and written. What a forward pass saves for the backward one is not counted."""
        forward, backward = self.least_bytes(ITEMSIZE[cast(DType, dtype)])
        return {"forward": forward, "backward": backward, "both": forward + backward}[direction]

    def flops(self, direction: str) -> int:
        """The arithmetic that counts towards the floor: none, unless the operator is a convolution."""
        return 0

    def on_gpu(self) -> Self:
        return replace(self, shape=(self.gpu_batch or self.shape[0], *self.shape[1:]))

    def as_2d(self) -> Self:
        """A 1-D case as planes of one row."""
        return replace(self, shape=(*self.shape[:2], 1, self.shape[2]))
