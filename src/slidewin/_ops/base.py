"""What every operation provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, product
from typing import TYPE_CHECKING, Literal, Protocol, Self, TypeVar

from slidewin._core.memory import Form, Layout

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    Tensors = Sequence[Tensor]
    Gradients = Sequence[Tensor | None]

Operand = TypeVar("Operand")
"""A tensor, or its form."""
Result = TypeVar("Result")
GradientKind = Literal["kernel", "linear", "composite"]
"""What an operation's `gradients` does with dy and the saved tensors.

    kernel      only hands them to `run`, as they are
    linear      the same, for a linear operation, which autograd can record for a higher derivative
    composite   anything else, such as applying PyTorch's operators to them
"""

OPERATIONS: dict[str, Callable[..., Operation]] = {}
FUNCTIONS: dict[str, Function] = {}
"""Both by name, for graphs, which hold only constants."""


class Operation(ABC):
    """Checked and normalised work that a back end can lower. A subclass is a frozen dataclass, and so a cache key."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        OPERATIONS[cls.__name__] = cls

    @abstractmethod
    def inputs(self) -> tuple[Form, ...]:
        """The dtypes and shapes that it reads. Their strides are free."""

    @abstractmethod
    def results(self) -> tuple[Form, ...]: ...

    @property
    def updated(self) -> tuple[int, ...]:
        """The numbers of the inputs into which its last results are copied. A user's call does not return those."""
        return ()

    @property
    def has_cuda_kernels(self) -> bool:
        """If not, CUDA tensors take standard operators."""
        return True

    def check_values(self, *inputs: NDArray[np.generic] | Tensor) -> None:  # noqa: B027
        """Raise ValueError for elements, such as indices, that would make a kernel fail."""


class ParameterGradients(Operation):
    """Gives those of the gradients of x, a weight and a bias that are wanted."""

    __slots__ = ()

    wants_x: bool
    wants_weight: bool
    wants_bias: bool

    def arrange(self, results: Sequence[Result]) -> tuple[Result | None, ...]:
        """All three, with None for each that is not wanted."""
        given = iter(results)
        return tuple([next(given) if wanted else None for wanted in (self.wants_x, self.wants_weight, self.wants_bias)])


class Runner(Protocol):
    def __call__(self, op: Operation, /, *inputs: Tensor) -> Tensors:
        """The results of `op`, from its kernels."""


class Differentiable(Operation):
    """An operation that autograd may record. Only its first result has a gradient."""

    __slots__ = ()

    @abstractmethod
    def standard(self, *inputs: Tensor) -> Tensors:
        """The results in standard operators, which PyTorch can differentiate to any order, batch and export.

        This is slower than the kernels. It leaves the batch size symbolic, if it is.
        """

    def for_training(self) -> Self:
        """The same work, with any further results that the backward pass needs. They go before the updates."""
        return self

    def saved(self, inputs: Sequence[Operand], results: Sequence[Operand]) -> Sequence[Operand]:
        """What the backward pass reads."""
        return inputs

    @property
    def gradient_kind(self) -> GradientKind:
        return "composite"

    def gradients(self, run: Runner, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        """One for each input, as quickly as possible."""
        return self.standard_gradients(needed, dy, *saved)

    def standard_gradients(self, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        """`gradients`, for a backward pass that is itself differentiated or batched."""
        from slidewin._ops.standard import gradients_of

        return gradients_of(lambda *inputs: self.standard(*inputs)[0], saved, needed, dy)


class Linear(Differentiable):
    """Linear in its first input. Any other holds indices. Its gradient is its adjoint, so kernels serve every order."""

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
    """How calls of a public function become operations: `check(layouts of the operands, *other arguments)`."""

    check: Callable[..., Differentiable]
    operands: tuple[str, ...]
    """Their names. The last may be left out."""
    symbolic: tuple[str, ...] = ()
    """The arguments that may follow the sizes in a graph. The graph is specialised for the others."""
    follows_autocast: bool = False
    constants: tuple[str, ...] = ()
    """The operands that can have no gradient."""
    on_cuda: bool = True
    """Whether it has kernels there. If not, CUDA tensors take standard operators."""

    def __post_init__(self) -> None:
        FUNCTIONS[self.name] = self

    @property
    def name(self) -> str:
        return f"{self.check.__name__}({', '.join(self.operands)})"


def with_optional_operands(
    check: Callable[..., Differentiable], optional: tuple[str, ...], constants: tuple[str, ...] = (), *, on_cuda: bool
) -> dict[tuple[bool, ...], Function]:
    """A function of x for each choice among the `optional` operands. `check` gets their layouts by name."""

    def function(names: tuple[str, ...]) -> Function:
        def by_name(layouts: Sequence[Layout], *arguments: object) -> Differentiable:
            return check(dict(zip(names, layouts, strict=True)), *arguments)

        by_name.__name__ = check.__name__
        return Function(by_name, names, constants=constants, on_cuda=on_cuda)

    choices = product((False, True), repeat=len(optional))
    return {given: function(("x", *compress(optional, given))) for given in choices}
