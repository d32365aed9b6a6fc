"""`compress` on a plain ViT under a linear probe, where it is hardest pressed: at 12×, and on DINOv2-B."""

from functools import cache, partial
from pathlib import Path

import tokenprune as tp
from benchmarks import rivals
from benchmarks.baselines import truncation
from benchmarks.photos import row
from benchmarks.results import Results, Row
from benchmarks.study import Study, study
from tokenprune.fit.calibration import fitting
from tokenprune.fit.readout import student_of
from tokenprune.runs.setting import DINOV2_BASE


def _compressed(s: Study, speedup: float) -> Row:
    return row(s, partial(tp.compress, s.model, s.images(), speedup=speedup, progress=False, **s.options(head=True)))


def _truncated(s: Study, depth: int) -> Row:
    return row(s, partial(truncation, s.calibration(0, head=True), depth), whole=False)


def _truncated_and_trained(s: Study, depth: int) -> Row:
    calibration = s.calibration(0, head=True)
    with fitting():
        return row(s, lambda: rivals.finished(student_of(calibration.teacher, {}, depth), calibration, train=True))


def probes(root: Path, results: Results) -> None:
    larger = cache(partial(Study, root, "busi", DINOV2_BASE, calibration=96, test=128))
    results.once("DINOv2-S/compress", lambda: _compressed(study(root, "brisc"), 12))
    results.once("DINOv2-S/truncation", lambda: _truncated(study(root, "brisc"), 1))
    results.once("DINOv2-S/truncation, trained", lambda: _truncated_and_trained(study(root, "brisc"), 1))
    results.once("DINOv2-B/compress", lambda: _compressed(larger(), 6))
    results.once("DINOv2-B/truncation", lambda: _truncated(larger(), 2))
    results.once("DINOv2-B/truncation, trained", lambda: _truncated_and_trained(larger(), 2))
