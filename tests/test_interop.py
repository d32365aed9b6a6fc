"""A pruned model works with the tools that people put around a model."""

import copy

import onnxruntime
import pytest
import timm.optim
import torch
from torch import nn
from torch.testing import assert_close

import tokenprune as tp
from tests.families import make, tensors
from tests.files import noise, picture

pytestmark = pytest.mark.usefixtures("brief_training")


def pruned(name, **budget):
    """A model with a gate and with a block that has no heads."""
    model, x = make(name)
    return tp.prune_tokens(tp.remove_heads(model, {0: [0], 2: [0, 1]}), x, **budget or {"keep": 0.5}), x


class Adapter(nn.Module):
    """Stands around a layer as LoRA does, and has no weight that could be read."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.calls = layer, 0

    def forward(self, x):
        self.calls += 1
        return self.layer(x)


@pytest.mark.parametrize("name", ["vit", "eva02", "hf-dinov3"])
@torch.no_grad()
def test_every_linear_layer_can_be_wrapped_or_quantised(name):
    fast, x = pruned(name)
    wrapped = copy.deepcopy(fast)
    adapters = {path: Adapter(layer) for path, layer in wrapped.named_modules() if isinstance(layer, nn.Linear)}
    for path, adapter in adapters.items():
        wrapped.set_submodule(path, adapter)
    assert_close(tensors(wrapped(x)), tensors(fast(x)))
    assert [path for path, adapter in adapters.items() if not adapter.calls] == []
    quantised = torch.ao.quantization.quantize_dynamic(fast, {nn.Linear})
    assert torch.cosine_similarity(quantised.forward_features(x), fast.forward_features(x), dim=-1).mean() > 0.95


@pytest.mark.parametrize("name", ["deit-distilled", "eva02", "siglip"])
def test_timm_gives_each_weight_the_rate_and_decay_that_it_had(name):
    def settings(model):
        groups = timm.optim.create_optimizer_v2(model, "adamw", weight_decay=0.05, layer_decay=0.5).param_groups
        found = {id(p): (group["lr_scale"], group["weight_decay"]) for group in groups for p in group["params"]}
        return {path.removeprefix("host."): found[id(p)] for path, p in model.named_parameters()}

    dense, fast = settings(make(name)[0]), settings(pruned(name)[0])
    shared = dense.keys() & fast.keys() - {"dist_token"}  # timm decays that one token, and we do not
    assert len(shared) > 30 and {path: fast[path] for path in shared} == {path: dense[path] for path in shared}


def test_an_adapted_model_is_evaluated_and_embedded_as_itself_but_not_cut(flop_clock, tmp_path):
    model, x = make("vit")
    fast = tp.remove_heads(model, {0: [0]})
    quantised = torch.ao.quantization.quantize_dynamic(fast, {nn.Linear})
    assert 0 < tp.evaluate(fast, quantised, x)["output_error"] < 0.2
    fast.blocks[1].attn.proj = adapter = Adapter(fast.blocks[1].attn.proj)
    with pytest.raises(ValueError, match="merge or undo"):
        tp.remove_heads(fast, {1: [0]})
    tp.embed(fast, image := picture(tmp_path / "a.png", noise()), tmp_path / "out", progress=False)
    adapter.calls = 99  # a setting that no weight shows, as LoRA's scale is
    with pytest.raises(ValueError, match="another model"):
        tp.embed(fast, image, tmp_path / "out", progress=False)


def test_layer_decay_on_a_transformers_model():
    fast, _ = pruned("hf-dinov2-classifier")
    groups = timm.optim.create_optimizer_v2(fast, "adamw", weight_decay=0.05, layer_decay=0.5).param_groups
    found = {id(p): (group["lr_scale"], group["weight_decay"]) for group in groups for p in group["params"]}
    assert found[id(fast.dinov2.embeddings.cls_token)] == (0.5**5, 0)
    assert found[id(fast.classifier.weight)] == (1, 0.05)


@pytest.mark.parametrize("name", ["dinov2-registers", "deit", "dinov3", "eva02", "hf-dinov2"])
@torch.no_grad()
def test_onnx_by_tracing(name, tmp_path):
    fast, x = pruned(name)
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "opset_version": 17, "dynamo": False}
    torch.onnx.export(fast, (x[:2],), tmp_path / "fast.onnx", **options)
    session = onnxruntime.InferenceSession(tmp_path / "fast.onnx")
    for batch in (x[:1], x[3:]):
        outputs = [torch.from_numpy(out) for out in session.run(None, {"x": batch.numpy()})]
        assert_close(outputs, tensors(fast(batch)), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_onnx_ranks_patches_that_all_have_a_tiny_probability(tmp_path):
    fast, x = pruned("dinov2")
    fast.gates["1"].scorer.out.bias -= 50
    torch.onnx.export(fast, (x,), tmp_path / "fast.onnx", input_names=["x"], dynamo=False)
    (output,) = onnxruntime.InferenceSession(tmp_path / "fast.onnx").run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(output), fast(x), atol=1e-4, rtol=1e-4)


def test_a_budget_for_each_image_refuses_to_be_traced():
    fast, x = pruned("dinov2", epsilon=0.3)
    with pytest.raises(RuntimeError, match="budget for each image"):
        torch.jit.trace(fast, x)


@pytest.mark.parametrize("name", ["deit", "eva02"])
@pytest.mark.parametrize(
    "budget", [{"keep": 1.0}, {"keep": 0.5}, {"epsilon": 0.3}, {"epsilon": 0.3, "coverage_fn": tp.rankme}], ids=len
)
def test_an_empty_batch(name, budget):
    fast, x = pruned(name, **budget)
    assert fast(x[:0]).shape == (0, *fast(x).shape[1:])
    assert fast.select(x[:0]).mask.shape == (0, 16)
