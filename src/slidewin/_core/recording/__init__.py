"""Planning for a new size by arithmetic alone.

A planner is ordinary Python on integers. Once it has met a few sizes, it runs on `symbols`, which record what it does
with them. For a 3-tap window of stride 2 the `paths` module then writes something like this:

    def path(length):
        outputs = (length - 1) // 2 + 1
        if not outputs > 1: return 0, None          # a guard, for each branch that the planner took
        return None, table([outputs, 4 * length, ...])

The path serves the whole class of sizes that pass its guards, and gives exactly what the planner would. Another size
gets a path of its own, which `replay` keeps. So a plan depends on the sizes alone, whatever was recorded before.

No planner can be made wrong by this, only slow: each `if` on a size splits a class, and `int`, `range` or `hash` of a
size splits it into single values. A planner therefore uses `minimum`, `maximum` and `select` where the outcome often
changes, and marks as `opaque` the functions that search or that build tables.
"""

from slidewin._core.recording.calls import gcd, opaque, pinned, sqrt
from slidewin._core.recording.choices import as_float, maximum, minimum, select
