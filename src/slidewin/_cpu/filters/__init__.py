"""Windows of stride 1, of any size and rank and with any border: SciPy's filters, and pools that are like them.

A tile is copied into scratch, converted and with its borders filled in. A list of *steps* then works on it there. A
step combines each element with those at some offsets from it, so one loop serves every axis, footprint and set of
weights. The last step writes the result.

`geometry`, `arithmetic`, `steps` and `planner` plan a launch, and `lowering` deals the axes out to launches. `staging`,
`taps`, `scans` and `kernel` emit code.
"""
