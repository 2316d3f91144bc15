"""Statistics that no reduction gives: ranks, medians and quantiles, and variances.

Each kernel stages a tile with its border, as the filters do, works on it in scratch, and writes it out (`tiles`).
A rank has three kernels, among which `lowering` chooses by their costs:

| Kernel | Serves | Cost of an output |
|---|---|---|
| `network` | small windows of any shape | a sorting network's comparisons, shared by a vector of outputs |
| `histogram` | boxes on 8-bit images | the same for any size |
| `sliding` | all else | the taps that enter and leave the window, and a share in sorting the tile |

`keys` has what the three share. `spread` gives variances and deviations.
"""
