"""A scan is the same in every format, and its mask meets it by position."""

import os
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenprune as tp
from tests.files import (
    AXIAL,
    CORONAL,
    SAGITTAL,
    dataset,
    dicom,
    nifti,
    noise,
    picture,
    plane,
    restored,
    segmentation,
    slice_file,
    volume,
)
from tokenprune.data.batches import batches
from tokenprune.data.sampling import sample
from tokenprune.data.scans import Scan, one_scan

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
SCAN = noise(5, 8, 12).astype(np.int16) * np.int16([1, 2, 3, 4, 5])[:, None, None] - 300
LESION = np.zeros(SCAN.shape, bool)
LESION[1, 1:3, 2:5] = LESION[3, 2, 9] = True
AS_IS = tp.Preprocess((8, 12), (0,), (1,))
TURN = np.array([[0.96, -0.28, 0, 0], [0.28, 0.96, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
planes = st.sampled_from([AXIAL, CORONAL, SAGITTAL, TURN @ SAGITTAL])
flips = st.sets(st.integers(0, 2))


def masks_of(images, masks, **options):
    return torch.cat([batch.masks for batch in batches(images, AS_IS, masks=masks, **options)]).numpy()


def moved(affine, *voxels):
    return affine @ np.block([[np.eye(3), np.array(voxels)[:, None]], [np.zeros(3), 1]])


@st.composite
def storages(draw):
    """A format, an order of the axes, and those that are reversed. A series has its slices first."""
    suffix = draw(st.sampled_from(["", ".nii.gz", ".mha", ".mhd", ".nrrd"]))
    order = draw(st.permutations(range(3)) if suffix else st.sampled_from([(0, 1, 2), (0, 2, 1)]))
    return suffix, order, draw(flips)


@quick
@given(planes, storages(), storages())
def test_any_format_and_storage_gives_one_tensor_and_one_mask(affine, scan, mask):
    os.chdir(tempfile.mkdtemp(dir=".."))
    path = volume("images/p1" + scan[0], *restored(SCAN, affine, *scan[1:]))
    drawn = volume("masks/p1" + mask[0], *restored(LESION, affine, *mask[1:]))
    np.testing.assert_allclose(tp.read_image(path)[:, 0], (SCAN - SCAN.min()) / np.ptp(SCAN), atol=1e-6)
    assert np.array_equal(tp.read_mask(drawn), LESION)
    assert np.array_equal(masks_of("images", "masks"), LESION)


@pytest.mark.parametrize("values", [noise(1, 8, 12), noise(1, 8, 12).astype(np.uint16) * 9], ids=["8 bits", "16 bits"])
@pytest.mark.parametrize("window", [None, (100, 50)])
def test_one_slice_is_one_tensor_as_a_picture_too(values, window):
    preprocess = tp.Preprocess((5, 5), (0.5,), (0.2,), window=window)
    expected = preprocess.load(picture("a.png", values[0]))
    for name in ("a", "a.nii", "a.mha", "a.nrrd"):
        assert torch.equal(preprocess.load(volume(name, values)), expected)


def test_a_window_is_in_the_scans_units_and_overrides_the_header():
    series = volume("ct", np.uint16(SCAN + 1024), RescaleIntercept=-1024, RescaleSlope=1, WindowCenter=0, WindowWidth=9)
    np.testing.assert_allclose(
        tp.read_image(series, window=(40, 400))[:, 0], ((SCAN + 160) / 400).clip(0, 1), atol=1e-6
    )
    for window in [(40, 0), (40,), "lung"]:
        with pytest.raises(ValueError, match="window"):
            tp.Preprocess((8, 8), (0,), (1,), window=window)


@pytest.mark.parametrize("name", ["images/p1", "images/p1.nii"])
@pytest.mark.parametrize("how", ["no codes", "identity", "pages", "p1.nii", "p1.mha", "p1.nrrd"])
def test_a_mask_without_a_position_is_taken_as_stored(name, how):
    values, affine = restored(SCAN, AXIAL, (0, 1, 2), [1])
    volume(name, values, affine)
    stored = np.uint8(LESION[:, ::-1])
    if how == "pages":
        tifffile.imwrite("p1.tif", stored, photometric="minisblack")
    elif "." in how:
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(stored), how)
    else:
        nibabel.Nifti1Image(stored.T, np.eye(4) if how == "identity" else None).to_filename("p1.nii")
    assert np.array_equal(masks_of("images", next(Path().glob("p1.*"))), LESION)


def test_slices_with_pictures_for_masks_turn_together():
    volume("ct", *restored(SCAN, AXIAL, (0, 1, 2), [0, 1, 2]))
    for index, mask in enumerate(np.flip(LESION)):
        picture(slice_file("masks", index).with_suffix(".png"), mask.copy())
    assert np.array_equal(masks_of("ct", "masks"), LESION)
    slice_file("masks", 2).with_suffix(".png").unlink()
    with pytest.raises(ValueError, match="1 of 5 images have no mask"):
        masks_of("ct", "masks")


@pytest.mark.parametrize(
    ("mask", "affine"),
    [
        (LESION[1:4, 1:3, 2:10], moved(AXIAL, 1, 1, 2)),
        (LESION.repeat(2, 2), moved(AXIAL, 0, 0, -0.25) @ np.diag([1, 1, 0.5, 1])),
        (LESION, moved(AXIAL, 0, 0.3, -0.3)),
    ],
    ids=["a cut-out", "a finer grid", "rounding"],
)
def test_a_mask_on_another_grid(mask, affine):
    assert np.array_equal(masks_of(volume("ct", SCAN), volume("m.nrrd", mask, affine)), LESION)


@pytest.mark.parametrize(
    ("mask", "affine", "cause"),
    [
        (LESION, moved(AXIAL, 1, 0, 0), "reaches outside"),
        (LESION, AXIAL @ np.diag([1, -1, 1, 1]), "reaches outside"),
        (LESION, AXIAL @ np.diag([1, 2, 2, 1]), "reaches outside"),
        (LESION, TURN @ AXIAL, "tilted"),
        (LESION, moved(AXIAL, 1, 0, 0) @ np.diag([1 / 3, 1, 1, 1]), "only a part"),
        (LESION[:4], AXIAL, "only a part"),
        (LESION[:, ::2, ::2], AXIAL, "only a part"),
        (np.stack([LESION, ~LESION]), AXIAL, "2 volumes or layers"),
    ],
)
def test_a_mask_that_contradicts_its_scan_is_refused(mask, affine, cause):
    with pytest.raises(ValueError, match=f"mask m.nii does not fit a.mha: it .*{cause}"):
        masks_of(volume("a.mha", SCAN), volume("m.nii", mask, affine))


def test_rounding_in_headers_does_not_split_a_series():
    for index, pixels in enumerate(SCAN):
        place = plane(AXIAL, index) | {"PixelSpacing": [0.875 - 1e-6 * (index % 2), 0.875]}
        dicom(pixels, slice_file("ct", index), PatientID="1", **place)
    assert torch.equal(tp.read_image("ct"), tp.read_image(volume("a.nii", SCAN)))


def test_a_series_with_a_slice_missing():
    volume("ct", SCAN)
    slice_file("ct", 2).unlink()
    assert np.array_equal(masks_of("ct", volume("whole.nii", LESION)), LESION[[0, 1, 3, 4]])
    evenly = volume("converted.nii", LESION[[0, 1, 3, 4]], AXIAL @ np.diag([4 / 3, 1, 1, 1]))
    assert np.array_equal(masks_of("ct", evenly), LESION[[0, 1, 3, 4]])


def test_a_dicom_segmentation_finds_its_series_and_its_slices():
    organ = np.zeros_like(LESION)
    organ[[1, 3], :4] = True
    for patient, lesion in (("p1", LESION), ("p2", LESION[:, :, ::-1])):
        volume(f"study/{patient}", SCAN)
        segmentation(f"study/drawn/{9 - int(patient[1])}.dcm", [lesion, organ], f"study/{patient}")
    assert np.array_equal(masks_of("study", "study", mask_labels=[1]), [*LESION, *LESION[:, :, ::-1]])
    assert np.array_equal(masks_of("study", "study"), [*organ, *organ])


def test_echoes_in_one_series_are_the_volumes_of_a_4d_file():
    for number, (echo, index) in enumerate(np.ndindex(2, 5)):
        pixels = np.int16(SCAN[index] * (1 + 2 * echo) + 7 * echo * LESION[index])
        dicom(
            pixels,
            slice_file("mr", number),
            SeriesInstanceUID="1.2",
            InstanceNumber=2 * index + echo,
            **plane(AXIAL, index),
        )
    both = volume("mr.nii", np.stack([SCAN, np.int16(3 * SCAN + 7 * LESION)]))
    assert torch.equal(tp.read_image("mr"), tp.read_image(both))
    for scan in ("mr", both):
        assert np.array_equal(masks_of(scan, volume("m.mha", LESION)), [*LESION, *LESION])
    uneven = Scan(one_scan("mr").files[1:])  # without its first slice, each of the others still goes with its file
    assert np.array_equal(uneven.read().values[0, :4, ..., 0], SCAN[1:])


def test_the_frames_of_an_enhanced_file_are_sorted():
    order = [3, 0, 4, 1, 2]
    places = ([dataset(**plane(SAGITTAL, index))] for index in order)
    groups = [dataset(PlanePositionSequence=p, PlaneOrientationSequence=p, PixelMeasuresSequence=p) for p in places]
    path = dicom(SCAN[order], PerFrameFunctionalGroupsSequence=groups)
    assert torch.equal(tp.read_image(path), tp.read_image(volume("a.nii", SCAN, SAGITTAL)))


def test_tensors_follow_the_slices_of_a_folder_and_the_order_of_a_list():
    volume("ct", SCAN)
    assert np.array_equal(masks_of("ct", torch.from_numpy(LESION)), LESION)
    order = [1, 4, 3, 0, 2]
    assert np.array_equal(masks_of([slice_file("ct", i) for i in order], torch.from_numpy(LESION[order])), LESION)


@pytest.mark.parametrize("elements", [{}, {"WindowCenter": 40, "WindowWidth": 400}])
def test_a_sample_of_a_series_has_the_series_own_pixels(elements):
    whole = AS_IS.load(volume("ct", SCAN, **elements))
    assert torch.equal(sample("ct", AS_IS, 3), sample(whole, AS_IS, 3))


@pytest.mark.parametrize("form", ["m.nii", "m.png", "tensor"])
def test_mask_labels(form):
    labels = np.uint8(np.where(LESION, 2, np.arange(12) < 6))[1:2]
    scan = volume("a.nii", SCAN[1:2])
    masks = (
        torch.from_numpy(labels)
        if form == "tensor"
        else volume(form, labels)
        if "nii" in form
        else picture(form, labels[0], "P")
    )
    assert np.array_equal(masks_of(scan, masks, mask_labels=[2]), LESION[1:2])
    assert np.array_equal(masks_of(scan, masks, mask_labels=torch.tensor([1, 2])), labels > 0)
    with pytest.raises(ValueError, match=r"no pixel of any mask has one of mask_labels=\[3\]"):
        masks_of(scan, masks, mask_labels=3)


@pytest.mark.parametrize("kind", ["levels", "sub-images", "aperio", "mirax", "dicom"])
def test_a_whole_slide_is_refused(kind):
    base, path = noise(64, 64), "slide.svs" if kind == "aperio" else "slide.tif"
    with tifffile.TiffWriter(path) as file:
        file.write(base, tile=(16, 16), subifds=int(kind == "sub-images"))
        file.write(base[::2, ::2], tile=(16, 16), subfiletype=1)
    if kind == "mirax":
        path = picture("slide.mrxs", base, format="JPEG")
    if kind == "dicom":
        path = dicom(np.stack([base] * 4), SOPClassUID=pydicom.uid.VLWholeSlideMicroscopyImageStorage)
    for read in (tp.read_image, lambda path: sample(path, AS_IS, 4)):
        with pytest.raises(ValueError, match="whole-slide or pyramid.*into tiles"):
            read(path)


@pytest.mark.parametrize("name", ["a.mha", "a.nrrd"])
def test_a_volume_cut_short_is_named(name):
    path = volume(name, SCAN)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match=f"^cannot read {name}: it is damaged or incomplete"):
        tp.read_image(path)


def test_an_isotropic_volume_is_cut_as_its_header_says():
    image = nibabel.load(nifti("a.nii", noise(3, 4, 5)))
    assert len(tp.read_image("a.nii")) == 5
    image.header.set_dim_info(slice=0)
    image.to_filename("b.nii")
    assert len(tp.read_image("b.nii")) == 3
    assert len(tp.read_image(nifti("c.nii", noise(5, 3, 5)))) == 3
