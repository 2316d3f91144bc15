"""What every operation declares. Single calls and networks use the same operations.

The passes and the cutter learn all that they know of an operation from these declarations, and never ask for its type.
Each default is the cautious one, so a new operation is right with none of them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, product
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple, Protocol, Self, TypeVar

from slidewin._core import FLOATS, Axis, DType, Form, Layout, Shape, with_sizes
from slidewin._core.borders import Mode
from slidewin._ops.formulas import Formula

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    Tensors = Sequence[Tensor]
    Gradients = Sequence[Tensor | None]

Operand = TypeVar("Operand")
"""This is a tensor, or its form."""
Result = TypeVar("Result")
GradientKind = Literal["kernel", "linear", "composite"]
"""What an operation's `gradients` does with dy and the saved tensors.

    kernel      only hands them to `run`, as they are
    linear      the same, for a linear operation, which autograd can record for a higher derivative
    composite   anything else, such as applying PyTorch's operators to them
"""
OutputLayouts = Literal["as_planned", "same_lanes", "any_lanes", "any_dense"]
"""An operation writes its first result in these layouts about as fast as in the one that it asked for.

    as_planned  only those very strides
    same_lanes  any that is contiguous along the same axis
    any_lanes   any that is contiguous along some axis
    any_dense   any order of the axes that leaves no gaps
"""

OPERATIONS: dict[str, Callable[..., Operation]] = {}
FUNCTIONS: dict[str, Function] = {}
"""These two tables find an operation's class or a function by its name, since a graph can hold only constants."""


class Dependence(NamedTuple):
    """Along one dimension, this tells which inputs a range of an operation's outputs needs."""

    axis: Axis
    """The outputs need what these windows cover. For a pointwise operation that is their own range."""
    is_batch: bool = False
    """Whether the dimension only lists samples, which are all treated alike."""
    border: Mode | None = None
    """If the padding repeats elements, those are needed too."""
    parameters: int = 0
    """So many of the last inputs, such as a weight, do not have the dimension."""
    cuts_parameters: bool = False
    """Whether the outputs need only their own share of each parameter's first axis, and not all of it."""
    sums: int = 0
    """So many of the last results are sums over the dimension, of which a range gives one term."""


class Operation(ABC):
    """An operation is checked work that a device can lower. A subclass is a frozen dataclass, and so a cache key."""

    __slots__ = ()

    is_pointwise: ClassVar[bool] = False
    """Whether its result is just its step's formula."""
    sums_formula: ClassVar[bool] = False
    """Whether its step's formula gives the terms of a sum, and so has the shape of the operands."""
    is_copy: ClassVar[bool] = False
    multiplies_matrices: ClassVar[bool] = False
    """Whether it gives the product of its two inputs, whose last two axes are matrices."""

    def __init_subclass__(cls) -> None:
        OPERATIONS[cls.__name__] = cls

    @abstractmethod
    def inputs(self) -> tuple[Form, ...]:
        """Returns the dtypes and shapes that it reads. Their strides are free."""

    @abstractmethod
    def results(self) -> tuple[Form, ...]: ...

    @property
    def updated(self) -> tuple[int, ...]:
        """Returns the numbers of the inputs that its last results are copied into. A user's call does not get those."""
        return ()

    @property
    def has_cuda_kernels(self) -> bool:
        """Whether CUDA has kernels for it. If not, CUDA tensors take standard operators."""
        return True

    def standard(self, *inputs: Tensor) -> Tensors:
        """Returns the results in standard operators. Every operation that has kernels on CUDA is checked by this."""
        raise NotImplementedError

    @property
    def checks_values(self) -> bool:
        return type(self).check_values is not Operation.check_values

    def check_values(self, *inputs: NDArray[np.generic] | Tensor) -> None:  # noqa: B027
        """Raise ValueError for elements, such as indices, that would make a kernel fail."""

    @property
    def multiply_adds(self) -> int:
        """It is 0 where the bytes that are moved set the pace."""
        return 0

    # The box of input that a box of output needs

    def dependence(self, dim: int) -> Dependence | None:
        """Returns None if the operation cannot be cut along this dimension."""
        return None

    def resized(self, dim: int, axis: Axis) -> Self:
        """Returns the operation with a segment of its dependence's axis along this dimension."""
        raise NotImplementedError

    # What may fuse with it

    @property
    def contiguous_dim(self) -> int | None:
        """If its kernel needs the first input to be contiguous along a certain dimension, this is the one."""
        return None

    @property
    def output_layouts(self) -> OutputLayouts:
        return "same_lanes"

    def takes_epilogue(self, formula: Formula, dtypes: Sequence[DType]) -> bool:
        """Whether its kernels can apply a formula to the first result. It and its operands have `dtypes`."""
        return False

    def takes_input_scale(self, scale: Layout) -> bool:
        """Whether its kernels can multiply the first input by this array as they read it."""
        return False

    def with_padding(self, before: Shape, after: Shape, value: float) -> Self | None:
        """Returns the operation that gives the same from a first input without this constant padding, if any."""
        return None

    def with_channel_means(self) -> Self | None:
        """Returns the operation that also gives the mean of each channel of each sample of its result, if any does."""
        return None

    @property
    def averages_channels(self) -> bool:
        """Whether such means of its input are all that it gives."""
        return False

    @property
    def softmax_along(self) -> tuple[int, bool] | None:
        """If it is a softmax, this has its dimension, and whether it gives zeros where all is -inf."""
        return None


def are_floats(dtypes: Sequence[DType]) -> bool:
    return all([dtype in FLOATS for dtype in dtypes])


