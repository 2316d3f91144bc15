"""Shapes and options, as they are written on the command line and in cases.csv."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from slidewin._core import Shape

T = TypeVar("T")


class Options:
    """Text such as "dilation=2 ceil_mode=True", which may name only the options that `op` knows."""

    def __init__(self, op: str, text: str, known: Sequence[str]) -> None:
        self.op = op
        self.given = dict(option.partition("=")[::2] for option in text.split())
        if unknown := self.given.keys() - set(known):
            raise ValueError(f"{op} has no option {min(unknown)!r}; it takes: {', '.join(known) or 'none'}")

    def get(self, name: str, convert: Callable[[str], T], default: T) -> T:
        if name not in self.given:
            return default
        try:
            return convert(self.given[name])
        except (ValueError, KeyError):
            raise ValueError(f"{self.given[name]!r} is not a value for the option {name}") from None

    def flag(self, name: str, default: bool = False) -> bool:
        """A bare name means True."""
        return self.get(name, lambda text: {"true": True, "": True, "false": False}[text.lower()], default)

    def count(self, name: str, default: int = 0) -> int:
        """A positive integer, which must be given unless it has a default."""
        if (value := self.get(name, int, default)) < 1:
            raise ValueError(f"{self.op} needs a positive {name}, as in --options {name}=2")
        return value


def parse_shape(text: str, least_rank: int) -> Shape:
    sizes = integers("shape", text)
    if not least_rank <= len(sizes) - 2 <= 3 or min(sizes) < 1:
        raise ValueError(
            f"shape {text!r} must be NxC and then {least_rank} to 3 sizes, all positive, as in 1x64x112x112"
        )
    return sizes


def per_axis(what: str, text: str, shape: Shape) -> Shape:
    """A value for each spatial axis of `shape`, from one for them all or one for each."""
    values, rank = integers(what, text), len(shape) - 2
    if len(values) not in (1, rank):
        raise ValueError(f"{what} {text!r} has {len(values)} entries, but shape {joined(shape)} has {rank} window axes")
    return values * (rank // len(values))


def integers(what: str, text: str) -> Shape:
    try:
        return tuple(int(part) for part in text.split("x"))
    except ValueError:
        raise ValueError(f"{what} {text!r} must be integers joined by x, as in 3x3") from None


def joined(sizes: Shape) -> str:
    return "x".join(map(str, sizes))


def brief(sizes: Shape) -> str:
    """One number if they are all the same."""
    return joined(sizes if len(set(sizes)) > 1 else sizes[:1])
