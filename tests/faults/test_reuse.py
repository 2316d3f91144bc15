"""The memory of large results is used again, but never while anything refers to it."""

import io
import pickle
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import slidewin
from slidewin._core import cache, reuse
from slidewin._runtime import compiler
from slidewin._runtime.worker import work

SHAPE = (1100, 1024)
SIZE = 4 * 1100 * 1024


@pytest.fixture(autouse=True)
def _as_at_the_start():
    limit = slidewin.get_reuse_limit()
    slidewin.release_memory()
    yield
    slidewin.set_reuse_limit(limit)
    slidewin.release_memory()


@pytest.fixture(params=[np.asarray, torch.from_numpy], ids=["numpy", "tensor"])
def kind(request):
    return request.param


def filled(kind, value, rows=SHAPE[0]):
    return slidewin.max_pool(kind(np.full((rows, SHAPE[1]), value, np.float32)), 1)


def kept_result(kind, value=1):
    """A size is kept from its second request on."""
    filled(kind, 0)
    return filled(kind, value)


def address(array):
    return array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data


def kept_bytes():
    return sum(block.size for block in reuse._kept)


def test_a_dropped_result_is_reused(kind):
    first = address(kept_result(kind))
    others = [np.ones(SHAPE, np.float32), torch.ones(SHAPE)]  # would take its place, had it been freed
    assert address(filled(kind, 2)) == first not in map(address, others)


HOLDERS = {
    "itself": (lambda y: y, lambda held: held),
    "view": (lambda y: y[5:, ::2].T, lambda held: held),
    "dlpack": (np.from_dlpack, lambda held: held),
    "buffer": (lambda y: memoryview(np.asarray(y)), np.asarray),
    "tensor": (lambda y: torch.as_tensor(y).detach(), lambda held: held),
    "storage": (lambda y: torch.as_tensor(y).untyped_storage(), lambda held: torch.empty(0).set_(held)),
    "graph": (lambda y: torch.as_tensor(y) * torch.ones(1, requires_grad=True), lambda held: held.grad_fn._saved_self),
}


@pytest.mark.parametrize(("hold", "read"), HOLDERS.values(), ids=HOLDERS)
def test_what_is_still_referred_to_is_left_alone(kind, hold, read):
    held = hold(kept_result(kind, 7))
    for value in range(3):
        assert (filled(kind, value) == value).all()
    assert (read(held) == 7).all()


def test_a_weak_reference_to_a_storage_never_sees_another_result():
    storage = weakref.ref(kept_result(torch.from_numpy).untyped_storage())
    assert filled(torch.from_numpy, 2).untyped_storage() is not storage()


def test_a_weak_reference_to_a_base_never_sees_another_result():
    base = weakref.ref(kept_result(np.asarray).base)
    assert filled(np.asarray, 2).base is not base()


