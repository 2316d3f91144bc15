"""The CUDA back end, in Triton: `lowering` makes a program, and `executable` runs it. docs/cuda.md has the design."""
