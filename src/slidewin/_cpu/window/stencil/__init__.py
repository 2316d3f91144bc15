"""The tile engine behind every fixed window.

Blocks of outputs, several vectors high, are computed in registers while the next tile is prefetched. They read
from one of two sources. A `staging` source copies the tile to cache-resident scratch, converted, padded and
split by stride phase, so that every tap is a constant offset and no edge needs a test. An `in_place` source
serves vectors of channels, which no border cuts, straight from the input.

`traversal`, `blocking`, `tile_search`, `taps` and `scratch` plan for whole classes of sizes, and `remembering` keeps
what they find. `planner` draws on them once per shape, and gives a `schedule` and its arguments. The others emit code.
"""
