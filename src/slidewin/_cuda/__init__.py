"""The CUDA back end is in Triton: `lowering` makes a program, and `executable` runs it. See docs/cuda.md."""
