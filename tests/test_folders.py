"""Folders and tables as people keep them: every file is used or accounted for, and each mask finds its scan."""

import io
import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pydicom
import pytest
import torch
from PIL import Image, ImageFilter
from skimage import data

import tokenprune as tp
from tests.files import dicom, made, noise, picture, slice_file, volume
from tokenprune.data.batches import batches, find_masks
from tokenprune.data.collection import Collection
from tokenprune.data.label_maps import Verdict, verdict
from tokenprune.data.patients import scan_groups
from tokenprune.data.sampling import sample
from tokenprune.samples import phantoms, tiny_vit

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
DICOMS = Path(pydicom.__file__).parent / "data" / "test_files"
PLAIN = tp.Preprocess((16, 16), (0,), (1,))
SPOT = np.pad(np.ones((4, 4), bool), 6)


def write(scans=(), masks=()):
    """Scans of noise, and masks of one spot. Names without a picture's extension are volumes."""
    for seed, name in enumerate([*scans, *masks]):
        values = np.uint8(255 * SPOT) if name in masks else noise(seed=seed)
        if name.lower().endswith((".png", ".jpg", ".jpeg", ".tif")):
            picture(name, values)
        else:
            dicom(values, name) if name.endswith(".dcm") else volume(name, np.stack([values] * 2))


def name_of(scan):
    return Path(os.path.relpath(scan.path.parent if scan.is_series else scan.path)).as_posix()


def found(images):
    collection = Collection(images)
    collection.sift()
    return [name_of(scan) for scan in collection.scans]


def paired(images, masks=None):
    pairs = find_masks(Collection(images), masks)
    return {name_of(scan): [name_of(mask.source) for mask in masks] for scan, masks in pairs.items()}


# What a file holds


def jpeg(values):
    Image.fromarray(values).save(file := io.BytesIO(), "JPEG", quality=75)
    return np.array(Image.open(file))


