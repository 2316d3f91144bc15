"""A symbol stands in for a value that follows from the sizes, and records the arithmetic that is done with it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from slidewin._core.recording import bounds
from slidewin._core.recording.bounds import UNKNOWN, Bounds

Function = Callable[..., Any]
"""A recorded function may take and give values of any type."""


class Line(NamedTuple):
    """A line of a recording is an expression: its `form`, with the names of these operands filled in."""

    name: str | None
    """This variable holds the value. A guard has none, and ends the path unless its expression is true."""
    form: str
    operands: tuple[str, ...]
    is_pin: bool = False
    """Whether the guard fixes the value of its first operand."""


class Recording:
    """A recording holds what one run of a planner did with its symbols."""

    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.constants: dict[str, object] = {}
        self.is_over = False
        self.calls: dict[Hashable, Any] = {}
        """Each call of a `separate` function has its result here, for an equal call to share."""
        self._symbols: dict[tuple[str, ...], Symbol] = {}
        self._guarded: set[str] = set()

    def name_of(self, value: object) -> str:
        """Returns the text that stands for a value in an expression."""
        if type(value) is Symbol:
            if not value.is_pinned:
                return value.name
            value = value.value
        if type(value) in (int, bool, type(None)) or (type(value) is float and math.isfinite(value)):
            return f"({value})" if str(value).startswith("-") else str(value)
        name = f"k{id(value)}"
        self.constants[name] = value
        return name

    def symbol_for(self, form: str, function: Function, operands: tuple[object, ...], values: list[object]) -> Any:
        """Returns the symbol of an expression. One that comes twice is computed once."""
        self._check_not_over()
        names = tuple(map(self.name_of, operands))
        key = form, *names
        if (symbol := self._symbols.get(key)) is None:
            value = function(*values)
            symbol = self._symbols[key] = Symbol(self, f"v{len(self.lines)}", value)
            self.lines.append(Line(symbol.name, form, names))
            if type(value) is int and (rule := bounds.RULES.get(function)):
                symbol.bounds = rule(*map(bounds_of, operands))
                symbol.is_pinned = symbol.bounds.low == symbol.bounds.high
        return symbol.value if symbol.is_pinned else symbol

    def guard(self, symbol: Symbol, form: str, *others: object, is_pin: bool = False) -> None:
        self._check_not_over()
        if is_pin or symbol.name not in self._guarded:
            self._guarded.add(symbol.name)
            self.lines.append(Line(None, form, (symbol.name, *map(self.name_of, others)), is_pin))

    def end(self) -> None:
        self.is_over = True
        self._symbols.clear()
        self.calls.clear()

    def _check_not_over(self) -> None:
        if self.is_over:
            raise RuntimeError("a symbol has outlived its recording")


def recorded(form: str, function: Function, *operands: object) -> Any:
    """Returns `function(*operands)`, as a symbol if any operand is one. `form` says the same in Python's syntax."""
    recording, values = None, []
    for operand in operands:
        if type(operand) is Symbol:
            if not operand.is_pinned:
                recording = operand.recording
            values.append(operand.value)
        else:
            values.append(operand)
    return function(*values) if recording is None else recording.symbol_for(form, function, operands, values)


def bounds_of(value: object) -> Bounds:
    if type(value) is Symbol:
        return bounds_of(value.value) if value.is_pinned else value.bounds
    return Bounds(value, value) if type(value) is int else UNKNOWN


def _comparison(form: str, function: Function) -> Function:
    def compare(a: Symbol, b: object) -> Any:
        if a is b and type(a.value) is int:
            return function(0, 0)
        outcome = bounds.decide(function, bounds_of(a), bounds_of(b))
        return recorded(form, function, a, b) if outcome is None else outcome

    return compare


_are_equal = _comparison("{} == {}", operator.eq)


def _operator(form: str, function: Function) -> Function:
    return lambda *operands: recorded(form, function, *operands)


def _reflected(form: str, function: Function) -> Function:
    return lambda right, left: recorded(form, function, left, right)


def _on_the_value(function: Function) -> Function:
    return lambda symbol, *others: function(symbol.pin(), *others)


