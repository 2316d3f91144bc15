"""PyTorch tensors, on the CPU or a CUDA device. A call takes one of three routes:

    a cached program     for plain tensors (`programs`)
    one operator         for compilers and dispatch modes (`graph_operator`)
    standard operators   for transforms, exports and wrapper subclasses (each operation's `standard`)

`calls` starts a call, `routes` chooses, and `autograd` gives the first two routes their gradients.
"""
