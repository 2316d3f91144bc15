"""Geometry, layouts, programs and memory. The words that all other layers use are imported from here."""

from slidewin._core.dtypes import FLOATS, ITEMSIZE, DType, arithmetic_type
from slidewin._core.loops import Array, Loop
from slidewin._core.memory import Form, Layout, axis_order, contiguous
from slidewin._core.program import Buffer, Program
from slidewin._core.recording import as_float, gcd, maximum, minimum, opaque, pinned, select, sqrt
from slidewin._core.window import Axis, Shape, Window, ceil_div, round_up, with_sizes
