"""For Dask arrays, each block of the result is one task, which joins the pieces that it reads and runs on them.

calls                       checks a call, and picks its operation's module
windows, norms, shuffles    what each block of the result reads and runs
blocks                      the tasks that cut chunks, join pieces and run a kernel
graphs                      how tasks become a Dask array
"""

from slidewin._arrays.chunked.calls import call

__all__ = ["call"]
