"""Simple scores and truncation. Each gets the same gate and the same read-out as tokenprune's own default."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenprune.fit.calibration import Calibration, default_block
from tokenprune.fit.saliency import saliency
from tokenprune.levers.tokens import fitted, with_gates
from tokenprune.theory.ridge import Ridge, held_back
from tokenprune.vit.gates import Gate
from tokenprune.vit.layers import Stream
from tokenprune.vit.model import PrunedViT


class Random(nn.Module):
    def forward(self, stream: Stream, prefix: int, grid: tuple[int, int]) -> Tensor:
        return torch.rand_like(stream.x[:, prefix:, 0])


class Centre(nn.Module):
    def forward(self, stream: Stream, prefix: int, grid: tuple[int, int]) -> Tensor:
        rows, columns = (torch.linspace(-1, 1, side) for side in grid)
        return (2 - torch.hypot(rows[:, None], columns)).flatten().expand(len(stream.x), -1)


class Brightness(nn.Module):
    """A patch's mean pixel value. A gate sees only tokens, so it is read from them by least squares."""

    def __init__(self, calibration: Calibration, block: int) -> None:
        super().__init__()
        ridge, tokens = Ridge(), calibration.tokens(block)[:, calibration.prefix :]
        for chunk, rows in enumerate(calibration.chunks):
            pixels = F.adaptive_avg_pool2d(calibration.x[rows].mean(1), calibration.grid).flatten(1)
            ridge.add(tokens[rows], pixels[..., None], held=held_back(chunk))
        self.weight, self.bias = ridge.solve()

    def forward(self, stream: Stream, prefix: int, grid: tuple[int, int]) -> Tensor:
        return F.linear(stream.x[:, prefix:], self.weight, self.bias)[..., 0].sigmoid()


def with_score(calibration: Calibration, scorer: nn.Module, keep: float, matters: Tensor) -> PrunedViT:
    """The teacher, keeping the top `keep` of `scorer` from the default block on."""
    return fitted(calibration, with_gates(calibration, {default_block(calibration): Gate(scorer, keep)}), matters)


def truncation(calibration: Calibration, depth: int) -> PrunedViT:
    """The first `depth` blocks, then one linear map, fitted to the head's answers where there is a head."""
    matters = saliency(calibration, default_block(calibration))
    return fitted(calibration, with_gates(calibration, {}, depth), matters)
