"""A path is a recording that has been written out as a Python function of the sizes."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from string import Formatter
from typing import Any, NamedTuple

import numpy as np

from slidewin._core.recording import calls
from slidewin._core.recording.bounds import Bounds
from slidewin._core.recording.symbols import Line, Recording, Symbol

_LONGEST_INLINED = 160
"""An expression that is used once is written where it is used, which compiles faster, up to so many characters."""
_BYTES_PER_CHARACTER = 3
"""A path's code takes about so much memory."""


@contextmanager
def without_collection() -> Iterator[None]:
    """Planning makes many objects that live just long enough to bring on a full collection of garbage.

    With a traced graph or a large program on the heap, that takes far longer than the planning.
    """
    was_enabled = gc.isenabled()
    if was_enabled:
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Path(NamedTuple):
    run: Callable[..., tuple[Hashable, Any]]
    """It gives None and the plan, or else the *exit* by which a guard has ended it, and None."""
    branches: dict[Hashable, Path]
    """Each exit may lead to another path, which starts again from the sizes."""
    nbytes: int


@without_collection()
def record(plan: Callable[..., object], sizes: Sequence[object]) -> Path:
    """Returns the path that `plan(*sizes)` takes."""
    recording = Recording()
    symbols = [Symbol(recording, f"size{number}", size) for number, size in enumerate(sizes)]
    for symbol in symbols:
        if type(symbol.value) is int and symbol > 1:  # as most sizes and strides are, which spares many later guards
            symbol.bounds = Bounds(low=2)
    calls.under_way.add(recording)
    try:
        result = recording.name_of(calls.gathered(plan(*symbols)))
    finally:
        calls.under_way.discard(recording)
        recording.end()
    statements = _statements([*recording.lines, Line(None, "{}", (result,))])
    source = f"def path({', '.join([symbol.name for symbol in symbols])}):\n " + "\n ".join(statements)
    namespace: dict[str, Any] = {}
    exec(compile(source, "<path>", "exec"), namespace)
    run = namespace.pop("path")
    constants = {name: recording.constants[name] for name in run.__code__.co_names if name in recording.constants}
    namespace.update(constants)
    return Path(run, {}, _BYTES_PER_CHARACTER * len(source) + sum(map(_bytes_of, constants.values())))


def _bytes_of(constant: object) -> int:
    if isinstance(constant, np.ndarray):
        return constant.nbytes
    return len(constant) if isinstance(constant, bytes) else 0


def _statements(lines: Sequence[Line]) -> list[str]:
    """The last line is the result. What only that needs comes after all guards, and what nothing needs is left out."""
    *earlier, result = lines
    uses: Counter[str | None] = Counter(result.operands)
    guarded: set[str | None] = {None}
    checks: list[Line] = []
    others: list[Line] = []
    for line in reversed(earlier):
        if line.name in guarded:
            guarded.update(line.operands)
            checks.append(line)
        elif line.name in uses:
            others.append(line)
        else:
            continue
        for place in _places_in(line.form) + (0,) * line.is_pin:
            uses[line.operands[place]] += 1

    inlined: dict[str, str] = {}
    statements: list[str] = []
    for name, form, operands, is_pin in (*reversed(checks), *reversed(others)):
        text = form.format(*[inlined.get(operand, operand) for operand in operands])
        if name is None:
            way_out = f"({len(statements)}, {operands[0]})" if is_pin else len(statements)
            failure = text.removeprefix("not ") if form.startswith("not ") else f"not {text}"
            statements.append(f"if {failure}: return {way_out}, None")
        elif uses[name] == 1 and len(text) <= _LONGEST_INLINED:
            inlined[name] = text if form.startswith(("(", "[", "{}(")) else f"({text})"
        else:
            statements.append(f"{name} = {text}")
    (name,) = result.operands
    return [*statements, f"return None, {inlined.get(name, name)}"]


@cache
def _places_in(form: str) -> tuple[int, ...]:
    """Returns the number of the operand that each field of a form names."""
    fields = [field for _, field, _, _ in Formatter().parse(form) if field is not None]
    return tuple([int(field) if field else place for place, field in enumerate(fields)])
