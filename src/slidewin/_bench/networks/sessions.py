"""An ONNX model as a session of ours, beside the runtimes. Nothing here needs PyTorch."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

import slidewin
from slidewin._bench import peers, probes
from slidewin._bench.feeds import Feeds, random_feeds
from slidewin._bench.job import Request
from slidewin._bench.networks import session_probes
from slidewin._bench.networks.cases import EMPTY_CACHE, FIRST_CALL, LATER, PEER_TITLES, NetworkCase
from slidewin._bench.results import OURS, ResultRow, require_right
from slidewin._bench.timing import Contender

if TYPE_CHECKING:
    from slidewin.onnx import InferenceSession

_TOLERANCE = 1e-3
"""It is relative to an output's norm."""
_STARTS = 5
_MODULES = {OURS: "slidewin.onnx", "onnxruntime": "onnxruntime"}


def session_of(model: str | bytes, precision: str | None = None) -> InferenceSession:
    from slidewin.onnx import InferenceSession, SessionOptions

    return InferenceSession(model, SessionOptions(intra_op_num_threads=slidewin.get_num_threads(), precision=precision))


def _difference(actual: Sequence[object], expected: Sequence[object]) -> str | None:
    for got, wanted in zip(map(np.asarray, actual), map(np.asarray, expected), strict=True):
        if got.shape != wanted.shape:
            return f"an output has shape {got.shape} instead of {wanted.shape}"
        error = np.linalg.norm(got.astype(float) - wanted) / max(float(np.linalg.norm(wanted.astype(float))), 1e-30)
        if not error <= _TOLERANCE:
            return f"an output is off by {error:.3g} of its norm"
    return None


def _checked_session(case: NetworkCase) -> tuple[InferenceSession, Feeds, Sequence[object]]:
    """Returns our session, its feeds, and ONNX Runtime's results, with which ours agree."""
    session = session_of(case.model)
    feeds = random_feeds(session.get_inputs(), case.shapes, case.batch)
    expected = next(peers.file_contenders("onnxruntime", case.model, feeds, slidewin.get_num_threads())).call()
    assert isinstance(expected, list)
    require_right(_difference(session.run(None, feeds), expected))
    return session, feeds, expected


def in_inference(case: NetworkCase, peer_names: Sequence[str], row: ResultRow) -> Iterator[Contender]:
    session, feeds, expected = _checked_session(case)
    row.what = ", ".join(["x".join(map(str, array.shape)) for array in feeds.values()])
    yield Contender(OURS, partial(session.run, None, feeds), OURS)
    for name in peer_names:
        with row.noting_failure(PEER_TITLES[name]):
            for variant in peers.file_contenders(name, case.model, feeds, slidewin.get_num_threads()):
                if fault := _difference(variant.call(), expected):  # type: ignore[arg-type]
                    row.notes[PEER_TITLES[name]] = f"timed, though {fault}"
                yield variant


def measure_cost(request: Request, case: NetworkCase, row: ResultRow) -> None:
    """Each figure comes from a fresh process. Ours share a kernel cache, which the first finds empty."""
    feeds = _checked_session(case)[1]
    row.what = ", ".join(["x".join(map(str, array.shape)) for array in feeds.values()])
    inputs = {name: (array.shape, array.dtype.name) for name, array in feeds.items()}
    with tempfile.TemporaryDirectory() as cache:
        settings = {
            "SLIDEWIN_CACHE_DIR": cache,
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": f"{cache}/python",
        }

        def run(side: str) -> tuple[float, list[float]]:
            probe = session_probes.first_result if case.cost == FIRST_CALL else session_probes.new_widths
            arguments, start = (_MODULES[side], case.model, inputs, request.threads), time.time()
            return start, probes.run(probe, *arguments, threads=request.threads, **settings)

        def seconds_and_bytes(side: str) -> tuple[float, float]:
            start, (end, peak) = run(side)
            return end - start, peak

        for side in _MODULES:
            run(side)
        if case.cost != FIRST_CALL:
            for side in _MODULES:
                row.seconds[side], row.seconds[f"{side}, {LATER}"] = run(side)[1]
            return
        for side in _MODULES:
            seconds, peaks = zip(*[seconds_and_bytes(side) for _ in range(_STARTS)], strict=True)
            row.seconds[side], row.memory[f"{side}, peak"] = statistics.median(seconds), int(statistics.median(peaks))
        settings["SLIDEWIN_CACHE_DIR"] = f"{cache}/empty"
        row.seconds[EMPTY_CACHE], _ = seconds_and_bytes(OURS)
