"""Benchmark cases. Each kind of layer has a module here, which knows its arguments and the work that they imply."""

from __future__ import annotations

import csv
from dataclasses import replace
from importlib import resources

from slidewin._bench.cases.base import Case
from slidewin._bench.cases.conv import CONVOLUTIONS, ConvCase, parse_conv
from slidewin._bench.cases.norm import NORMS, NormCase, parse_norm
from slidewin._bench.cases.pool import POOLS, PoolCase, parse_pool
from slidewin._bench.cases.shuffle import SHUFFLES, ShuffleCase, parse_shuffle
from slidewin._bench.cases.window import WindowCase

__all__ = [
    "OPERATORS",
    "Case",
    "ConvCase",
    "NormCase",
    "PoolCase",
    "ShuffleCase",
    "WindowCase",
    "listed_cases",
    "parse_case",
]

OPERATORS = (*POOLS, *CONVOLUTIONS, *NORMS, *SHUFFLES)


def parse_case(name: str, op: str, shape: str, kernel: str, stride: str, padding: str, options: str = "") -> Case:
    """A case from text such as "1x64x112x112", "3x3" and "dilation=2 ceil_mode=True". An empty text is the default."""
    if op in POOLS or op in CONVOLUTIONS:
        if not kernel:
            raise ValueError(f"a case of {op} needs --shape and --kernel")
        parse_windowed = parse_pool if op in POOLS else parse_conv
        case = parse_windowed(name, op, shape, kernel, stride, padding, options)
        _ = case.operation  # raises if the window does not fit
        return case
    if kernel or stride or padding:
        raise ValueError(f"{op} has no window, so it takes no kernel, stride or padding")
    parse = parse_norm if op in NORMS else parse_shuffle
    return parse(name, op, shape, options)


def listed_cases(*suites: str) -> list[Case]:
    """The rows of cases.csv that belong to these suites."""
    cases = []
    for row in csv.DictReader(resources.files("slidewin._bench").joinpath("cases.csv").read_text().splitlines()):
        if row["suite"] in suites:
            case = parse_case(*(row[key] for key in ("name", "op", "shape", "kernel", "stride", "padding", "options")))
            if row["suite"] == "large":
                case = replace(case, layouts=("first",), dtypes=("float32", "uint8")[: case.rank])
            cases.append(replace(case, gpu_batch=int(row["gpu_batch"]) if row["gpu_batch"] else None))
    return cases
