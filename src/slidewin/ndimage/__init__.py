"""The filters of `scipy.ndimage`, with its arguments and results, for NumPy and Dask arrays. See docs/ndimage.md.

Any other name of that module gives SciPy's own function.
"""

from typing import Any

from slidewin.ndimage import _scipy
from slidewin.ndimage._binary import binary_closing as binary_closing
from slidewin.ndimage._binary import binary_dilation as binary_dilation
from slidewin.ndimage._binary import binary_erosion as binary_erosion
from slidewin.ndimage._binary import binary_opening as binary_opening
from slidewin.ndimage._binary import generate_binary_structure as generate_binary_structure
from slidewin.ndimage._contrasts import black_tophat as black_tophat
from slidewin.ndimage._contrasts import morphological_gradient as morphological_gradient
from slidewin.ndimage._contrasts import morphological_laplace as morphological_laplace
from slidewin.ndimage._contrasts import white_tophat as white_tophat
from slidewin.ndimage._derivatives import gaussian_gradient_magnitude as gaussian_gradient_magnitude
from slidewin.ndimage._derivatives import gaussian_laplace as gaussian_laplace
from slidewin.ndimage._derivatives import laplace as laplace
from slidewin.ndimage._derivatives import prewitt as prewitt
from slidewin.ndimage._derivatives import sobel as sobel
from slidewin.ndimage._extremes import grey_closing as grey_closing
from slidewin.ndimage._extremes import grey_dilation as grey_dilation
from slidewin.ndimage._extremes import grey_erosion as grey_erosion
from slidewin.ndimage._extremes import grey_opening as grey_opening
from slidewin.ndimage._extremes import maximum_filter as maximum_filter
from slidewin.ndimage._extremes import maximum_filter1d as maximum_filter1d
from slidewin.ndimage._extremes import minimum_filter as minimum_filter
from slidewin.ndimage._extremes import minimum_filter1d as minimum_filter1d
from slidewin.ndimage._linear import convolve as convolve
from slidewin.ndimage._linear import convolve1d as convolve1d
from slidewin.ndimage._linear import correlate as correlate
from slidewin.ndimage._linear import correlate1d as correlate1d
from slidewin.ndimage._linear import gaussian_filter as gaussian_filter
from slidewin.ndimage._linear import gaussian_filter1d as gaussian_filter1d
from slidewin.ndimage._linear import uniform_filter as uniform_filter
from slidewin.ndimage._linear import uniform_filter1d as uniform_filter1d
from slidewin.ndimage._ranks import median_filter as median_filter
from slidewin.ndimage._ranks import percentile_filter as percentile_filter
from slidewin.ndimage._ranks import rank_filter as rank_filter

_OWN = [name for name, value in globals().items() if getattr(value, "__module__", "").startswith(__name__)]


def __getattr__(name: str) -> Any:
    """A star import asks for `__all__`, and so gets SciPy's functions too."""
    return sorted({*_OWN, *_scipy.public_names()}) if name == "__all__" else _scipy.attribute(name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_scipy.public_names()})
