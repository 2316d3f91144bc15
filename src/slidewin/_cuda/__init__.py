"""The CUDA back end is in Triton. See docs/cuda.md.

`lowering` makes a program for each schedule, `tuning` chooses one on the user's GPU, and `executable` runs it.
"""
