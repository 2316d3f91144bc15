"""A second process in which networks are measured, so that even a crash costs only the network that caused it."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import cache

from slidewin._bench import peers
from slidewin._bench.networks.cases import NetworkCase
from slidewin._bench.results import OURS, Row, described

Measure = Callable[[NetworkCase], Row]


def measure_apart(measure: Measure, case: NetworkCase, threads: int) -> list[Row]:
    """`measure_here`, in a process that serves one network after another, and is replaced if it dies."""
    try:
        return _worker(threads).submit(measure_here, measure, case).result()
    except BrokenExecutor:
        _worker.cache_clear()
        return [_failure(case, "the process that measured it crashed")]


def measure_here(measure: Measure, case: NetworkCase) -> list[Row]:
    """An exception becomes a failed row."""
    try:
        return [measure(case)]
    except Exception as error:
        return [_failure(case, described(error))]


def _failure(case: NetworkCase, reason: str) -> Row:
    row = case.row()
    row.notes[OURS] = reason
    return row


@cache
def _worker(threads: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (threads,))


def _prepare(threads: int) -> None:
    peers.prepare_environment()
    peers.keep_freed_memory()
    import torch

    torch.set_num_threads(threads)
