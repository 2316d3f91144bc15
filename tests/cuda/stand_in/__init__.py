"""A stand-in for a GPU. Triton's own launcher runs against it, and what arrives is checked and then executed.

| File       | Job                                                                                   |
|------------|---------------------------------------------------------------------------------------|
| libcuda.c  | the driver's library, which reports each launch                                       |
| library.py | builds and loads that, and reads a launch's arguments as its PTX declares them        |
| gpu.py     | the parts of `torch.cuda` that slidewin uses, a clock, and running the PTX on the CPU |
"""

from .gpu import StandIn

__all__ = ["StandIn"]
