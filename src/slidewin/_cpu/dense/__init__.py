"""Dense and grouped convolution, as a matrix product whose one operand is never built: tables of offsets stand for it."""
