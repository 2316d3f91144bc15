"""The tile engine runs every fixed window of a pool or a depthwise convolution.

A thread takes the result a *tile* at a time, and computes each tile in *blocks* of up to 14 vectors, in registers.
Meanwhile it prefetches the next tile. A block's vertical taps form *bands*, whose loads its rows share, and the block
loops over its *entries*: one for each band and each tap along D and W. So a large window takes no more code.

    chosen for many sizes   choice, traversal, blocking, taps, tile_search, tile_cost
    planned for each shape  placement, tile_layout, scratch, and planner, which gives a schedule and its arguments
    emitted                 walk, blocks and weighted, which read taps from in_place or from staging
"""
