"""One model on one data set: the dense features, the frozen probe, and the scoring of any method."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import load_file
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

import tokenprune as tp
from benchmarks import datasets
from tokenprune.fit.calibration import Calibration
from tokenprune.fit.head import FrozenHead
from tokenprune.fit.recall import lesion_by_patch
from tokenprune.kernels import quick_products
from tokenprune.levers.tokens import shared_blocks
from tokenprune.search.timing import count_flops, race, ratio
from tokenprune.storage import fingerprint, write_tensors
from tokenprune.tools.tally import Tally
from tokenprune.vit.layers import linear

DINOV2, DEIT = "vit_small_patch14_dinov2.lvd142m", "deit_small_patch16_224.fb_in1k"
CACHE = Path(__file__).parents[1] / ".cache/features"


def fit_probe(features: Tensor, truth: Tensor) -> nn.Linear:
    """Logistic regression, as a one-class head."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # the protocol fixes the iterations
        fit = LogisticRegression(max_iter=200).fit(features.flatten(0, -2), truth.flatten())
    return linear(torch.tensor(fit.coef_).float(), torch.tensor(fit.intercept_).float())


class Study:
    """The protocol for one data set."""

    def __init__(self, root: Path, name: str, model: str, **counts: int) -> None:
        self.name, self.positive = name, 0.0 if name == "idrid" else 0.25
        self.task = "multiclass" if name == "nips17" else "binary"
        self.model = timm.create_model(model, pretrained=True, img_size=518 if name == "idrid" else 224).eval()
        self.dense = tp.prunable(self.model)
        self.data = datasets.load(root, name, self.dense.preprocess, **counts)
        self.all = Calibration(self.dense, self.data.x, None)
        for block in (1, 2, 3):
            self.all.tokens(block)
        path = CACHE / f"{name}-{fingerprint([self.data.x], model)[:12]}.safetensors"
        if not path.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            write_tensors({"features": self.all.features}, path, {})
        self.all.features = load_file(path)["features"]

    @cached_property
    def lesion(self) -> Tensor:
        return lesion_by_patch(self.dense, self.data.masks)

    @cached_property
    def heads(self) -> list[Callable[[Tensor], Tensor]]:
        """For each fold, the head that stands for a user's pipeline."""
        if self.data.masks is None:
            return [self.model.forward_head]
        patches = self.all.features[:, self.all.prefix :]
        return [fit_probe(patches[rows], self.lesion[rows] > self.positive) for rows, _ in self.data.folds]

    def head(self, fold: int) -> FrozenHead:
        return FrozenHead(self.heads[fold], self.all.features[:1], self.all.prefix, self.task)

    def options(self, head: bool) -> dict[str, Any]:
        """The keywords of a public call, with the first fold's head or without one."""
        return {"head": self.heads[0], "task": self.task} if head else {}

    def images(self, fold: int = 0) -> Tensor:
        """The calibration images."""
        return self.data.x[self.data.folds[fold][0]]

    def calibration(self, fold: int, head: bool) -> Calibration:
        """What a public call would compute from the calibration images, without its dense pass."""
        calibration = self.all[self.data.folds[fold][0]]
        calibration.head, calibration.whole = self.head(fold) if head else None, None
        return calibration

    def _run(self, fast: Any, rows: Tensor, whole: bool) -> tuple[Tensor, Tensor]:
        if not isinstance(fast, tp.PrunedViT):  # merging drops nothing
            return (features := fast.forward_features(self.data.x[rows])), features[:, self.all.prefix :, 0].isfinite()
        if whole:
            return fast.features_and_mask(self.data.x[rows])
        stream = self.all.stream(rows, start := shared_blocks(fast, self.all))
        trace = fast.trace(stream, self.all.grid, start)
        return fast.read_out(trace.parts, stream.x.shape), fast.kept(trace, stream.x)

    @quick_products()
    def score(self, models: Sequence[nn.Module], whole: bool = True) -> dict[str, Any]:
        """The metrics of one model for each fold, pooled. Unless `whole`, their first blocks are the dense model's."""
        tally, (_, masks, labels, folds) = Tally(self.dense, None, self.positive), self.data
        for fold, fast in enumerate(models):
            tally.head = self.head(fold)
            for rows in folds[fold][1].split(self.all.chunks[0].stop):
                truth = (None if values is None else values[rows] for values in (masks, labels))
                tally.add(self.all.features[rows], *self._run(fast, rows, whole), *truth)
        return tally.result()

    def speeds(self, models: Sequence[nn.Module], rounds: int = 3) -> list[dict[str, float]]:
        """Each model against the dense one, taking turns on test images: batch 16, or 2 at 518 pixels."""
        x = self.data.x[self.data.folds[0][1][: 2 if self.name == "idrid" else 16]]
        times = race([lambda m=m: m(x) for m in (self.model, *models)], x.device, 0, rounds)
        dense, *flops = (count_flops(lambda m=m: m(x[:2])) for m in (self.model, *models))
        return [
            {
                "speedup": ratio(times, column + 1),
                "flop_ratio": dense / count,
                "dense_ms": 1e3 * float(times[:, 0].median()) / len(x),
            }
            for column, count in enumerate(flops)
        ]


@cache
def study(root: Path, name: str) -> Study:
    return Study(root, name, DEIT if name == "nips17" else DINOV2)
