"""A fixed budget compiles and exports, and never waits for the device."""

import onnxruntime
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

import tokenprune as tp
from benchmarks.openvino_runner import openvino_outputs
from tests.families import EVERY_FAMILY, make, tensors
from tokenprune.samples import phantoms, tiny_vit
from tokenprune.vit import layers
from tokenprune.vit.gates import Gate
from tokenprune.vit.scorers import Projection, Scout
from tokenprune.vit.selectors import TopK


def pruned(name):
    model, x = make(name)
    return tp.prune_tokens(tp.remove_heads(model, {0: [0], 2: [0, 1]}), x, keep=0.5), x


COMPILED = ["dinov2-registers", "dinov3", "hf-clip-classifier", "deit", "siglip", "hf-dinov2"]


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPILED if EVERY_FAMILY else COMPILED[:3])
@torch.no_grad()
def test_one_graph_and_export(name):
    fast, x = pruned(name)
    torch.compiler.reset()
    assert_close(tensors(torch.compile(fast, fullgraph=True, backend="eager")(x)), tensors(fast(x)))
    program = torch.export.export(fast, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert_close(tensors(program.module()(x[:3])), tensors(fast(x[:3])))


@torch.no_grad()
def test_blocks_compile_one_by_one():
    fast, x = pruned("dinov2")
    expected = fast(x)
    torch.compiler.reset()
    for block in fast.blocks:
        block.compile(fullgraph=True, backend="eager")
    assert_close(fast(x), expected)


@pytest.mark.slow
@torch.no_grad()
def test_the_default_compiler():
    fast, x = pruned("dinov2")
    assert_close(torch.compile(fast, fullgraph=True)(x), fast(x), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@torch.no_grad()
def test_pytorchs_own_onnx_export_is_right_in_both_runtimes(tmp_path):
    model, x = make("deit")
    fast = tp.prune_tokens(model, x, keep=0.25, block=2)
    torch.onnx.export(fast, (x[:2],), tmp_path / "fast.onnx", input_names=["x"], dynamic_shapes=({0: "batch"},))
    session = onnxruntime.InferenceSession(tmp_path / "fast.onnx")
    for batch in (x[:1], x[:5]):
        outputs = [torch.from_numpy(out) for out in session.run(None, {"x": batch.numpy()})]
        for found in (outputs, openvino_outputs(tmp_path / "fast.onnx", batch, fixed_batch=True)):
            assert_close(found, tensors(fast(batch)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["dinov2-registers", "deit", "dinov3"])
def test_no_value_is_read_and_no_tensor_strays(name):
    """On the meta device, reading a value or mixing in a CPU tensor raises."""
    fast, x = pruned(name)
    assert fast.to("meta").forward_features(x.to("meta")).shape[0] == len(x)


def test_scoring_and_selection_take_memory_in_proportion_to_the_tokens():
    gate = Gate(Scout(Projection(64, 32, (16, 16))), TopK(0.25))

    def allocated(side):
        stream = layers.Stream(torch.randn(1, 1 + side * side, 64))
        with torch.no_grad(), torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            gate(stream, 1, (side, side))
        return sum(max(0, event.self_cpu_memory_usage) for event in profile.events())

    assert 0 < allocated(128) <= 1.2 * 16 * allocated(32)


def test_packed_attention_fits_the_flash_kernel(monkeypatch):
    monkeypatch.setattr(layers, "_has_flash", lambda q: True)
    with FakeTensorMode():
        q, k, v = torch.empty(1, 9, 3, 2, 64, dtype=torch.bfloat16).unbind(2)
        assert layers.attend(q, k, v, layers.Stream(q).packed((4, 5))).shape == (1, 9, 2, 64)


@torch.no_grad()
def test_a_budget_for_each_image_reads_only_its_lengths_from_the_device(brief_training, monkeypatch):
    x, reads = phantoms(8)[0], []
    fast = tp.prune_tokens(tiny_vit(depth=2), x, epsilon=0.3)
    for name in ("tolist", "item", "__bool__", "__float__", "__int__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda each, name=name, read=read: reads.append(name) or read(each))
    fast(x)
    assert reads == ["tolist"]
