from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def seeded_and_left_disabled():
    import torch

    import slidewin.torch

    torch.manual_seed(0)
    yield
    slidewin.torch.disable()


@pytest.fixture
def idle_kernels(monkeypatch, request):
    """No value is read, so no kernel runs, and many more calls can be tried."""
    from slidewin._arrays.tensors import programs
    from slidewin._core import cache

    idle = SimpleNamespace(nbytes=0, run=lambda team, addresses: 0)
    monkeypatch.setattr(programs, "lower", lambda *_: None)
    monkeypatch.setattr(programs, "link", lambda program: idle)
    request.addfinalizer(cache.clear)
