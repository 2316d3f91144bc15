import pytest


@pytest.fixture(autouse=True)
def seeded_and_left_disabled():
    import torch

    import slidewin.torch

    torch.manual_seed(0)
    yield
    slidewin.torch.disable()
