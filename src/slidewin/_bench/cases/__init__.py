"""Benchmark cases. Each kind of layer has a module here, which knows its arguments and the work that they imply."""

from __future__ import annotations

import csv
from dataclasses import replace
from importlib import resources

from slidewin._bench.cases.base import Case
from slidewin._bench.cases.norm import NORMS, NormCase, parse_norm
from slidewin._bench.cases.shuffle import SHUFFLES, ShuffleCase, parse_shuffle
from slidewin._bench.cases.window import WINDOW_OPERATORS, WindowCase, parse_window

__all__ = ["OPERATORS", "Case", "NormCase", "ShuffleCase", "WindowCase", "listed_cases", "parse_case"]

OPERATORS = (*WINDOW_OPERATORS, *NORMS, *SHUFFLES)


def parse_case(name: str, op: str, shape: str, kernel: str, stride: str, padding: str, options: str = "") -> Case:
    """A case from text such as "1x64x112x112", "3x3" and "dilation=2 ceil_mode=True". An empty text is the default."""
    if op in WINDOW_OPERATORS:
        return parse_window(name, op, shape, kernel, stride, padding, options)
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
