"""Every public function on every family of backbone."""

import copy
import json

import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from torch.testing import assert_close

import tokenprune as tp
from tests.families import EVERY_FAMILY, FAMILIES, features, make, tensors
from tokenprune.fit.calibration import calibrate
from tokenprune.levers.width import narrowed
from tokenprune.search import trials

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
# The long fits see only our own block, so one family of each layout is enough. `.ci/release` runs them on all.
LAYOUTS = [
    "deit-distilled",
    "dinov3-swiglu",
    "eva02-base",
    "siglip",
    "non-square",
    "hf-registers",
    "hf-clip-classifier",
]


def unchanged_by_its_tests(name):
    model, x = make(name)
    before = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        yield model, x
    assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.fixture(scope="module", params=FAMILIES)
def case(request):
    yield from unchanged_by_its_tests(request.param)


@pytest.fixture(scope="module", params=FAMILIES if EVERY_FAMILY else LAYOUTS)
def layout(request):
    yield from unchanged_by_its_tests(request.param)


@pytest.fixture(autouse=True)
def brief_on_random_weights(request):
    if {"case", "layout"} & set(request.fixturenames) and "recall" not in request.node.name:
        request.getfixturevalue("brief_training")


def assert_drop_in(fast, model, x):
    ours, theirs = fast(x), model(x)
    assert type(ours) is type(theirs)
    assert [t.shape for t in tensors(ours)] == [t.shape for t in tensors(theirs)]
    assert all(t.isfinite().all() for t in tensors(ours))
    assert fast.forward_features(x).shape == features(model, x).shape
    assert_close(fast.forward_features(x)[1:2], fast.forward_features(x[1:2]), **CLOSE)


def assert_round_trip(fast, x, folder):
    loaded = tp.load(tp.save(fast, folder))
    assert_close(tensors(loaded(x)), tensors(fast(x)))
    assert loaded.preprocess == fast.preprocess


def test_nothing_pruned_is_dense(case):
    model, x = case
    same = tp.prune_tokens(model, x, keep=1.0)
    assert_close(tensors(same(x)), tensors(model(x)), **CLOSE)
    assert_close(same.forward_features(x), features(model, x), **CLOSE)
    assert sum(p.numel() for p in same.parameters()) == sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("budget", [{"keep": 0.25}, {"epsilon": 0.3}], ids=str)
def test_prune_tokens(case, budget, tmp_path):
    model, x = case
    fast, lengths = tp.prune_tokens(model, x, **budget), []
    assert_drop_in(fast, model, x)
    assert_round_trip(fast, x, tmp_path)
    fast.blocks[-1].mlp.register_forward_hook(lambda _, inputs, out: lengths.append(out.shape[:2].numel()))
    chosen = fast.select(x)
    assert chosen.mask.shape == (len(x), features(model, x).shape[1] - fast.num_prefix_tokens)
    assert lengths == [chosen.k.sum() + len(x) * fast.num_prefix_tokens]
    assert chosen.k.max() < chosen.mask.shape[1]


def test_removing_heads_equals_masking(case, tmp_path):
    model, x = case
    plan = {0: [1], 2: [0, 1]}
    small = tp.remove_heads(model, plan)
    assert_close(small.forward_features(x), tp.mask_heads(model, plan).forward_features(x), **CLOSE)
    assert (small.forward_features(x) - features(model, x)).abs().max() > 0.01
    assert_round_trip(small, x, tmp_path)


def test_heads_and_blocks_are_pruned(layout, tmp_path):
    model, x = layout
    scores = tp.score_heads(model, x)
    assert scores.shape == (4, 2) and (scores > 0).all()
    small = tp.prune_blocks(tp.prune_heads(model, x, remove=3), x, remove=1)
    assert len(small.live_blocks()) == 3
    assert_drop_in(small, model, x)
    assert_round_trip(small, x, tmp_path)


def test_mlps_are_narrowed(layout, tmp_path):
    model, x = layout
    dense = tp.prunable(model)
    before = sum(block.mlp.fc2.in_features for block in dense.blocks)
    slim = narrowed(calibrate(dense, x), {(n, "mlp"): 1 for n in range(4)}, 32, depth=4)
    assert sum(block.mlp.fc2.in_features for block in slim.blocks) == before - 32
    assert torch.cosine_similarity(slim.forward_features(x), features(model, x), dim=-1).mean() > 0.98
    assert_drop_in(slim, model, x)
    assert_round_trip(slim, x, tmp_path)


@pytest.mark.slow
def test_recall_distill_and_evaluate(layout, flop_clock):
    model, x = layout
    masks, head = torch.zeros(len(x), *x.shape[2:], dtype=torch.bool), torch.nn.Linear(32, 1)
    masks[:, 8:14, 8:14] = True
    fast = tp.prune_tokens(model, x, recall=0.8, masks=masks, head=head)
    trained = tp.distill(fast, model, x, minutes=0.002, head=head, progress=False)
    assert torch.equal(trained.select(x).mask, fast.select(x).mask)
    report = tp.evaluate(model, trained, x, head=head, masks=masks)
    assert report["lesion_recall"] >= 0.8 and report["recall_promised"] == 0.8 and report["gflops"] > 0


