"""The device checks, where there is a GPU. CI runs them on the CPU as part of `benchmarks.gpu`."""

from functools import partial

import pytest
import timm
import torch

import tokenprune as tp
from benchmarks.device_checks import CHECKS
from tokenprune.samples import phantoms, tiny_segmenter
from tokenprune.search import contest

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("check", CHECKS)
@torch.no_grad()
def test_on_cuda(check):
    check("cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@torch.no_grad()
def test_a_specialist_is_trained_on_cuda(dtype, flop_clock, step_clock, monkeypatch, tmp_path):
    """It starts from random weights, so that the test needs no download."""
    untrained = partial(timm.create_model, "mobilenetv3_large_100")
    monkeypatch.setattr(contest, "pretrained_network", lambda channels: untrained(in_chans=channels))
    model, x = tiny_segmenter().to("cuda", dtype), phantoms(64)[0]
    fast = tp.compress(model, x, speedup=7, minutes=20, progress=False)
    assert isinstance(fast, tp.Specialist) and tp.evaluate(model, fast, x, task="binary")["dice_with_dense"] > 0.3
    again, x = tp.load(tp.save(fast, tmp_path), into=model), x.to("cuda", dtype)
    assert torch.equal(again(x), fast(x))
