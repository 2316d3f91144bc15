"""Dense and grouped convolution, as a matrix product in which tables of offsets stand for one operand.

`lowering` states a convolution as a `problem.Correlation`. There are two kernels, `forward` and `weight_gradient`, each
with its planner. Both feed the micro-kernel of `micro` with `views` of their images.
They widen 16-bit floats, or multiply bfloat16 in `pairs`.
"""
