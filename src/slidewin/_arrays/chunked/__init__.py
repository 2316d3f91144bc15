"""For Dask arrays, each block of the result is one task, which joins the pieces that it reads and runs on them.

calls                       checks a call, and picks its operation's module
windows, norms, shuffles    how each axis of the result is divided, and what a block runs
graphs                      the Dask array, whose tasks are made only when they are needed
blocks                      what the tasks do: cut chunks, join pieces and run a kernel
"""

from slidewin._arrays.chunked.calls import call

__all__ = ["call"]
