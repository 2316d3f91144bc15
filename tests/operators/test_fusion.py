"""What a dense convolution can do besides its sums, which only its lowering offers."""

import numpy as np
import pytest

import accuracy
import geometry
import reference
from slidewin._arrays.ndarrays import layout_of
from slidewin._core.memory import address_of
from slidewin._cpu.dense.lowering import lower_correlation
from slidewin._cpu.jit import CpuProgram
from slidewin._graph.step import Fusion
from slidewin._ops.conv import conv, conv_transpose
from slidewin._ops.formulas import X, at_least, operand
from slidewin._runtime.linker import link
from slidewin._runtime.machine import host_target
from slidewin._runtime.threads import own_team

LAYERS = {
    "pointwise": ((2, 19, 9, 11), 37, (1, 1), {}),
    "deep": ((1, 700, 7, 7), 130, (1, 1), {}),
    "strided": ((2, 19, 9, 21), 21, (3, 3), {"padding": 1, "stride": 2}),
    "narrow groups": ((2, 20, 5, 19), 20, (3, 3), {"padding": 1, "groups": 5}),
    "transposed": ((2, 19, 4, 9), 21, (3, 2), {"stride": 3, "output_padding": 1}),
}


def run_fused(arrays, options, packs_once):
    """y = relu(conv(x * x_scale, weight) * scale + shift + residual). Packed weights last for that run."""
    x, weight, x_scale, scale, shift, residual, y = arrays
    arrays = x, weight, np.broadcast_to(x_scale, x.shape), *np.broadcast_arrays(scale, shift, residual), y
    layouts, transposed = list(map(layout_of, arrays)), "output_padding" in options
    op = (conv_transpose if transposed else conv)(layouts[:2], **options)
    program = CpuProgram(host_target(), layouts[:-1], layouts[-1:])
    x, weight, x_scale, *operands = program.inputs
    fusion = Fusion(at_least(X * operand(0) + operand(1) + operand(2), 0), tuple(operands), x_scale)

    def pack_once(kernel, sources, form):
        packed = program.temporary(form)
        program.launch(kernel, *sources, packed)
        return packed

    buffers = x, weight, program.results[0]
    packing = pack_once if packs_once else None
    lower_correlation(program, op, buffers, fusion, packing)
    assert bool(program.temporaries) == packs_once
    link(program).run(own_team(), list(map(address_of, arrays)))


@pytest.mark.slow
@pytest.mark.parametrize("packs_once", [False, True], ids=["read anew", "packed once"])
@pytest.mark.parametrize("name", LAYERS)
def test_scales_a_shift_and_a_residual_into_a_slice_of_channels(name, packs_once, channels_last):
    (batch, inputs, *_), outputs, _, options = LAYERS[name]
    shape, weight_shape, options = geometry.layer(*LAYERS[name][:3], channels_last, **options)
    rng, axis = geometry.generator(name), -1 if channels_last else 1

    def values(shape):
        return rng.integers(-3, 4, shape).astype(np.float32)  # whose sums are exact

    def per_channel(samples, channels):
        return values(geometry.in_layout((samples, channels, 1, 1), channels_last)[0])

    x, weight, x_scale = values(shape), values(weight_shape), per_channel(batch, inputs)
    sums = reference.conv(x * x_scale, weight, **options)
    scale, shift, residual = per_channel(1, outputs), per_channel(1, outputs), values(sums.shape)
    whole = geometry.poisoned(np.concatenate([sums] * 3, axis).shape, "float32")
    before, y, after = np.split(whole, 3, axis)
    run_fused((x, weight, x_scale, scale, shift, residual, y), options, packs_once)
    accuracy.assert_exact(y, np.maximum(sums * scale + shift + residual, 0), np.float32)
    for gap in (before, after):
        accuracy.assert_same_bits(gap, geometry.poisoned(gap.shape, "float32"))
