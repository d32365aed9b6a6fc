"""File kinds and bad input, from the file to the batch."""

import gzip
import logging
import struct
import sys
import traceback
import warnings
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from pydicom.dataset import Dataset
from torch.utils.data import DataLoader, Subset, TensorDataset

from tests.files import dataset, dicom, nifti, picture
from tokenprune import read_image, read_mask
from tokenprune.data.batches import batches
from tokenprune.data.collection import Collection
from tokenprune.data.preprocess import Preprocess, lesion_share
from tokenprune.data.sampling import sample
from tokenprune.data.scans import Scan, one_scan

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
DICOMS = Path(pydicom.__file__).parent / "data" / "test_files"
NIFTIS = Path(nibabel.__file__).parent / "tests" / "data"
RAMP = np.linspace(0, 255, 24).round().astype(np.uint8).reshape(4, 6)
COLOUR = np.stack([RAMP, RAMP[::-1], RAMP[:, ::-1]], -1)
TWELVE_BITS = (RAMP / 255 * 4095).round().astype(np.uint16)
ROWS, COLUMNS = np.mgrid[:48, :64]
DISC, SQUARE = np.hypot(ROWS - 18, COLUMNS - 20) < 11, (ROWS > 35) & (COLUMNS > 45)
PLAIN = Preprocess((8, 8), (0, 0, 0), (1, 1, 1))
quick = settings(max_examples=30, deadline=None, derandomize=True, database=None)


def count_slices(path):
    return one_scan(path).count()


def close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), atol=tolerance, rtol=0)


def paletted(indices, colours):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(colours).tobytes())
    return image


def lut(table, first, bits, vr):
    item = Dataset()
    item.add_new("LUTDescriptor", "US", [len(table), first, bits])
    item.add_new("LUTData", vr, table.tolist() if vr == "US" else table.tobytes())
    return [item]


def numbered(count):
    return torch.arange(count).float()[:, None, None, None].expand(-1, 3, 2, 2)


# PNG, JPEG and TIFF


@pytest.mark.parametrize("suffix", ["png", "PNG", "tif", "bmp", "gif"])
@pytest.mark.parametrize("values", [RAMP // 2, COLOUR], ids=["grey", "colour"])
def test_eight_bits_are_read_as_stored(suffix, values):
    image = read_image(picture(f"a.{suffix}", values))
    assert (image.shape, image.dtype, image.is_contiguous()) == ((3, 4, 6), torch.float32, True)
    close(image.permute(1, 2, 0), np.atleast_3d(values) / 255)


@pytest.mark.parametrize(("name", "mode"), [("a.png", "RGBA"), ("a.tif", "CMYK"), ("a.jpg", "CMYK"), ("a.jpg", "RGB")])
def test_colour_modes(name, mode):
    image = read_image(picture(name, np.full((8, 8, 3), [200, 100, 50], np.uint8), mode))
    close(image.permute(1, 2, 0), np.array([200, 100, 50]) / 255, 2 / 255)


def test_palette_and_transparency():
    image = paletted([[0, 1], [1, 0]], [[255, 0, 0], [0, 0, 255]])
    close(read_image(picture("a.png", image))[:, 0].T, [[1, 0, 0], [0, 0, 1]])
    close(read_image(picture("b.png", image, transparency=0))[:, 0].T, [[0, 0, 0], [0, 0, 1]])
    close(read_image(picture("c.png", np.stack([np.full_like(RAMP, 255), RAMP], -1))), RAMP / 255)
    close(read_image(picture("d.png", RAMP > 100)), RAMP > 100)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("twelve.png", TWELVE_BITS),
        ("sixteen.png", RAMP.astype(np.uint16) * 257),
        ("offset.png", TWELVE_BITS + 32768),
        ("twelve.tif", TWELVE_BITS),
        ("big-endian.tif", TWELVE_BITS.astype(">u2")),
        ("signed.tif", TWELVE_BITS.astype(np.int16) - 1024),
        ("wide.tif", TWELVE_BITS.astype(np.int32) + 2**30),
        ("float.tif", TWELVE_BITS.astype(np.float32) - 1024),
    ],
)
def test_deep_grey_is_neither_black_nor_clipped(name, values):
    picture(name, values) if name.endswith("png") else tifffile.imwrite(name, values)
    close(read_image(name), RAMP / 255, 1e-3)


