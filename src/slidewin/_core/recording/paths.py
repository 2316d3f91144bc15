"""A path is a recording that has been written out as a Python function of the sizes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from string import Formatter
from typing import Any, NamedTuple

from slidewin._core.recording import calls
from slidewin._core.recording.bounds import Bounds
from slidewin._core.recording.symbols import Line, Recording, Symbol

_LONGEST_INLINED = 160
"""An expression that is used once is written where it is used, which compiles faster, up to so many characters."""
_BYTES_PER_CHARACTER = 3
"""A path's code takes about so much memory."""


class Path(NamedTuple):
    run: Callable[..., tuple[Hashable, Any]]
    """It gives None and the plan, or else the *way out* by which a guard has ended it, and None."""
    branches: dict[Hashable, Path]
    """Each way out may lead to another path, which starts again from the sizes."""
    nbytes: int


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
    statements = _statements(_needed(recording.lines, result), result)
    source = f"def path({', '.join([symbol.name for symbol in symbols])}):\n " + "\n ".join(statements)
    namespace: dict[str, Any] = {}
    exec(compile(source, "<path>", "exec"), namespace)
    run = namespace.pop("path")
    constants = {name: recording.constants[name] for name in run.__code__.co_names if name in recording.constants}
    namespace.update(constants)
    return Path(run, {}, _BYTES_PER_CHARACTER * len(source) + calls.bytes_in_tables(constants))


def _needed(lines: Sequence[Line], result: str) -> list[Line]:
    """Returns the guards with the lines that they need, and then the other lines that the result needs."""
    for_guards: list[Line] = []
    for_result: list[Line] = []
    read_by_guards: set[str] = set()
    read_by_result = {result}
    for line in reversed(lines):
        if line.name is None or line.name in read_by_guards:
            for_guards.append(line)
            read_by_guards.update(line.operands)
        elif line.name in read_by_result:
            for_result.append(line)
            read_by_result.update(line.operands)
    return for_guards[::-1] + for_result[::-1]


def _statements(lines: Sequence[Line], result: str) -> list[str]:
    """A guard's way out is its number. If it pins a value, each other value has a way out of its own."""
    uses = Counter([result, *[line.operands[place] for line in lines for place in _places_in(line.form)]])
    uses.update([line.operands[0] for line in lines if line.is_pin])
    inlined: dict[str, str] = {}
    statements: list[str] = []
    for name, form, operands, is_pin in lines:
        text = form.format(*[inlined.get(operand, operand) for operand in operands])
        if name is None:
            way_out = f"({len(statements)}, {operands[0]})" if is_pin else len(statements)
            statements.append(f"if not {text}: return {way_out}, None")
        elif uses[name] == 1 and len(text) <= _LONGEST_INLINED:
            inlined[name] = f"({text})"
        else:
            statements.append(f"{name} = {text}")
    return [*statements, f"return None, {inlined.get(result, result)}"]


@cache
def _places_in(form: str) -> tuple[int, ...]:
    """Returns the number of the operand that each field of a form names."""
    fields = [field for _, field, _, _ in Formatter().parse(form) if field is not None]
    return tuple([int(field) if field else place for place, field in enumerate(fields)])
