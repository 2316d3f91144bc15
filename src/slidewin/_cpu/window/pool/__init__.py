"""Pooling and unpooling, and their gradients. `lowering` chooses among the kernels."""
