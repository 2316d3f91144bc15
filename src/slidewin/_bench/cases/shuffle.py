"""Channel shuffle and the pixel shuffles, which only move values."""

from __future__ import annotations

import math
from dataclasses import dataclass

from slidewin._bench.cases.base import Case
from slidewin._bench.cases.text import Options, joined, parse_shape
from slidewin._core import Shape

_OPTION = {"channel_shuffle": "groups", "pixel_shuffle": "factor", "pixel_unshuffle": "factor"}
SHUFFLES = tuple(_OPTION)


@dataclass(frozen=True)
class ShuffleCase(Case):
    factor: int
    """A pixel shuffle's factor, or a channel shuffle's number of groups."""

    @property
    def family(self) -> str:
        return "shuffle"

    @property
    def out_shape(self) -> Shape:
        if self.op == "channel_shuffle":
            return self.shape
        batch, channels, height, width = self.shape
        if self.op == "pixel_shuffle":
            return batch, channels // self.factor**2, height * self.factor, width * self.factor
        return batch, channels * self.factor**2, height // self.factor, width // self.factor

    @property
    def keywords(self) -> dict[str, object]:
        return {_OPTION[self.op]: self.factor}

    def least_bytes(self, itemsize: int) -> tuple[int, int]:
        """Forward reads x and writes y; backward reads dy and writes dx."""
        size = math.prod(self.shape) * itemsize
        return 2 * size, 2 * size

    def __str__(self) -> str:
        return f"{self.op} {joined(self.shape)} {_OPTION[self.op]}={self.factor}"


def parse_shuffle(name: str, op: str, shape: str, options: str) -> ShuffleCase:
    sizes = parse_shape(shape, least_rank=1)
    factor = Options(op, options, [_OPTION[op]]).count(_OPTION[op])
    if op != "channel_shuffle" and len(sizes) != 4:
        raise ValueError(f"{op} needs a shape NxCxHxW, not {shape}")
    if op == "channel_shuffle" and sizes[1] % factor:
        raise ValueError(f"groups={factor} does not divide the {sizes[1]} channels of {shape}")
    if op == "pixel_shuffle" and sizes[1] % factor**2:
        raise ValueError(f"the square of factor={factor} does not divide the {sizes[1]} channels of {shape}")
    if op == "pixel_unshuffle" and any(size % factor for size in sizes[2:]):
        raise ValueError(f"factor={factor} does not divide the height and width of {shape}")
    return ShuffleCase(name, op, sizes, factor)