SPOILED_BASES = {
    "read-only": lambda base: base.setflags(write=False),
    "reshaped": lambda base: base.resize((2, base.size // 2), refcheck=False),
}


@pytest.mark.parametrize("spoil", SPOILED_BASES.values(), ids=SPOILED_BASES)
def test_a_base_that_was_changed_is_not_reused(spoil):
    base = kept_result(np.asarray).base
    shape = base.shape
    spoil(base)
    del base
    y = filled(np.asarray, 2)
    y += 1
    assert y.base.shape == shape
    assert (y == 3).all()
    assert kept_bytes() <= y.base.size


@pytest.mark.parametrize("size", [8, 2 * SIZE])
def test_a_base_cannot_be_resized(size):
    with pytest.raises(ValueError, match="does not own its data"):
        kept_result(np.asarray).base.resize(size, refcheck=False)


@pytest.mark.parametrize(
    "spoil",
    [lambda y: y.untyped_storage().resize_(8), lambda y: y.resize_(2 * SIZE), torch.Tensor.share_memory_, np.asarray],
    ids=["shrunk", "grown", "shared", "fixed"],
)
def test_a_storage_that_was_changed_is_not_reused(spoil):
    spoil(kept_result(torch.from_numpy))
    y = filled(torch.from_numpy, 2)
    assert (y.untyped_storage().nbytes(), y.is_shared()) == (SIZE, False)
    assert (y.resize_(2 * SHAPE[0], SHAPE[1])[: SHAPE[0]] == 2).all()
    assert kept_bytes() <= SIZE


def test_a_reused_tensor_is_like_any_other():
    with torch.inference_mode():
        assert kept_result(torch.from_numpy).is_inference()
    y, file = filled(torch.from_numpy, 3), io.BytesIO()
    assert (y._version, y._base, y.storage_offset(), y.is_inference()) == (0, None, 0, False)
    torch.save(y, file)
    assert file.tell() < SIZE + 4096
    x = torch.ones(SHAPE, requires_grad=True)
    slidewin.avg_pool(x, 1).mul_(3).sum().backward()
    assert (x.grad == 3).all()


def test_a_reused_array_is_writable_even_if_the_last_was_not():
    kept_result(np.asarray).setflags(write=False)
    y = filled(np.asarray, 3)
    y += 1
    assert len(pickle.dumps(y)) < SIZE + 4096
    assert (y == 4).all()


def test_kept_memory_is_bounded_and_can_be_released(kind):
    slidewin.set_reuse_limit(4 * SIZE)
    results = [filled(kind, value) for value in range(9)]
    assert 2 * SIZE < kept_bytes() <= 4 * SIZE
    slidewin.release_memory()
    assert kept_bytes() == 0
    assert [float(y.max()) for y in results] == list(range(9))


def test_reuse_can_be_switched_off(kind):
    kept_result(kind)
    slidewin.set_reuse_limit(0)
    assert (kept_result(kind, 5) == 5).all()
    assert (kept_bytes(), reuse.workspaces) == (0, [])


@pytest.mark.parametrize("give_up", [slidewin.release_memory, lambda: slidewin.set_reuse_limit(0)], ids=["once", "off"])
@pytest.mark.parametrize("earlier_calls", [0, 1])
def test_a_call_under_way_keeps_nothing_that_was_given_up(monkeypatch, give_up, earlier_calls):
    x, worker = np.ones((9, 9), np.float32), compiler.load_routine(work)
    for _ in range(earlier_calls):
        slidewin.max_pool(x, 2)
    assert len(reuse.workspaces) == earlier_calls
    call, meanwhile = worker.call, threading.Thread(target=give_up)
    monkeypatch.setattr(worker, "call", lambda words: (meanwhile.start(), meanwhile.join(), call(words)))
    cache.clear()
    assert slidewin.max_pool(x, 2).all()
    cache.clear()
    assert meanwhile.ident and reuse.workspaces == []


def test_a_stream_of_new_sizes_keeps_nothing():
    for rows in range(1100, 1110):
        filled(torch.from_numpy, 1, rows)
    assert kept_bytes() == 0


def test_a_result_that_is_made_beside_a_compiled_function_stays_its_own(kind):
    """While any thread is inside one, Python calls functions another way, and counts other references."""
    has_entered, may_leave = queue.SimpleQueue(), queue.SimpleQueue()

    def wait():
        has_entered.put(None)
        may_leave.get()

    waiting = threading.Thread(target=torch.compile(wait, backend="eager"))
    waiting.start()
    try:
        has_entered.get()
        live = kept_result(kind, 7)
    finally:
        may_leave.put(None)
        waiting.join()
    assert (filled(kind, 2) == 2).all()
    assert (live == 7).all()


def test_a_storage_in_use_stays_an_ordinary_one():
    live = kept_result(torch.from_numpy, 7)
    filled(torch.from_numpy, 2)
    assert (type(live.untyped_storage()), vars(live.untyped_storage())) == (torch.UntypedStorage, {})


def test_a_lazy_clone_keeps_its_values():
    clone = torch._lazy_clone(kept_result(torch.from_numpy, 7))
    assert (filled(torch.from_numpy, 2) == 2).all()
    assert (clone == 7).all()


def test_threads_never_share_a_block(kind):
    def is_right(value):
        y = filled(kind, value)
        filled(kind, -1)
        return bool((y == value).all())

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(is_right, range(60)))


@pytest.mark.parametrize(("limit", "error"), [(-1, ValueError), (1e9, TypeError), (True, TypeError), (None, TypeError)])
def test_a_bad_limit_is_refused(limit, error):
    with pytest.raises(error, match="nbytes"):
        slidewin.set_reuse_limit(limit)
