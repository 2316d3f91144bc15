"""A thread's scratch, which has the same parts in both kernels."""

from __future__ import annotations

from itertools import accumulate
from typing import Generic, NamedTuple

from slidewin._core import round_up
from slidewin._cpu.jit import LINE, Builder, Int, Pointer, Value

EMPTY = -1
"""Each word of a tag is this until its entry is first filled."""


class ScratchParts(NamedTuple, Generic[Int]):
    """Each field is the offset of a part."""

    views: Int
    view_tags: Int
    panels: Int
    """The panels are what x is multiplied by: packed weights or, for the weight's gradient, the view of dy."""
    panel_tags: Int
    sums: Int
    queue: Int
    tap_table: Int
    pixel_tables: Int


def laid_out(**sizes: int) -> tuple[ScratchParts[int], int]:
    """Returns where the parts start, in the order of the keywords, and where the last one ends."""
    *starts, end = accumulate([round_up(size, LINE) for size in sizes.values()], initial=0)
    return ScratchParts(**dict(zip(sizes, starts, strict=True))), end


class ScratchCache(NamedTuple):
    """A direct-mapped cache of views or panels. The first word of an entry's tag is the number of what it holds."""

    memory: Pointer
    entry_bytes: Value
    tags: Pointer
    tag_words: int
    entries: Value

    def clear(self, k: Builder) -> None:
        with k.loop(self.entries * self.tag_words) as (word,):
            self.tags[word] = EMPTY

    def entry_for(self, number: Value) -> tuple[Pointer, Pointer]:
        """Returns the entry's memory and its tag."""
        entry = number % self.entries
        return self.memory + entry * self.entry_bytes, self.tags + entry * (8 * self.tag_words)