def test_floats():
    close(read_image(picture("a.tif", np.float32([[0.25, 0.5, np.nan]]))), [0.25, 0.5, 0])
    close(read_image(picture("a.tif", np.float32([[10, 20, 30, np.nan, np.inf, -np.inf]]))), [0, 0.5, 1, 0, 1, 0])
    close(read_image(picture("a.tif", np.full((2, 2), np.nan, np.float32))), 0)
    close(read_image(picture("a.png", np.full((2, 2), 900, np.uint16))), 0)


@pytest.mark.parametrize("values", [RAMP, TWELVE_BITS])
def test_white_is_zero(values):
    tifffile.imwrite("a.tif", values, photometric="miniswhite")
    close(read_image("a.tif"), 1 - RAMP / 255, 1e-3)


def test_sixteen_bit_colour():
    tifffile.imwrite("full.tif", COLOUR.astype(np.uint16) * 257)
    close(read_image("full.tif").permute(1, 2, 0), COLOUR / 255)
    tifffile.imwrite("twelve.tif", COLOUR.astype(np.uint16) * 16)
    with pytest.raises(ValueError, match="twelve.tif.*16-bit colour"):
        read_image("twelve.tif")


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
@pytest.mark.parametrize(("orientation", "turn"), [(2, np.fliplr), (5, np.transpose), (8, np.rot90)])
def test_exif_turns_images_and_masks_alike(suffix, orientation, turn):
    exif = Image.Exif()
    exif[274] = orientation
    path = picture(f"a.{suffix}", np.uint8(255 * DISC), exif=exif)
    assert np.array_equal(read_image(path)[0] > 0.5, turn(DISC))
    assert np.array_equal(read_mask(path), turn(DISC))


def test_tiff_pages_share_one_range_and_thumbnails_are_skipped():
    with tifffile.TiffWriter("a.tif") as file:
        file.write(TWELVE_BITS)
        file.write(TWELVE_BITS[::2, ::2], subfiletype=1)
        file.write(TWELVE_BITS // 2)
    assert count_slices("a.tif") == 2
    close(read_image("a.tif")[:, 0], [RAMP / 255, RAMP / 510], 1e-3)


@pytest.mark.parametrize("second", [RAMP[:2], TWELVE_BITS])
def test_tiff_pages_must_be_alike(second):
    picture("a.tif", RAMP, save_all=True, append_images=[Image.fromarray(second)])
    with pytest.raises(ValueError, match="a.tif.*one size and kind"):
        read_image("a.tif")


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (np.stack([RAMP] * 6), {"imagej": True, "truncate": True}),
        (RAMP.astype(np.int8), {}),
        (RAMP.astype(">f4"), {"compression": "zlib"}),
    ],
    ids=["one page", "signed", "big-endian"],
)
def test_tiffs_that_pillow_would_misread_are_refused(values, options):
    tifffile.imwrite("a.tif", values, **options)
    with pytest.raises(ValueError, match="a.tif: .*save it"):
        read_image("a.tif")


def test_content_beats_the_extension():
    close(read_image(picture("a.jpg", RAMP, format="PNG")), RAMP / 255)
    close(read_image(dicom(RAMP, "b.png")), RAMP / 255)


# DICOM


