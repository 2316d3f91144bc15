"""The verbs of a kernel: arithmetic, shuffles, loads and stores of whole vectors, and control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar, overload

from slidewin._cpu.jit.ir import CONSTANT_LOAD, LIKELY_BRANCH, STREAMING_STORE, FunctionText
from slidewin._cpu.jit.values import (
    BITS,
    SIGNED,
    Operand,
    Pointer,
    Scalar,
    Value,
    ir_literal,
    ir_suffix,
    ir_type,
    is_float,
    is_signed,
)
from slidewin._runtime.machine import Target


class Variable:
    """A variable's `value` may be assigned in a loop or under a condition. LLVM keeps it in a register."""

    def __init__(self, k: Builder, initial: Value) -> None:
        self.k, self.dtype, self.lanes = k, initial.dtype, initial.lanes
        self._slot = k.reserve(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self.k.compute(f"load {ir_type(self.dtype, self.lanes)}, ptr {self._slot}", self.dtype, self.lanes)

    @value.setter
    def value(self, value: Operand) -> None:
        self.k.emit(f"store {self.k.value(value, self.dtype, self.lanes)}, ptr {self._slot}")


Item = tuple[Value, ...]
"""An item's vectors travel together through a reduction, as values do with the taps that they came from."""
Branch = AbstractContextManager[None]
Level = tuple[Operand, Sequence[Operand]]
"""A level is one loop of a nest: its count, and the stride of each cursor."""
Cursor = TypeVar("Cursor", Value, Pointer)
OtherCursor = TypeVar("OtherCursor", Value, Pointer)
Term = TypeVar("Term")


class Fold:
    """A fold keeps several running reductions side by side in registers."""

    def __init__(self, k: Builder, combine: Callable[[Item, Item], Item], items: Sequence[Item]) -> None:
        self._combine = combine
        self._registers = [[k.variable(value) for value in item] for item in items]

    @property
    def items(self) -> list[Item]:
        return [tuple(register.value for register in registers) for registers in self._registers]

    def restart(self, items: Sequence[Item]) -> None:
        for registers, item in zip(self._registers, items, strict=True):
            for register, value in zip(registers, item, strict=True):
                register.value = value

    def add(self, items: Sequence[Item]) -> None:
        self.restart([self._combine(total, item) for total, item in zip(self.items, items, strict=True)])


class Builder(FunctionText):
    """A kernel emits its code through this object, which it calls `k`."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.frame = Pointer(self.parameter(), "int64")

    def parameter(self) -> Value:
        """Adds a word to the function's parameters, and returns it. The first is the address of the frame."""
        return Value(self, self.add_parameter(), "int64")

    def symbol(self, name: str) -> Value:
        """Returns an address that is given when the code is linked."""
        self._declarations[name] = f"@{name} = external global i8"
        return self.compute(f"ptrtoint ptr @{name} to i64", "int64")

    def compute(self, instruction: str, dtype: Scalar, lanes: int = 1) -> Value:
        """Emits an instruction of LLVM's, and returns its result."""
        return Value(self, self.assign(instruction), dtype, lanes)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """Applies one of LLVM's intrinsics whose operands and result have one type, such as "sqrt"."""
        values = self.unify(*operands)
        like = values[0]
        call = self.call(like.type, f"{name}.{ir_suffix(like.dtype, like.lanes)}", *values)
        return self.compute(call, like.dtype, like.lanes)

    # Values

    def value(self, operand: Operand, dtype: Scalar = "int64", lanes: int = 1) -> Value:
        """Returns `operand` as `dtype`. A scalar is repeated in so many lanes, and a vector keeps its own."""
        if not isinstance(operand, Value):
            return self.constants([operand] * lanes, dtype)
        operand = operand.to(dtype)
        if operand.lanes == lanes or operand.lanes > 1:
            return operand
        first = self.compute(f"insertelement {ir_type(dtype, lanes)} poison, {operand}, i32 0", dtype, lanes)
        return self.shuffle([first], [0] * lanes)

    def constants(self, numbers: Sequence[float], dtype: Scalar) -> Value:
        if len(numbers) == 1:
            return Value(self, ir_literal(numbers[0], dtype), dtype)
        items = {number: f"{ir_type(dtype)} {ir_literal(number, dtype)}" for number in set(numbers)}
        return Value(self, f"<{', '.join(items[number] for number in numbers)}>", dtype, len(numbers))

    def unify(self, *operands: Operand) -> list[Value]:
        """Returns the operands in the type of the first one that has the most lanes."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        like = max(values, key=lambda value: value.lanes) if values else self.value(0)
        return [self.value(operand, like.dtype, like.lanes) for operand in operands]

    def variable(self, initial: Operand, dtype: Scalar | None = None, lanes: int = 1) -> Variable:
        return Variable(self, self.unify(initial)[0] if dtype is None else self.value(initial, dtype, lanes))

    # Steering the optimiser

    def opaque(self, value: Value) -> Value:
        """Returns the same integer, whose origin the optimiser cannot see."""
        return self.compute(f'call i64 asm "", "=r,0"({value}) nounwind memory(none)', "int64")

    def in_own_register(self, vector: Value) -> Value:
        """Returns the same vector, which the optimiser cannot merge with an equal one or compute again."""
        if self.target.vector_constraint is None:
            return vector
        asm = f'asm sideeffect "", "={self.target.vector_constraint},0"({vector}) nounwind'
        return self.compute(f"call {vector.type} {asm}", vector.dtype, vector.lanes)

    def keep_order(self) -> None:
        """Stops the scheduler from gathering a block's loads ahead of their uses, which spills registers."""
        self.emit('call void asm sideeffect "", "~{memory}"() nounwind')

    def ladder(self, pointer: Pointer, pitch: Operand, rungs: Sequence[int]) -> Iterator[Pointer]:
        """Yields `pointer + rung * pitch` for ascending rungs. Four at a time share a base register.

        Left to itself, the optimiser would keep every rung's address, and spill them.
        """
        if not isinstance(pitch, Value):
            yield from (pointer + rung * pitch for rung in rungs)
            return
        pitch, base = pitch.held(), 0
        offsets: list[Operand] = [0, pitch, pitch * 2, self.opaque(pitch * 3)]
        for rung in rungs:
            if rung - base >= len(offsets):
                pointer, base = Pointer(self.opaque((pointer + pitch * (rung - base)).address), pointer.dtype), rung
            yield pointer + offsets[rung - base]

    # Arithmetic

    def select(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        a, b = self.unify(if_true, if_false)
        a, b = (self.value(side, a.dtype, condition.lanes) for side in (a, b))
        return self.compute(f"select {condition}, {a}, {b}", a.dtype, a.lanes)

    def maximum(self, a: Operand, b: Operand, keep_nan: bool = False) -> Value:
        """Returns the larger. A NaN in `b` always comes through, but one in `a` for certain only with `keep_nan`."""
        return self._extreme("max", a, b, keep_nan)

    def minimum(self, a: Operand, b: Operand, keep_nan: bool = False) -> Value:
        return self._extreme("min", a, b, keep_nan)

    def _extreme(self, which: str, a: Operand, b: Operand, keep_nan: bool) -> Value:
        a, b = self.unify(a, b)
        if not is_float(a.dtype):
            return self.intrinsic(("s" if is_signed(a.dtype) else "u") + which, a, b)
        if self.target.max_keeps_nan:
            return self.intrinsic(which + "imum", a, b)
        a, b = a.held(), b.held()
        plain = self.select(a > b if which == "max" else a < b, a, b)
        return self.select(a.is_nan(), a, plain) if keep_nan else plain

    def clamp(self, value: Operand, low: Operand, high: Operand) -> Value:
        return self.minimum(high, self.maximum(low, value))

    def multiply_add(self, a: Operand, b: Operand, c: Operand) -> Value:
        """Returns a * b + c, which is rounded only once if the target `has_fma`."""
        return self.intrinsic("fmuladd", a, b, c)

    def add_where(self, condition: Value, total: Value, term: Value) -> Value:
        if self.target.has_masks:
            return self.select(condition, total + term, total)
        return total + self.select(condition, term, 0)

    # Lanes

    def iota(self, lanes: int, dtype: Scalar = "int32") -> Value:
        return self.constants(range(lanes), dtype)

    def first_lanes(self, count: Operand, lanes: int, dtype: Scalar = "int32") -> Value:
        """Returns a mask of the first `count` lanes, from 0 to `lanes`, for use on vectors of `dtype`."""
        index = SIGNED[min(BITS[dtype], 32 if self.target.has_masks else 64)]
        return self.iota(lanes, index) < self.value(count, index, lanes)

    def shuffle(self, vectors: Sequence[Value], indices: Sequence[int]) -> Value:
        """Returns the lanes that have these indices when the vectors are laid end to end."""
        lanes, dtype = vectors[0].lanes, vectors[0].dtype
        used = sorted({index // lanes for index in indices})
        indices = [used.index(index // lanes) * lanes + index % lanes for index in indices]
        parts = [vectors[number] for number in used]
        while len(parts) > 2:
            parts = [self._pick(parts[i : i + 2], range(2 * parts[0].lanes)) for i in range(0, len(parts), 2)]
        if len(indices) == 1:
            return parts[0].lane(indices[0])
        return self._pick(parts, indices).to(dtype)

    def _pick(self, parts: Sequence[Value], indices: Sequence[int]) -> Value:
        second = parts[1] if len(parts) > 1 else f"{parts[0].type} poison"
        picks = self.constants(indices, "int32")
        return self.compute(f"shufflevector {parts[0]}, {second}, {picks}", parts[0].dtype, len(indices))

    def any(self, mask: Value) -> Value:
        """Returns the bitwise or of all lanes, which for a mask is whether any is set."""
        name = f"vector.reduce.or.{ir_suffix(mask.dtype, mask.lanes)}"
        return self.compute(self.call(ir_type(mask.dtype), name, mask), mask.dtype)

    def are_equal(self, a: Value, b: Value) -> Value:
        """Whether integers agree in every lane. Over several registers, that is cheaper than `any` of a mask."""
        return a.equals(b) if a.lanes == 1 else self.any(a ^ b).equals(0)

    def reduce_each(self, combine: Callable[[Item, Item], Item], items: Sequence[Item]) -> Item:
        """Lane i of the result combines all lanes of `items[i]`. Both counts are powers of two."""
        wanted = len(items)
        assert wanted <= items[0][0].lanes

        def every_other(pair: Sequence[Item], first: int, width: int) -> Item:
            return tuple(self.shuffle(part, range(first, width, 2)) for part in zip(*pair, strict=True))

        while len(items) > 1 or items[0][0].lanes > wanted:
            pairs = [items[i : i + 2] for i in range(0, len(items), 2)]
            width = items[0][0].lanes * len(pairs[0])
            items = [combine(every_other(pair, 0, width), every_other(pair, 1, width)) for pair in pairs]
        return items[0]

    # Memory

    def load(self, pointer: Pointer, lanes: int = 1, constant: bool = False) -> Value:
        """Reads neighbouring elements. If they are `constant`, the optimiser may move or repeat the load."""
        note = CONSTANT_LOAD if constant else ""
        return self.compute(f"load {ir_type(pointer.dtype, lanes)}, {pointer}, align 1{note}", pointer.dtype, lanes)

    def store(self, pointer: Pointer, value: Value) -> None:
        self.emit(f"store {value}, {pointer}, align 1")

    def store_past_caches(self, pointer: Pointer, value: Value) -> None:
        """Stores to an aligned address. Other threads see it after this one's next atomic, as at a task's end."""
        self.emit(f"store {value}, {pointer}, align {value.lanes * pointer.itemsize}{STREAMING_STORE}")

    def prefetch(self, pointer: Pointer) -> None:
        """Asks for a line in the second-level cache. Any address is safe."""
        self.emit(self.call("void", "prefetch.p0", pointer, "i32 0", "i32 2", "i32 1"))

    def atomic(self, operation: str, pointer: Pointer, operand: Operand) -> Value:
        """Applies "add", "sub", "max" or "xchg" to a word that threads share, and returns what the word held."""
        return self.compute(f"atomicrmw {operation} {pointer}, {self.value(operand)} acq_rel", "int64")

    def load_shared(self, pointer: Pointer) -> Value:
        return self.compute(f"load atomic i64, {pointer} acquire, align 8", "int64")

    def spill(self, values: Sequence[Value]) -> Pointer:
        """Copies the values to the stack, end to end, and returns their address."""
        slot = self.reserve(f"[{len(values)} x {values[0].type}]")
        pointer = Pointer(self.compute(f"ptrtoint ptr {slot} to i64", "int64"), values[0].dtype)
        for number, value in enumerate(values):
            self.store(pointer.at(number * value.lanes), value)
        return pointer

    # Control flow

    def call_address(self, function: Value, *words: Value) -> Value:
        """Calls a function, and returns the word that it returns, if it returns any."""
        return self.compute(f"call i64 {self._invocation(function, words)}", "int64")

    def jump(self, function: Value, *words: Value) -> None:
        """Hands over to a function of as many parameters. This one's stack frame is gone by then."""
        self.emit(f"musttail call void {self._invocation(function, words)}\nret void\n{self._labels(1)[0]}:")

    def _invocation(self, function: Value, words: Sequence[Value]) -> str:
        return f"{self.assign(f'inttoptr {function} to ptr')}({', '.join(map(str, words))})"

    def pause(self) -> None:
        self.emit(self.call("void", *self.target.pause))

    @contextmanager
    def _block(self, label: str, then: str) -> Iterator[None]:
        self.emit(f"{label}:")
        yield
        self.emit(f"br label %{then}")

    @contextmanager
    def either(self, condition: Value, likely: bool = False) -> Iterator[tuple[Branch, Branch]]:
        """Gives the two branches of an if and its else. Each must be entered once, by `with`."""
        yes, no, done = self._labels(3)
        self.emit(f"br {condition}, label %{yes}, label %{no}{LIKELY_BRANCH if likely else ''}")
        yield self._block(yes, done), self._block(no, done)
        self.emit(f"{done}:")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        yes, done = self._labels(2)
        self.emit(f"br {condition}, label %{yes}, label %{done}")
        with self._block(yes, done):
            yield
        self.emit(f"{done}:")

    def branch(
        self,
        condition: Value,
        yes: Callable[[], Sequence[Value]],
        no: Callable[[], Sequence[Value]],
        likely: bool = False,
    ) -> list[Value]:
        """Returns the values that `yes` computes where the condition holds, and otherwise those of `no`."""
        with self.either(condition, likely) as (then, otherwise):
            with then:
                results = [self.variable(value) for value in yes()]
            with otherwise:
                for result, value in zip(results, no(), strict=True):
                    result.value = value
        return [result.value for result in results]

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        body, done = self._labels(2)
        self.emit(f"br {condition()}, label %{body}, label %{done}")
        self.emit(f"{body}:")
        yield
        self.emit(f"br {condition()}, label %{body}, label %{done}")
        self.emit(f"{done}:")

    @overload
    def loop(self, count: Operand, /, *, step: Operand = 1) -> AbstractContextManager[tuple[Value]]: ...
    @overload
    def loop(
        self, count: Operand, cursor: tuple[Cursor, Operand], /, *, step: Operand = 1
    ) -> AbstractContextManager[tuple[Value, Cursor]]: ...
    @overload
    def loop(
        self,
        count: Operand,
        cursor: tuple[Cursor, Operand],
        other: tuple[OtherCursor, Operand],
        /,
        *,
        step: Operand = 1,
    ) -> AbstractContextManager[tuple[Value, Cursor, OtherCursor]]: ...
    @overload
    def loop(
        self, count: Operand, /, *cursors: tuple[Value | Pointer, Operand], step: Operand = 1
    ) -> AbstractContextManager[tuple[Any, ...]]: ...
    @contextmanager
    def loop(self, count: Operand, /, *cursors: tuple[Value | Pointer, Operand], step: Operand = 1) -> Iterator[Any]:
        """Loops over range(0, count, step). It gives the index, then the position of each (start, stride) cursor."""
        count = self.value(count).held()
        starts = [self.value(0), *(start for start, _ in cursors)]
        strides = [step, *(stride for _, stride in cursors)]
        positions = [self.variable(start.address if isinstance(start, Pointer) else start) for start in starts]
        with self.repeat_while(lambda: positions[0].value < count):
            values = [position.value for position in positions]
            yield tuple(
                Pointer(value, start.dtype) if isinstance(start, Pointer) else value
                for start, value in zip(starts, values, strict=True)
            )
            for position, value, stride in zip(positions, values, strides, strict=True):
                position.value = value + stride

    @overload
    def nest(
        self, starts: Sequence[Pointer], *levels: Level
    ) -> AbstractContextManager[tuple[list[Value], list[Pointer]]]: ...
    @overload
    def nest(
        self, starts: Sequence[Value | Pointer], *levels: Level
    ) -> AbstractContextManager[tuple[list[Value], list[Any]]]: ...
    @contextmanager
    def nest(self, starts: Sequence[Value | Pointer], *levels: Level) -> Iterator[Any]:
        """Nests these loops, outermost first. It gives their indices, and where `starts` have moved to."""
        indices = []
        with ExitStack() as stack:
            for count, strides in levels:
                if isinstance(count, int) and count == 1:
                    indices.append(self.value(0))
                    continue
                index, *starts = stack.enter_context(self.loop(count, *zip(starts, strides, strict=True)))
                indices.append(index)
            yield indices, list(starts)


def tree_reduce(combine: Callable[[Term, Term], Term], items: Sequence[Term]) -> Term:
    """Combines neighbours, keeping their order, in the fewest dependent steps."""
    if len(items) == 1:
        return items[0]
    half = (len(items) + 1) // 2
    return combine(tree_reduce(combine, items[:half]), tree_reduce(combine, items[half:]))
