"""Measure the pruner and the direct solver against exhaustive greedy search and the plain loop.

`measure(Z, P_L)[functional][epsilon]` holds the figures. Every constraint is rechecked by a float64 SVD.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean, median
from typing import Any, TypeVar

import torch
from torch import Tensor

from benchmarks.plain_loop import Spectral, coding_rate_of, coverage_lost, exhaustive_greedy, plain_loop, rankme_of
from tokenprune.theory.coverage import Coverage, coding_rate, rankme
from tokenprune.theory.pruner import ConstrainedPruner
from tokenprune.theory.select import select_tokens

T = TypeVar("T")
FUNCTIONALS: dict[str, tuple[Coverage, Spectral]] = {
    "rankme": (rankme, rankme_of),
    "coding_rate": (coding_rate, coding_rate_of),
}


def _timed(solve: Callable[[Tensor], T], inputs: Sequence[Tensor]) -> tuple[list[T], float]:
    """`solve` on each input, and the median milliseconds per image. A short last batch is not timed."""
    results, times = [], []
    for Z in inputs:
        start = time.perf_counter()
        results.append(solve(Z))
        if Z.is_cuda:
            torch.cuda.synchronize(Z.device)
        if Z.shape == inputs[0].shape:
            times.append((time.perf_counter() - start) * 1e3 / Z.shape[:-2].numel())
    return results, median(times)


def _each_image(work: Callable[..., T], *per_image: Any) -> list[T]:
    """Untimed work, one image to a thread: small decompositions do not spread over cores by themselves."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(threads) as pool:
            return list(pool.map(work, *per_image))
    finally:
        torch.set_num_threads(threads)


def _quality(Z: Tensor, P_L: Tensor, masks: Tensor, epsilon: float, spectral: Spectral) -> dict[str, float]:
    """How `masks` fare on the first images of `Z`."""
    lost = _each_image(lambda z, mask: coverage_lost(z, P_L, mask, spectral), Z.cpu(), masks.cpu())
    return {
        "images": len(lost),
        "constraint_met": fmean(loss <= epsilon for loss in lost),
        "most_lost": max(lost),
        "mean_k": masks.sum().item() / len(masks),
    }


def _compare(
    Z: Tensor, P_L: Tensor, epsilon: float, name: str, greedy_k: float, batch_size: int, plain_images: int
) -> dict[str, Any]:
    """Every figure for one functional at one epsilon."""
    coverage_fn, spectral = FUNCTIONALS[name]
    pruner = ConstrainedPruner(epsilon, coverage_fn=coverage_fn)
    select = partial(select_tokens, P_L=P_L, epsilon=epsilon, coverage_fn=coverage_fn)
    quality = partial(_quality, Z, P_L.cpu(), epsilon=epsilon, spectral=spectral)
    few, batches = list(Z[:plain_images]), Z.split(batch_size)

    pruner.fit_image(Z[0], P_L)  # warm up
    select(batches[0])
    plain_loop(Z[0], P_L, epsilon, spectral, steps=2)
    plain, plain_ms = _timed(lambda z: plain_loop(z, P_L, epsilon, spectral)[0], few)
    _, image_ms = _timed(lambda z: pruner.fit_image(z, P_L), few * 3)
    fitted, batch_ms = _timed(lambda z: pruner.fit_batch(z, P_L), batches)
    selected, select_ms = _timed(select, batches)

    results = [result for batch in fitted for result in batch]
    ours = quality(torch.stack([result.mask for result in results]))
    direct = quality(torch.cat([selection.mask for selection in selected]))
    return {
        "greedy": {"mean_k": greedy_k},
        "plain_loop": {**quality(torch.stack(plain)), "ms_per_image": plain_ms},
        "pruner": {
            **ours,
            "k_over_greedy": ours["mean_k"] / greedy_k,
            "mean_repaired": fmean(result.repaired for result in results),
            "most_repaired": max(result.repaired for result in results),
            "mean_rounds": fmean(len(result.mu_trajectory) for result in results),
            "mean_mu": fmean(result.mu for result in results),
            "fit_image_ms": image_ms,
            "fit_image_speedup": plain_ms / image_ms,
            "fit_batch_ms_per_image": batch_ms,
            "fit_batch_speedup": plain_ms / batch_ms,
        },
        "select_tokens": {
            **direct,
            "k_over_greedy": direct["mean_k"] / greedy_k,
            "mean_lower_bound": torch.cat([selection.lower_bound for selection in selected]).double().mean().item(),
            "ms_per_image": select_ms,
            "speedup": plain_ms / select_ms,
        },
    }


def measure(
    Z: Tensor, P_L: Tensor, *, epsilons: Sequence[float] = (1, 2, 5), batch_size: int = 32, plain_images: int = 2
) -> dict[str, dict[str, dict[str, Any]]]:
    """JSON-ready figures for centred tokens `Z` of shape `(images, n, d)`, timed by the wall clock on their device.

    The plain loop is slow, so it runs on the first `plain_images` only, and `fit_image` is timed on the same ones.
    """
    figures = {}
    for name, (_, spectral) in FUNCTIONALS.items():
        search = partial(exhaustive_greedy, P_L=P_L.cpu(), epsilons=list(epsilons), spectral=spectral)
        greedy = zip(*_each_image(search, Z.cpu()), strict=True)
        figures[name] = {
            f"{epsilon:g}": _compare(Z, P_L, epsilon, name, fmean(counts), batch_size, plain_images)
            for epsilon, counts in zip(epsilons, greedy, strict=True)
        }
    return figures
