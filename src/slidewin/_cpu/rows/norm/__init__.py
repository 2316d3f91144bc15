"""Batch, group and instance norm, and their gradients.

A *block* is some whole groups of channels of one sample. A kernel makes two *sweeps* over a block: one sums it, and
one writes it. With enough blocks one task does both, and reads the block from its cache the second time. Otherwise, as
is usual channels-last, blocks are cut into *parts*: one launch leaves each part's sums in a temporary, and in a second
launch of the same kernel each task merges those and writes its own part.

A network's batch norm is sums and pointwise steps instead (`_graph/norms.py`), which fuse with its neighbours. A single
call has no neighbours, and would pay for their launches and for reading x from memory twice.
"""