@pytest.mark.parametrize("variant", ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless", "padded"])
def test_encodings_agree_with_the_window(variant):
    header = pydicom.dcmread(DICOMS / "MR_small.dcm")
    expected = (pydicom.pixels.apply_windowing(header.pixel_array, header) + 32768) / 65535
    close(read_image(DICOMS / f"MR_small_{variant}.dcm"), expected)


@pytest.mark.parametrize(
    "name", ["rle", "rle_16bit", "rle_32bit", "rle_2frame", "rle_16bit_2frame", "jpeg_dcmtk", "jpeg_gdcm", "gdcm_KY"]
)
def test_colour_bars(name):
    image = read_image(DICOMS / f"SC_rgb_{name}.dcm")
    first = image[0] if "2frame" in name else image
    close(first[:, [5, 25, 45, 95], 50].T, [[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 1]], 0.03)


def test_shipped_palette_and_cine():
    header = pydicom.dcmread(DICOMS / "examples_palette.dcm")
    expected = pydicom.pixels.apply_color_lut(header.pixel_array, header) / 65535
    close(read_image(DICOMS / "examples_palette.dcm").permute(1, 2, 0), expected)
    cine = DICOMS / "examples_ybr_color.dcm"
    assert count_slices(cine) == 30
    close(read_image(cine).permute(0, 2, 3, 1)[-1], pydicom.pixels.pixel_array(cine, index=29) / 255)


CT = {"RescaleSlope": 2, "RescaleIntercept": -100}  # takes the stored 0, 50, 100, 200 to -100, 0, 100, 300


@pytest.mark.parametrize(
    ("elements", "expected"),
    [
        ({}, [0, 0.25, 0.5, 1]),
        ({"photometric": "MONOCHROME1"}, [1, 0.75, 0.5, 0]),
        ({"photometric": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}, [1, 0.75, 0.5, 0]),
        ({"RescaleSlope": -1, "RescaleIntercept": 0}, [1, 0.75, 0.5, 0]),
        ({"PixelPaddingValue": 50, "PixelPaddingRangeLimit": 0}, [0, 0, 0, 1]),
        (
            {**CT, "VOILUTSequence": lut(np.arange(256, dtype="<u2"), 2**16 - 100, 8, "US")},
            np.array([0, 100, 200, 255]) / 255,
        ),
        ({"PixelPaddingValue": 0}, [0, 0, 1 / 3, 1]),
        ({**CT, "WindowCenter": 0.5, "WindowWidth": 201}, [0, 0.5, 1, 1]),
        ({**CT, "WindowCenter": [0.5, 900], "WindowWidth": [201, 10]}, [0, 0.5, 1, 1]),
        ({**CT, "WindowCenter": 0.5, "WindowWidth": 201, "photometric": "MONOCHROME1"}, [1, 0.5, 0, 0]),
        ({**CT, "WindowCenter": 0, "WindowWidth": 400, "VOILUTFunction": "LINEAR_EXACT"}, [0.25, 0.5, 0.75, 1]),
        ({**CT, "WindowCenter": 0, "WindowWidth": 400, "VOILUTFunction": "SIGMOID"}, [0.269, 0.5, 0.731, 0.953]),
        ({"WindowCenter": 0, "WindowWidth": 0}, [0, 0.25, 0.5, 1]),
        ({"WindowCenter": None, "WindowWidth": None, "RescaleSlope": None}, [0, 0.25, 0.5, 1]),
        ({"VOILUTSequence": lut(np.arange(52, dtype="<u2") * 5, 50, 8, "US")}, [0, 0, 250 / 255, 1]),
        ({"VOILUTSequence": lut(np.arange(52, dtype="u1") * 5, 50, 8, "OW")}, [0, 0, 250 / 255, 1]),
        ({"VOILUTSequence": lut(np.arange(274, dtype="<u2") * 15, 0, 16, "OW")}, np.array([0, 50, 100, 200]) / 273),
        ({"ModalityLUTSequence": lut(np.arange(201, dtype="<u2") ** 2, 0, 16, "OW")}, [0, 1 / 16, 1 / 4, 1]),
    ],
)
def test_grey_pipeline(elements, expected):
    close(read_image(dicom(np.uint16([[0, 50, 100, 200]] * 2), bits=12, **elements)), expected, 1e-3)


def test_enhanced_frames_use_their_own_groups():
    shared = dataset(FrameVOILUTSequence=[dataset(WindowCenter=50.5, WindowWidth=101)])
    frames = [
        dataset(PixelValueTransformationSequence=[dataset(RescaleSlope=s, RescaleIntercept=0)]) for s in (1, 2, 1)
    ]
    frames[2].FrameVOILUTSequence = [dataset(WindowCenter=100.5, WindowWidth=201)]
    values = np.full((3, 2, 2), 40, np.uint16)
    path = dicom(values, SharedFunctionalGroupsSequence=[shared], PerFrameFunctionalGroupsSequence=frames)
    close(read_image(path)[:, 0, 0, 0], [0.4, 0.8, 0.2])


def test_dicom_with_no_preamble():
    header = pydicom.dcmread(DICOMS / "MR_small_implicit.dcm")
    header.preamble, header.file_meta = None, pydicom.dataset.FileMetaDataset()
    header.save_as("old.dcm", implicit_vr=True, little_endian=True)
    close(read_image("old.dcm"), read_image(DICOMS / "MR_small.dcm"))


@pytest.mark.parametrize(
    "element", ["SpecificCharacterSet", "WindowCenter", "NumberOfFrames", "PhotometricInterpretation", "RescaleSlope"]
)
def test_header_values_reach_no_output(element, caplog, capfd):
    secret, stand_in = "DOE^JANE", "12345678"
    with warnings.catch_warnings(action="ignore"):
        path = dicom(TWELVE_BITS, PatientName=secret, **{"WindowWidth": 100, element: stand_in})
    path.write_bytes(path.read_bytes().replace(stand_in.encode(), secret.encode()))
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "pydicom"), warnings.catch_warnings(record=True, action="always") as caught:
        try:
            said = str(read_image(path).shape)
        except ValueError as error:
            said = "".join(traceback.format_exception(error))
    assert not caught
    assert secret not in said + caplog.text + "".join(capfd.readouterr())


