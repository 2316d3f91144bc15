"""Dense and grouped convolution, as a matrix product in which tables of offsets stand for one operand."""
