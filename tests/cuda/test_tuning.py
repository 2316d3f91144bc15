"""The first call of a kind: choosing among the schedules, checking the result, and remembering both."""

from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton", reason="the CUDA kernels need Triton")

import torch

import accuracy
import slidewin
from operations import conv_op, pool_op
from slidewin._core import cache
from slidewin._cuda import launch, samples, standard, tuning, verdicts
from slidewin._ops.pool import PoolGradient

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("public")]
OPTIONS = dict(kernel_size=(2, 2))


def image(width=16, height=8):
    return torch.randn(1, height, width, generator=torch.Generator().manual_seed(0))


def pooled(stand_in, x):
    """Checks a pool, and returns the rows in a thread's tile for each launch that it made."""
    stand_in.launches.clear()
    accuracy.check_pool("max_pool", x, OPTIONS, slidewin.max_pool(x, **OPTIONS))
    return [rows_of(launched.call) for launched in stand_in.launches]


def rows_of(call):
    return next(len(argument.target.rows) for argument in call.arguments if hasattr(argument, "row_taps"))


def prefer(stand_in, rows):
    stand_in.cost = lambda call: 40 if rows_of(call) == rows else 50


def start_anew():
    """Forgets what a new process would not know."""
    cache.clear()
    verdicts._known.clear()


@pytest.mark.parametrize("rows", [1, 2])
def test_the_fastest_schedule_wins_and_is_remembered(stand_in, rows):
    prefer(stand_in, rows)
    first = pooled(stand_in, image())
    assert (set(first), first[-1]) == ({1, 2}, rows)
    assert pooled(stand_in, image()) == [rows]
    start_anew()
    assert pooled(stand_in, image()) == [rows]
    assert pooled(stand_in, image(24)) == [rows]  # a new size of the same kind


def test_another_gpu_or_a_far_larger_size_is_measured_anew(stand_in):
    pooled(stand_in, image())
    assert len(pooled(stand_in, image(64))) > 1
    start_anew()
    stand_in.name = "another GPU"
    assert len(pooled(stand_in, image())) > 1


def test_a_schedule_with_other_bits_cannot_win(stand_in):
    def spoil(call, buffers):
        buffers[1][0] ^= rows_of(call) == 1

    prefer(stand_in, 1)
    stand_in.after_launch = spoil
    assert pooled(stand_in, image())[-1] == 2


def test_a_capture_postpones_the_measurement(stand_in):
    prefer(stand_in, 1)
    with stand_in.graph(stand_in.CUDAGraph()):
        for _ in range(3):
            slidewin.max_pool(image(), **OPTIONS)
    assert [rows_of(launched.call) for launched in stand_in.launches] == [2, 2, 2]
    assert pooled(stand_in, image())[-1] == 1


def test_switched_off_it_measures_nothing_but_follows_what_is_known(stand_in, monkeypatch):
    prefer(stand_in, 1)
    pooled(stand_in, image())
    start_anew()
    monkeypatch.setenv("SLIDEWIN_CUDA_TUNING", "0")
    assert pooled(stand_in, image()) == [1]
    assert pooled(stand_in, image(64)) == [2]


def test_a_call_goes_on_if_measuring_runs_out_of_memory(stand_in, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(samples, "sample_inputs", exhausted)
    assert pooled(stand_in, image()) == [2]
    assert not verdicts._known


def test_a_call_goes_on_if_standard_operators_refuse_it(stand_in, monkeypatch):
    def refuse(*_):
        raise RuntimeError("not deterministic")

    monkeypatch.setattr(tuning, "run_standard", refuse)
    with pytest.warns(RuntimeWarning, match="could not be checked .not deterministic"):
        assert pooled(stand_in, image())[-1] == 2
    assert not verdicts._known


def test_a_check_that_would_take_gigabytes_is_left_out(stand_in, monkeypatch):
    long = pool_op("max_pool", (10**7,), "float32", dict(kernel_size=(501,), stride=1))
    many = pool_op("max_pool", (10**4, 10**3), "float32", dict(kernel_size=(501,), stride=1))
    assert standard.is_affordable(many) and not standard.is_affordable(long)
    monkeypatch.setattr(standard, "_MOST_PATCH_ELEMENTS", 100)
    assert pooled(stand_in, image()) == [2]


def test_results_that_are_all_subnormal_may_differ_by_a_step():
    expected = torch.full((4,), 3 * 2.0**-24, dtype=torch.float16)
    op = PoolGradient(pool_op("avg_pool", (4,), "float16", dict(kernel_size=(4,))))
    assert samples.are_close(op, expected + 2.0**-24, expected)
    assert not samples.are_close(op, expected * 10, expected)


def test_a_result_in_an_activations_tail_raises_no_alarm():
    op = conv_op((1, 1, 3), (1, 1, 3), "float32", dict(activation="gelu"))
    assert samples.are_close(op, torch.zeros(1), torch.tensor([-2e-9]))
    assert not samples.are_close(op, torch.zeros(1), torch.tensor([-0.01]))


def test_the_check_saves_nothing_through_the_callers_hooks(device):
    x, saved = image().to(device).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        slidewin.avg_pool(x, **OPTIONS).sum().backward()
    assert (saved, len(verdicts._known)) == ([], 2)
    assert (x.grad == 0.25).all()


def test_wrong_kernels_give_way_to_standard_operators_in_every_process(stand_in):
    stand_in.after_launch = lambda call, buffers: buffers[1][:4].fill(0)
    with pytest.warns(RuntimeWarning, match="another result than standard operators"):
        pooled(stand_in, torch.zeros(1, 8, 16))  # on which they would be right
    assert pooled(stand_in, image()) == []
    start_anew()
    with pytest.warns(RuntimeWarning, match="another result than standard operators"):
        assert pooled(stand_in, image()) == []


def test_kernels_that_cannot_be_built_give_way_too(stand_in, monkeypatch):
    def refuse(call):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(launch, "_loaded", {})
    monkeypatch.setattr(launch.KernelCall, "compile", refuse)
    x = image().requires_grad_()
    with pytest.warns(RuntimeWarning, match="could not be built .*C compiler"):
        y = slidewin.max_pool(x, **OPTIONS)
        y.sum().backward()
    accuracy.check_pool_backward("max_pool", x, OPTIONS, torch.ones_like(y), x.grad)
    assert not verdicts._known


def test_threads_measure_a_kind_once(stand_in):
    alone = len(pooled(stand_in, image(64)))
    stand_in.launches.clear()
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: slidewin.max_pool(x, **OPTIONS), [image()] * 4))
    assert len(stand_in.launches) == alone + 3
    for y in results:
        accuracy.check_pool("max_pool", image(), OPTIONS, y)


def test_measuring_leaves_the_random_numbers_and_the_inputs_alone(device):
    x = image().to(device)
    x[0, 0, 0] = torch.nan
    before, state = x.clone(), torch.get_rng_state()
    with torch.inference_mode():
        accuracy.check_pool("max_pool", x, OPTIONS, slidewin.max_pool(x, **OPTIONS))
    accuracy.assert_same_bits(x, before)
    assert torch.equal(torch.get_rng_state(), state)
    assert len(verdicts._known) == 1
