"""Random models against eager PyTorch. `--graphs 1000:3000` runs those seeds in the place of the usual few."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from random_models import RandomModel

QUICK, USUAL = 8, 40
"""How many seeds the quick tests take, and how many they and the slow ones take together."""
KINDS = [
    "inference", "frozen", "training", "changing", "inference", "threads", "training", "sizes", "frozen", "training32",
]  # fmt: skip
LEFT_TO_PYTORCH = {"softmax", "log_softmax", "select_scatter", "lift_fresh_copy", "fill", "sum"}


def pytest_generate_tests(metafunc):
    if chosen := metafunc.config.getoption("graphs"):
        seeds = [pytest.param(seed) for seed in range(*map(int, chosen.split(":")))]
    else:
        seeds = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK)) for seed in range(USUAL)]
    metafunc.parametrize("seed", seeds)


@pytest.mark.slow
def test_agrees_with_eager(seed, backend, request):
    kind = KINDS[seed % len(KINDS)]
    if kind == "training":
        request.getfixturevalue("small_turns")
    globals()[kind](seed, backend)
    backend.assert_kernels_ran()


def drawn(seed, backend, **options):
    model = RandomModel(seed, **options)
    print(model.source, model.shape, model.orders, model, sep="\n")
    backend.compares_strides = not model.has_open_formats
    return model


def inference(seed, backend, freeze=False):
    model = drawn(seed, backend)
    backend.check(model, *model.inputs(), left=None, freeze=freeze, fullgraph=True)
    assert {name for name, reason in backend.left if reason != "a tensor is empty"} <= LEFT_TO_PYTORCH


def frozen(seed, backend):
    inference(seed, backend, freeze=True)


def training(seed, backend):
    """In float64, since in float32 rounding may carry a value across a kink."""
    model = drawn(seed, backend, dtype=torch.float64).train()
    # PyTorch's gradient of hardsigmoid has a float32 constant.
    scale = 1e5 if model.narrowest == torch.float64 else 2e7
    backend.check_training(model, *model.inputs(), left=None, scale=scale, fullgraph=True)


def training32(seed, backend):
    model = drawn(seed, backend).train()
    backend.check_training(model, *model.inputs(), left=None, scale=5, fullgraph=True)


def changing(seed, backend):
    """The weights of a frozen model change between calls, in each of the usual ways."""
    model = drawn(seed, backend)
    compiled, start = backend.check(model, *model.inputs(), left=None, freeze=True), copy.deepcopy(model.state_dict())

    def step():
        sum([y.sum() for y in model(*model.inputs())]).backward()
        torch.optim.Adam(model.parameters(), 0.02, fused=seed % 20 < 10).step()

    def move_statistics():
        with torch.no_grad():
            model.train()(*model.inputs())
        model.eval()

    for change in [*model.rng.sample([step, move_statistics], 2), lambda: model.load_state_dict(start)]:
        change()
        backend.compare(compiled, model, *model.inputs())


def threads(seed, backend):
    model = drawn(seed, backend, large=True)
    compiled = backend.check(model, *model.inputs(), left=None, freeze=seed % 20 < 10)
    inputs = [model.inputs() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda each: compiled(*each)), inputs * 3))
    with torch.no_grad():
        backend.assert_same(results, [model(*each) for each in inputs] * 3)


def sizes(seed, backend):
    model = drawn(seed, backend, resizable=True)
    compiled = backend.compile(model, freeze=seed % 20 < 10)
    for elements in model.rng.sample([60, 300, 1000, 2000, 8000], 4):
        side = round(elements ** (1 / model.rank))
        backend.compare(compiled, model, *model.inputs(range(side, side + model.rank)))
