"""The four public sets, read in their publishers' layouts, and their seeded splits."""

import csv
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tokenprune.batches import Preprocess, batches
from tokenprune.folders import find_images, match_masks

CALIBRATION = 256
# Test images: at least 300 with a lesion. Normal scans and photographs come on top.
TEST = {"brisc": 300, "busi": 370, "nips17": 500}


class Data(NamedTuple):
    """Images in shuffled order, and pairs of calibration and test rows."""

    x: Tensor
    masks: Tensor | None
    labels: Tensor | None
    folds: list[tuple[Tensor, Tensor]]


def _shuffled(count: int) -> list[int]:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0)).tolist()


def _files(root: Path, name: str) -> tuple[list[Path], list[list[Path]] | None, list[int] | None]:
    if name == "nips17":
        with (root / "nips17/images.csv").open(encoding="utf-8") as file:
            label = {row["ImageId"]: int(row["TrueLabel"]) - 1 for row in csv.DictReader(file)}
        files = find_images(root / "nips17/images")
        return files, None, [label[file.stem] for file in files]
    images, masks = {
        "brisc": ("brisc2025/segmentation_task/train/images", "brisc2025/segmentation_task/train/masks"),
        "busi": ("Dataset_BUSI_with_GT", "Dataset_BUSI_with_GT"),
        "idrid": ("IDRiD/A. Segmentation/1. Original Images", "IDRiD/A. Segmentation/2. All Segmentation Groundtruths"),
    }[name]
    files = find_images(root / images)
    return files, match_masks(files, root / masks), None


def load(root: Path, name: str, preprocess: Preprocess, calibration: int = CALIBRATION, test: int = 0) -> Data:
    """One set. IDRiD has three folds; the others have one split. BRISC's test rows end with 40 normal scans."""
    files, masks, labels = _files(root, name)
    order = _shuffled(len(files))[: calibration + (test or TEST.get(name, 0))]
    files, masks, labels = (values and [values[i] for i in order] for values in (files, masks, labels))
    if name == "brisc":
        normal = find_images(root / "brisc2025/classification_task/train/no_tumor")
        files, masks = files + [normal[i] for i in _shuffled(len(normal))[:40]], masks + [[]] * 40
    columns = zip(*batches(files, preprocess, masks=masks, labels=labels), strict=True)
    x, masks, labels = (None if column[0] is None else torch.cat(column) for column in columns)
    rows = torch.arange(len(x))
    if name == "idrid":
        return Data(x, masks, labels, [(rows[rows % 3 != fold], rows[rows % 3 == fold]) for fold in range(3)])
    return Data(x, masks, labels, [(rows[:calibration], rows[calibration:])])
