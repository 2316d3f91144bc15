"""slidewin supports a range of PyTorch's versions, and says so when it meets one that does not fit.

PyTorch may rename or remove a private name in any release. Nothing stands in for such a name, because a stand-in
would change speed or results without a word.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

OLDEST = (2, 11)
NEWEST_TESTED = (2, 16)


def version() -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def supported_versions() -> str:
    return "PyTorch {}.{} to {}.{}".format(*OLDEST, *NEWEST_TESTED)


def unsupported(problem: str) -> RuntimeError:
    """Returns the error to raise when this PyTorch differs from those that slidewin was written for."""
    return RuntimeError(
        f"slidewin does not work with PyTorch {torch.__version__}: {problem}. "
        f"It supports {supported_versions()}; install one of those, or a newer slidewin."
    )


@contextmanager
def private_names() -> Iterator[None]:
    """Wraps a block that imports or reads private names of PyTorch's. A missing name raises `unsupported`.

    The block should do nothing else, or a mistake of our own would be blamed on PyTorch.
    """
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise unsupported(f"a name that it needs is missing ({error})") from error
