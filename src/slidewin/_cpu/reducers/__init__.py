"""Each of `_ops.reductions` in vector code, by dtype: y = finalize(combine(map(x) for x in the window))."""
