"""A call on PyTorch tensors, on the CPU or a CUDA device, takes one of three routes:

    a cached program     for plain tensors (`programs`)
    one operator         for compilers, dispatch modes, and fake or meta tensors (`graph_operator`)
    standard operators   for transforms, forward mode, exports, traces and wrapper subclasses (an op's `standard`)

`calls` starts a call, `routes` chooses, and `autograd` gives the first two routes their gradients.
"""
