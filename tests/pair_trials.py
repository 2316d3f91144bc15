"""Convolutions in bfloat16 that take each way of making pairs."""

import geometry
import trials
from slidewin._cpu.jit.numerics import PAIR

LAYERS = [
    ((2, 38, 5, 7), 34, (1, 1), {}),
    ((1, 20, 6, 7), 6, (1, 1), {}),
    ((2, 18, 5, 11), 22, (3, 3), {"stride": 2, "padding": 1}),
    ((2, 20, 5, 19), 20, (3, 3), {"groups": 5, "padding": 1}),
    ((2, 10, 3, 11), 18, (3, 4), {"stride": 2, "padding": 1, "output_padding": 1}),
]


def check_convolutions():
    for *sizes, options in LAYERS:
        for channels_last in False, True:
            case = geometry.layer(*sizes, channels_last, **options)
            trials.conv_backward(geometry.generator("pairs", case), *case, "bfloat16", "dense")


def in_pairs(plans):
    """Returns the names of the kernels that multiply in pairs."""
    dense = [plan for plan in plans if hasattr(plan.schedule, "micro")]
    return {plan.generator.__name__ for plan in dense if plan.schedule.micro.operands == PAIR}
