import pytest
import torch

from tokenprune import costs, evaluation, timing


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """The test models are too small to share among threads."""
    torch.set_num_threads(1)


@pytest.fixture
def flop_clock(monkeypatch):
    """Time goes by FLOPs, so that the search is tested without depending on the machine's load."""

    def race(calls, *_, **__):
        return torch.tensor([[float(timing.count_flops(call)) for call in calls]], dtype=torch.float64)

    for module in (timing, costs, evaluation):
        monkeypatch.setattr(module, "race", race)