def test_threads_leave_warnings_and_logging_as_they_were():
    before = list(warnings.filters), dict(vars(logging.getLogger("pydicom"))), Image.MAX_IMAGE_PIXELS
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read_image, [DICOMS / "MR_small_padded.dcm"] * 40))
    assert (warnings.filters, vars(logging.getLogger("pydicom")), Image.MAX_IMAGE_PIXELS) == before


# NIfTI


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "A.NII.GZ"])
@pytest.mark.parametrize("turn", [[[0, 1], [1, 1], [2, 1]], [[0, -1], [1, -1], [2, 1]], [[2, -1], [0, 1], [1, -1]]])
def test_nifti_orientation(name, turn):
    values = np.zeros((4, 5, 6), np.int16)
    values[-1, -1, -1] = 900  # rightmost, frontmost and highest
    nibabel.Nifti1Image(values, np.eye(4)).as_reoriented(np.array(turn)).to_filename(name)
    assert (read_image(name).shape, count_slices(name)) == ((6, 3, 5, 4), 6)
    assert read_image(name)[:, 0].nonzero().tolist() == read_mask(name).nonzero().tolist() == [[5, 0, 0]]


@pytest.mark.parametrize("shape", [(4, 5), (4, 5, 1), (4, 1, 5), (1, 4, 5), (4, 5, 1, 1)])
def test_one_nifti_slice_stays_one_slice(shape):
    values = np.zeros(shape, np.float32)
    values.flat[-1] = 3
    image = read_image(nifti("a.nii", values))
    assert (image.shape, image[0].nonzero().tolist()) == ((3, 5, 4), [[0, 0]])


def test_nifti_series_and_colour():
    series = np.broadcast_to(np.arange(6, dtype=np.int16).reshape(2, 3).T, (4, 5, 3, 2))
    close(read_image(nifti("a.nii", series))[:, 0, 0, 0], np.arange(6) % 3 / 2)
    voxels = np.zeros((4, 5, 2), [(channel, "u1") for channel in "RGB"])
    voxels["G"] = 255
    close(read_image(nifti("b.nii", voxels)).permute(0, 2, 3, 1), [0, 1, 0])


@pytest.mark.parametrize("name", ["anatomical.nii", "functional.nii", "example4d.nii.gz", "example_nifti2.nii.gz"])
def test_shipped_volumes(name):
    values = nibabel.as_closest_canonical(nibabel.load(NIFTIS / name)).get_fdata()
    expected = ((values - values.min((0, 1, 2))) / np.ptp(values, (0, 1, 2))).T[..., ::-1, ::-1]
    close(read_image(NIFTIS / name)[:, 0], expected.reshape(-1, *expected.shape[-2:]))


# Files that cannot be read


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.dcm", "a.nii", "a.nii.gz"])
@pytest.mark.parametrize("share", [0, 0.1, 0.7])
def test_a_file_cut_short_is_named(name, share):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)
    path = dicom(noise, name) if "dcm" in name else nifti(name, noise) if "nii" in name else picture(name, noise)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    assert [scan.path for scan in Collection(".").scans] == [path]
    with pytest.raises(ValueError, match=f"^cannot read {name}: [^\n]+$"):
        read_image(path)


