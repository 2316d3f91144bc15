"""The rest of `scipy.ndimage`, which is SciPy's own, and is imported when it is first asked for."""

from __future__ import annotations

from importlib import import_module

_NAMES = """
    affine_transform binary_fill_holes binary_hit_or_miss binary_propagation center_of_mass distance_transform_bf
    distance_transform_cdt distance_transform_edt extrema find_objects fourier_ellipsoid fourier_gaussian fourier_shift
    fourier_uniform generic_filter generic_filter1d generic_gradient_magnitude generic_laplace geometric_transform
    histogram iterate_structure label labeled_comprehension map_coordinates maximum maximum_position mean median minimum
    minimum_position rotate shift spline_filter spline_filter1d standard_deviation sum sum_labels value_indices variance
    vectorized_filter watershed_ift zoom
"""
"""Without SciPy, these give an `ImportError` that says so. `from ... import` would hide an `AttributeError`'s text."""


def public_names() -> list[str]:
    try:
        return list(import_module("scipy.ndimage").__all__)
    except ImportError:
        return []


def attribute(name: str) -> object:
    try:
        if not name.startswith("_"):
            return getattr(import_module("scipy.ndimage"), name)
    except ImportError as error:
        if name in _NAMES.split():
            raise ImportError(f"slidewin.ndimage.{name} is SciPy's own, and needs it: pip install scipy") from error
    raise AttributeError(f"module 'slidewin.ndimage' has no attribute {name!r}")
