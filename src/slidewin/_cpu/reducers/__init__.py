"""A reducer is one of `_ops.reductions` in vector code: y = finalize(combine(map(x) for x in the window))."""
