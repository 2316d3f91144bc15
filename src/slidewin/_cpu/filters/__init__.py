"""Windows of stride 1, of any size and rank and with any border: SciPy's filters, and pools that are like them.

The kernel first *stages* a tile: it copies it into scratch, converted and with its borders filled in. A table of *tile
steps* then works on it there, and the last writes the result. A step combines each element with those at some offsets
from it, so one loop serves every axis, size, footprint and set of weights. It takes a *block* of a few vectors at once.

`lowering` deals the axes out to launches, and `geometry`, `arithmetic`, `steps` and `planner` plan each of those.
`kernel`, `staging`, `taps` and `scans` emit the code. `schedule` has the records that the two sides share.
"""
