"""The four public sets, read in their publishers' layouts, and their seeded splits."""

import csv
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tokenprune.data.batches import Batch, batches
from tokenprune.data.preprocess import Preprocess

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


Item = tuple[Path, list[Path], int | None]  # an image, its masks and its label


def image_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in (".jpg", ".png") and "_mask" not in path.stem)


def listed(root: Path, name: str) -> list[Item]:
    if name == "nips17":
        with (root / "nips17/images.csv").open(encoding="utf-8") as file:
            label = {row["ImageId"]: int(row["TrueLabel"]) - 1 for row in csv.DictReader(file)}
        return [(file, [], label[file.stem]) for file in image_files(root / "nips17/images")]
    if name == "brisc":
        folder = root / "brisc2025/segmentation_task/train"
        return [(file, [folder / f"masks/{file.stem}.png"], None) for file in image_files(folder / "images")]
    if name == "busi":
        files = image_files(root / "Dataset_BUSI_with_GT")
        return [(file, sorted(file.parent.glob(f"{file.stem}_mask*.png")), None) for file in files]
    folder = root / "IDRiD/A. Segmentation"
    lesions = [path for path in sorted(folder.rglob("*.tif")) if not path.stem.endswith("_OD")]  # not the optic disc
    files = image_files(folder / "1. Original Images")
    return [(file, [mask for mask in lesions if mask.stem.startswith(f"{file.stem}_")], None) for file in files]


def read_items(items: list[Item], preprocess: Preprocess) -> Batch:
    with tempfile.TemporaryDirectory() as scratch:
        rows = [(file.absolute(), mask and mask.absolute()) for file, masks, _ in items for mask in masks or [""]]
        with (table := Path(scratch, "set.csv")).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("image", "mask"), *rows])
        labels = None if items[0][2] is None else [label for _, _, label in items]
        columns = zip(*batches(table, preprocess, labels=labels), strict=True)
    return Batch(*(None if column[0] is None else torch.cat(column) for column in columns))


def load(root: Path, name: str, preprocess: Preprocess, calibration: int = CALIBRATION, test: int = 0) -> Data:
    """One set. IDRiD has three folds; the others have one split. BRISC's test rows end with 40 normal scans."""
    items = listed(root, name)
    items = [items[i] for i in _shuffled(len(items))[: calibration + (test or TEST.get(name, 0))]]
    if name == "brisc":
        normal = image_files(root / "brisc2025/classification_task/train/no_tumor")
        items += [(normal[i], [], None) for i in _shuffled(len(normal))[:40]]
    x, masks, _, labels = read_items(items, preprocess)
    rows = torch.arange(len(x))
    if name == "idrid":
        return Data(x, masks, labels, [(rows[rows % 3 != fold], rows[rows % 3 == fold]) for fold in range(3)])
    return Data(x, masks, labels, [(rows[:calibration], rows[calibration:])])