@pytest.mark.slow
def test_compress(layout, flop_clock, tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "MOST_TRIALS", 3)
    model, x = layout
    fast = tp.compress(model, x, speedup=1.5, progress=False)
    assert fast.notes["compress"]["speedup"] >= 1.48
    assert_drop_in(fast, model, x)
    assert_round_trip(fast, x, tmp_path)


def test_files_are_embedded_and_drawn(case, tmp_path):
    model, x = case
    Image.effect_mandelbrot((50, 40), (-2, -1, 1, 1), 50).save(tmp_path / "a.png")
    assert tp.embed(model, tmp_path / "a.png", tmp_path / "out", patches=True, progress=False) == {}
    (row,) = json.loads((tmp_path / "out/index.json").read_text())["rows"]
    stored, same = load_file(tmp_path / "out" / row["shard"]), tp.prunable(model)
    dense = features(model, same.preprocess.load(tmp_path / "a.png"))
    assert_close(stored["patches"], dense[:, same.num_prefix_tokens :], **CLOSE)
    assert stored["pooled"].ndim == 2
    assert len(tp.show_kept(same, tmp_path / "a.png").axes) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dinov2-registers", "dinov3", "hf-dinov2", "hf-dinov3", "hf-vit"])
@torch.no_grad()
def test_other_resolutions(name):
    model, x = make(name)
    other, options = torch.randn(2, 3, 48, 40), {"interpolate_pos_encoding": True} if name == "hf-vit" else {}
    assert_close(tensors(tp.prunable(model)(other, **options)), tensors(model(other, **options)), **CLOSE)
    fast = tp.prune_tokens(model, x, keep=0.5)
    assert fast.select(other).k.tolist() == [15, 15]
    assert tensors(fast(other, **options))[0].shape == tensors(model(other, **options))[0].shape


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hf-vit", "hf-dinov2-classifier", "hf-dinov3", "hf-clip", "hf-siglip"])
@torch.no_grad()
def test_hidden_states(name):
    model, x = make(name)
    ours, theirs = (each(x, output_hidden_states=True) for each in (tp.prunable(model), model))
    assert_close(ours.hidden_states, theirs.hidden_states, **CLOSE)
    assert_close(ours[0], theirs[0], **CLOSE)
    with pytest.raises(ValueError, match="no full hidden state"):
        tp.prune_tokens(model, x, keep=0.5)(x, output_hidden_states=True)


@pytest.mark.parametrize("name", ["dinov2-registers", "dinov3", "non-square"])
@torch.no_grad()
def test_intermediates(name):
    model, x = make(name)
    options = {"norm": True, "return_prefix_tokens": True}
    assert_close(*(m.forward_intermediates(x, [1, -1], **options) for m in (tp.prunable(model), model)), **CLOSE)
    fast = tp.prune_tokens(model, x, keep=0.5, block=2)
    final, early = fast.forward_intermediates(x, [0, 1])
    assert_close(early, model.forward_intermediates(x, [0, 1])[1], **CLOSE)
    assert_close(final, fast.forward_features(x), **CLOSE)
    with pytest.raises(ValueError, match=r"blocks \[2, 3\]"):
        fast.forward_intermediates(x, 2)


def beit_with_its_position_bias():
    model = timm.create_model("beit_base_patch16_224", depth=1)
    torch.nn.init.normal_(model.blocks[0].attn.relative_position_bias_table, std=3)
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.create_model("swin_tiny_patch4_window7_224", embed_dim=24, depths=(1, 1, 1, 1)),
        lambda: timm.create_model("test_convnext"),
        beit_with_its_position_bias,
        lambda: hf.ResNetModel(hf.ResNetConfig(depths=[1], hidden_sizes=[8])),
    ],
)
def test_other_architectures_are_refused_by_name(build):
    model = build()
    with pytest.raises(TypeError, match=f"{type(model).__name__} is not a supported"):
        tp.compress(model, "never/read", speedup=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deit_tiny_patch16_224.fb_in1k", "facebook/dinov2-small"])
@torch.no_grad()
def test_pretrained(name, tmp_path):
    from tests.pictures import shipped_images
    from tokenprune.vit.hub import open_model

    model = open_model(name)
    translated = tp.prunable(model)
    preprocess = translated.preprocess
    assert preprocess == tp.Preprocess((224, 224), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert name in translated.dense["source"]
    crops, whole = shipped_images(preprocess)
    fast = tp.prune_tokens(model, crops[:16], keep=0.5)
    assert torch.cosine_similarity(fast.forward_features(whole)[:, 0], features(model, whole)[:, 0]).mean() > 0.7
    assert_round_trip(fast, whole, tmp_path)
