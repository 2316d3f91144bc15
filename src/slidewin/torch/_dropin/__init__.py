"""The drop-in, which puts our kernels behind PyTorch's own operators."""
