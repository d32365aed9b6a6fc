"""Token pruning on scans: every score, functional, solver and baseline, and the recall guarantee."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor, nn

import tokenprune as tp
from benchmarks.baselines import Brightness, Centre, Random, truncation, with_score
from benchmarks.results import Results
from benchmarks.study import Study, study
from benchmarks.tome import ToMe
from tokenprune.fit.calibration import Calibration, block_at, calibration_from
from tokenprune.fit.recall import Annotated, fit_recall_gate, set_aside
from tokenprune.levers.tokens import fit_tokens
from tokenprune.vit.layers import Stream
from tokenprune.vit.scorers import ClassAttention

Method = Callable[[int], nn.Module]  # from a fold to its model


def _methods(s: Study) -> dict[str, Method]:
    free, headed = partial(s.calibration, head=False), partial(s.calibration, head=True)

    def scored(make: Callable[[Calibration], nn.Module]) -> Method:
        return lambda fold: with_score(c := free(fold), make(c), 0.25, 3)

    def ours(block: int = 3, **options: Any) -> Method:
        return lambda fold: fit_tokens(free(fold, block=block), block, **options)

    patches = s.grid[0] * s.grid[1]
    methods = {
        "default": ours(3 if s.name == "idrid" else 2, keep=0.25),
        "with head": lambda fold: fit_tokens(headed(fold), 2, keep=0.25),
        "class attention": scored(lambda c: ClassAttention()),
        "random": scored(lambda c: Random()),
        "centre": scored(lambda c: Centre()),
        "brightness": scored(lambda c: Brightness(c, 3)),
        "truncation to 5": lambda fold: truncation(free(fold), 5),
        "truncation to 4, with head": lambda fold: truncation(headed(fold), 4),
        "ToMe": lambda fold: ToMe(s.model, round(patches * 0.102)),
    }
    if s.name == "idrid":
        return methods
    return methods | {
        "whitened energy": ours(keep=0.25, coverage="energy"),
        "coding rate": ours(keep=0.25, coverage="coding_rate"),
        "RankMe": ours(keep=0.25, coverage="rankme"),
        "RankMe, primal-dual": ours(keep=0.25, coverage="rankme", solver="primal-dual"),
        "after 3 blocks": ours(keep=0.25, block=3),
        "after 3 blocks, keep 0.5": ours(keep=0.5, block=3),
        "after 3 blocks, epsilon 0.15": ours(epsilon=0.15, block=3),
    }


def _fit_time(s: Study, head: bool) -> dict[str, float]:
    """The public call, between two timings of the dense model on a part of the same images."""
    x = s.images()

    def dense_pass() -> float:
        start = time.perf_counter()
        for batch in x[:48].split(16):
            s.model(batch)
        return (time.perf_counter() - start) * len(x) / 48

    before, start = dense_pass(), time.perf_counter()
    tp.prune_tokens(s.model, x, keep=0.25, **s.options(head))
    seconds, dense = time.perf_counter() - start, (before + dense_pass()) / 2
    return {"images": len(x), "seconds": seconds, "dense_passes": seconds / dense}


def _compare(s: Study, results: Results) -> None:
    """Each method's metrics, then one race among them all. BRISC's models have BUSI's shapes, and its times."""
    methods, folds = {label: cache(method) for label, method in _methods(s).items()}, range(len(s.data.folds))
    for label, method in methods.items():
        results.once(f"{s.name}/{label}", lambda method=method: s.score([method(fold) for fold in folds], whole=False))
    if s.name != "brisc":
        models = (method(0) for method in methods.values())
        results.once(f"speed/{s.name}", lambda: dict(zip(methods, s.speeds(list(models), rounds=5), strict=True)))


def lesions(root: Path, results: Results) -> None:
    for name in ("brisc", "busi", "idrid"):
        _compare(study(root, name), results)
    for label, head in (("default", False), ("with head", True)):
        results.once(f"fit time/{label}", partial(_fit_time, study(root, "brisc"), head))


def _split(s: Study, everything: Calibration, pool: Tensor, seed: int) -> tuple[float, float]:
    """Recall and the share of patches kept on the other scans, after calibrating on 100 drawn from `pool`."""
    torch.manual_seed(seed)
    rows, (block,) = pool[torch.randperm(len(pool))], everything.stored
    scans = Annotated(s.data.x[rows[:100]], s.lesion[rows[:100]], torch.arange(100))
    calibration = replace(everything[rows[:100]], patients=scans.groups)
    gate, lesion = fit_recall_gate(calibration, scans, 0.95, block, set_aside(scans, 0.95)), s.lesion[rows[100:]]
    scores = [gate.scorer(everything.stream(part, block), s.prefix, s.grid) for part in rows[100:].split(16)]
    kept = gate.selector.select(torch.cat(scores), lesion.shape[1]).mask
    return float(((lesion * kept).sum(1) / lesion.sum(1)).mean()), float(kept.float().mean())


def _guarantee(s: Study) -> dict[str, Any]:
    pool = s.lesion.any(1).nonzero()[:, 0]
    block = block_at(s.dense, 1 / 3)
    early = torch.cat([s.dense.blocks[block - 1](Stream(part)).x for part in s.tokens[block - 1].split(16)])
    everything = calibration_from(s.dense, s.data.x, s.features, block, early, None)
    recalls, shares = zip(*(_split(s, everything, pool, seed) for seed in range(50)), strict=True)
    rows = pool[:100]
    fast = tp.prune_tokens(s.model, s.data.x[rows], recall=0.95, masks=s.data.masks[rows] > 0.5)
    summary = {"recall": fmean(recalls), "standard_error": stdev(recalls) / 50**0.5, "patches_kept": fmean(shares)}
    return summary | s.speeds([fast])[0] | {"scans": len(pool), "recalls": recalls, "shares": shares}


def recall(root: Path, results: Results) -> None:
    for name in ("brisc", "busi"):
        results.once(name, lambda name=name: _guarantee(study(root, name)))
