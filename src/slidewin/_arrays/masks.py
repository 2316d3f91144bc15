"""No kernel skips a masked element, so an array that has one is refused."""

from __future__ import annotations

import sys

import numpy as np
from numpy.typing import NDArray


def unmasked(name: str, value: object) -> NDArray[np.generic]:
    """Returns the argument `name` as a plain array. A masked array with nothing masked gives its data."""
    if type(value) is np.ndarray:
        return value
    if not isinstance(value, (list, tuple)):
        value = np.asanyarray(value)  # a variable in a file may be read as a masked array
    if "numpy.ma" in sys.modules and _has_masked_elements(value):
        if name == "output":
            raise TypeError("output has masked elements, which would hide results; pass output.filled(...) or a dtype")
        raise TypeError(
            f"{name} has masked elements, whose hidden values would be used; "
            f"pass {name}.filled(value), with the value that they should stand for"
        )
    return np.asarray(value)


def _has_masked_elements(value: object) -> bool:
    """NumPy drops the masks of the arrays in a list, so lists are searched too."""
    if not isinstance(value, (list, tuple)):
        return isinstance(value, np.ma.MaskedArray) and value.dtype.names is None and np.ma.is_masked(value)
    is_nested = any(issubclass(kind, (list, tuple, np.ma.MaskedArray)) for kind in set(map(type, value)))
    return is_nested and any(map(_has_masked_elements, value))
