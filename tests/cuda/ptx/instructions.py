"""What each instruction does to the threads. An opcode must match a pattern in full, with all its modifiers."""

import functools
import operator
import re
from collections.abc import Callable

import numpy as np

from .arithmetic import FLOAT, FUNCTIONS, INTEGER, flush_subnormals
from .memory import AccessError
from .parsing import Instruction, UnsupportedError, elements
from .threads import DTYPES, WARP, Threads, width_of

Handler = Callable[[Threads, Instruction], None]

SCALAR = r"([bsu](8|16|32|64)|b?f16|f32|f64)"
SPACE = r"(global|shared|shared::cta)"

_handlers: dict[str, Handler] = {}


def executes(pattern: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _handlers[pattern] = handler
        return handler

    return register


@functools.cache
def handler_for(opcode: str) -> Handler:
    for pattern, handler in _handlers.items():
        if re.fullmatch(pattern, opcode):
            return handler
    for pattern, function in FUNCTIONS.items():
        if re.fullmatch(pattern, opcode):
            return functools.partial(compute, function)
    raise UnsupportedError(f"unknown instruction {opcode}")


# Arithmetic


def compute(function, threads, instruction):
    destination, *sources = instruction.operands
    values = [threads.read(source, instruction.type) for source in sources]
    if "ftz" in instruction.parts:
        result = function(*map(flush_subnormals, values))
        result = flush_subnormals(result.astype(values[0].dtype))
    else:
        result = function(*values)
    threads.write(destination, instruction.type, result)


@executes(r"(mul|mad)\.wide\.[su](16|32)")
def multiply_wide(threads, instruction):
    destination, *sources = instruction.operands
    wide = f"{instruction.type[0]}{2 * width_of(instruction.type)}"
    a, b = (threads.read(source, instruction.type).astype(DTYPES[wide]) for source in sources[:2])
    addend = threads.read(sources[2], wide) if instruction.parts[0] == "mad" else 0
    threads.write(destination, wide, a * b + addend)


ORDERED = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


@executes(rf"setp\.((eq|ne|lt|le|gt|ge)u?|nan|num)\.(b16|b32|b64|{INTEGER}|{FLOAT})")
def compare(threads, instruction):
    """With a NaN, `lt` is false and `ltu` true. A packed comparison sets two predicates, written `%p1|%p2`."""
    destinations, *sources = instruction.operands
    a, b = (threads.read(source, instruction.type) for source in sources)
    comparison = instruction.parts[1]
    unordered = (a != a) | (b != b)
    if comparison == "nan":
        holds = unordered
    elif comparison == "num":
        holds = ~unordered
    elif comparison.endswith("u"):
        holds = ORDERED[comparison.removesuffix("u")](a, b) | unordered
    else:
        holds = ORDERED[comparison](a, b) & ~unordered
    columns = holds.reshape(threads.count, -1).T
    for destination, column in zip(destinations.split("|"), columns, strict=True):
        threads.write(destination, "pred", column)


@executes(rf"selp\.{SCALAR}")
def select(threads, instruction):
    destination, if_true, if_false, condition = instruction.operands
    choices = threads.read(if_true, instruction.type), threads.read(if_false, instruction.type)
    threads.write(destination, instruction.type, np.where(threads.read(condition, "pred"), *choices))


@executes(r"cvt\.[su](8|16|32|64)\.[su](8|16|32|64)")
@executes(r"cvt\.(f32\.b?f16|f64\.(b?f16|f32))")
@executes(r"cvt\.rn\.(b?f16|f32|f64)\.([su](8|16|32|64)|f32|f64)")
def convert(threads, instruction):
    destination, source = instruction.operands
    threads.write(destination, instruction.parts[-2], threads.read(source, instruction.type))


@executes(r"cvt\.rni\.(f32\.f32|f64\.f64)")
def round_to_integer(threads, instruction):
    destination, source = instruction.operands
    threads.write(destination, instruction.type, np.rint(threads.read(source, instruction.type)))


@executes(r"cvt\.rn\.b?f16x2\.f32")
def convert_pair(threads, instruction):
    destination, high, low = instruction.operands
    pairs = np.stack([threads.read(low, "f32"), threads.read(high, "f32")], axis=1)
    threads.write(destination, instruction.parts[-2], pairs)


# Bits


@executes(rf"mov\.(pred|{SCALAR})")
def move(threads, instruction):
    """Also packs a vector into a register, or unpacks one. The first element is the lowest."""
    destinations, sources = map(elements, instruction.operands)
    if len(destinations) == len(sources) == 1:
        threads.write(destinations[0], instruction.type, threads.read(sources[0], instruction.type))
        return
    width = width_of(instruction.type)
    packed = _read_vector(threads, sources, f"b{width // len(sources)}")
    _write_vector(threads, destinations, f"b{width // len(destinations)}", packed)


def _read_vector(threads, sources, type):
    return np.stack([threads.read(source, type) for source in sources], axis=1)


def _write_vector(threads, destinations, type, rows):
    for destination, column in zip(destinations, rows.view(DTYPES[type]).T, strict=True):
        threads.write(destination, type, column)


@executes(r"(shl\.b|shr\.[bsu])(16|32|64)")
def shift(threads, instruction):
    """As in NumPy, a shift by the whole width or more leaves only zeros, or copies of the sign."""
    destination, source, amount = instruction.operands
    values = threads.read(source, instruction.type)
    places = np.minimum(threads.read(amount, "u32"), width_of(instruction.type)).astype(values.dtype)
    shifted = values << places if instruction.parts[0] == "shl" else values >> places
    threads.write(destination, instruction.type, shifted)


def _read_joined(threads, low, high):
    return _read_vector(threads, (low, high), "b32").view(np.uint64)[:, 0]


@executes(r"shf\.[lr]\.wrap\.b32")
def funnel_shift(threads, instruction):
    destination, low, high, amount = instruction.operands
    joined = _read_joined(threads, low, high)
    places = threads.read(amount, "u32") % 32
    shifted = (joined << places) >> 32 if instruction.parts[1] == "l" else joined >> places
    threads.write(destination, "b32", shifted)


@executes(r"bfe\.[su](32|64)")
def extract_field(threads, instruction):
    """Shifts the field to the top and back down, which extends its sign if the type has one."""
    destination, source, *field = instruction.operands
    values = threads.read(source, instruction.type)
    start, length = (threads.read(operand, "u8").astype(values.dtype) for operand in field)
    spare = width_of(instruction.type) - length
    threads.write(destination, instruction.type, ((values >> start) << spare) >> spare)


@executes(r"bfi\.b(32|64)")
def insert_field(threads, instruction):
    destination, *sources = instruction.operands
    field, base, start, length = (threads.read(source, instruction.type) for source in sources)
    mask = ((1 << length) - 1) << start
    threads.write(destination, instruction.type, (base & ~mask) | ((field << start) & mask))


@executes(r"prmt\.b32")
def permute_bytes(threads, instruction):
    """Each hex digit of the selector picks one of eight bytes. With its top bit set, it picks that byte's sign."""
    destination, low, high, selector = instruction.operands
    choices = _read_vector(threads, (low, high), "b32").view(np.int8)
    digits = (threads.read(selector, "b32")[:, None] >> np.arange(0, 16, 4)) % 16
    picked = np.take_along_axis(choices, digits % 8, axis=1)
    _write_vector(threads, [destination], "b32", np.where(digits >= 8, picked >> 7, picked))


# Memory


def _space_of(instruction):
    return instruction.parts[1].removesuffix("::cta")


@executes(r"ld\.param\.[bsu](32|64)")
def load_parameter(threads, instruction):
    destination, name = instruction.operands
    threads.write(destination, instruction.type, threads.read(name.strip("[]"), instruction.type))


@executes(rf"ld\.{SPACE}(\.v[24])?\.{SCALAR}")
def load(threads, instruction):
    vector, address = instruction.operands
    destinations = elements(vector)
    size = len(destinations) * DTYPES[instruction.type].itemsize
    rows = threads.load(_space_of(instruction), threads.address(address), size)
    _write_vector(threads, destinations, instruction.type, rows)


@executes(rf"st\.{SPACE}(\.v[24])?\.{SCALAR}")
def store(threads, instruction):
    address, vector = instruction.operands
    values = _read_vector(threads, elements(vector), instruction.type)
    threads.store(_space_of(instruction), threads.address(address), values)


@executes(r"(atom|red)\.global\.gpu\.relaxed\.max\.s(32|64)")
def atomic_maximum(threads, instruction):
    """The threads take turns, in the order of their numbers. Only `atom` gives each the value that it found."""
    address, source = instruction.operands[-2:]
    addresses, values = threads.address(address), threads.read(source, instruction.type)
    found = threads.load("global", addresses, values.itemsize).view(values.dtype)[:, 0]
    largest = {}
    for thread in np.flatnonzero(threads.active):
        found[thread] = largest.get(addresses[thread], found[thread])
        largest[addresses[thread]] = max(found[thread], values[thread])
    final = np.array([largest.get(at, 0) for at in addresses], values.dtype)
    threads.store("global", addresses, final[:, None])
    if instruction.parts[0] == "atom":
        threads.write(instruction.operands[0], instruction.type, found)


# Exchanges within a warp


def _from_lane(threads, values, lanes):
    """For each thread, the value that the given lane of its warp has."""
    return values[threads.number - threads.lane + lanes]


def _require_whole_warps(threads, member_mask="-1"):
    warps = threads.active.reshape(-1, WARP)
    if (warps != warps[:, :1]).any() or (threads.read(member_mask, "s32") != -1).any():
        raise UnsupportedError("an exchange within part of a warp")


@executes(r"shfl\.sync\.(bfly|idx)\.b32")
def shuffle(threads, instruction):
    destination, source, lane, last_lane, member_mask = instruction.operands
    _require_whole_warps(threads, member_mask)
    if (threads.read(last_lane, "b32") != WARP - 1).any():
        raise UnsupportedError("a shuffle within segments of a warp")
    lanes = threads.read(lane, "b32") % WARP
    if instruction.parts[2] == "bfly":
        lanes = lanes ^ threads.lane
    threads.write(destination, "b32", _from_lane(threads, threads.read(source, "b32"), lanes))


@executes(r"redux\.sync\.(add|max|min)\.[su]32")
def reduce_warp(threads, instruction):
    destination, source, member_mask = instruction.operands
    _require_whole_warps(threads, member_mask)
    reduce = {"add": np.sum, "max": np.max, "min": np.min}[instruction.parts[2]]
    warps = threads.read(source, instruction.type).reshape(-1, WARP)
    threads.write(destination, instruction.type, np.repeat(reduce(warps, axis=1), WARP))


MATRICES = r"\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared\.b16"


def _matrix_addresses(threads, instruction, address, matrix):
    """Where the two halves of each thread's register lie, in an 8x8 matrix of 16-bit elements.

    Lanes 8 * `matrix` onwards give the addresses of its rows. Each four lanes hold a row, or with `.trans` a column.
    """
    _require_whole_warps(threads)
    starts = threads.address(address)
    if (_from_lane(threads, starts, 8 * matrix + threads.lane % 8)[threads.active] % 16).any():
        raise AccessError("misaligned row of a matrix")
    for half in (0, 1):
        row = threads.lane // 4
        column = 2 * (threads.lane % 4) + half
        if "trans" in instruction.parts:
            row, column = column, row
        yield _from_lane(threads, starts, 8 * matrix + row) + 2 * column


@executes(rf"ldmatrix{MATRICES}")
def load_matrices(threads, instruction):
    vector, address = instruction.operands
    for matrix, destination in enumerate(elements(vector)):
        halves = [threads.load("shared", at, 2) for at in _matrix_addresses(threads, instruction, address, matrix)]
        _write_vector(threads, [destination], "b32", np.hstack(halves))


@executes(rf"stmatrix{MATRICES}")
def store_matrices(threads, instruction):
    address, vector = instruction.operands
    for matrix, source in enumerate(elements(vector)):
        halves = np.hsplit(threads.read(source, "b16x2"), 2)
        for at, half in zip(_matrix_addresses(threads, instruction, address, matrix), halves, strict=True):
            threads.store("shared", at, half)
