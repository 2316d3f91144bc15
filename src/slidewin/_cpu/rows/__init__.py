"""Kernels that walk arrays row by row: maps, sums, norms, copies and resampling."""
