"""Models that are compiled and served from several threads, each in a process of its own."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fresh

pytestmark = pytest.mark.slow

THREADS = 4


def compile_at_once():
    """Gives each thread's largest error."""
    barrier = threading.Barrier(THREADS)

    @torch.no_grad()
    def compile_and_call(number):
        model, x = nn.Sequential(nn.Conv2d(3, 8 + number, 3), nn.ReLU()), torch.randn(1, 3, 20, 20)
        barrier.wait()
        compiled = torch.compile(model, backend="slidewin", options={"freeze": number % 2 == 0})
        return float((compiled(x) - model(x)).abs().max())

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(compile_and_call, range(THREADS)))


def test_the_first_compile_may_come_from_several_threads():
    assert max(fresh.run(compile_at_once)) < 1e-5


def serve(name, least_calls, seconds=0):
    """Gives how many answers there were, and how many differed from the one that their input got alone."""
    import torchvision

    if name == "resnet18":
        model, shape = torchvision.models.resnet18().eval(), (1, 3, 224, 224)
    else:
        model, shape = nn.Sequential(nn.Conv2d(64, 64, 1), nn.MaxPool2d(3, 2, 1)), (1, 64, 112, 112)
    compiled = torch.inference_mode()(torch.compile(model, backend="slidewin", options={"freeze": name == "resnet18"}))
    inputs = [torch.randn(shape) for _ in range(THREADS)]
    expected = list(map(compiled, inputs))
    torch.testing.assert_close(expected, list(map(torch.no_grad()(model), inputs)), rtol=0, atol=1e-4)
    end = time.monotonic() + seconds

    def answers(x, wanted):
        are_right = []
        while len(are_right) < least_calls or time.monotonic() < end:
            are_right.append(torch.equal(compiled(x), wanted))
        return are_right

    with ThreadPoolExecutor(THREADS) as pool:
        are_right = [each for own in pool.map(answers, inputs, expected) for each in own]
    return len(are_right), are_right.count(False)


@pytest.mark.parametrize(("name", "calls"), [("stem", 200), ("resnet18", 30)])
def test_each_thread_gets_its_own_answer(name, calls):
    assert fresh.run(serve, name, calls) == [THREADS * calls, 0]
