"""`compress` and `distill` on scans, beside truncation."""

from functools import partial
from pathlib import Path
from typing import Any

import tokenprune as tp
from benchmarks.baselines import truncation
from benchmarks.photos import row
from benchmarks.results import Results
from benchmarks.study import CACHE, Study, study

MINUTES = 10


def _compressed(s: Study, speedup: float, head: bool) -> tp.PrunedViT:
    fast = tp.compress(s.model, s.images(), speedup=speedup, progress=False, **s.options(head))
    tp.save(fast, CACHE / f"{s.name}-{speedup}-{head}")
    return fast


def _distilled(s: Study) -> tp.PrunedViT:
    fast = tp.load(folder) if (folder := CACHE / f"{s.name}-10-True").exists() else _compressed(s, 10, True)
    return tp.distill(fast, s.model, s.images(), minutes=MINUTES, progress=False, **s.options(True))


def _truncated(s: Study, depth: int, head: bool) -> dict[str, Any]:
    return row(s, partial(truncation, s.calibration(0, head), depth), whole=False)


def _points(root: Path, results: Results, points: list[tuple[int, bool]], depths: list[tuple[int, bool]]) -> None:
    for name in ("brisc", "busi"):
        s = study(root, name)
        for speedup, head in points:
            label = f"{name}/compress{', with head' * head}/{speedup}"
            results.once(label, partial(row, s, partial(_compressed, s, speedup, head)))
        for depth, head in depths:
            results.once(f"{name}/truncation{', with head' * head}/{depth}", partial(_truncated, s, depth, head))


def targets(root: Path, results: Results) -> None:
    _points(root, results, [(6, True), (3, False), (2, False)], [(6, False), (4, False), (2, True), (1, True)])


def specialists(root: Path, results: Results) -> None:
    """The far end of the curve, where `distill` is meant to help."""
    _points(root, results, [(10, True)], [])
    for name in ("brisc", "busi"):
        s = study(root, name)
        results.once(f"{name}/distill, with head/10", partial(row, s, partial(_distilled, s)))
    _points(root, results, [(12, True)], [])


def larger(root: Path, results: Results) -> None:
    """DINOv2-B with the same defaults, on fewer scans."""
    s = Study(root, "busi", "vit_base_patch14_dinov2.lvd142m", calibration=96, test=128)
    results.once("busi/compress, with head/6", partial(row, s, partial(_compressed, s, 6, True)))
    results.once("busi/truncation, with head/2", partial(_truncated, s, 2, True))