@dataclass(frozen=True, slots=True)
class OnShape(Operation):
    """It has one input and one result, both of this shape, dtype and order, unless a subclass says otherwise."""

    shape: Shape
    dtype: DType
    order: Shape

    def inputs(self) -> tuple[Form, ...]:
        return (Form(self.dtype, self.shape, self.order),)

    def results(self) -> tuple[Form, ...]:
        return (Form(self.dtype, self.shape, self.order),)

    def index_for_index(self, dim: int) -> Dependence:
        """Returns the dependence along a dimension on which each output needs only the input at its own index."""
        return Dependence(Axis(self.shape[dim], self.shape[dim]), is_batch=True)

    def resized(self, dim: int, axis: Axis) -> Self:
        return replace(self, shape=with_sizes(self.shape, (dim,), (axis.length,)))


@dataclass(frozen=True, slots=True)
class AlongRows(OnShape):
    """Each row of the result depends on that whole row of the input. Rows run along the innermost axis of `order`."""

    @property
    def contiguous_dim(self) -> int:
        return self.order[-1]

    def dependence(self, dim: int) -> Dependence | None:
        return None if dim == self.contiguous_dim else self.index_for_index(dim)

    def takes_epilogue(self, formula: Formula, dtypes: Sequence[DType]) -> bool:
        return are_floats(dtypes)


class ParameterGradients(Operation):
    """Gives those of the gradients of x, a weight and a bias that are wanted."""

    __slots__ = ()

    wants_x: bool
    wants_weight: bool
    wants_bias: bool

    output_layouts = "as_planned"

    def arrange(self, results: Sequence[Result]) -> tuple[Result | None, ...]:
        """Returns all three, with None for each that is not wanted."""
        given = iter(results)
        return tuple([next(given) if wanted else None for wanted in (self.wants_x, self.wants_weight, self.wants_bias)])


class Runner(Protocol):
    def __call__(self, op: Operation, /, *inputs: Tensor) -> Tensors:
        """Returns the results of `op`, from its kernels."""


class Differentiable(Operation):
    """Autograd may record such an operation. Only its first result has a gradient."""

    __slots__ = ()

    @abstractmethod
    def standard(self, *inputs: Tensor) -> Tensors:
        """Returns the results in standard operators, which PyTorch can differentiate to any order, batch and export.

        This is slower than the kernels. It leaves the batch size symbolic, if it is.
        """

    def for_training(self) -> Self:
        """Returns the same work, with any further results that the backward pass needs. They go before the updates."""
        return self

    def saved(self, inputs: Sequence[Operand], results: Sequence[Operand]) -> Sequence[Operand]:
        """Returns what the backward pass reads."""
        return inputs

    @property
    def gradient_kind(self) -> GradientKind:
        return "composite"

    def gradients(self, run: Runner, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        """Returns a gradient for each input, as quickly as possible."""
        return self.standard_gradients(needed, dy, *saved)

    def standard_gradients(self, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        """Returns what `gradients` does, for a backward pass that is itself differentiated or batched."""
        from slidewin._ops.standard import gradients_of

        return gradients_of(lambda *inputs: self.standard(*inputs)[0], saved, needed, dy)


class Linear(Differentiable):
    """Such an operation is linear in its first input, and any other holds indices. Its gradient is its adjoint."""

    __slots__ = ()

    gradient_kind: GradientKind = "linear"

    @abstractmethod
    def adjoint(self) -> Differentiable: ...

    def saved(self, inputs: Sequence[Operand], results: Sequence[Operand]) -> Sequence[Operand]:
        return inputs[1:]

    def gradients(self, run: Runner, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        return *run(self.adjoint(), dy, *saved), *[None] * len(saved)

    def standard_gradients(self, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        return *self.adjoint().standard(dy, *saved), *[None] * len(saved)


@dataclass(frozen=True, eq=False)
class Function:
    """A public function's calls become operations by `check(layouts of the operands, *other arguments)`."""

    check: Callable[..., Differentiable]
    operands: tuple[str, ...]
    """These are the names of the operands. The last may be left out."""
    symbolic: tuple[str, ...] = ()
    """These are the arguments that may follow the sizes in a graph. The graph is specialised for the others."""
    follows_autocast: bool = False
    constants: tuple[str, ...] = ()
    """These are the operands that can have no gradient."""
    on_cuda: bool = True
    """Whether it has kernels there. If not, CUDA tensors take standard operators."""

    @cached_property
    def has_weight(self) -> bool:
        """Whether its second operand is a weight. Calls with weights of one shape have one pattern."""
        return self.operands[1:2] == ("weight",)

    def __post_init__(self) -> None:
        FUNCTIONS[self.name] = self

    @property
    def name(self) -> str:
        return f"{self.check.__name__}({', '.join(self.operands)})"


def with_optional_operands(
    check: Callable[..., Differentiable], optional: tuple[str, ...], constants: tuple[str, ...] = (), *, on_cuda: bool
) -> dict[tuple[bool, ...], Function]:
    """Returns a function of x for each choice among the `optional` operands. `check` gets their layouts by name."""

    def function(names: tuple[str, ...]) -> Function:
        def by_name(layouts: Sequence[Layout], *arguments: object) -> Differentiable:
            return check(dict(zip(names, layouts, strict=True)), *arguments)

        by_name.__name__ = check.__name__
        return Function(by_name, names, constants=constants, on_cuda=on_cuda)

    choices = product((False, True), repeat=len(optional))
    return {given: function(("x", *compress(optional, given))) for given in choices}
