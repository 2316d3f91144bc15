"""What every operation provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self, TypeVar

from slidewin._core.memory import Form

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    Tensors = Sequence[Tensor]
    Gradients = Sequence[Tensor | None]

Operand = TypeVar("Operand")
"""A tensor, or its form."""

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

    def check_values(self, *inputs: NDArray[np.generic] | Tensor) -> None:  # noqa: B027
        """Raise ValueError for elements, such as indices, that would make a kernel fail."""


class Runner(Protocol):
    def __call__(self, op: Operation, /, *inputs: Tensor) -> Tensors:
        """The results of `op`, from its kernels."""


class Differentiable(Operation):
    """An operation that users call. Only its first result has a gradient."""

    __slots__ = ()

    @abstractmethod
    def standard(self, *inputs: Tensor) -> Tensors:
        """The results in standard operators, which PyTorch can differentiate to any order, batch and export.

        This is slower than the kernels. It leaves the batch size symbolic, if it is.
        """

    def for_training(self) -> Self:
        """The same work, with any further results that the backward pass needs."""
        return self

    def saved(self, inputs: Sequence[Operand], results: Sequence[Operand]) -> Sequence[Operand]:
        """What the backward pass reads."""
        return inputs

    @property
    def has_gradient_kernel(self) -> bool:
        """Whether `gradients` only hands dy and the saved tensors to `run`, as they are."""
        return False

    def gradients(self, run: Runner, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        """One for each input, as quickly as possible."""
        return self.standard_gradients(needed, dy, *saved)

    def standard_gradients(self, needed: Sequence[bool], dy: Tensor, *saved: Tensor) -> Gradients:
        """`gradients`, for a backward pass that is itself differentiated or batched."""
        from slidewin._ops.standard import gradients_of

        return gradients_of(lambda *inputs: self.standard(*inputs)[0], saved, needed, dy)


@dataclass(frozen=True, eq=False)
class Function:
    """How calls of a public function become operations: `check(layouts of the operands, *other arguments)`."""

    check: Callable[..., Differentiable]
    operands: tuple[str, ...]
    """Their names. The last may be left out."""
    symbolic: tuple[str, ...] = ()
    """The arguments that may follow the sizes in a graph. The graph is specialised for the others."""
    follows_autocast: bool = False

    def __post_init__(self) -> None:
        FUNCTIONS[self.name] = self

    @property
    def name(self) -> str:
        return self.check.__name__