def test_wrong_paths():
    for read in (read_image, read_mask, Collection):
        with pytest.raises(FileNotFoundError, match="nowhere.png"):
            read("nowhere.png")
        with pytest.raises(TypeError, match="expected a path, got int"):
            read(3)
    with pytest.raises(ValueError, match="directory"):
        read_image(".")
    with pytest.raises(ValueError, match="rtplan.dcm: it holds no DICOM pixel data"):
        read_image(DICOMS / "rtplan.dcm")


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    png = bytearray(picture("a.png", RAMP).read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    Path("a.png").write_bytes(png)
    header = nibabel.Nifti1Header()
    header.set_data_shape((1000, 1000, side // 10))
    Path("a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    for path in [
        "a.png",
        "a.nii.gz",
        dicom(RAMP, Rows=side, Columns=side),
        dicom(RAMP, "b", NumberOfFrames=side**2 // 2),
    ]:
        with pytest.raises(ValueError, match=f"{path}: it is too large: the limit is 134,217,728"):
            read_image(path)


@pytest.mark.parametrize(
    ("module", "path"), [("pydicom", DICOMS / "CT_small.dcm"), ("nibabel", NIFTIS / "anatomical.nii")]
)
def test_missing_extra(module, path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'{path.name}: {module} .* pip install "\.\[medical\]"'):
        read_image(path)


# Masks

BOTH = DISC | SQUARE
LABELS = np.uint8(DISC + 2 * SQUARE)
MASKS = {
    "one.png": np.uint8(BOTH),
    "white.png": np.uint8(255 * BOTH),
    "bits.png": BOTH,
    "labels.png": LABELS,
    "spread.png": np.uint8([0, 85, 255])[LABELS],
    "five shades.png": np.uint8(np.where(DISC, np.where(ROWS < 12, 240, 255), 60 * SQUARE)),
    "grey.jpg": np.uint8(100 * BOTH),
    "one and white.png": np.uint8([0, 1, 255])[LABELS],
    "deep.png": np.uint16([0, 3, 1000])[LABELS],
    "float.tif": np.where(BOTH, 1, np.nan).astype(np.float32),
    "red.tif": np.uint8([[0, 0, 0], [255, 0, 0]])[np.uint8(BOTH)],
    "colours.png": np.uint8([[0, 0, 0], [128, 0, 0], [0, 0, 64]])[LABELS],
    "opaque.png": np.uint8([[0, 0, 0, 255], [255, 0, 0, 255]])[np.uint8(BOTH)],
    "painted.png": np.uint8([[255, 255, 255, 0], [0, 0, 0, 255]])[np.uint8(BOTH)],
    "palette.png": paletted(LABELS, [[0, 0, 0], [128, 0, 0], [0, 128, 0]]),
    "palette with black last.png": paletted(~BOTH, [[255, 255, 255], [0, 0, 0]]),
    "palette with no black.png": paletted(LABELS, [[68, 1, 84], [33, 145, 140], [253, 231, 37]]),
    "palette with a black lesion.png": paletted(LABELS, [[255, 255, 255], [0, 0, 0], [255, 0, 0]]),
    "speckled.png": np.uint8(np.where(BOTH, 255 - ROWS // 8, COLUMNS // 12)),
    "once a jpeg.png": np.uint8(np.where(BOTH, 255 - (ROWS + COLUMNS) % 4, (ROWS + 2 * COLUMNS) % 4)),
    "lossy.jpg": np.uint8(255 * BOTH),
}


@pytest.mark.parametrize("name", MASKS)
def test_mask_styles(name):
    mask = read_mask(picture(name, MASKS[name]))
    assert mask.dtype == torch.bool
    assert np.array_equal(mask, BOTH)


@pytest.mark.parametrize("radius", [0.5, 1, 3])
def test_soft_edges_are_cut_above_127(radius):
    soft = Image.fromarray(np.uint8(255 * BOTH)).filter(ImageFilter.GaussianBlur(radius))
    assert np.array_equal(read_mask(picture("a.png", soft)), np.array(soft) > 127)


def test_a_faint_label_of_one_pixel_is_kept():
    values = np.uint8(DISC * np.where(ROWS < 12, 170, 255))
    values[40, 50] = 1
    assert np.array_equal(read_mask(picture("a.png", values)), values > 0)


def test_hundreds_of_labels_are_not_taken_for_blur():
    values = np.arange(256, dtype=np.uint8).reshape(16, 16).repeat(4, 0).repeat(4, 1)
    assert np.array_equal(read_mask(picture("a.png", values)), values > 0)


def test_numbered_points_are_not_taken_for_noise():
    values = np.zeros((20, 20), np.uint8)
    values[::2, ::2] = np.arange(1, 101).reshape(10, 10)
    assert np.array_equal(read_mask(picture("a.png", values)), values > 0)


def test_blank_full_and_backgroundless_masks():
    for mode in ["L", "P", "RGB", "RGBA"]:
        assert not read_mask(picture("a.png", np.zeros((4, 4), np.uint8), mode)).any()
        assert read_mask(picture("a.png", np.full((4, 4), 255, np.uint8), mode)).all()
    with pytest.raises(ValueError, match="a.png.*background must be zero"):
        read_mask(picture("a.png", LABELS + 1))


def test_a_dicom_mask_is_not_windowed():
    assert np.array_equal(read_mask(dicom(LABELS, WindowCenter=500, WindowWidth=10)), BOTH)


# Preprocessing


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [(16, 24), (96, 80), (48, 64)])
@pytest.mark.parametrize("kind", ["grey", "colour", "deep", "volume"])
def test_the_fast_path_matches_the_plain_one(kind, size, channels):
    edges = np.uint8(255 * BOTH)
    values = {"grey": edges, "colour": np.stack([edges, ~edges, edges[::-1]], -1), "deep": np.uint16(4095 * BOTH)}
    path = picture("a.png", values[kind]) if kind in values else dicom(np.stack([edges, ~edges]))
    preprocess = Preprocess(size, (0.4,) * channels, (0.5,) * channels)
    x = preprocess.load(path)
    assert x.shape == (count_slices(path), channels, *size)
    close(x * 0.5, preprocess(read_image(path)) * 0.5, 1.5 / 255)


def test_resizing_matches_pillow_and_undoes():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 70, 3), np.uint8))
    preprocess = Preprocess([16, 24], [0.1, 0.2, 0.3], [0.5, 0.6, 0.7])
    assert preprocess == Preprocess((16, 24), (0.1, 0.2, 0.3), (0.5, 0.6, 0.7))
    shown = preprocess.pixels(preprocess.load(picture("a.png", image)))[0]
    close(shown.permute(1, 2, 0), np.array(image.resize((24, 16), Image.BICUBIC)) / 255, 1.01 / 255)


@pytest.mark.parametrize("pixels", [numbered(2) * 255, numbered(2) / 0, numbered(2).byte(), numbered(2)[:, :1]])
def test_pixels_in_another_range_or_layout(pixels):
    with pytest.raises(ValueError, match="pixels must"):
        PLAIN(pixels)


def test_one_channel_gets_luminance():
    grey = Preprocess((4, 6), (0,), (1,))
    x = grey.load(picture("a.png", COLOUR))
    close(x, np.array(Image.fromarray(COLOUR).convert("L")) / 255, 0.6 / 255)
    assert grey.pixels(x).shape == (1, 3, 4, 6)


@pytest.mark.parametrize("recipe", [((0, 8), (0,), (1,)), ((8,), (0,), (1,)), ((8, 8), (0,), (0,)), ((8, 8), (0,), ())])
def test_bad_recipes(recipe):
    with pytest.raises(ValueError, match="got"):
        Preprocess(*recipe)


@quick
@given(st.tuples(*[st.integers(1, 40)] * 4), st.integers(0, 99))
def test_lesion_area_is_the_same_at_any_size(sides, seed):
    mask = torch.rand(2, *sides[:2], generator=torch.Generator().manual_seed(seed)) < 0.1
    finest = mask.float().repeat_interleave(sides[2], 1).repeat_interleave(sides[3], 2)
    close(lesion_share(mask, sides[2:]), torch.nn.functional.avg_pool2d(finest, sides[:2]))
    assert lesion_share(mask | True, sides[2:]).eq(1).all()


# Batches


@quick
@given(st.lists(st.integers(0, 7), min_size=1, max_size=6).filter(any), st.integers(1, 9))
def test_rechunking_keeps_images_masks_and_labels_together(sizes, batch_size):
    count = sum(sizes)
    x, masks = numbered(count), (torch.arange(count) % 3 == 0)[:, None, None].expand(-1, 4, 4)
    stream = list(batches(iter(x.split(sizes)), PLAIN, masks=masks, labels=range(count), batch_size=batch_size))
    assert [len(batch.x) for batch in stream] == [len(part) for part in x.split(batch_size)]
    for batch in stream:
        close(batch.x, batch.labels[:, None, None, None])
        close(batch.masks, batch.labels[:, None, None] % 3 == 0)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: DataLoader(x, batch_size=2),
        lambda x: DataLoader(TensorDataset(x, torch.zeros(5)), batch_size=2),
        lambda x: ({"pixel_values": part, "labels": "ignored"} for part in x.split(2)),
        lambda x: [(x, ["a"] * 5)],
        lambda x: {"pixel_values": x},
        lambda x: TensorDataset(x, torch.zeros(5)),
        lambda x: [[{"image": image.numpy()} for image in x[:2]], list(x[2:])],
        lambda x: Subset([{"image": image, "label": "ignored"} for image in x], range(5)),
        lambda x: DataLoader([{"image": image} for image in x], batch_size=2),
    ],
)
def test_kinds_of_iterable(wrap):
    (batch,) = batches(wrap(numbered(5)), PLAIN)
    assert torch.equal(batch.x, numbered(5))
    assert batch.masks is None and batch.labels is None


