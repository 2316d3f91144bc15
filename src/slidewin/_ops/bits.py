"""Steps of binary morphology on a flat array of bits, eight to a byte and the lowest first."""

from __future__ import annotations

from dataclasses import dataclass

from slidewin._core import Form, contiguous
from slidewin._ops.base import Operation

BLOCK_BYTES = 256
"""The array and its margins are multiples of so many bytes."""


@dataclass(frozen=True, slots=True)
class BitMorphology(Operation):
    """Reads the bits, and those that may change. Gives the bits after the last step, and after any last but one.

    In a step, a bit becomes the `and` of the bits at its taps, or their `or` if the operation `grows`.
    """

    nbytes: int
    margin: int
    """So many bytes at each end never change. They reach at least a word further than any tap."""
    taps: bytes
    """Each tap has an int64 here, which is its offset in bits."""
    grows: bool
    steps: int

    def inputs(self) -> tuple[Form, ...]:
        return (contiguous("uint8", (self.nbytes,)),) * 2

    def results(self) -> tuple[Form, ...]:
        return self.inputs()[: self.steps]
