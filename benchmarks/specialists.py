"""`compress` with a time limit and a high target, beside a small CNN that is taught by the pipeline's masks."""

from functools import partial
from pathlib import Path

from torch import nn

import tokenprune as tp
from benchmarks import rivals
from benchmarks.pipelines import Case
from benchmarks.results import Results
from benchmarks.segmenter import FOUR_BLOCKS
from benchmarks.splits import CLASSES, MAIN_SETS

MINUTES, RIVALS_MINUTES = 10, 11
SETS_AT = {100: MAIN_SETS, 50: tuple(CLASSES)}  # by speed-up


def _specialist(case: Case, speedup: int) -> nn.Module:
    x, patients = case.images.x, case.images.patients
    fast = tp.compress(case.model, x, speedup=speedup, minutes=MINUTES, groups=patients, progress=False)
    tp.save(fast, case.folder.with_name(f"{case.folder.name}-at-{speedup}"))
    return fast


def specialists(root: Path, results: Results) -> None:
    for speedup, names in SETS_AT.items():
        for name in names:
            case = Case(root, name, FOUR_BLOCKS)
            results.once(f"{name}/{speedup}", partial(case.row, partial(_specialist, case, speedup)))


def small_cnn(root: Path, results: Results) -> None:
    for name in MAIN_SETS:
        case = Case(root, name, FOUR_BLOCKS)
        teach = partial(rivals.taught_cnn, case.model, case.images.x, 60 * RIVALS_MINUTES)
        results.once(f"{name}/small CNN", partial(case.row, teach))
