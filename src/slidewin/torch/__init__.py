"""The drop-in, which runs an unchanged PyTorch model's layers on slidewin's kernels, and `explain` for the back end."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from slidewin._core.locks import fork_safe_lock
from slidewin._explain.table import Explanation, Step
from slidewin.torch._dropin import compatibility as _compatibility
from slidewin.torch._dropin import report as _report
from slidewin.torch._dropin.dispatch import Installation
from slidewin.torch._dropin.kernel import Settings
from slidewin.torch._dropin.report import Record, Report

__all__ = ["Explanation", "Record", "Report", "Step", "disable", "enable", "enabled", "explain", "report"]


@dataclass(eq=False)
class _EnabledBlock:
    """A block is an open `with enabled()`, on any thread."""

    settings_after: Settings | None


_lock = fork_safe_lock()
_installation: Installation | None = None
_blocks: list[_EnabledBlock] = []


def enable(*, force: bool = False, cuda: bool | None = None) -> None:
    """Take PyTorch's pooling, convolution, norm and shuffle calls, on every thread, and start a new `report`.

    `force` takes even calls that would not gain, and `cuda=True` takes pools and depthwise convolutions on CUDA
    tensors too. Calling it again replaces these settings. Raises RuntimeError, and changes nothing, if this PyTorch
    does not fit.

    >>> import torch
    >>> enable()
    >>> y = torch.nn.MaxPool2d(3, 2, 1)(torch.zeros(1, 64, 112, 112))
    >>> disable()
    >>> report()
    op          calls  ran on    reason
    max_pool2d      1  slidewin
    """
    with _lock:
        _switch(Settings(bool(force), bool(cuda)))
        report()  # empties the gates' own counts
        _report.counts.clear()


def disable() -> None:
    """Give every call back to PyTorch. The `report` stays readable.

    >>> disable()
    """
    with _lock:
        _switch(None)


@contextmanager
def enabled(*, force: bool = False, cuda: bool | None = None) -> Iterator[None]:
    """Call `enable` for the length of a block, after which the earlier state returns.

    Of blocks that overlap, on several threads, the latest that is still open decides.

    >>> import torch
    >>> with enabled(force=True):
    ...     torch.nn.functional.avg_pool1d(torch.tensor([[1.0, 2.0, 4.0, 8.0]]), 2)
    tensor([[1.5000, 6.0000]])
    """
    with _lock:
        block = _EnabledBlock(None if _installation is None else _installation.settings)
        enable(force=force, cuda=cuda)
        _blocks.append(block)
    try:
        yield
    finally:
        with _lock:
            place = _blocks.index(block)
            del _blocks[place]
            if place < len(_blocks):
                _blocks[place].settings_after = block.settings_after
            else:
                _switch(block.settings_after)


def report() -> Report:
    """Tell which calls ran on slidewin since the last `enable`, which went to PyTorch, and why, as a table.

    >>> import torch
    >>> with enabled():
    ...     y = torch.nn.Conv2d(3, 8, 3)(torch.zeros(1, 3, 4, 4))
    >>> report()[0]
    Record(op='convolution', ran=False, reason='too small to gain', count=1)
    """
    with _lock:
        if _installation is not None:
            _installation.update_report()
        return _report.snapshot()


def explain(model: Callable[..., object], *inputs: object, freeze: bool = False) -> Explanation:
    """Where the time goes under `torch.compile(model, backend="slidewin")`, and what is left to PyTorch.

    It calls the model several times, and gives a list of steps that prints as a table. For a module in training mode,
    those of the backward pass are among them.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.LogSigmoid()).eval()
    >>> [(step.operators, step.reason) for step in explain(model, torch.zeros(1, 3, 8, 8))[1:-1]]
    [(('convolution', 'relu'), ''), (('log_sigmoid_forward',), 'no kernel for this operator')]
    """
    from slidewin.torch._backend.timeline import explain_model  # which imports PyTorch's compiler

    return explain_model(model, inputs, freeze)


def _switch(settings: Settings | None) -> None:
    global _installation
    earlier = _installation
    if settings == (None if earlier is None else earlier.settings):
        return
    if earlier is None:
        _compatibility.check()  # which holds for as long as the drop-in stays on
    else:
        earlier.remove()
        _installation = None
    if settings is None:
        return
    try:
        _installation = Installation(settings)
    except RuntimeError:
        if earlier is not None:
            _installation = Installation(earlier.settings)
        raise


atexit.register(disable)  # a finaliser may still pool when our modules have been torn down