def test_a_source_may_reuse_its_buffer():
    buffer = torch.zeros(1, 3, 2, 2)
    assert torch.equal(next(batches((buffer.fill_(i) for i in range(4)), PLAIN)).x, numbered(4))
    assert sample((buffer.fill_(i) for i in range(4)), PLAIN, 4)[:, 0, 0, 0].sort()[0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "convert", [lambda m: m, lambda m: m.long(), lambda m: m.byte() * 255, lambda m: m.half(), lambda m: 3 * m[:, None]]
)
def test_mask_tensors(convert):
    masks = torch.zeros(1, 4, 4, dtype=torch.bool)
    masks[0, 0, 3] = True
    assert next(batches(numbered(1), PLAIN, masks=convert(masks))).masks.tolist() == [[[0, 0.25], [0, 0]]]


def test_files_volumes_and_their_masks():
    picture("a.png", np.full((16, 32), 51, np.uint8))
    picture("a_mask.png", np.tile(np.arange(32) < 8, (16, 1)))
    picture("a_mask_1.png", np.tile(np.arange(32) < 16, (16, 1)) & (np.arange(32) > 3))
    volume = np.broadcast_to(np.int16([5, 6, 7]), (9, 7, 3))
    nifti("b.nii", volume)
    nifti("b_mask.nii", np.uint8(volume == 6))
    for images in [".", Path("."), ["a.png", Path("b.nii")]]:
        first, second = batches(images, PLAIN, masks=".", labels=[5, 6, 7, 8], batch_size=2)
        close(torch.cat([first.x, second.x]).mean((1, 2, 3)), [0.2, 0, 0.5, 1])
        close(torch.cat([first.masks, second.masks]).mean((1, 2)), [0.5, 0, 1, 0])
        assert second.labels.tolist() == [7, 8]
    with pytest.raises(ValueError, match="2 labels for 4 images"):
        batches(".", PLAIN, labels=[0, 1])


