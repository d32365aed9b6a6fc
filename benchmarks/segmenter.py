"""The user's pipeline: a frozen DINOv2-S under a small convolutional decoder, and how that decoder is trained."""

from collections.abc import Sequence

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.splits import Split
from tokenprune.kernels import quick_products
from tokenprune.theory.ridge import descend

DINOV2, DINOV2_BASE = "vit_small_patch14_dinov2.lvd142m", "vit_base_patch14_dinov2.lvd142m"
FOUR_BLOCKS, LAST_BLOCK = (2, 5, 8, 11), (11,)
VIEWS, STEPS, BATCH = 4, 1200, 16  # each scan is seen as it is, and in three random views
CROP = 16  # in patches: a step on larger images takes one square of this side from them


def _convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Decoder(nn.Module):
    """From feature maps to logits at four times their resolution. One output is a sigmoid's, and more a softmax's."""

    def __init__(self, maps: int, width: int, outputs: int) -> None:
        super().__init__()
        self.project = nn.ModuleList(nn.Conv2d(width, 128 // maps, 1) for _ in range(maps))
        double = nn.Upsample(scale_factor=2, mode="bilinear")
        stages = [_convolution(128, 64), double, _convolution(64, 32), double, _convolution(32, 16)]
        self.layers = nn.Sequential(nn.Dropout2d(0.1), *stages, nn.Conv2d(16, outputs, 1))

    def forward(self, maps: Sequence[Tensor], size: Sequence[int]) -> Tensor:
        joined = torch.cat([project(each) for project, each in zip(self.project, maps, strict=True)], dim=1)
        return F.interpolate(self.layers(joined), size, mode="bilinear")


class Segmenter(nn.Module):
    """Images to pixel logits."""

    def __init__(self, outputs: int, reads: Sequence[int] = FOUR_BLOCKS, side: int = 224, vit: str = DINOV2) -> None:
        super().__init__()
        self.vit = timm.create_model(vit, pretrained=True, img_size=side).requires_grad_(False)
        self.reads, self.decoder = list(reads), Decoder(len(reads), self.vit.embed_dim, outputs)

    def maps(self, x: Tensor) -> list[Tensor]:
        return self.vit.forward_intermediates(x, self.reads, norm=True, intermediates_only=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.decoder(self.maps(x), x.shape[2:])


def random_view(x: Tensor, masks: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """Images and their masks `(images, classes, H, W)`, mirrored or not, and slightly turned, scaled and shifted."""
    mirror, zoom, angle, *shift = torch.rand(5, len(x)) * 2 - 1
    cos, sin = (0.25 * angle).cos(), (0.25 * angle).sin()
    entries = [cos * mirror.sign(), -sin, 0.1 * shift[0], sin * mirror.sign(), cos, 0.1 * shift[1]]
    matrices = (torch.stack(entries, 1) * (0.2 * zoom).exp()[:, None]).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(x.shape), align_corners=False)
    options = {"padding_mode": "reflection", "align_corners": False}
    return F.grid_sample(x, grid, mode="bicubic", **options), F.grid_sample(masks.float(), grid, mode=mode, **options)


def segmentation_loss(logits: Tensor, truth: Tensor) -> Tensor:
    """Cross-entropy plus one minus the soft Dice of each class. `truth` has each class's probability."""
    log_p = (F.pad(logits, (0, 0, 0, 0, 1, 0)) if logits.shape[1] == 1 else logits).log_softmax(1)
    chance, marked = log_p[:, 1:].exp(), truth[:, 1:]
    dice = (2 * (chance * marked).sum((0, 2, 3)) + 1) / (chance.sum((0, 2, 3)) + marked.sum((0, 2, 3)) + 1)
    return 1 - dice.mean() - (truth * log_p).sum(1).mean()


def _cropped(maps: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """A random square of the feature `maps`, and the same part of the `masks`."""
    side, scale = maps.shape[-1], masks.shape[-1] // maps.shape[-1]
    if side > CROP:
        for axis, start in zip((-2, -1), torch.randint(side - CROP + 1, (2,)).tolist(), strict=True):
            maps, masks = maps.narrow(axis, start, CROP), masks.narrow(axis, scale * start, scale * CROP)
    return maps, masks


def train(segmenter: Segmenter, split: Split) -> None:
    """Train the decoder on stored features. The loss is taken at half the images' resolution."""
    torch.manual_seed(0)
    maps, masks = [], []
    for view in range(VIEWS):
        for pair in zip(split.x.split(BATCH), split.masks[:, None].split(BATCH), strict=True):
            x, mask = random_view(*pair, "nearest") if view else pair
            with quick_products():
                maps.append(torch.stack(segmenter.eval().maps(x), dim=1).bfloat16())
            masks.append(F.interpolate(mask.byte(), scale_factor=0.5, mode="nearest-exact"))
    maps, masks = torch.cat(maps), torch.cat(masks)

    def loss(step: int) -> Tensor:
        rows = torch.randint(len(maps), (BATCH,))
        features, marked = _cropped(maps, masks)
        logits = segmenter.decoder(features[rows].float().unbind(1), marked.shape[2:])
        truth = logits.new_zeros(BATCH, max(2, logits.shape[1]), *marked.shape[2:]).scatter_(1, marked[rows].long(), 1)
        return segmentation_loss(logits, truth)

    descend(segmenter.decoder.train(), loss, STEPS, rate=5e-3, decay=0.05)
    segmenter.eval().requires_grad_(False)
