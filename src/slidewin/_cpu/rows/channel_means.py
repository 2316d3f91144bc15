"""The mean of each channel of each sample, from the partial sums that a convolution has left of its tiles."""

from __future__ import annotations

from typing import Generic, NamedTuple

from slidewin._core import Buffer, DType
from slidewin._cpu.jit import Builder, CpuProgram, Float, Frame, Int, KernelPlan, Value
from slidewin._cpu.loops.channel_sums import sum_channels


class MeansArguments(NamedTuple, Generic[Int, Float]):
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]
    """Both of the partial sums: samples, channels and tiles."""
    sample_stride: Int
    share: Float
    """That one position has in a mean."""


def channel_means(k: Builder, frame: Frame, dtype: DType, args: MeansArguments[Value, Value]) -> None:
    samples, channels, tiles = args.shape
    with frame.tasks(samples) as sample:
        sums, means = frame.pointer(0, dtype) + sample * args.strides[0], frame.pointer(1, dtype)
        sum_channels(k, sums, [(tiles, args.strides[2])], channels, means + sample * args.sample_stride, args.share)


def lower_channel_means(program: CpuProgram, partial_sums: Buffer, means: Buffer, positions: int) -> None:
    """The channels of both arrays are contiguous."""
    arguments = MeansArguments(partial_sums.shape, partial_sums.strides, means.strides[0], 1 / positions)
    plan = KernelPlan(program.target, channel_means, means.dtype, arguments, scratch=0, tasks=means.shape[0], cycles=0)
    program.launch(plan, partial_sums, means)
