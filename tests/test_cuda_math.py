"""The mathematics gives on a GPU what it gives on a CPU."""

import pytest
import torch

from tokenprune.coverage import coding_rate, energy, rankme
from tokenprune.gumbel import gumbel_sigmoid
from tokenprune.pruner import ConstrainedPruner
from tokenprune.select import select_by_score, select_tokens
from tokenprune.subspace import fit_subspace

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
functionals = pytest.mark.parametrize("fn", [energy, coding_rate, rankme])


@pytest.fixture
def tokens():
    Z = torch.randn(4, 96, 48, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, -1, 48)
    return Z, fit_subspace(Z, 16).projector


@functionals
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_functionals_match_the_cpu_under_autocast(fn, dtype, tokens):
    Z, P_L = tokens[0].to(dtype), tokens[1]
    mask = (Z[..., 0] > 0).float().cuda().requires_grad_()
    with torch.autocast("cuda"):
        value = fn(Z.cuda(), P_L.cuda(), mask)
    torch.testing.assert_close(value.cpu(), fn(Z, P_L, mask.cpu()), rtol=1e-4, atol=0)
    assert value.is_cuda and torch.autograd.grad(value.sum(), mask)[0].isfinite().all()


@functionals
def test_solvers_match_the_cpu(fn, tokens):
    Z, P_L = tokens
    epsilon = 0.05 * fn(Z, P_L)
    for budget in {"keep": 0.25}, {"epsilon": epsilon}:
        chosen = select_tokens(Z.cuda(), P_L.cuda(), coverage_fn=fn, **budget)
        assert all(field.is_cuda for field in chosen)
        assert torch.equal(chosen.mask.cpu(), select_tokens(Z, P_L, coverage_fn=fn, **budget).mask)
    pruner = ConstrainedPruner(0, coverage_fn=fn)
    on_gpu, on_cpu = (pruner.fit_batch(Z.to(device), P_L.to(device), epsilon=epsilon) for device in ("cuda", "cpu"))
    for ours, expected in zip(on_gpu, on_cpu, strict=True):
        assert ours.satisfied and ours.mask.is_cuda and torch.equal(ours.mask.cpu(), expected.mask)


def test_a_fixed_budget_by_score_does_not_synchronise():
    score = torch.rand(4, 96, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        chosen = select_by_score(score, keep=0.25)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert chosen.k.tolist() == [24] * 4


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_gumbel_takes_a_generator_on_either_device(device):
    mask = gumbel_sigmoid(torch.zeros(10_000, device="cuda"), generator=torch.Generator(device).manual_seed(0))
    assert mask.is_cuda and mask.mean().item() == pytest.approx(0.5, abs=0.03)


def test_subspace_matches_the_cpu(tokens):
    Z, P_L = tokens
    torch.testing.assert_close(fit_subspace(Z.cuda(), 16).projector, P_L.cuda())
