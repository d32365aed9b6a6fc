"""`compress` on whole segmenters, beside its rivals, judged by the masks that a user would see."""

import copy
import resource
import time
from collections.abc import Callable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import tokenprune as tp
from benchmarks import rivals
from benchmarks.device_pipelines import DECODER_STEPS, DECODER_VIEWS
from benchmarks.results import Results
from benchmarks.splits import CLASSES, IDRID_FOLDS, MAIN_SETS, VOLUMES, splits
from benchmarks.tome import MergingPipeline
from tokenprune.data.batches import batches
from tokenprune.evidence.findings import LEAST_LESION, against_truth, hits
from tokenprune.evidence.metrics import Patients
from tokenprune.evidence.tally import Tally
from tokenprune.fit.calibration import MAX_IMAGES, Calibration, fitting, open_request
from tokenprune.fit.head import find_head
from tokenprune.fit.readout import student_of
from tokenprune.kernels import quick_products
from tokenprune.runs.segmenter import Segmenter, quarters, train_decoder
from tokenprune.runs.setting import DINOV2_SMALL, pretrained_vit
from tokenprune.search.timing import race, ratio
from tokenprune.storage import write_tensors
from tokenprune.vit.prunable import as_prunable

CACHE = Path(__file__).parents[1] / ".cache/decoders"
SPEEDUP, BATCH = 5, 16
# A rival may fall a little short of our speed. The input shrinks in coarse steps, so it is allowed more.
TOME_SPEEDUP, SMALLER_SPEEDUP = 0.95 * SPEEDUP, 0.85 * SPEEDUP
FOUR_BLOCKS, LAST_BLOCK = quarters(12), (11,)


