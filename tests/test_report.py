"""A report as a page, as JSON and as CSV."""

import base64
import csv
import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageColor
from torch import nn

import tokenprune as tp
from tests.files import picture, volume
from tokenprune.evidence.gallery import DENSE_COLOUR, FAST_COLOUR
from tokenprune.samples import phantoms, tiny_segmenter, tiny_vit

pytestmark = pytest.mark.usefixtures("flop_clock", "in_scratch_folder")
SCANS, LESIONS = phantoms(12, seed=1)
PIXELS = ((SCANS[:, 0] + 1) * 60).clamp(0, 255).byte().numpy()
RECIPE = tp.Preprocess((64, 64), (60 / 255,) * 3, (60 / 255,) * 3)  # which gives the phantoms back
DENSE = tp.prunable(tiny_segmenter(), preprocess=RECIPE)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


class Faulty(nn.Module):
    """Marks nothing in one scan, and is two pixels off in the others."""

    def __init__(self, blind_to):
        super().__init__()
        self.dense, self.blind_to = tiny_segmenter(), blind_to

    def forward(self, x):
        is_blind = (x - self.blind_to).abs().amax((1, 2, 3), keepdim=True) < 0.5
        return self.dense(x).roll(2, dims=3) - 99 * is_blind


def pixels_in(source, colour):
    image = np.array(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).convert("RGB"))
    return np.argwhere((image == ImageColor.getrgb(colour)).all(2)) / len(image)


def test_the_page_leads_with_the_scan_that_lost_its_finding_and_draws_both_outlines():
    report = tp.evaluate(DENSE, Faulty(SCANS[8]), SCANS, masks=LESIONS, batch_size=5)
    page = Page(report.save("deep/report.html"))
    assert re.findall(r"Image (\d+)", page.text)[0] == "8" and "Findings lost: 1 of 1" in page.text
    assert len(page.sources) == 8 and all(source.startswith("data:image/png") for source in page.sources)
    assert "holds pictures of scans" in page.text and f"{report['dice_kept_interval'][0]:.3f} to" in page.text
    assert re.search(r"First image.*?(\d+)", page.text, re.DOTALL | re.IGNORECASE)[1] == "8"
    lost, shifted = page.sources[:2]
    assert np.allclose(pixels_in(lost, DENSE_COLOUR).mean(0), LESIONS[8].nonzero().float().mean(0) / 64, atol=0.04)
    assert not len(pixels_in(lost, FAST_COLOUR))
    assert pixels_in(shifted, FAST_COLOUR).mean(0)[1] > pixels_in(shifted, DENSE_COLOUR).mean(0)[1] + 0.01


def test_file_names_stay_text_and_can_be_left_out_with_the_pictures(tmp_path):
    name = '=cmd<img src=x onerror="alert(1)">{{ 7 * 7 }}é.png'
    for number, pixels in enumerate(PIXELS[:3]):
        picture(f"trial_7788/ward/{name if number == 1 else f'{number}.png'}", pixels)
    report = tp.evaluate(DENSE, Faulty(SCANS[1]), tmp_path / "trial_7788")
    page = Page(report.save("report.html"))
    assert f"Image 2 ward/{name}" in page.text and len(page.sources) == 3 and "script" not in page.tags
    assert "trial_7788" not in page.text
    page = Page(report.save("report.html", pictures=False))
    assert not page.sources and "ward" not in page.text and "holds no scan" in page.text
    assert not any("ward" in report.save(f"report.{kind}").read_text() for kind in ("json", "csv"))


def test_no_header_field_or_group_reaches_any_file():
    for number in range(2):
        volume(
            f"scans/{number}", PIXELS[3 * number : 3 * number + 3], PatientName="DOE^JANE", PatientID=f"ID77{number}"
        )
    report = tp.evaluate(DENSE, Faulty(SCANS[3]), "scans", groups=["Private One", "Private Two"])
    assert [row["images"] for row in report["by_patient"]] == [3, 3] and report.names[4] == "1/10-0.dcm"
    for kind in ("html", "json", "csv"):
        text = re.sub('base64,[^"]*', "", report.save(f"report.{kind}").read_text())
        assert not re.search("DOE|ID77|Private", text)


def test_json_and_csv_hold_the_figures():
    report = tp.evaluate(DENSE, Faulty(SCANS[8]), SCANS, masks=LESIONS, groups=torch.arange(12) // 4)
    assert json.loads(report.save("report.json").read_text()) == {"report_by": "tokenprune"} | report
    rows = {(row["of"], row["figure"]): row for row in csv.DictReader(report.save("report.csv").open())}
    lost = rows["all", "findings_lost"]
    assert [float(lost[key]) for key in ("value", "low", "high")] == [1 / 3, *report["findings_lost_interval"]]
    assert [float(rows[f"patient {number}", "findings_lost"]["value"]) for number in range(3)] == [0, 0, 1]


@pytest.mark.parametrize(
    ("classes", "column", "words"), [(0, "feature_cosine", "cosine"), (3, "findings_lost", "class")]
)
def test_backbones_and_classifiers_have_a_page_too(classes, column, words):
    model, x = tiny_vit(num_classes=classes), torch.randn(12, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    report = tp.evaluate(model, tp.remove_heads(model, dict.fromkeys(range(6), (0, 1, 2))), x)
    assert np.mean([row[column] for row in report["by_patient"]]) == pytest.approx(report[column])
    assert words in report.examples[0].difference.words
    assert "6 of 6 blocks, 6 of 24 attention heads" in Page(report.save("report.html")).text


@pytest.mark.parametrize("kind", ["html", "json", "csv"])
def test_only_a_report_is_replaced(kind):
    path = tp.Report(images=1).save(f"mine.{kind}")
    assert "123" in tp.Report(images=123).save(path).read_text()
    path.write_text("image,mask")
    with pytest.raises(FileExistsError, match="not a report"):
        tp.Report(images=1).save(path)
    assert path.read_text() == "image,mask"
    with pytest.raises(ValueError, match="must end in .html or .json or .csv"):
        tp.Report(images=1).save("mine.pdf")


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.text("=+-@\t<>&\"',{}%ab", min_size=1))
def test_any_text_stays_text(text):
    report = tp.Report(images=1, note=text, area_ratio=float("inf"))
    assert text in (page := Page(report.save("any.html"))).text and "a" not in page.tags
    assert not any(
        cell.startswith(tuple("=+-@\t")) for row in csv.reader(report.save("any.csv").open()) for cell in row
    )
    assert json.loads(report.save("any.json").read_text())["area_ratio"] is None
