"""What goes wrong in other pruners, and the promises that hold for every pruned model."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import tokenprune as tp
from tests.families import make
from tokenprune.samples import phantoms, tiny_vit
from tokenprune.search import pruning, timing
from tokenprune.search.timing import count_flops
from tokenprune.theory.guarantee import recall_threshold
from tokenprune.vit.model import caller

quick = settings(max_examples=15, deadline=None, derandomize=True, database=None)
SCANS, MASKS = phantoms(32)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dinov3", "eva02", "dinov2-registers", "deit-distilled"])
@pytest.mark.parametrize("budget", [{"keep": 0.4}, {"epsilon": 0.3}], ids=str)
@torch.no_grad()
def test_dropping_tokens_equals_masking_them_in_timm(name, budget):
    """Rotary positions follow their tokens, and prefix tokens all stay."""
    model, x = make(name)
    fast = tp.prune_tokens(model, x, **budget, block=1, head=nn.Linear(32, 1))
    kept = nn.functional.pad(fast.select(x).mask, (model.num_prefix_tokens, 0), value=True)
    hidden = torch.zeros(kept.shape).masked_fill(~kept, -torch.inf)[:, None, None]
    for block in model.blocks[1:]:
        block.attn.register_forward_pre_hook(lambda _, a, k: (a, k | {"attn_mask": hidden}), with_kwargs=True)
    survivors = fast.trace(fast.embed(x), fast.grid(x)).parts[0][1]
    assert sorted(survivors.rows.tolist()) == kept.flatten().nonzero()[:, 0].tolist()
    assert_close(survivors.inputs[:, :32], model.forward_features(x).flatten(0, 1)[survivors.rows], atol=1e-4, rtol=0)


@torch.no_grad()
def test_mean_pooling_estimates_the_dense_mean():
    model = tiny_vit(global_pool="avg", class_token=False, fc_norm=False)
    fast, new = tp.prune_tokens(model, SCANS, keep=0.25), phantoms(8, seed=1)[0]
    over_kept = model.forward_features(new)[fast.select(new).mask].view(8, 16, -1).mean(1)
    assert (fast(new) - model(new)).norm() < 0.3 * (over_kept - model(new)).norm()


def test_tensors_really_shrink():
    model = tiny_vit()
    fast = tp.prune_tokens(model, SCANS, keep=0.25)
    assert count_flops(caller(fast, SCANS[:1])) < 0.7 * count_flops(caller(model, SCANS[:1]))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("name", ["dinov3", "vit"])
def test_dtypes_and_blank_images(name, dtype, tmp_path):
    model, x = make(name)
    fitted_in = tp.prune_tokens(tp.prune_heads(model.to(dtype), x, remove=2), x, keep=0.5)
    cast_after = tp.prune_tokens(model.float(), torch.cat([x, 0 * x[:2]]), epsilon=0.2).to(dtype)
    for fast in (fitted_in, cast_after, tp.load(tp.save(fitted_in, tmp_path))):
        assert {p.dtype for p in fast.parameters()} == {dtype}
        out = fast.forward_features(torch.cat([x[:1], 0 * x[:1]]).to(dtype))
        assert out.dtype == dtype and out.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_levers_compose_in_any_order(order, tmp_path, brief_training):
    levers = [
        lambda m: tp.prune_tokens(m, SCANS, keep=0.5),
        lambda m: tp.prune_heads(m, SCANS, remove=3),
        lambda m: tp.prune_blocks(m, SCANS, remove=1),
    ]
    fast = model = tiny_vit()
    for lever in order:
        fast = levers[lever](fast)
    fast = tp.load(tp.save(tp.distill(fast, model, SCANS, minutes=0.002, progress=False), tmp_path))
    assert len(fast.live_blocks()) == 5 and fast.select(SCANS).k.unique().tolist() == [32]
    assert torch.cosine_similarity(fast.forward_features(SCANS), model.forward_features(SCANS), dim=-1).mean() > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("head", [None, nn.Linear(48, 1)], ids=["no head", "head"])
def test_a_pruned_model_can_be_compressed(head, flop_clock, tmp_path):
    model = tiny_vit()
    given = tp.prune_tokens(tp.prune_blocks(model, SCANS, remove=2), SCANS, keep=0.75)
    fast = tp.load(tp.save(tp.compress(given, SCANS, speedup=1.5, head=head, progress=False), tmp_path))
    assert any(row["mlp_share"] < 1 for row in fast.notes["compress"]["tried"])
    assert timing.speedup(given, fast, SCANS) >= 1.48
    assert torch.cosine_similarity(fast.forward_features(SCANS), model.forward_features(SCANS), dim=-1).mean() > 0.9


@pytest.mark.slow
def test_the_same_call_gives_the_same_model_from_any_source():
    model, state = tiny_vit().train(), torch.get_rng_state()
    first = tp.prune_tokens(model, SCANS, keep=0.25)
    assert torch.equal(state, torch.get_rng_state()) and model.training and not first.training
    with torch.inference_mode():
        loader = DataLoader(TensorDataset(SCANS, torch.zeros(32)), batch_size=5)
        assert_close(tp.prune_tokens(model, loader, keep=0.25).state_dict(), first.state_dict())
    assert_close(tp.prune_tokens(model, iter(SCANS.split(7)), keep=0.25).state_dict(), first.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("budget", [{"keep": 0.25}, {"epsilon": 0.2}], ids=str)
def test_it_can_be_fine_tuned_with_a_new_head(budget):
    fast = tp.prune_tokens(tiny_vit(num_classes=3), SCANS, **budget).train()
    fast.head = nn.Linear(48, 7)
    fast(SCANS[:4]).square().sum().backward()
    assert fast(SCANS[:4]).shape == (4, 7)
    assert all(p.grad.any() for p in (fast.head.weight, fast.blocks[0].attn.qkv.weight, fast.patch_embed.proj.weight))
    assert not any(
        p.requires_grad for p in tp.prune_tokens(tiny_vit().requires_grad_(False), SCANS, **budget).parameters()
    )


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.pool, self.layers = pool, nn.Sequential(nn.Linear(48, 16), nn.Dropout(), nn.GELU(), nn.Linear(16, 3))

    def forward(self, features):
        return self.pool(self.layers(features))


@pytest.mark.slow
@pytest.mark.parametrize("pool", [lambda y: y[:, 1:], lambda y: y[:, 0], lambda y: y.amax(1), lambda y: y[..., :1]])
def test_any_differentiable_head(pool):
    torch.manual_seed(0)
    model, head = tiny_vit(), Pooled(pool)
    fast = tp.prune_tokens(model, SCANS, keep=0.25, head=head)
    assert head.training and all(p.grad is None and p.requires_grad for p in head.parameters())
    report = tp.evaluate(model, fast, phantoms(16, seed=1)[0], head=head)
    assert report["agreement"] > 0.8 and "that head only" in report["faithful_for"]


@pytest.mark.slow
def test_a_guarantee_ends_when_the_blocks_under_it_change(flop_clock):
    model = tiny_vit(embed_dim=96)
    fast = tp.compress(model, SCANS, speedup=2, recall=0.8, masks=MASKS, progress=False)
    assert fast.notes["compress"]["speedup"] >= 1.9
    assert tp.evaluate(model, fast, phantoms(64, seed=1)[0], masks=phantoms(64, seed=1)[1])["lesion_recall"] > 0.75
    assert tp.remove_heads(fast, {max(fast.live_blocks()): [0]}).promise == 0.8
    assert tp.remove_heads(fast, {0: [0]}).promise is None


@pytest.mark.parametrize(
    ("weight", "lapses"),
    [
        ("host.pos_embed", True),
        ("blocks.1.norm1.bias", True),
        ("gates.2.scorer.prior", True),
        ("blocks.2.norm1.bias", False),
        ("host.head.bias", False),
    ],
)
def test_a_promise_lapses_with_any_change_to_a_weight_under_it(weight, lapses, brief_training, flop_clock, tmp_path):
    model = tiny_vit(num_classes=2)
    fast = tp.prune_tokens(model, SCANS, recall=0.8, masks=MASKS, block=2)
    assert fast.promise == 0.8
    fast.get_parameter(weight).data += 1e-5
    assert (fast.promise is None) == (tp.load(tp.save(fast, tmp_path)).promise is None) == lapses
    assert ("recall_promised" not in tp.evaluate(model, fast, SCANS[:2])) == lapses


def test_a_promise_lapses_with_other_pixels_or_a_hook(brief_training):
    fast = tp.prune_tokens(tiny_vit(), SCANS, recall=0.8, masks=MASKS)
    assert tp.prunable(fast, preprocess=fast.preprocess).promise == 0.8
    assert tp.prunable(fast, preprocess=tp.Preprocess((64, 64), (0.9,) * 3, (0.1,) * 3)).promise is None
    with fast.patch_embed.register_forward_hook(lambda layer, inputs, output: -output):
        assert fast.promise is None


@pytest.mark.slow
def test_the_patients_that_set_the_threshold_do_not_decide_the_outcome(flop_clock, monkeypatch):
    """Their lesions are moved to where the gate does not look, which slows the model. It is still returned."""
    model, set_aside = tiny_vit(embed_dim=96, depth=12), pruning.set_aside

    def mislead(scans, recall):
        aside = set_aside(scans, recall)
        scans.lesion[aside] = 1.0
        return aside

    assert (
        tp.compress(model, SCANS, speedup=13, recall=0.8, masks=MASKS, progress=False).notes["compress"]["speedup"]
        >= 13
    )
    monkeypatch.setattr(pruning, "set_aside", mislead)
    calibrated = pruning.fit_recall_gate
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="short of speedup=13"):

        def then_slow(*arguments):
            patch.setattr(pruning.Costs, "measure", lambda *_, **__: 12.0)
            return calibrated(*arguments)

        patch.setattr(pruning, "fit_recall_gate", then_slow)
        slow = tp.compress(model, SCANS, speedup=13, recall=0.8, masks=MASKS, progress=False)
    assert slow.promise == 0.8 and slow.notes["compress"]["speedup"] < 13
    with pytest.raises(ValueError, match="out of reach with recall=0.8"):
        tp.compress(model, SCANS, speedup=13, recall=0.8, masks=torch.ones_like(MASKS), progress=False)


def test_heads_under_a_shared_norm_are_repaired_and_never_removed_exactly():
    model = tiny_vit(scale_attn_norm=True)
    with pytest.raises(ValueError, match="scale_attn_inner"):
        tp.remove_heads(model, {1: [0]})
    assert torch.cosine_similarity(tp.prune_heads(model, SCANS, remove=4)(SCANS), model(SCANS)).min() > 0.95


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: tp.prune_tokens(m, SCANS, keep=0.5, epsilon=0.1), "got keep and epsilon"),
        (lambda m: tp.prune_tokens(m, SCANS, keep=25), "at most 1"),
        (lambda m: tp.prune_tokens(m, SCANS * torch.nan, keep=0.5), "NaN"),
        (lambda m: tp.prune_tokens(m, SCANS, keep=0.5, block=6), "block must be one of"),
        (lambda m: tp.prune_tokens(m, SCANS, keep=0.5, masks=MASKS), "both or neither"),
        (lambda m: tp.prune_tokens(m, SCANS, recall=0.99, masks=MASKS), "at least 99 masks"),
        (lambda m: tp.prune_tokens(m, SCANS, recall=0.8, masks=MASKS, groups=[1, 2]), "2 groups for 32 images"),
        (lambda m: tp.prune_tokens(m, SCANS, keep=0.5, head=lambda f: f.sum()), "the output must be"),
        (lambda m: tp.remove_heads(m, {1: [4]}), "head 4 of block 1"),
        (lambda m: tp.remove_heads(m, {-1: [0]}), "at least 0"),
        (lambda m: tp.compress(m, SCANS, speedup=0.5), "at least 1"),
        (lambda m: tp.distill(m, tiny_vit(embed_dim=24), SCANS, minutes=1), "must match"),
        (lambda m: tp.evaluate(m, m, SCANS, labels=[0] * 32), "labels need a classifier"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny_vit())


@quick
@given(st.dictionaries(st.integers(0, 5), st.sets(st.integers(0, 3))), st.integers(0, 3))
@torch.no_grad()
def test_any_plan_in_two_steps_equals_masking(plan, first):
    model = tiny_vit()
    small = tp.remove_heads(model, {block: heads & {first} for block, heads in plan.items()})
    small = tp.remove_heads(small, {block: heads - {first} for block, heads in plan.items()})
    assert_close(small(SCANS[:2]), tp.mask_heads(model, plan)(SCANS[:2]), atol=1e-4, rtol=0)


@pytest.mark.slow
@quick
@given(st.floats(0.001, 0.999), st.booleans(), st.integers(0, 5), st.integers(1, 9))
@torch.no_grad()
def test_any_budget_is_met(share, fixed, block, count):
    fast = tp.prune_tokens(tiny_vit(), SCANS[:count], block=block, **{"keep" if fixed else "epsilon": share})
    chosen, score = fast.select(SCANS[-3:]), fast.trace(fast.embed(SCANS[-3:]), (8, 8)).cuts[0].score
    assert fast(SCANS[-3:]).isfinite().all() and (chosen.k >= 1).all()
    if fixed:
        assert chosen.k.tolist() == [max(1, round(64 * share))] * 3
    else:
        assert ((score * ~chosen.mask).sum(1) <= share * score.sum(1) + 1e-4).all()


@quick
@given(st.integers(0, 2**16), st.floats(0.5, 0.9))
def test_the_threshold_is_the_highest_that_is_safe(seed, recall):
    generator = torch.Generator().manual_seed(seed)
    score, lesion = torch.randint(20, (12, 10), generator=generator) / 20, torch.rand(12, 10, generator=generator)

    def risk(threshold):
        return (1 + ((score < threshold) * lesion).sum(1).div(lesion.sum(1)).sum()) / 13

    threshold = recall_threshold(score, lesion, recall)
    assert risk(threshold) <= 1 - recall + 1e-6 < risk(threshold + 0.01) + 2e-6
