"""These kernels pool and unpool, and give the gradients. A pool enters at `lowering`."""
