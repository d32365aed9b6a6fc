"""Baselines for the solvers: the plain primal-dual loop, and exhaustive greedy search.

Coverage is computed here from singular values, apart from the package, so that it can also check the package.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tokenprune.theory.gumbel import gumbel_sigmoid, threshold_mask

# Singular values `(..., m)` of the kept rows of Y, and Y's dense shape, to a coverage `(...)`.
Spectral = Callable[[Tensor, int, int], Tensor]


def rankme_of(sigma: Tensor, n: int, d: int) -> Tensor:
    p = sigma / sigma.sum(-1, keepdim=True).clamp_min(torch.finfo(sigma.dtype).tiny) + 1e-7
    return (-(p * p.log()).sum(-1)).exp()


def coding_rate_of(sigma: Tensor, n: int, d: int, distortion: float = 0.5) -> Tensor:
    return (d / (n * distortion**2) * sigma.square()).log1p().sum(-1) / 2


def coverage_lost(Z: Tensor, P_L: Tensor, mask: Tensor, spectral: Spectral) -> float:
    """What one image's boolean `mask` loses, by a float64 SVD of the kept rows."""
    Y = Z.double() @ P_L.double()
    full, kept = (spectral(torch.linalg.svdvals(rows), *Y.shape) for rows in (Y, Y[mask]))
    return float(full - kept)


@torch.enable_grad()
def plain_loop(
    Z: Tensor,
    P_L: Tensor,
    epsilon: float,
    spectral: Spectral = rankme_of,
    *,
    steps: int = 200,
    lr: float = 0.5,
    eta_mu: float = 0.2,
    tau: float = 0.5,
    mu_init: float = 1.0,
    keep_init: float = 2.0,
    momentum: float = 0.9,
    mu_max: float = 1e4,
    cost_scale: float = 1.0,
    seed: int = 0,
) -> tuple[Tensor, list[float]]:
    """One image's mask, feasible or not, and the path of mu: zeroed rows and a full SVD every round."""

    def coverage(rows: Tensor) -> Tensor:
        Y = rows @ P_L
        return spectral(torch.linalg.svdvals(Y), *Y.shape)

    generator = torch.Generator(Z.device).manual_seed(seed)
    theta = torch.full((len(Z),), keep_init, device=Z.device, requires_grad=True)
    optimizer = torch.optim.SGD([theta], lr=lr, momentum=momentum)
    full, mu, path = coverage(Z), mu_init, []
    for _ in range(steps):
        mask = gumbel_sigmoid(theta, tau, generator=generator)
        violation = full - coverage(Z * mask[:, None]) - epsilon
        optimizer.zero_grad()
        (cost_scale * mask.sum() + mu * violation).backward()
        optimizer.step()
        mu = min(max(mu + eta_mu * violation.item(), 0.0), mu_max)
        path.append(mu)
    return threshold_mask(theta.detach()).bool(), path


def _after_each(Y: Tensor, kept: Tensor, spectral: Spectral, shape: tuple[int, int]) -> Tensor:
    """The coverage of the kept rows of `Y` plus one more, for every row that is not kept."""
    chosen, others = Y[kept], Y[~kept]
    k, r = chosen.shape
    if spectral is coding_rate_of:  # the determinant lemma gives the same numbers without a decomposition each
        scale = shape[1] / (shape[0] * 0.5**2)
        inner = torch.eye(r).to(Y) + scale * chosen.T @ chosen
        return (inner.logdet() + (scale * (others * torch.linalg.solve(inner, others.T).T).sum(-1)).log1p()) / 2
    if k < r:  # the smaller of the two Gram matrices
        grams = Y.new_empty(len(others), k + 1, k + 1)
        grams[:, :k, :k] = chosen @ chosen.T
        grams[:, k, :k] = grams[:, :k, k] = others @ chosen.T
        grams[:, k, k] = others.square().sum(-1)
    else:
        grams = chosen.T @ chosen + others[:, :, None] * others[:, None]
    sigma = torch.linalg.eigvalsh(grams).clamp_min(0).sqrt()
    return spectral(torch.nn.functional.pad(sigma, (0, min(k + 1, shape[1]) - sigma.shape[-1])), *shape)


def exhaustive_greedy(Z: Tensor, P_L: Tensor, epsilons: list[float], spectral: Spectral = rankme_of) -> list[int]:
    """For each epsilon, the tokens it takes when every step tries each token and adds the best. One image."""
    U, sigma, _ = torch.linalg.svd(Z.double() @ P_L.double(), full_matrices=False)
    shape = len(Z), P_L.shape[1]
    Y = (U * sigma)[:, sigma > 1e-6 * sigma[0]]
    full = float(spectral(sigma, *shape))
    kept, lost = torch.zeros(len(Y), dtype=torch.bool, device=Y.device), [full]
    while lost[-1] > min(epsilons) and not kept.all():
        values = _after_each(Y, kept, spectral, shape)
        # RankMe is 1 for any single token, so ties go to the longest.
        tied = values >= values.max() - 1e-12
        best = Y[~kept].square().sum(-1).where(tied, -1).argmax()
        kept[(~kept).nonzero()[best]] = True
        lost.append(full - float(values[best]))
    return [next((k for k, loss in enumerate(lost) if loss <= epsilon), len(Y)) for epsilon in epsilons]
