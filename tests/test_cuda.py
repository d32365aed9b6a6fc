"""The device checks, where there is a GPU. `.ci/release` runs them on the CPU as part of `benchmarks.gpu`."""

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


@pytest.fixture
def random_start(monkeypatch):
    """A specialist starts from random weights, so that the tests need no download."""
    untrained = partial(timm.create_model, "mobilenetv3_large_100")
    monkeypatch.setattr(contest, "pretrained_network", lambda channels: untrained(in_chans=channels))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@torch.no_grad()
def test_a_specialist_is_trained_on_cuda(dtype, flop_clock, step_clock, random_start, tmp_path):
    model, x = tiny_segmenter().to("cuda", dtype), phantoms(64)[0]
    fast = tp.compress(model, x, speedup=7, minutes=20, progress=False)
    assert isinstance(fast, tp.Specialist) and tp.evaluate(model, fast, x, task="binary")["dice_with_dense"] > 0.3
    again, x = tp.load(tp.save(fast, tmp_path), into=model), x.to("cuda", dtype)
    assert torch.equal(again(x), fast(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@torch.no_grad()
def test_a_cascade_is_fitted_on_cuda(dtype, flop_clock, step_clock, random_start, monkeypatch, tmp_path):
    monkeypatch.setattr(contest, "PLAIN", contest.BARE)
    monkeypatch.setattr(contest, "USEFUL_PIXELS", 32**2)
    model, x, new = tiny_segmenter().to("cuda", dtype), phantoms(64)[0], phantoms(32, seed=1)[0].to("cuda", dtype)
    fast = tp.compress(model, x, tolerance=0.1, minutes=30, progress=False)
    again = tp.load(tp.save(fast, tmp_path), into=model)
    report = tp.evaluate(model, again, new)
    assert report["tolerance_promised"] == 0.1 and report["findings_lost"] <= 0.1 and report["flop_ratio"] > 1
    assert torch.equal(again(new), fast(new)) and torch.allclose(fast(new + 2), model(new + 2), atol=0.1)


@torch.no_grad()
def test_a_model_on_cuda_is_exported_and_its_file_evaluated(flop_clock, brief_training, tmp_path):
    model, x = tiny_segmenter().to("cuda", torch.float16), phantoms(32)[0]
    fast = tp.prune_tokens(model, x, keep=0.5)
    tp.export(fast, tmp_path / "fast.onnx")
    of_file, of_model = (tp.evaluate(model, each, x) for each in (tmp_path / "fast.onnx", fast))
    assert of_file["dice_with_dense"] == pytest.approx(of_model["dice_with_dense"], abs=0.02)
    assert "<img" in of_model.save(tmp_path / "report.html").read_text(encoding="utf-8")
