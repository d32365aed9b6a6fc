import gc
import itertools
import os
from types import SimpleNamespace

import pytest
import torch

from tokenprune.deploy import exporting
from tokenprune.fit import budget, scout, tuning
from tokenprune.search import contest, costs, timing
from tokenprune.theory.ridge import descend
from tokenprune.tools import pairs

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any test imports ONNX Runtime


def pytest_collection_finish():
    """The garbage collector would otherwise go through all that was imported, again and again."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """The test models are too small to share among threads."""
    torch.set_num_threads(1)


@pytest.fixture
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def brief_training(monkeypatch):
    """A scout or a model needs its full training only where a test checks what it finds."""
    monkeypatch.setattr(scout, "descend", lambda module, loss, _, *a, **k: descend(module, loss, 8, *a, **k))
    monkeypatch.setattr(tuning, "BRIEF_STEPS", 4)


@pytest.fixture
def flop_clock(monkeypatch):
    """Time goes by FLOPs, so that the search is tested without depending on the machine's load."""

    def race(calls, *_, **__):
        return torch.tensor([[float(timing.count_flops(call)) for call in calls]], dtype=torch.float64)

    for module in (timing, costs, contest, pairs, exporting):
        monkeypatch.setattr(module, "race", race)


@pytest.fixture
def step_clock(monkeypatch):
    """Each look at the clock takes a second, so that a minute is always the same number of steps."""
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
