"""An exception, such as Ctrl-C's, may arrive at any line of a compile. It comes through, and the next call works."""

import gc
import sys
from itertools import count

import numpy as np
import pytest

import fresh
import slidewin
from slidewin._core import cache
from slidewin._runtime import compiler


def interrupt_each_line():
    """Gives the number of calls that were interrupted, each a line further on in the compiler than the last."""
    x = np.arange(6, dtype=np.float32)
    slidewin.max_pool(x, 2)
    compiler.disk_cache.read = lambda key: None
    for last_line in count():
        lines = count()

        def trace(frame, event, argument, lines=lines, last_line=last_line):
            if frame.f_code.co_filename != compiler.__file__:
                return None
            if event == "line" and next(lines) == last_line:
                raise KeyboardInterrupt
            return trace

        cache.clear()
        compiler._loaded.clear()
        sys.settrace(trace)
        try:
            slidewin.max_pool(x, 2)
            return last_line
        except KeyboardInterrupt as error:
            error.cycle = error  # so that the collector finalises what the traceback holds, in any order
        finally:
            sys.settrace(None)
        gc.collect()
        assert slidewin.max_pool(x, 2).tolist() == [1, 3, 5]


@pytest.mark.slow
def test_a_compile_may_be_interrupted_anywhere():
    assert fresh.run(interrupt_each_line) > 30
