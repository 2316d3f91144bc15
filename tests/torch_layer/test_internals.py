"""The explicit functions work on a PyTorch that lacks any of the private parts that they like to use."""

import operator
import re
from pathlib import Path

import pytest

import fresh

pytestmark = pytest.mark.slow

SOURCE = Path(__file__).parents[2] / "src" / "slidewin" / "_arrays" / "tensors" / "internals.py"
PRIVATE = [*re.findall(r'_private\(\s*"([\w.]+)"', SOURCE.read_text("utf-8")), "_C._dynamo.eval_frame"]
ONLY_FOR_SPEED = [name for name in PRIVATE if re.search("_dynamo|Use_Count|_version|autocast|_has_storage", name)]


def check_without(names):
    """PyTorch needs its parts itself, so they are hidden only while slidewin looks them up."""
    import torch
    import torch._dynamo

    look_up = operator.attrgetter
    operator.attrgetter = lambda *paths: look_up("nothing") if paths[0] in names else look_up(*paths)
    import slidewin._arrays.tensors.calls

    operator.attrgetter = look_up
    from torch_layer.calls import CALLS, value_and_gradients

    for call in [CALLS[name] for name in ("indices", "unpool", "conv")] * 2:
        found, expected = (value_and_gradients(function, call.inputs()) for function in (call.ours, call.theirs))
        torch.testing.assert_close(found, expected)
    x, out = torch.randn(1100, 1024), torch.empty(1100, 1024)
    assert all(torch.equal(slidewin.max_pool(x + turn, 1), x + turn) for turn in range(3))
    assert slidewin.max_pool(x, 1, out=out)._version > 0
    assert torch.equal(torch.func.vmap(lambda row: slidewin.max_pool(row, 1))(x), out)
    return type(slidewin.max_pool(x.requires_grad_(), 2).grad_fn).__name__


def test_kernels_still_run_without_what_only_saves_time():
    assert len(ONLY_FOR_SPEED) >= 5
    assert fresh.run(check_without, ONLY_FOR_SPEED) == "SlidewinBackward"


@pytest.mark.parametrize("names", [PRIVATE, ["_C._len_torch_dispatch_stack"]], ids=["all", "modes"])
def test_results_are_right_when_observers_cannot_be_asked_for(names):
    assert fresh.run(check_without, names)
