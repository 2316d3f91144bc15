import pytest
import torch

import slidewin
from slidewin._arrays.tensors import programs


@pytest.fixture(autouse=True)
def _poison_new_tensors(monkeypatch):
    """In this mode `torch.empty` fills with NaN or the largest integer, so an unwritten gradient shows."""

    def new_tensor(blueprint):
        return torch.empty_strided(blueprint.shape, blueprint.strides, dtype=blueprint.dtype, device="cpu")

    monkeypatch.setattr(programs, "new_tensor", new_tensor)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _restore_threads():
    ours, theirs = slidewin.get_num_threads(), torch.get_num_threads()
    yield
    slidewin.set_num_threads(ours)
    torch.set_num_threads(theirs)


@pytest.fixture(params=[False, True], ids=["first", "last"])
def channels_last(request):
    return request.param
