"""Constant folding: a pointwise step that reads only constants is run once, and its result is another constant.

That is how a frozen batch norm becomes a scale and a shift. The graph only records what to compute, and the device
computes it when a program first needs it.
"""

from __future__ import annotations

from collections.abc import Sequence

from slidewin._core import Layout
from slidewin._core.locks import fork_safe_lock
from slidewin._graph.step import Step

_lock = fork_safe_lock()


class Constants:
    """This numbers a model's constants, which its networks for all sizes share."""

    def __init__(self, layouts: Sequence[Layout] = ()) -> None:
        """The first constants have these layouts, and the front end knows where they lie."""
        self.layouts = list(layouts)
        self.recipes: dict[int, Step] = {}
        """Each other constant is the result of a step, whose operands have the numbers of earlier constants."""
        self._numbers: dict[Step, int] = {}

    def add(self, layout: Layout) -> int:
        """Returns the number of one more constant of the front end's."""
        with _lock:
            self.layouts.append(layout)
            return len(self.layouts) - 1

    def folded(self, step: Step) -> int:
        """Returns the number of the step's result. Equal steps share one."""
        with _lock:
            number = self._numbers.setdefault(step, len(self.layouts))
            if number == len(self.layouts):
                self.layouts.append(step.output.layout())
                self.recipes[number] = step
            return number