class Case:
    """One data set, and a segmenter that is trained on its first split."""

    def __init__(self, root: Path, name: str, reads: tuple[int, ...], vit: str = DINOV2_SMALL) -> None:
        classes = len(CLASSES[name])
        self.task = "binary" if classes == 1 else "multiclass"  # for the scoring only: no fit is told
        torch.manual_seed(0)
        backbone = pretrained_vit(vit, 518 if name in IDRID_FOLDS else 224)
        self.model = Segmenter(backbone, 1 if classes == 1 else classes + 1, reads)
        parts = splits(root, name, tp.prunable(self.model.vit).preprocess)
        self.images, self.validation, self.test = parts["calibration"], parts.get("validation"), parts["test"]
        self.name, self.folder = name, CACHE / f"{name}-{len(reads)}{'' if vit == DINOV2_SMALL else '-larger'}"
        if not (weights := self.folder.with_suffix(".safetensors")).exists():
            torch.manual_seed(0)
            train_decoder(self.model, parts["decoder"].x, parts["decoder"].masks, DECODER_STEPS, DECODER_VIEWS)
            CACHE.mkdir(parents=True, exist_ok=True)
            write_tensors(self.model.decoder.state_dict(), weights, {})
        self.model.decoder.load_state_dict(load_file(weights))
        self.model.eval().requires_grad_(False)

    @cached_property
    def calibration(self) -> Calibration:
        with fitting():
            return open_request(self.model, self.images.x, None, None, self.images.patients).calibrate()

    @cached_property
    @quick_products()
    def dense(self) -> list[Tensor]:
        return [self.model(x) for x in self.test.x.split(BATCH)]

    def speed(self, fast: nn.Module, batch: int = BATCH, rounds: int = 5) -> dict[str, float]:
        x = self.test.x[:batch]
        times = race([partial(self.model, x), partial(fast, x)], x.device, 1, rounds)
        return {"speedup": ratio(times), "dense_ms": 1e3 * float(times[:, 0].median()) / batch}

    def by_volume(self, fast: nn.Module) -> dict[str, Any]:
        """Dice and lesions, with each patient's slices as one volume."""
        marked = [torch.cat(each)[:, 0] > 0 for each in (self.dense, [fast(x) for x in self.test.x.split(BATCH)])]
        patients, found = self.test.patients.unique(), []
        for number, patient in enumerate(patients):
            volumes = (masks[self.test.patients == patient].numpy() for masks in (*marked, self.test.masks > 0))
            found.append(hits(number, 1, *volumes, LEAST_LESION))
        lesions = [lesion for _, some in found for lesion in some]
        return against_truth([hit for hit, _ in found], lesions, Patients(patients.tolist()))

    def fidelity(self, fast: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        """The figures of `evaluate` on the test split, without running the dense model again."""
        view = as_prunable(self.model)
        tally = Tally(view, find_head(view, None, self.task, self.test.x))
        for dense, batch in zip(self.dense, batches(self.test.x, None, masks=self.test.masks), strict=True):
            with quick_products():
                tally.add_outputs(dense, fast(batch.x), batch)
        report = tally.result(self.test.patients.tolist())
        if self.name in VOLUMES:
            report["by_volume"] = self.by_volume(fast)
        return report

    def score(self, fast: nn.Module) -> dict[str, Any]:
        return self.fidelity(fast) | self.speed(fast) | {"speedup_at_batch_1": self.speed(fast, batch=1)["speedup"]}

    def row(self, make: Callable[[], nn.Module]) -> dict[str, Any]:
        """Fit, score and time one model. The cost of the fit is also given in dense passes over its images."""
        start = time.perf_counter()
        with fitting():
            fast = make()
        seconds, row = time.perf_counter() - start, self.score(fast)
        passes = 1e3 * seconds / row["dense_ms"] / min(MAX_IMAGES, len(self.images.x))
        return row | {
            "fit_seconds": seconds,
            "dense_passes": passes,
            "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,  # of the process, so far
            "compress": getattr(fast, "notes", {}).get("compress"),
        }

    def mildest(self, make: Callable[[int], nn.Module], settings: tuple[int, ...], speedup: float) -> int:
        """The first of `settings` that reaches `speedup`, or else the last."""
        quick = (each for each in settings if self.speed(make(each))["speedup"] >= speedup)
        return next(quick, settings[-1])


def compressed(case: Case) -> nn.Module:
    fast = tp.compress(case.model, case.images.x, speedup=SPEEDUP, groups=case.images.patients, progress=False)
    tp.save(fast, case.folder)
    return fast


def pipelines(root: Path, results: Results) -> None:
    for name in MAIN_SETS:
        case = Case(root, name, FOUR_BLOCKS)
        results.once(f"{name}/compress", partial(case.row, partial(compressed, case)))


def _rivals(case: Case) -> dict[str, Callable[[], nn.Module]]:
    teacher = as_prunable(case.model)
    smaller, merging = partial(rivals.SmallerInput, case.model), partial(MergingPipeline, teacher)
    r = cache(lambda: case.mildest(lambda r: merging(r).for_user(), (64, 80, 96, 112, 128), TOME_SPEEDUP))

    def truncated(train: bool) -> nn.Module:
        return rivals.finished(student_of(teacher, {}, depth=2), case.calibration, train)

    return {
        "truncation": partial(truncated, False),
        "truncation, trained": partial(truncated, True),
        "smaller input": lambda: smaller(case.mildest(smaller, (112, 98, 84), SMALLER_SPEEDUP)),
        "ToMe": lambda: merging(r()).for_user(),
        "ToMe with our read-out": lambda: rivals.finished(merging(r(), early=True), case.calibration, False),
        "random tokens": lambda: rivals.random_tokens(
            as_prunable(tp.load(case.folder, into=case.model)), case.calibration
        ),
        "int8": lambda: rivals.Int8(case.model, case.images.x),
    }


def pipeline_rivals(root: Path, results: Results) -> None:
    """Run `pipelines` first: the random tokens take the blocks of its models."""
    for name in MAIN_SETS:
        case = Case(root, name, FOUR_BLOCKS)
        for label, make in _rivals(case).items():
            results.once(f"{name}/{label}", partial(case.row, make))


class _Under(nn.Module):
    """A last-block decoder on a backbone that was pruned without it."""

    def __init__(self, backbone: tp.PrunedViT, case: Case) -> None:
        super().__init__()
        self.backbone, self.decoder, self.notes = backbone, copy.deepcopy(case.model.decoder), backbone.notes

    def forward(self, x: Tensor) -> Tensor:
        patches = self.backbone.forward_features(x)[:, self.backbone.num_prefix_tokens :]
        return self.decoder([patches.mT.unflatten(2, self.backbone.grid(x))], x.shape[2:])


def _without_head(case: Case, speedup: int, minutes: int | None) -> nn.Module:
    return _Under(tp.compress(case.model.vit, case.images.x, speedup=speedup, minutes=minutes, progress=False), case)


def backbones(root: Path, results: Results) -> None:
    """`compress` on the ViT alone, judged under a decoder that it never saw."""
    for speedup, minutes in ((3, None), (6, 10)):
        for name in ("brisc", "busi"):
            case = Case(root, name, LAST_BLOCK)
            results.once(f"{name}/{speedup}", partial(case.row, partial(_without_head, case, speedup, minutes)))
