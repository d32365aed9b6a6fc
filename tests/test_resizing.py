"""The quick ways to a model's input give what the plain ways would."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage import data

import tokenprune as tp
from tests.files import picture
from tokenprune.data.batches import batches
from tokenprune.data.scans import one_scan

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
RECIPE = tp.Preprocess((64, 64), (0.0,) * 3, (1.0,) * 3)
EYE = data.retina()[:1003, :1400]


@pytest.mark.parametrize("orientation", [1, 6])
def test_the_pixels_and_the_mask_are_those_of_a_png(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture("jpeg/eye.jpg", EYE, exif=exif)
    whole = (255 * tp.read_image("jpeg/eye.jpg")).round().byte().permute(1, 2, 0).numpy()
    mask = np.zeros(whole.shape[:2], np.uint8)
    mask[100:103, 700:900] = 255
    picture("png/eye.png", whole), picture("masks/eye.png", mask)
    assert one_scan("jpeg/eye.jpg").read(side=RECIPE.side).values.size < whole.size / 15

    (reduced,), (full,) = (batches(folder, RECIPE, masks="masks") for folder in ("jpeg", "png"))
    assert torch.equal(reduced.masks, full.masks) and (reduced.x - full.x).abs().mean() < 1 / 255
    assert torch.equal(reduced.x, RECIPE.load("jpeg/eye.jpg")) and torch.equal(reduced.x, tp.sample("jpeg", RECIPE, 1))


def test_a_large_mask_of_specks_is_still_known_for_one():
    specks = np.kron(np.random.default_rng(0).random((200, 200)) < 0.02, np.ones((5, 5)))
    picture("scans/eye.jpg", EYE), picture("scans/outline.jpg", np.uint8(255 * specks), quality=95)
    assert len(tp.sample("scans", RECIPE, 5)) == 1


def test_a_window_sees_every_pixel():
    windowed = tp.Preprocess(**vars(RECIPE) | {"window": (100, 20)})
    picture("eye.png", np.array(Image.open(picture("eye.jpg", EYE))))
    assert torch.equal(windowed.load("eye.jpg"), windowed.load("eye.png"))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 3), st.integers(1, 50), st.integers(1, 50), st.integers(1, 30), st.integers(1, 8))
def test_grey_bytes_are_resized_as_their_colour_copy_is(count, rows, columns, height, quarter_width):
    grey = torch.randint(256, (count, 1, rows, columns), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    recipe = tp.Preprocess((height, 4 * quarter_width), RECIPE.mean, RECIPE.std)
    assert torch.equal(recipe.prepare(grey), recipe.prepare(grey.repeat(1, 3, 1, 1)))
