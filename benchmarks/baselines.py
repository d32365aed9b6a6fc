"""Simple scores and truncation. Each gets the same gate and the same read-out as tokenprune's own default."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenprune.fit.calibration import Calibration
from tokenprune.fit.operating_point import keep_operating_point
from tokenprune.fit.readout import fit_readout, student_of
from tokenprune.levers.tokens import with_gates
from tokenprune.theory.ridge import Ridge
from tokenprune.vit.gates import Gate
from tokenprune.vit.layers import Stream
from tokenprune.vit.selectors import TopK
from tokenprune.vit.trunk import Prunable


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
        for rows, held in calibration.batches():
            pixels = F.adaptive_avg_pool2d(calibration.x[rows].mean(1), calibration.grid).flatten(1)
            ridge.add(tokens[rows], pixels[..., None], held=held)
        self.weight, self.bias = ridge.solve()

    def forward(self, stream: Stream, prefix: int, grid: tuple[int, int]) -> Tensor:
        return F.linear(stream.x[:, prefix:], self.weight, self.bias)[..., 0].sigmoid()


def with_score(calibration: Calibration, scorer: nn.Module, keep: float, block: int) -> Prunable:
    """The teacher, keeping the top `keep` of `scorer` from `block` on."""
    return with_gates(calibration, {block: Gate(scorer, TopK(keep))})


def truncation(calibration: Calibration, depth: int) -> Prunable:
    """The first `depth` blocks, then one linear map, fitted to the head's answers where there is a head."""
    student = fit_readout(student_of(calibration.teacher, {}, depth), calibration)
    return keep_operating_point(student, *calibration.split())