def test_a_mask_of_another_shape_is_named():
    picture("a.png", RAMP)
    picture("a_mask.png", RAMP.T > 0)
    with pytest.raises(ValueError, match=r"a_mask.png does not fit a.png: .* shape, \(4, 6\), got \(6, 4\)"):
        list(batches(".", PLAIN, masks="."))


@pytest.mark.parametrize(
    ("images", "options", "error", "message"),
    [
        (numbered(0), {}, ValueError, "at least one image"),
        ([], {}, ValueError, "at least one image"),
        (None, {}, TypeError, "got NoneType"),
        (numbered(2).numpy(), {}, TypeError, "got ndarray"),
        ([{"scan": numbered(2)}], {}, TypeError, "pixel_values"),
        (numbered(2).long(), {}, TypeError, "must be floats"),
        (numbered(2)[0], {}, ValueError, r"\(N, 3, H, W\), got \(3, 2, 2\)"),
        (numbered(2)[:, :1], {}, ValueError, r"\(N, 3, H, W\), got \(2, 1, 2, 2\)"),
        (numbered(2) / 0, {}, ValueError, "must be finite"),
        (numbered(2), {"batch_size": 0}, ValueError, "batch_size"),
        (numbered(2), {"masks": torch.ones(3, 2, 2)}, ValueError, "3 masks for 2 images"),
        (numbered(2), {"masks": torch.ones(2, 2)}, ValueError, r"\(N, H, W\)"),
        (numbered(2), {"masks": torch.full((2, 2, 2), torch.nan)}, ValueError, "masks must be finite"),
        (numbered(2), {"masks": "."}, TypeError, "if the images are files"),
        (numbered(2), {"labels": [0]}, ValueError, "1 labels for 2 images"),
        (numbered(2), {"labels": [0.5, 1]}, TypeError, "whole class numbers"),
        (numbered(2), {"labels": ["a", "b"]}, TypeError, "class numbers"),
        (numbered(2), {"labels": [[0], [1]]}, ValueError, r"\(N,\)"),
        (DataLoader(numbered(2), shuffle=True), {"labels": [0, 1]}, ValueError, "must not shuffle"),
    ],
)
def test_refused_at_the_call(images, options, error, message):
    with pytest.raises(error, match=message):
        batches(images, PLAIN, **options)


