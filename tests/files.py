"""Writers of small files in every format. Affines go from (slice, row, column) to DICOM's patient axes."""

import zlib
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import SimpleITK
from PIL import Image
from pydicom.dataset import Dataset

AXIAL = np.array([[0, 0, 0.8, -20], [0, 0.8, 0, 13], [3, 0, 0, 100], [0, 0, 0, 1]])
CORONAL = np.array([[0, 0, 0.8, -20], [3, 0, 0, 13], [0, -0.8, 0, 100], [0, 0, 0, 1]])
SAGITTAL = np.array([[-3, 0, 0, -20], [0, 0, 0.8, 13], [0, -0.8, 0, 100], [0, 0, 0, 1]])


def made(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return Path(name)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(1, 200, shape or (16, 16), np.uint8)


def picture(name, values, mode=None, **options):
    image = values if isinstance(values, Image.Image) else Image.fromarray(values)
    (image.convert(mode) if mode else image).save(made(name), **options)
    return Path(name)


def dataset(**elements):
    result = Dataset()
    result.update(elements)
    return result


def dicom(values, name="scan.dcm", photometric="MONOCHROME2", bits=None, **elements):
    header = dataset(SOPClassUID=pydicom.uid.SecondaryCaptureImageStorage)
    header.set_pixel_data(values, photometric, bits or 8 * values.itemsize)
    header.update(elements)
    header.save_as(made(name), enforce_file_format=True)
    return Path(name)


def nifti(name, values, affine=None):
    nibabel.Nifti1Image(values, np.eye(4) if affine is None else affine).to_filename(made(name))
    return Path(name)


def uid(name):
    return f"1.2.{zlib.crc32(str(name).encode())}"


def plane(affine, index):
    """The position, orientation and spacing of one slice, as DICOM elements."""
    spacing = np.linalg.norm(affine[:3, 1:3], axis=0)
    down, across = (affine[:3, 1:3] / spacing).T.round(8)
    return {
        "ImagePositionPatient": (affine[:3] @ [index, 0, 0, 1]).round(5).tolist(),
        "ImageOrientationPatient": [*across, *down],
        "PixelSpacing": spacing.round(8).tolist(),
    }


def slice_file(folder, index):
    """Names that are not in the order of the slices."""
    return Path(folder, f"{(7 * index + 3) % 11}-{index // 11}.dcm")


def volume(name, values, affine=AXIAL, **elements):
    """`values` `(slices, rows, columns)` in the format of `name`; a name without a dot is a DICOM series."""
    values = np.ascontiguousarray(values, np.uint8 if values.dtype == bool else None)
    if ".nii" in name:
        nifti(name, values.T, np.diag([-1, -1, 1, 1]) @ affine[:, [2, 1, 0, 3]])
    elif "." in name:
        image, steps = SimpleITK.GetImageFromArray(values), affine[:3, 2::-1]
        image.SetOrigin(affine[:3, 3])
        image.SetSpacing(np.linalg.norm(steps, axis=0))
        image.SetDirection((steps / image.GetSpacing()).flatten())
        SimpleITK.WriteImage(image, made(name))
    else:
        for index, pixels in enumerate(values):
            dicom(pixels, slice_file(name, index), **{"SeriesInstanceUID": uid(name)} | plane(affine, index) | elements)
    return Path(name)


def segmentation(name, segments, series, affine=AXIAL):
    """A DICOM segmentation of boolean volumes, with a frame for each slice that a segment touches."""
    frames, groups = [], []
    for number, segment in enumerate(segments, 1):
        for index in np.flatnonzero(segment.any((1, 2)))[::-1]:
            frames.append(segment[index])
            place = [dataset(**plane(affine, index))]
            groups.append(
                dataset(PlanePositionSequence=place, PlaneOrientationSequence=place, PixelMeasuresSequence=place)
            )
            groups[-1].SegmentIdentificationSequence = [dataset(ReferencedSegmentNumber=number)]
    return dicom(
        np.uint8(frames),
        name,
        SOPClassUID=pydicom.uid.SegmentationStorage,
        PerFrameFunctionalGroupsSequence=groups,
        ReferencedSeriesSequence=[dataset(SeriesInstanceUID=uid(series))],
    )


def restored(values, affine, order, flips):
    """The same volume, stored with its axes in another `order` and those in `flips` reversed."""
    change = np.eye(4)
    for axis in flips:
        change[axis, axis], change[axis, 3] = -1, values.shape[axis] - 1
    return np.flip(values, tuple(flips)).transpose(order), (affine @ change)[:, [*order, 3]]
