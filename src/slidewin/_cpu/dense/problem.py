"""Any convolution, and either of its gradients, as one canonical correlation over four axes: batch, D, H and W.

    y[g, f, o] = epilogue(Σ_c Σ_t weight[g, f, c, t] * x[g, c, start(o) + t * dilation])

g is a group, f a filter and c a channel of that group. All strides are in bytes.
"""

from __future__ import annotations

import math
from typing import Generic, NamedTuple

from slidewin._core import ITEMSIZE, Axis, DType, Shape
from slidewin._cpu.jit import Int
from slidewin._ops.formulas import Formula, X

BATCH, D, H, W = range(4)
UNIT_AXIS = Axis(1, 1)
NO_PHASES = (0, 0, 0)


class Strides(NamedTuple, Generic[Int]):
    group: Int
    channel: Int
    positions: tuple[Int, ...]
    phases: tuple[Int, ...]
    partner: Int = 0  # type: ignore[assignment]
    """The second term of a pair lies so many bytes after the first. This is 0 unless pairs have yet to be joined."""


NO_STRIDES = Strides(0, 0, (0, 0, 0, 0), NO_PHASES)


class Image(NamedTuple):
    """An image is an array that has channels and positions."""

    dtype: DType
    strides: Strides[int]

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def operand_bytes(self) -> int:
        """Returns the bytes that are read for one operand of the micro-kernel."""
        return self.itemsize * (2 if self.strides.partner else 1)


class WeightStrides(NamedTuple, Generic[Int]):
    group: Int
    filter: Int
    channel: Int
    taps: tuple[Int, ...]
    """The taps run along D, H and W."""
    phases: tuple[Int, ...]
    partner: Int = 0  # type: ignore[assignment]
    """The second term of a pair lies so many bytes after the first, as in `Strides`."""


class Correlation(NamedTuple):
    axes: tuple[Axis, ...]
    """The batch has a window of one tap. Padding may be negative."""
    groups: int
    filters: int
    channels: int
    x: Image
    weight_dtype: DType
    weight: WeightStrides[int]
    outputs: tuple[Image, ...]
    """They are y, and then each operand of the epilogue, which has stride 0 wherever it is broadcast against y."""
    compute: DType
    """The sums have this type."""
    operands: DType
    """Views and panels have this type, which is that of the sums or else `PAIR`."""
    lanes: int
    epilogue: Formula = X
    """The epilogue is a formula of those operands, and of the sum, which it calls x."""
    x_scale: Image | None = None
    """The scale multiplies x, but not its padding."""
    phases: Shape = (1, 1, 1)
    """The phases are three more loops, which read the same x with other weights, for other outputs."""
    flipped: bool = False
    """Whether the weight's first tap is the window's last."""
    sizes_vary: bool = False

    @property
    def y(self) -> Image:
        return self.outputs[0]

    @property
    def taps(self) -> int:
        return self.axes[D].size * self.axes[H].size * self.axes[W].size

    @property
    def depth(self) -> int:
        """Returns the number of terms in one sum."""
        return self.channels * self.taps

    @property
    def pixels(self) -> int:
        return math.prod([axis.outputs for axis in self.axes])

    @property
    def x_bytes(self) -> int:
        return self.groups * self.channels * math.prod([axis.length for axis in self.axes]) * self.x.operand_bytes

    @property
    def y_bytes(self) -> int:
        """Returns the bytes that one phase writes."""
        return self.groups * self.filters * self.pixels * self.y.operand_bytes

    @property
    def is_padded(self) -> bool:
        return any([axis.before > 0 or axis.span - axis.before > axis.length for axis in self.axes])

    def is_channels_last(self, image: Image, channels: int) -> bool:
        """Whether the image's channels, so many to a group, lie closer together than its pixels."""
        strides = image.strides
        step = strides.channel if channels > 1 else strides.group
        if self.groups * channels == 1:
            return False
        return self.axes[W].outputs == 1 or 0 < abs(step) < abs(strides.positions[W])

    def simplified(self) -> Correlation:
        """Returns the problem with its axes in y's order in memory, and joined where no window needs them apart."""
        images = [self.x, *self.outputs] if self.x_scale is None else [self.x, *self.outputs, self.x_scale]
        strides = list(zip(*[image.strides.positions for image in images], strict=True))
        spatial = sorted(
            zip(self.axes[D:], strides[D:], self.weight.taps, strict=True),
            key=lambda each: -math.inf if each[0] == UNIT_AXIS else -abs(each[1][1]),
        )
        levels = [(self.axes[BATCH], strides[BATCH], 0), *spatial]
        for outer in (H, D, BATCH):
            (axis, steps, _), (last, last_steps, _) = levels[outer], levels[W]
            if not (_is_identity(axis) and _is_identity(last)) or axis.length == 1:
                continue
            if last.length == 1 or steps == tuple([step * last.length for step in last_steps]):
                length = axis.length * last.length
                levels[W] = Axis(length, length), steps if last.length == 1 else last_steps, 0
                levels[outer] = UNIT_AXIS, steps, 0
        axes, by_axis, taps = zip(*levels, strict=True)
        x, *others = [
            Image(dtype, Strides(old.group, old.channel, positions, old.phases))
            for (dtype, old), positions in zip(images, zip(*by_axis, strict=True), strict=True)
        ]
        x_scale = self.x_scale and others.pop()
        weight = self.weight._replace(taps=taps[D:])
        return self._replace(axes=axes, x=x, outputs=tuple(others), x_scale=x_scale, weight=weight)


def _is_identity(axis: Axis) -> bool:
    return axis.size == 1 and axis.stride == 1 and axis.before == 0 and axis.length == axis.outputs
