"""Batch and group norm by their definitions, in float64, with the size of the terms behind each result.

Nothing here comes from slidewin. The arguments are the public functions', and `num_groups` makes it a group norm.
"""

from typing import NamedTuple

import numpy as np

from reference import ACTIVATIONS, widened


class Sum(NamedTuple):
    """An exact value, and the sum of its terms' magnitudes, to which rounding errors are proportional."""

    exact: np.ndarray
    magnitude: np.ndarray


class Norm:
    """Works on (sample, channel, position). `z` is the activation's input."""

    def __init__(
        self,
        x,
        running_mean=None,
        running_var=None,
        weight=None,
        bias=None,
        *,
        training=False,
        num_groups=None,
        momentum=0.1,
        eps=1e-5,
        activation=None,
        channel_axis=1,
    ):
        self.groups, self.momentum, self.activation = num_groups, momentum, activation
        self.shape, self.channel = x.shape, channel_axis % x.ndim
        self.has_statistics = training or num_groups is not None
        # Even a float64 mean is rounded, which shows where it dwarfs the deviation. This is in units of the result.
        mean_rounding = 1 if x.itemsize == 8 else 2.0**-29
        x = self._gathered(x)
        self.running = [_per_channel(array, np.nan) for array in (running_mean, running_var)]
        self.weight, bias = _per_channel(weight, 1), _per_channel(bias, 0)
        self.count = self._rows(x).shape[1]
        if self.has_statistics:
            self.mean = self._mean(x)
            self.var = self._mean((x - self.mean) ** 2)
        else:
            self.mean, self.var = self.running
        self.mean_error = mean_rounding * abs(self.mean)
        self.scale = 1 / np.sqrt(self.var + eps)
        normal = (x - self.mean) * self.scale
        spread = np.sqrt(self.var) + self.mean_error
        self.normal = Sum(normal, abs(normal) + spread * self.scale)
        self.z = Sum(normal * self.weight + bias, self.normal.magnitude * abs(self.weight) + abs(bias))

    def _gathered(self, array):
        array = widened(array)[None] if self.channel == 0 else np.moveaxis(widened(array), self.channel, 1)
        return array.reshape(*array.shape[:2], -1)

    def like_x(self, array):
        others = [size for dim, size in enumerate(self.shape) if dim != self.channel]
        return np.moveaxis(array.swapaxes(0, 1).reshape(-1, *others), 0, self.channel)

    def _rows(self, array):
        """One dense row for each set of values that share statistics. NumPy sums such a row pairwise."""
        if self.groups is None:
            return _channel_rows(array)
        return np.ascontiguousarray(array.reshape(len(array) * self.groups, -1))

    def _mean(self, array):
        means = self._rows(array).mean(1)
        if self.groups is None:
            return means[:, None]
        return means.reshape(len(array), -1, 1).repeat(array.shape[1] // self.groups, 1)

    @np.errstate(all="ignore")
    def result(self):
        return Sum(self.like_x(ACTIVATIONS[self.activation][0](self.z.exact)), self.like_x(self.z.magnitude))

    @np.errstate(all="ignore")
    def running_statistics(self):
        """The mean and the unbiased variance after a step of training."""
        kept, var = 1 - self.momentum, self.var * self.count / max(self.count - 1, 1)
        batch = [Sum(self.mean, abs(self.mean) + np.sqrt(var)), Sum(var, var + np.sqrt(var) * self.mean_error)]
        return [
            Sum(
                *((kept * before + self.momentum * now)[:, 0] for before, now in zip((old, abs(old)), new, strict=True))
            )
            for old, new in zip(self.running, batch, strict=True)
        ]

    @np.errstate(all="ignore")
    def gradients(self, dy):
        """Those of `x`, the weight and the bias."""
        dy = self._gathered(dy)
        dz = dy * ACTIVATIONS[self.activation][1](self.z.exact)
        exact = self._pull_back(dz, self.weight, self.normal.exact, sign=-1)
        dz = abs(dy) * (1 + self.z.magnitude if self.activation else 1)  # an error in z changes the slope
        magnitudes = self._pull_back(dz, abs(self.weight), self.normal.magnitude, sign=1)
        return list(map(Sum, exact, magnitudes))

    def _pull_back(self, dz, weight, normal, sign):
        dnormal = dz * weight
        if self.has_statistics:
            dnormal = dnormal + sign * (self._mean(dnormal) + normal * self._mean(dnormal * normal))
        return self.like_x(dnormal * self.scale), _channel_rows(dz * normal).sum(1), _channel_rows(dz).sum(1)

    def near_a_corner(self):
        """Where a rounding could put `z` on the other side of a jump in an activation's slope."""
        return self.like_x(np.any([abs(self.z.exact - corner) < 1e-3 for corner in (-3, 0, 3, 6)], 0))


def _per_channel(parameter, default):
    return np.full((1, 1), default, np.float64) if parameter is None else widened(parameter)[:, None]


def _channel_rows(array):
    return np.ascontiguousarray(array.swapaxes(0, 1).reshape(array.shape[1], -1))