@pytest.mark.parametrize(
    ("later", "labels", "message"),
    [
        (torch.zeros(1, 3, 4, 4), None, "one size"),
        (numbered(2) / 0, None, "finite"),
        (numbered(2), [0] * 3, "3 labels for at least 4 images"),
        (numbered(2), [0] * 5, "5 labels for 4 images"),
    ],
)
def test_refused_in_the_stream(later, labels, message):
    with pytest.raises(ValueError, match=message):
        list(batches(iter([numbered(2), later]), PLAIN, labels=labels))


@pytest.mark.parametrize("consume", [lambda s: sum(1 for _ in batches(s, PLAIN)), lambda s: sample(s, PLAIN, 20)])
def test_a_stream_is_not_kept(consume):
    alive, most = weakref.WeakSet(), []

    def stream():
        for _ in range(200):
            x = torch.zeros(4, 3, 2, 2)
            alive.add(x.untyped_storage())
            most.append(len(alive))
            yield x

    consume(stream())
    assert len(most) == 200
    assert max(most) <= 4


# Samples


@quick
@given(st.integers(1, 40), st.integers(1, 50), st.integers(1, 9), st.integers(0, 99))
def test_a_sample_ignores_the_batching_and_the_global_generator(count, limit, batch_size, seed):
    state = torch.get_rng_state()
    drawn = sample(numbered(count), PLAIN, limit, seed)
    assert len(drawn) == len(drawn.unique()) == min(count, limit)
    assert torch.equal(sample(DataLoader(numbered(count), batch_size=batch_size), PLAIN, limit, seed), drawn)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_sample_is_uniform_in_choice_and_order():
    draws = torch.stack([sample(numbered(8), PLAIN, 2, seed)[:, 0, 0, 0].long() for seed in range(800)])
    for place in draws.T:
        close(place.bincount(), 100, 35)


def test_a_sample_of_files_decodes_only_those_drawn(monkeypatch):
    for number in range(30):
        picture(f"{number:02}.png", np.full((4, 4), number, np.uint8))
    dicom(np.arange(30, 50, dtype=np.uint8).repeat(4).reshape(20, 2, 2))
    everything = torch.cat([batch.x for batch in batches(".", PLAIN)])
    decoded = []

    def spy(scan, read=Scan.read, **options):
        decoded.append(scan.path)
        return read(scan, **options)

    monkeypatch.setattr(Scan, "read", spy)
    assert torch.equal(sample(".", PLAIN, 10), sample(everything, PLAIN, 10))
    assert len(set(decoded)) == len(decoded) <= 10