ROWS, COLUMNS = np.mgrid[:256, :256]
DISC = np.hypot(ROWS - 90, COLUMNS - 120) < 40
LABEL_MAPS = {
    "one pixel": (ROWS == 9) & (COLUMNS == 9),
    "vessels": ROWS % 16 == 0,
    "nested": np.uint8(DISC) + (np.hypot(ROWS - 90, COLUMNS - 120) < 9),
    "atlas": np.where(ROWS > 60, (ROWS // 32 * 8 + COLUMNS // 32) * 3 + 1000, 0),
    "floats": np.where(DISC, 2.0, np.nan),
    "colours": np.uint8([[0, 0, 0], [255, 0, 0], [0, 99, 0]])[DISC + (ROWS > 200) * 2],
    "poor jpeg": jpeg(np.uint8(255 * (np.hypot(ROWS - 90, COLUMNS - 120) < 8))),
    "cells": np.where((ROWS % 16 < 7) & (COLUMNS % 16 < 7), ROWS // 16 * 16 + COLUMNS // 16 + 1, 0),
    "jpeg": jpeg(np.uint8(255 * DISC)),
}
PICTURES = {
    "phantom": np.uint8(60 * phantoms(1, 256)[0][0, 0].clamp(-1, 3) + 60),
    "smooth glow": np.uint8((100 - np.hypot(ROWS - 128, COLUMNS - 128)).clip(0) / 3),
    "last slice of a brain": noise(256, 256) * (np.hypot(ROWS - 90, COLUMNS - 120) < 4),
    "bright lesion": noise(256, 256) // 10 + np.uint8(235 * DISC),
    "dark field": jpeg(data.hubble_deep_field()),
    "lung window": np.pad(np.uint8(255 * tp.read_image(DICOMS / "CT_small.dcm", window=(-600, 1200))[0].numpy()), 64),
    "retina": data.retina(),
}


@pytest.mark.parametrize("name", [*LABEL_MAPS, *PICTURES])
def test_label_maps_are_known_by_their_pixels(name):
    expected = Verdict.LABELS if name in LABEL_MAPS else Verdict.PICTURE
    assert verdict(np.atleast_3d((LABEL_MAPS | PICTURES)[name])) is expected


def test_a_name_settles_only_the_doubtful(capsys):
    soft = np.array(Image.fromarray(np.uint8(255 * DISC)).filter(ImageFilter.GaussianBlur(6)))
    for name, values in {"blank": 0 * soft, "soft": soft, "photo": noise()}.items():
        picture(f"{name}.png", values), picture(f"masks/{name}.png", values)
    assert found(".") == ["blank.png", "masks/photo.png", "photo.png", "soft.png"]
    sample(".", PLAIN, 9)
    assert "2 × blank or nearly flat, so perhaps a mask" in capsys.readouterr().err


def test_a_folder_as_people_keep_it(capsys):
    scans = ["a.PNG", "b/c/Épaule gauche.JPEG", "b/v.nii.gz", "eye.jpg", "eye_OD.png", "open-label/d.png", "x_seg.tif"]
    write(scans, ["a_mask.png", "outline.png", "labelsTr/v.nii.gz", "drawn.mha", "b/contours"])
    for name in (".DS_Store", "._a.PNG", "Thumbs.db", "b/notes.txt", "__MACOSX/a.png", "b/features.npy"):
        made(name).touch()
    sources = {"IM001": "CT_small.dcm", "1.2.3": "MR_small.dcm", "DICOMDIR": "dicomdirtests/DICOMDIR"}
    for name, source in (sources | {"r.dcm": "test-SR.dcm", "d.dcm": "rtdose.dcm", "s": "liver_1frame.dcm"}).items():
        shutil.copy(DICOMS / source, name)
    picture("y.jfif", noise(), format="JPEG")
    assert found(".") == ["1.2.3", "IM001", *scans, "y.jfif"]
    assert sum(len(batch.x) for batch in batches(".", PLAIN)) == 11
    said = capsys.readouterr().err
    assert "used 10 file(s); passed over 16" in said and "CSV" in said and os.getcwd() not in said
    for part in ["6 × a mask or label map", "3 × hidden", "3 × not an image", "1 × a DICOM dose", "1 × a DICOM seg"]:
        assert part in said


def test_a_listed_file_is_a_scan_and_a_doubt_is_told(capsys):
    write(["a.png"], ["a_mask.png"])
    assert len(sample(["a.png", "a_mask.png"], PLAIN, 9)) == 2
    assert "1 × listed as a scan, but like a label map" in capsys.readouterr().err
    with pytest.raises(ValueError, match="rtdose.dcm is a DICOM dose grid, and not a scan"):
        Collection([DICOMS / "rtdose.dcm"])


def test_masks_among_the_scans_do_not_change_a_sample():
    write([f"{number}.png" for number in range(12)])
    clean = sample(".", PLAIN, 6)
    write(masks=[f"{number}{ending}.png" for number in range(12) for ending in ("_mask", "x")])
    assert torch.equal(sample(".", PLAIN, 6), clean)


def test_links_are_followed_but_not_in_circles():
    write(["store/a.png", "scans/b.png"])
    Path("scans/more").symlink_to("../store")
    Path("scans/loop").symlink_to(".")
    Path("scans/gone.png").symlink_to("nowhere")
    assert list(map(name_of, Collection("scans").scans)) == ["scans/b.png", "scans/gone.png", "scans/more/a.png"]


@pytest.mark.parametrize(("masks", "message"), [([], "none"), (["outline.png"], "only 1 other.*label map.*CSV")])
def test_no_images(masks, message):
    write(masks=masks)
    for read in (lambda: sample(".", PLAIN, 1), lambda: list(batches(".", PLAIN))):
        with pytest.raises(ValueError, match=f"no images in .*found {message}"):
            read()


# Pairing

LAYOUTS = {
    "beside": (".", ".", {"a (1).png": ["a (1)_mask.png", "a (1)_mask_1.png"], "a (10).png": ["a (10)_mask.png"]}),
    "any ending": (".", ".", {"a.png": ["a-drawn by me.png"]}),
    "parallel": ("images", "masks", {"images/a.jpg": ["masks/a.png"], "images/a_1.jpg": ["masks/a_1.png"]}),
    "one root": (".", ".", {"t/images/a.jpg": ["t/masks/a.png"], "v/images/a.jpg": ["v/masks/a.png"]}),
    "masks inside": (".", "drawn", {"a.jpg": ["drawn/a.png"]}),
    "any names": ("x", "y", {"x/p1/a.dcm": ["y/p1/a.png"], "x/p2/a.dcm": ["y/p2/A.PNG"]}),
    "numbers": ("x", "y", {f"x/{p}/a.png": [f"y/{p}/a.png"] for p in ("1/1", "1/2", "2/1")}),
    "volumes": (".", ".", {"imagesTr/v.1.nii.gz": ["labelsTr/v.1.nii"]}),
    "nnU-Net": (
        ".",
        ".",
        {f"imagesTr/t_00{c}_000{n}.nii.gz": [f"labelsTr/t_00{c}.nii.gz"] for c in "12" for n in "01"},
    ),
    "BraTS": (".", ".", {f"B-0{c}/B-0{c}-{n}.nii": [f"B-0{c}/B-0{c}-seg.nii"] for c in "12" for n in ("t1c", "t2f")}),
    "KiTS": (".", ".", {f"c{c}/imaging.nii.gz": [f"c{c}/segmentation.nii.gz"] for c in "12"}),
    "series": ("x", "y", {f"x/p{c}/study/ct": [f"y/p{c}_lesion.nrrd"] for c in "12"}),
    "two series": ("x", "y", {f"x/p{c}": [f"y/p{c}"] for c in "12"}),
    "in the series": (".", ".", {f"p{c}": [f"p{c}/mask.nii"] for c in "12"}),
    "right eye": ("x", "y", {"x/a.jpg": ["y/a.png"], "x/a_OD.jpg": ["y/a_OD.png"]}),
    "accents": ("x", "y", {"x/é.png": [unicodedata.normalize("NFD", "y/é.png")]}),
    "two files": ("a.png", "b.png", {"a.png": ["b.png"]}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    images, masks, expected = LAYOUTS[layout]
    write(expected, sum(expected.values(), []))
    assert paired(images, masks) == paired(images, Path(masks).absolute()) == expected
    assert all(batch.masks.mean() == SPOT.mean() for batch in batches(images, PLAIN, masks=masks))


@pytest.mark.parametrize("masks", ["y", "."])
def test_a_selection_of_the_images(masks):
    write(["x/a.jpg", "x/b.jpg", "x/b_OD.jpg"], ["y/a.png", "y/b.png", "y/b_OD.png"])
    assert paired(["x/b.jpg"], masks) == {"x/b.jpg": ["y/b.png"]}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["x/a.png", "y/a.png", "y/b.png"], "b.png matches no image"),
        (["x/a.png", "y/a.png", "y/a_2.png"], "a_2.png matches no image"),
        (["x/p1/a.png", "y/p1/a.png", "y/p2/a.png"], "masks of several kinds"),
        (["x/a.png", "y/1/a_MA.tif", "y/5/a_OD.tif"], "masks of several kinds"),
        (["x/p1/a.png", "x/p2/b.png", "y/p2/a.png", "y/p2/b.png"], "p2.a.png matches no image"),
        (["x/p1/a.png", "x/p2/a.png", "y/a.png"], "y.a.png must match one image, got 2"),
        (["x/p1/ct", "x/p1/pet", "y/p1.nii"], "must match one image, got 2"),
        (["x/p1_OD.png", "x/p1_OS.png", "y/p1_mask.png"], "matches no image"),
        (["x/img01.nii", "x/img02.nii", "y/label01.nii", "y/label02.nii"], "matches no image"),
        (["x/liver_a.nii", "x/liver_b.nii", "y/liver_seg1.nii", "y/liver_seg2.nii"], "matches no image"),
        (["x/a.png", "x/b.png", "y/a.png"], "1 of 2 images have no mask.*b.png"),
    ],
)
def test_what_the_rules_leave_open_points_to_the_table(files, message):
    write(*([name for name in files if name[0] == side] for side in "xy"))
    with pytest.raises(ValueError, match=f"{message}.*CSV"):
        paired("x", "y")


def test_a_scan_is_no_mask():
    picture("x/a.png", noise(64, 64)), picture("y/a.png", noise(64, 64))
    with pytest.raises(ValueError, match="y/a.png: it holds a picture, and not a mask"):
        list(batches("x", PLAIN, masks="y"))


def test_many_namesakes():
    patients = [f"p{number:03}" for number in range(300)]
    write(*({f"{kind}/{patient}/a.png" for patient in patients} for kind in "xy"))
    assert paired("x", "y") == {f"x/{patient}/a.png": [f"y/{patient}/a.png"] for patient in patients}


# Tables

TABLE = "image,mask,group,label\nraw/é 1.png,m/x.png,p1,0\nraw/é 1.png,m/y.png,p1,0\nraw/2.png,,p1,1\nct,m/z.nii,p2,1\n"
SAVED = {
    "plain": TABLE,
    "excel": "\ufeff" + TABLE.replace("\n", "\r\n").replace("/", "\\"),
    "semicolons": "sep=;\n" + TABLE.replace(",", ";").replace(";1\n", ";1,0\n"),
    "accents apart": unicodedata.normalize("NFD", TABLE).replace(",,p1", ",,P1"),
    "tabs": TABLE.replace(",", "\t"),
    "titled": "Images, as of May,,,\n,,,\n" + TABLE.replace("image,mask", " Image , MASK") + ",,,\n\n",
    "quoted": "".join(
        ",".join(f'"{cell}"' for cell in ["a, b", *line.split(",")]) + "\n" for line in TABLE.splitlines()
    ),
}


def table(text):
    write(["set/raw/é 1.png", "set/raw/2.png", "set/ct"], ["set/m/x.png", "set/m/y.png", "set/m/z.nii"])
    Path("set/scans.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return "set/scans.csv"


@pytest.mark.parametrize("saved", SAVED)
def test_a_table_as_spreadsheets_save_it(saved, flop_clock):
    path, model = table(SAVED[saved]), tiny_vit(num_classes=2)
    masks = {"set/raw/é 1.png": ["set/m/x.png", "set/m/y.png"], "set/raw/2.png": [], "set/ct": ["set/m/z.nii"]}
    assert paired(path) == masks
    assert scan_groups(Collection(path), None, None).tolist() == [0, 0, 1]
    model.head.bias.data[1] = 99
    report = tp.evaluate(model, model, path)
    assert (report["accuracy"], report["images"], report["files_used"]) == (0.75, 4, 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.replace("image", "path"), "no column called image"),
        (TABLE.replace("2.png", "3.png"), "line 4: no such image: 'raw/3.png'"),
        (TABLE.replace("y.png", "w.png"), "line 3: no such mask: 'm/w.png'"),
        (TABLE.replace("y.png,p1", "y.png,p3"), "line 3: .* another group or label"),
        (TABLE.replace("p2,1", "p2,benign"), "line 5: the label must be a whole class number"),
        (TABLE.replace("p2,1", "p2,1,extra"), "line 5: more cells"),
        (TABLE.replace("ct,", "raw,"), "line 5: a folder with a mask must hold one DICOM series"),
        (TABLE.encode("cp1252"), "save it as 'CSV UTF-8'"),
        ("image,mask\n", "lists no images"),
    ],
    ids=range(9),
)
def test_a_bad_table_is_named_by_its_line(text, message):
    with pytest.raises(ValueError, match=message):
        tp.evaluate(model := tiny_vit(num_classes=2), model, table(text))


# Patients


def groups_of(images, groups=None, masks=None):
    collection = Collection(images)
    pairs = find_masks(collection, masks)
    return scan_groups(collection, groups, pairs).tolist()


def test_patients_come_from_headers_masks_and_the_user():
    for name, patient in {"s/a/1": "DOE", "s/a/2": "ROE", "s/b/1": "DOE"}.items():
        volume(name, noise(2, 16, 16), PatientID=patient)
    assert groups_of("s") == [0, 1, 0] and "DOE" not in repr(Collection("s").scans)
    assert groups_of("s", "folder") == groups_of("s", list("aaaabb")) == [0, 0, 0]
    for name in ("t/a/1", "t/a/2", "t/b/1"):
        volume(name, noise(2, 16, 16), PatientName="Anonymous")
    assert (groups_of("t"), groups_of("t", "folder"), groups_of("t", list("aaaabb"))) == (
        [0, 0, 0],
        [0, 0, 1],
        [0, 0, 1],
    )
    Path("who.csv").write_text("image;group\nt/a/1;7\nt/a/2;8\nt/b;8\n")
    assert groups_of("t", "who.csv") == groups_of("t", [(n, "site") for n in torch.tensor([7, 8, 8])]) == [0, 1, 1]
    assert groups_of([slice_file("s/a/1", 0), slice_file("s/a/1", 1)], [1, 2]) == [0]
    write(["x/a_0000.nii", "x/a_0001.nii", "x/b_0000.nii"], ["y/a.nii", "y/b.nii"])
    assert groups_of("x", masks="y") == [0, 0, 1]


def test_three_patients_slices_are_three_masks(capsys):
    x, masks = phantoms(24)
    for number, (scan, mask) in enumerate(zip(np.uint16(300 * (x[:, 0] + 2)), masks.numpy(), strict=True)):
        dicom(scan, f"ct/{number}.dcm", PatientID=f"SECRET{number % 3}")
        picture(f"masks/{number}.png", mask)
    with pytest.raises(ValueError, match="at least 9 masks.*got 3") as error:
        tp.prune_tokens(tiny_vit(), "ct", recall=0.9, masks="masks")
    assert "SECRET" not in str(error.value) + "".join(capsys.readouterr())


def test_repeated_scans_are_one_patient():
    x, masks = (each.repeat_interleave(3, 0) for each in phantoms(8))
    with pytest.raises(ValueError, match="at least 9 masks.*got 8"):
        tp.prune_tokens(tiny_vit(), x, recall=0.9, masks=masks)
