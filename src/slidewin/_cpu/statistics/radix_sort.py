"""A stable sort of integer keys, a byte at a time, from the lowest. A byte in which all keys agree takes no pass."""

from __future__ import annotations

from slidewin._cpu.jit import Builder, Pointer, Value, access
from slidewin._cpu.jit.values import BITS, UNSIGNED, is_signed

_DIGITS = 256
TALLY_BYTES = 4 * 4 * _DIGITS


def sort(k: Builder, keys: Pointer, count: Value, words: tuple[Pointer, Pointer], tallies: Pointer) -> Pointer:
    """Returns the one of the two arrays of `words` whose lower halves then hold the keys' indices, in order.

    A word's upper half holds 32 bits of its key. Wider keys are sorted by their lower half, and then by the upper.
    """
    bits = BITS[keys.dtype]
    places, current, other = min(bits, 32) // 8, k.variable(words[0].address), k.variable(words[1].address)
    for shift in range(0, bits, 32):
        access.zero(k, tallies, places * _DIGITS)
        with k.loop(count, (Pointer(current.value, "uint64"), 8)) as (number, word):
            index = word.of("uint32")[0].to("int64") if shift else number
            key = keys[index].to(UNSIGNED[bits]) ^ (1 << bits - 1 if is_signed(keys.dtype) else 0)
            part = key.to("uint64") >> shift
            word[0] = (part << 32) | index.to("uint64")
            for place in range(places):
                tallies[(place * _DIGITS + (part >> 8 * place & _DIGITS - 1)).to("int64")] += 1
        with k.loop(places, (tallies, _DIGITS * tallies.itemsize)) as (byte, tally):
            source, destination = Pointer(current.value, "uint64"), Pointer(other.value, "uint64")
            digits = source.of("uint8") + (4 + byte)
            with k.when(tally[digits[0].to("int64")].to("int64") < count):
                _to_starts(k, tally)
                with k.loop(count, (source, 8), (digits, 8)) as (_, word, digit):
                    start = tally.at(digit[0].to("int64"))
                    position = start[0]
                    start[0] = position + 1
                    destination[position.to("int64")] = word[0]
                current.value, other.value = destination.address, source.address
    return Pointer(current.value, "uint64")


def _to_starts(k: Builder, tally: Pointer) -> None:
    """Replaces each count by the sum of those before it."""
    lanes = k.target.vector_bytes // tally.itemsize
    zeros, before = k.value(0, tally.dtype, lanes), k.variable(0, tally.dtype, lanes)
    with k.loop(_DIGITS, step=lanes) as (first,):
        sums = counts = k.load(tally.at(first), lanes)
        for doubling in range(lanes.bit_length() - 1):
            sums += k.shuffle([zeros, sums], range(lanes - (1 << doubling), 2 * lanes - (1 << doubling)))
        k.store(tally.at(first), before.value + sums - counts)
        before.value += k.shuffle([sums], [lanes - 1] * lanes)