class Symbol:
    """A symbol has the `value` of the run that is recorded, and behaves like it.

    Whatever would let that value escape, into a branch or into a plain number, first records a guard.
    """

    __slots__ = ("_equals", "_linear", "bounds", "is_pinned", "name", "recording", "value")
    __array_ufunc__ = None  # NumPy then leaves arithmetic with an array to the symbol

    def __init__(self, recording: Recording, name: str, value: Any) -> None:
        self.recording, self.name, self.value = recording, name, value
        self.is_pinned = False
        """Whether a guard has fixed the value, so that the symbol is as good as a constant."""
        self.bounds = UNKNOWN
        self._linear: tuple[Symbol, int, int] | None = None
        """If it is `other * scale + shift`, these are the three."""
        self._equals: Symbol | None = None
        """If it compares a symbol with a constant for equality, this is that symbol."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` takes a symbol for its value."""
        return type(self.value)

    def pin(self) -> Any:
        """Returns the value, once a guard has fixed it."""
        if not self.is_pinned:
            hash(self.value)  # paths are filed under the values that fail such a guard
            self.recording.guard(self, "{} == {}", self.value, is_pin=True)
            self.is_pinned = True
        return self.value

    def __bool__(self) -> bool:
        is_true = bool(self.value)
        if not (self.is_pinned or self.bounds.low > 0):
            self.recording.guard(self, "{}" if is_true else "not {}")
            self.is_pinned = type(self.value) is bool
            if is_true and self._equals is not None:
                self._equals.is_pinned = True
        return is_true

    def __eq__(self, other: object) -> Any:
        equals = _are_equal(self, other)
        if type(equals) is Symbol and type(other) is type(self.value) is int:
            equals._equals = self
        return equals

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(getattr(self.value, name)):
            return getattr(self.pin(), name)
        attribute = recorded(f"{{}}.{name}", operator.attrgetter(name), self)
        return attribute.pin() if type(attribute) is Symbol else attribute

    # Arithmetic with constants is folded. So a layer that keeps its input's size, as in (n + 2 - 3) // 1 + 1, gives
    # the very symbol that it got, and the next layer's arithmetic is not recorded again.

    def _as_linear(self) -> tuple[Symbol, int, int]:
        return self._linear or (self, 1, 0)

    def _scaled(self, factor: int, term: int) -> Any:
        """Returns `self * factor + term`."""
        base, scale, shift = self._as_linear()
        return base._times_plus(scale * factor, shift * factor + term)

    def _times_plus(self, scale: int, shift: int) -> Any:
        if scale == 0:
            return shift
        if (scale, shift) == (1, 0):
            return self
        form = "{}" + (f" * {scale}" if scale != 1 else "") + (f" + {shift}" if shift else "")
        result = recorded(form, lambda value: value * scale + shift, self)
        if type(result) is Symbol:
            result._linear, result.bounds = (self, scale, shift), bounds.scaled(self.bounds, scale, shift)
        return result

    def _folds(self, other: object) -> bool:
        return type(other) is type(self.value) is int and not self.is_pinned

    def __add__(self, other: Any) -> Any:
        return self._scaled(1, other) if self._folds(other) else recorded("{} + {}", operator.add, self, other)

    def __radd__(self, other: Any) -> Any:
        return self._scaled(1, other) if self._folds(other) else recorded("{} + {}", operator.add, other, self)

    def __sub__(self, other: Any) -> Any:
        if self._folds(other):
            return self._scaled(1, -other)
        if type(other) is Symbol and type(self.value) is int:
            (base, scale, shift), (other_base, other_scale, other_shift) = self._as_linear(), other._as_linear()
            if base is other_base:
                return base._times_plus(scale - other_scale, shift - other_shift)
        return recorded("{} - {}", operator.sub, self, other)

    def __mul__(self, other: Any) -> Any:
        return self._scaled(other, 0) if self._folds(other) else recorded("{} * {}", operator.mul, self, other)

    def __rmul__(self, other: Any) -> Any:
        return self._scaled(other, 0) if self._folds(other) else recorded("{} * {}", operator.mul, other, self)

    def __neg__(self) -> Any:
        return self._scaled(-1, 0) if self._folds(-1) else recorded("-{}", operator.neg, self)

    def __floordiv__(self, other: Any) -> Any:
        base, scale, shift = self._as_linear()
        if self._folds(other) and scale % other == 0:
            return base._times_plus(scale // other, shift // other)
        if base is other and (scale, shift) == (1, -1) and base.bounds.low > 0:  # one tile covers a whole axis
            return 0
        return recorded("{} // {}", operator.floordiv, self, other)

    def __mod__(self, other: Any) -> Any:
        _, scale, shift = self._as_linear()
        if self._folds(other) and scale % other == 0:
            return shift % other
        return recorded("{} % {}", operator.mod, self, other)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __abs__(self) -> Any:
        return self if self.bounds.low >= 0 else recorded("abs({})", abs, self)

    def __round__(self, digits: int | None = None) -> Any:
        return recorded("round({}, {})", round, self, digits)

    def __and__(self, other: Any) -> Any:
        if type(other) is type(self.value) is bool:
            return other and self
        return recorded("{} & {}", operator.and_, self, other)

    def __or__(self, other: Any) -> Any:
        if type(other) is type(self.value) is bool:
            return other or self
        return recorded("{} | {}", operator.or_, self, other)

    __rand__, __ror__ = __and__, __or__
    __rsub__ = _reflected("{} - {}", operator.sub)
    __rfloordiv__ = _reflected("{} // {}", operator.floordiv)
    __rmod__ = _reflected("{} % {}", operator.mod)
    __truediv__ = _operator("{} / {}", operator.truediv)
    __rtruediv__ = _reflected("{} / {}", operator.truediv)
    __ne__ = _comparison("{} != {}", operator.ne)
    __lt__ = _comparison("{} < {}", operator.lt)
    __le__ = _comparison("{} <= {}", operator.le)
    __gt__ = _comparison("{} > {}", operator.gt)
    __ge__ = _comparison("{} >= {}", operator.ge)
    __pos__ = _operator("+{}", operator.pos)
    __trunc__ = _operator("{}.__trunc__()", math.trunc)
    __floor__ = _operator("{}.__floor__()", math.floor)
    __ceil__ = _operator("{}.__ceil__()", math.ceil)

    __index__ = _on_the_value(operator.index)
    __int__ = _on_the_value(int)
    __pow__ = _on_the_value(pow)  # the type of a power depends on the values
    __float__ = _on_the_value(float)
    __hash__ = _on_the_value(hash)
    __repr__ = _on_the_value(repr)
    __format__ = _on_the_value(format)
