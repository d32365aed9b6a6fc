"""`compress` and `distill` are judged here on new scans, and not by their own notes."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import tokenprune as tp
from benchmarks.baselines import truncation
from tokenprune.fit.calibration import Calibration, fitting
from tokenprune.samples import phantoms, tiny_vit
from tokenprune.search import distillation, timing

SCANS, NEW = phantoms(32)[0], phantoms(16, seed=1)[0]


@torch.no_grad()
def error(fast, model):
    return float(F.mse_loss(fast.forward_features(NEW), model.forward_features(NEW)))


@pytest.fixture
def step_clock(monkeypatch):
    """Each look at the clock takes a second, so that a minute is always the same number of steps."""
    monkeypatch.setattr(distillation, "time", SimpleNamespace(perf_counter=itertools.count().__next__))


def test_distill_learns(step_clock):
    model = tiny_vit(depth=2)
    damaged = tp.remove_heads(model, {0: [0, 1, 2], 1: [0, 1, 2]})
    trained = tp.distill(damaged, model, SCANS, minutes=6, progress=False)
    assert error(trained, model) < error(damaged, model) / 2


def test_compress_beats_a_truncation_that_is_no_faster(flop_clock):
    model = tiny_vit()
    fast = tp.compress(model, SCANS, speedup=1.9, progress=False)
    with fitting():
        short = truncation(Calibration(tp.prunable(model), SCANS, None), 3)
    assert timing.speedup(model, short, NEW) <= 1.02 * timing.speedup(model, fast, NEW)
    assert error(fast, model) < 0.8 * error(short, model)
