"""Picking some of a call's arguments, at the speed of C."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import cast

from torch import Tensor

Picker = Callable[[Sequence[object]], Sequence[Tensor]]


def picker(places: Sequence[int]) -> Picker:
    """Unlike `itemgetter`, it gives a sequence however few the places are."""
    if len(places) > 1:
        return itemgetter(*places)
    return cast(Picker, itemgetter(slice(places[0], places[0] + 1) if places else slice(0)))
