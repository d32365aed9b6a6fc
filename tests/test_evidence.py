"""The report's figures of masks, against other libraries and against cases that are known."""

import csv

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.metrics import DiceMetric
from PIL import Image
from torch import nn
from torchmetrics.segmentation import DiceScore

import tokenprune as tp
from tokenprune.evidence.findings import against_dense, overlap
from tokenprune.evidence.metrics import Patients
from tokenprune.samples import phantoms, tiny_segmenter

pytestmark = pytest.mark.usefixtures("flop_clock")
quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
SCANS, LESIONS = phantoms(12, seed=1)
CLASSES = LESIONS * (1 + (torch.arange(64) >= 32))  # the right half of the image holds class 2


class Halves(nn.Module):
    """The sample segmenter as a softmax of three classes, with `bias` added to their logits."""

    def __init__(self, bias=(0.0, 0.0, 0.0)):
        super().__init__()
        self.segmenter, self.bias = tiny_segmenter(), torch.tensor(bias)[:, None, None]

    def forward(self, x):
        logit, right = self.segmenter(x), 50.0 * (torch.arange(64) >= 32)
        return torch.cat([0 * logit, logit - right, logit + right - 50], dim=1) + self.bias


def one_hot(classes):
    return F.one_hot(classes, 3).movedim(-1, 1)


@pytest.mark.parametrize("task", ["multiclass", None])
@torch.no_grad()
def test_dice_is_monais(task):
    dense, fast = Halves(), Halves((0, 2, -1))
    report = tp.evaluate(dense, fast, SCANS, masks=CLASSES, task=task, batch_size=5)
    for name, model in {"dense_dice": dense, "dice": fast}.items():
        metric = DiceMetric(include_background=False)
        metric(one_hot(model(SCANS).argmax(1)), one_hot(CLASSES))
        assert report[name] == pytest.approx(metric.aggregate().item(), abs=1e-6)
        by_class = [report["by_class"][label][name] for label in "12"]
        assert by_class == pytest.approx(metric.aggregate("mean_batch").tolist(), abs=1e-6)
    assert report["dice_kept"] == pytest.approx(report["dice"] / report["dense_dice"])
    assert report["by_class"]["1"]["area_ratio"] > 1 > report["by_class"]["2"]["area_ratio"]


@torch.no_grad()
def test_dice_is_torchmetrics():
    model = tiny_segmenter()
    expected = DiceScore(1, average="macro")(model(SCANS) > 0, LESIONS[:, None]).item()
    assert tp.evaluate(model, model, SCANS, masks=LESIONS[:, None])["dice"] == pytest.approx(expected, abs=1e-6)


def test_a_model_that_marks_nothing_loses_everything():
    report = tp.evaluate(Halves(), Halves((99, 0, 0)), SCANS, masks=CLASSES, task="multiclass")
    lost = [report[name] for name in ("findings_lost", "area_ratio", "dice_kept", "lesions_still_found")]
    assert lost == [1, 0, 0, 0] and "findings_added" not in report


def test_figures_that_do_not_apply_are_left_out():
    blind = Halves((99, 0, 0))
    report = tp.evaluate(blind, blind, SCANS, masks=CLASSES, task="multiclass")
    assert not report.keys() & {"dice_with_dense", "findings_lost", "area_ratio", "dice_kept", "lesions_still_found"}


def test_mask_labels_and_black_and_white_masks():
    dense, fast = Halves(), Halves((0, 0, -99))
    assert tp.evaluate(dense, fast, SCANS, masks=CLASSES, mask_labels=[1], task="multiclass")["dice_kept"] == 1
    assert tp.evaluate(dense, fast, SCANS, masks=CLASSES, mask_labels=[2], task="multiclass")["dice_kept"] == 0
    merged = tp.evaluate(dense, dense, SCANS, masks=255 * LESIONS, task="multiclass")
    assert merged["dice"] == pytest.approx(tp.evaluate(*[tiny_segmenter()] * 2, SCANS, masks=LESIONS)["dice"])


def test_each_label_of_a_multilabel_segmenter_is_compared_with_its_own_mask():
    dense, fast = Halves(), Halves((0, 0, -99))
    report = tp.evaluate(dense, fast, SCANS, masks=CLASSES, head=lambda logits: logits[:, 1:], task="multilabel")
    assert [report["by_class"][label]["dice_kept"] for label in "12"] == [1, 0]


def test_files_give_the_report_that_tensors_do(tmp_path):
    preprocess, rows = tp.Preprocess((64, 64), (0.25,) * 3, (0.25,) * 3), [("image", "mask", "group")]
    for number, (scan, mask) in enumerate(zip(SCANS, CLASSES, strict=True)):
        Image.fromarray(np.uint8((scan[0] * 64 + 64).clamp(0, 255))).save(tmp_path / f"{number}.png")
        Image.fromarray(np.uint8(mask)).save(tmp_path / f"{number}-truth.png")
        rows.append((f"{number}.png", f"{number}-truth.png", f"Private Name {number // 4}"))
    with (tmp_path / "set.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    dense, fast = (tp.prunable(model, preprocess=preprocess) for model in (Halves(), Halves((0, 2, -1))))
    x = torch.cat([preprocess.load(tmp_path / row[0]) for row in rows[1:]])
    from_files = tp.evaluate(dense, fast, tmp_path / "set.csv")
    from_tensors = tp.evaluate(dense, fast, x, masks=CLASSES, groups=torch.arange(12) // 4)
    for name in ("patients", "dice", "dice_interval", "by_class", "by_patient"):
        assert from_files[name] == from_tensors[name]
    assert [(row["first_image"], row["images"]) for row in from_files["by_patient"]] == [(0, 4), (4, 4), (8, 4)]
    assert "Private" not in repr(from_files)


@quick
@given(st.integers(0, 2**16), st.integers(1, 6))
def test_swapping_the_models_swaps_the_figures(seed, patients):
    generator = np.random.default_rng(seed)
    a, b = generator.random((2, 6, 12, 12)) < 0.2
    group = Patients(generator.integers(patients, size=6).tolist())
    forth, back = (
        against_dense([overlap(n, 1, *pair, 2) for n, pair in enumerate(zip(*masks, strict=True))], group)
        for masks in ((a, b), (b, a))
    )
    assert forth["findings_lost"] == back["findings_added"] and 0 <= forth["findings_lost"] <= 1
    assert forth["area_ratio"] * back["area_ratio"] == pytest.approx(1)
    assert forth["dice_with_dense"] == back["dice_with_dense"]
