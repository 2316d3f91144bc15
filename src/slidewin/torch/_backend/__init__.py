"""The `torch.compile` back end. PyTorch finds `entry.compile_graph` through the entry point named "slidewin"."""
