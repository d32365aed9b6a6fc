"""BRISC, BUSI and EMIDEC with class masks, in four disjoint splits."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.datasets import image_files, listed, read_items
from tokenprune import Preprocess

# The share of the patients in each split. Defaults are chosen on `validation`, and reported on `test`.
SHARES = {"decoder": 0.32, "calibration": 0.28, "validation": 0.14, "test": 0.26}
CLASSES = {
    "brisc": ["tumour"],
    "busi": ["lesion"],
    "emidec": ["cavity", "myocardium", "infarct", "no-reflow"],
}


class Split(NamedTuple):
    """Images, the class of each pixel, and each image's patient."""

    x: Tensor
    masks: Tensor
    patients: Tensor


def _read(root: Path, name: str, preprocess: Preprocess) -> Split:
    """A whole set. Only EMIDEC names its patients; elsewhere each image counts as one."""
    if name == "emidec":
        files = image_files(root / "EMIDEC/images")
        items = [(file, [root / "EMIDEC/masks" / file.name], None) for file in files]
        cases = [file.stem.partition("_slice")[0] for file in files]
        patients = torch.tensor([sorted(set(cases)).index(case) for case in cases])
    else:
        items = listed(root, name)
        if name == "brisc":
            items += [(file, [], None) for file in image_files(root / "brisc2025/classification_task/train/no_tumor")]
        patients = torch.arange(len(items))
    x, share, classes, _ = read_items(items, preprocess)
    return Split(x, classes if name == "emidec" else (share > 0.5).byte(), patients)


def splits(root: Path, name: str, preprocess: Preprocess) -> dict[str, Split]:
    """The splits of one set, by name. No patient is in two."""
    whole = _read(root, name, preprocess)
    count = int(whole.patients.max()) + 1
    place = torch.randperm(count, generator=torch.Generator().manual_seed(0))[whole.patients] / count
    ends = torch.tensor(list(SHARES.values())).cumsum(0)
    number = torch.bucketize(place + 0.5 / count, ends)
    return {part: Split(*(column[number == index] for column in whole)) for index, part in enumerate(SHARES)}
