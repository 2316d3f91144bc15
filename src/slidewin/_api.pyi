"""A public function's result is of its input's kind, and any other input gives a NumPy array."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar, Unpack, overload

from dask.array import Array as DaskArray
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor
from torch import dtype as TorchDType

from slidewin._core.borders import Mode
from slidewin._ops.activations import ActivationName

Sizes: TypeAlias = int | Sequence[int]
OutputSizes: TypeAlias = int | Sequence[int | None] | None
PaddingName: TypeAlias = Literal["valid", "same", "same_lower", "causal"]
Padding: TypeAlias = int | PaddingName | Sequence[int | PaddingName | Sequence[int]]

_NumPy: TypeAlias = NDArray[Any]
_Array = TypeVar("_Array", _NumPy, Tensor, DaskArray)

class _Axes(TypedDict, total=False):
    axes: Sizes | None
    channel_axis: int | None

class _Border(TypedDict, total=False):
    pad_mode: Mode | None
    pad_value: float

class _Fixed(_Axes, _Border, total=False):
    ceil_mode: bool

class _Window(_Fixed, total=False):
    skipna: bool
    min_count: int

class _Typed(_Axes, total=False):
    dtype: DTypeLike | TorchDType | None

class _Sum(_Window, _Typed, total=False): ...

class _Average(_Sum, total=False):
    count_include_pad: bool
    divisor_override: int | None

class _Lp(_Fixed, total=False):
    p: float

class _Channels(TypedDict, total=False):
    channel_axis: int | None

class _Activated(_Channels, total=False):
    activation: ActivationName | None

class _Depthwise(_Activated, _Border, total=False): ...

# fmt: off
@overload
def max_pool(
    x: _Array, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, return_indices: Literal[False] = False, out: _Array | None = None, **options: Unpack[_Window],
) -> _Array: ...
@overload
def max_pool(
    x: _Array, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, return_indices: Literal[True], out: _Array | None = None, **options: Unpack[_Window],
) -> tuple[_Array, _Array]: ...
@overload
def max_pool(
    x: _Array, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, return_indices: bool, out: _Array | None = None, **options: Unpack[_Window],
) -> _Array | tuple[_Array, _Array]: ...
@overload
def max_pool(
    x: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, return_indices: Literal[False] = False, out: _NumPy | None = None, **options: Unpack[_Window],
) -> _NumPy: ...
@overload
def max_pool(
    x: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, return_indices: Literal[True], out: _NumPy | None = None, **options: Unpack[_Window],
) -> tuple[_NumPy, _NumPy]: ...
@overload
def max_pool(
    x: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, return_indices: bool, out: _NumPy | None = None, **options: Unpack[_Window],
) -> _NumPy | tuple[_NumPy, _NumPy]: ...

@overload
def min_pool(
    x: _Array, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, return_indices: Literal[False] = False, out: _Array | None = None, **options: Unpack[_Window],
) -> _Array: ...
@overload
def min_pool(
    x: _Array, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, return_indices: Literal[True], out: _Array | None = None, **options: Unpack[_Window],
) -> tuple[_Array, _Array]: ...
@overload
def min_pool(
    x: _Array, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, return_indices: bool, out: _Array | None = None, **options: Unpack[_Window],
) -> _Array | tuple[_Array, _Array]: ...
@overload
def min_pool(
    x: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, return_indices: Literal[False] = False, out: _NumPy | None = None, **options: Unpack[_Window],
) -> _NumPy: ...
@overload
def min_pool(
    x: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, return_indices: Literal[True], out: _NumPy | None = None, **options: Unpack[_Window],
) -> tuple[_NumPy, _NumPy]: ...
@overload
def min_pool(
    x: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, return_indices: bool, out: _NumPy | None = None, **options: Unpack[_Window],
) -> _NumPy | tuple[_NumPy, _NumPy]: ...

@overload
def avg_pool(
    x: _Array, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, out: _Array | None = None, **options: Unpack[_Average],
) -> _Array: ...
@overload
def avg_pool(
    x: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, out: _NumPy | None = None, **options: Unpack[_Average],
) -> _NumPy: ...

@overload
def sum_pool(
    x: _Array, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, out: _Array | None = None, **options: Unpack[_Sum],
) -> _Array: ...
@overload
def sum_pool(
    x: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, out: _NumPy | None = None, **options: Unpack[_Sum],
) -> _NumPy: ...

@overload
def lp_pool(
    x: _Array, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, out: _Array | None = None, **options: Unpack[_Lp],
) -> _Array: ...
@overload
def lp_pool(
    x: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, out: _NumPy | None = None, **options: Unpack[_Lp],
) -> _NumPy: ...

@overload
def median_pool(
    x: _Array, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, out: _Array | None = None, **options: Unpack[_Sum],
) -> _Array: ...
@overload
def median_pool(
    x: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, out: _NumPy | None = None, **options: Unpack[_Sum],
) -> _NumPy: ...

@overload
def quantile_pool(
    x: _Array, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, q: float, out: _Array | None = None, **options: Unpack[_Sum],
) -> _Array: ...
@overload
def quantile_pool(
    x: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, q: float, out: _NumPy | None = None, **options: Unpack[_Sum],
) -> _NumPy: ...

@overload
def var_pool(
    x: _Array, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, ddof: float = 0, out: _Array | None = None, **options: Unpack[_Sum],
) -> _Array: ...
@overload
def var_pool(
    x: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, ddof: float = 0, out: _NumPy | None = None, **options: Unpack[_Sum],
) -> _NumPy: ...

@overload
def std_pool(
    x: _Array, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, ddof: float = 0, out: _Array | None = None, **options: Unpack[_Sum],
) -> _Array: ...
@overload
def std_pool(
    x: ArrayLike, kernel_size: Sizes, stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    *, ddof: float = 0, out: _NumPy | None = None, **options: Unpack[_Sum],
) -> _NumPy: ...

@overload
def adaptive_max_pool(
    x: _Array, output_size: OutputSizes,
    *, return_indices: Literal[False] = False, out: _Array | None = None, **options: Unpack[_Axes],
) -> _Array: ...
@overload
def adaptive_max_pool(
    x: _Array, output_size: OutputSizes,
    *, return_indices: Literal[True], out: _Array | None = None, **options: Unpack[_Axes],
) -> tuple[_Array, _Array]: ...
@overload
def adaptive_max_pool(
    x: _Array, output_size: OutputSizes,
    *, return_indices: bool, out: _Array | None = None, **options: Unpack[_Axes],
) -> _Array | tuple[_Array, _Array]: ...
@overload
def adaptive_max_pool(
    x: ArrayLike, output_size: OutputSizes,
    *, return_indices: Literal[False] = False, out: _NumPy | None = None, **options: Unpack[_Axes],
) -> _NumPy: ...
@overload
def adaptive_max_pool(
    x: ArrayLike, output_size: OutputSizes,
    *, return_indices: Literal[True], out: _NumPy | None = None, **options: Unpack[_Axes],
) -> tuple[_NumPy, _NumPy]: ...
@overload
def adaptive_max_pool(
    x: ArrayLike, output_size: OutputSizes,
    *, return_indices: bool, out: _NumPy | None = None, **options: Unpack[_Axes],
) -> _NumPy | tuple[_NumPy, _NumPy]: ...

@overload
def adaptive_avg_pool(
    x: _Array, output_size: OutputSizes,
    *, out: _Array | None = None, **options: Unpack[_Typed],
) -> _Array: ...
@overload
def adaptive_avg_pool(
    x: ArrayLike, output_size: OutputSizes,
    *, out: _NumPy | None = None, **options: Unpack[_Typed],
) -> _NumPy: ...

@overload
def max_unpool(
    x: _Array, indices: _Array | ArrayLike, output_size: Sizes,
    *, out: _Array | None = None, **options: Unpack[_Axes],
) -> _Array: ...
@overload
def max_unpool(
    x: ArrayLike, indices: ArrayLike, output_size: Sizes,
    *, out: _NumPy | None = None, **options: Unpack[_Axes],
) -> _NumPy: ...

@overload
def depthwise_conv(
    x: _Array, weight: _Array | ArrayLike, bias: _Array | ArrayLike | None = None,
    stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1,
    *, out: _Array | None = None, **options: Unpack[_Depthwise],
) -> _Array: ...
@overload
def depthwise_conv(
    x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None,
    stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1,
    *, out: _NumPy | None = None, **options: Unpack[_Depthwise],
) -> _NumPy: ...

@overload
def conv(
    x: _Array, weight: _Array | ArrayLike, bias: _Array | ArrayLike | None = None,
    stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1, groups: int = 1,
    *, out: _Array | None = None, **options: Unpack[_Activated],
) -> _Array: ...
@overload
def conv(
    x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None,
    stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1, groups: int = 1,
    *, out: _NumPy | None = None, **options: Unpack[_Activated],
) -> _NumPy: ...

@overload
def conv_transpose(
    x: _Array, weight: _Array | ArrayLike, bias: _Array | ArrayLike | None = None,
    stride: Sizes = 1, padding: Padding = 0, output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
    *, out: _Array | None = None, **options: Unpack[_Activated],
) -> _Array: ...
@overload
def conv_transpose(
    x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None,
    stride: Sizes = 1, padding: Padding = 0, output_padding: Sizes = 0, groups: int = 1, dilation: Sizes = 1,
    *, out: _NumPy | None = None, **options: Unpack[_Activated],
) -> _NumPy: ...

@overload
def batch_norm(
    x: _Array, running_mean: _Array | ArrayLike | None = None, running_var: _Array | ArrayLike | None = None,
    weight: _Array | ArrayLike | None = None, bias: _Array | ArrayLike | None = None,
    training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
    *, out: _Array | None = None, **options: Unpack[_Activated],
) -> _Array: ...
@overload
def batch_norm(
    x: ArrayLike, running_mean: ArrayLike | None = None, running_var: ArrayLike | None = None,
    weight: ArrayLike | None = None, bias: ArrayLike | None = None,
    training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
    *, out: _NumPy | None = None, **options: Unpack[_Activated],
) -> _NumPy: ...

@overload
def group_norm(
    x: _Array, num_groups: int, weight: _Array | ArrayLike | None = None, bias: _Array | ArrayLike | None = None,
    eps: float = 1e-5,
    *, out: _Array | None = None, **options: Unpack[_Activated],
) -> _Array: ...
@overload
def group_norm(
    x: ArrayLike, num_groups: int, weight: ArrayLike | None = None, bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *, out: _NumPy | None = None, **options: Unpack[_Activated],
) -> _NumPy: ...

@overload
def channel_shuffle(
    x: _Array, groups: int,
    *, out: _Array | None = None, **options: Unpack[_Channels],
) -> _Array: ...
@overload
def channel_shuffle(
    x: ArrayLike, groups: int,
    *, out: _NumPy | None = None, **options: Unpack[_Channels],
) -> _NumPy: ...

@overload
def pixel_shuffle(
    x: _Array, factor: int,
    *, out: _Array | None = None, **options: Unpack[_Channels],
) -> _Array: ...
@overload
def pixel_shuffle(
    x: ArrayLike, factor: int,
    *, out: _NumPy | None = None, **options: Unpack[_Channels],
) -> _NumPy: ...

@overload
def pixel_unshuffle(
    x: _Array, factor: int,
    *, out: _Array | None = None, **options: Unpack[_Channels],
) -> _Array: ...
@overload
def pixel_unshuffle(
    x: ArrayLike, factor: int,
    *, out: _NumPy | None = None, **options: Unpack[_Channels],
) -> _NumPy: ...
