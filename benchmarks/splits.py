"""The sets that have class masks, in disjoint splits."""

from dataclasses import replace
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
    "bonbid": ["lesion"],
}
MAIN_SETS, VOLUMES = ("brisc", "busi", "emidec"), ("bonbid",)
# IDRiD is too small for four splits. Its thirds take turns to train the decoder, to calibrate and to test.
IDRID_FOLDS = ("idrid-0", "idrid-1", "idrid-2")
CLASSES |= {name: ["lesion"] for name in IDRID_FOLDS}
# ADC is a quantity, and a lesion is where it is low. Scaling each volume to its own range would hide that.
ADC_WINDOW = (1000, 2000)  # centre and width, in 10⁻⁶ mm²/s


class Split(NamedTuple):
    """Images, the class of each pixel, and each image's patient."""

    x: Tensor
    masks: Tensor
    patients: Tensor


def _read_bonbid(root: Path, preprocess: Preprocess) -> Split:
    """Every slice of every volume."""
    folder, volumes = root / "BONBID2023_Train", []
    for number, file in enumerate(sorted((folder / "1ADC_ss").glob("*.mha"))):
        mask = folder / "3LABEL" / file.name.replace("-ADC_ss", "_lesion")
        x, share, _, _ = read_items([(file, [mask], None)], replace(preprocess, window=ADC_WINDOW))
        volumes.append((x, (share > 0.5).byte(), torch.full((len(x),), number)))
    return Split(*map(torch.cat, zip(*volumes, strict=True)))


def _read(root: Path, name: str, preprocess: Preprocess) -> Split:
    """A whole set. Only EMIDEC and BONBID name their patients; elsewhere each image counts as one."""
    if name == "bonbid":
        return _read_bonbid(root, preprocess)
    if name == "emidec":
        files = image_files(root / "EMIDEC/images")
        items = [(file, [root / "EMIDEC/masks" / file.name], None) for file in files]
        cases = [file.stem.partition("_slice")[0] for file in files]
        patients = torch.tensor([sorted(set(cases)).index(case) for case in cases])
    else:
        items = listed(root, name)
        if name == "brisc":
            items += [(file, [], None) for file in image_files(root / "brisc2025/classification_task/train/no_tumor")]
        if name in IDRID_FOLDS:
            items += [(file, [], None) for file in image_files(root / "IDRiD/B. Disease Grading")]
        patients = torch.arange(len(items))
    x, share, classes, _ = read_items(items, preprocess)
    return Split(x, classes if name == "emidec" else (share > 0.5).byte(), patients)


def splits(root: Path, name: str, preprocess: Preprocess) -> dict[str, Split]:
    """The splits of one set, by name. No patient is in two."""
    whole = _read(root, name, preprocess)
    count = int(whole.patients.max()) + 1
    place = torch.randperm(count, generator=torch.Generator().manual_seed(0))[whole.patients] / count
    if name in IDRID_FOLDS:
        turn = ((3 * place + 0.5 / count).long() + IDRID_FOLDS.index(name)) % 3
        parts = enumerate(("decoder", "calibration", "test"))
        return {part: Split(*(column[turn == index] for column in whole)) for index, part in parts}
    ends = torch.tensor(list(SHARES.values())).cumsum(0)
    number = torch.bucketize(place + 0.5 / count, ends)
    return {part: Split(*(column[number == index] for column in whole)) for index, part in enumerate(SHARES)}
