"""The contenders of the bfloat16 suite: a network under autocast, beside itself in float32 and beside the peers."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from slidewin._bench import peers
from slidewin._bench.networks import architectures
from slidewin._bench.networks.agreement import relative_error, tensors
from slidewin._bench.networks.cases import PEER_TITLES, NetworkCase
from slidewin._bench.networks.sessions import session_of
from slidewin._bench.networks.speed import compiled
from slidewin._bench.peers.exporting import exported
from slidewin._bench.results import OURS, OURS_FLOAT32, OURS_SESSION, ResultRow, WrongResult
from slidewin._bench.timing import Contender

_MOST_ERROR = 2
"""A result of ours is wrong if it lies so many times as far from float64's as eager's under autocast does."""


@contextmanager
def _autocast() -> Iterator[None]:
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        yield


def in_bfloat16(case: NetworkCase, peer_names: Sequence[str], row: ResultRow) -> Iterator[Contender]:
    """Yields the contenders, and notes the error of each. Eager PyTorch always runs, since our errors must match it."""
    network = architectures.build(case.model)
    model, x = network.model, network.input(case.batch)
    with torch.inference_mode():
        exact = next(tensors(copy.deepcopy(model).double()(x.double())))

    def checked(contender: Contender) -> Contender:
        with contender.setting():
            row.errors[contender.name] = error = relative_error(next(tensors(contender.call())), exact)
        if contender.name not in PEER_TITLES and not error <= _MOST_ERROR * row.errors["torch"]:
            raise WrongResult(
                f"{contender.name} is off by {error:.3g} of the norm, and eager by {row.errors['torch']:.3g}"
            )
        return contender

    yield checked(Contender("torch", partial(model, x), "pytorch", _autocast))
    ours = partial(compiled(model, freeze=True), x)
    yield checked(Contender(OURS, ours, OURS, _autocast))
    yield checked(Contender(OURS_FLOAT32, ours, OURS, torch.inference_mode))
    if peers.installed("onnxruntime"):
        with row.noting_failure(OURS_SESSION):
            session = session_of(exported(model, x), precision="bfloat16")
            yield checked(Contender(OURS_SESSION, partial(session.run, None, {"x": x.numpy()}), OURS_SESSION))
    if "openvino" in peer_names:
        with row.noting_failure(PEER_TITLES["openvino"]):
            peers.prepare_environment()
            from slidewin._bench.peers import open_vino

            for call in open_vino.network(model, x, torch.get_num_threads(), in_float32=False):
                yield checked(Contender("openvino", call, "openvino"))
