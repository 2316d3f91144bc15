"""The tile engine behind every fixed window.

A tile of the input is staged in cache-resident scratch: converted, padded, and split by stride phase. In
there every tap is a constant offset and no edge needs a test, whatever the rank, layout or dtype. Blocks of
outputs, several rows high, are then computed in registers while the next tile is prefetched.

`traversal`, `tiling` and `planner` run once per shape. `staging` and `blocks` emit code.
"""
