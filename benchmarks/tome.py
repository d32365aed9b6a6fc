"""Token merging (Bolya et al. 2023), written from the paper, on tokenprune's blocks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenprune.vit.layers import Stream, add_branch
from tokenprune.vit.pipeline import Pipeline, slots_in
from tokenprune.vit.prunable import duplicate, prunable
from tokenprune.vit.selectors import take
from tokenprune.vit.slots import copy_model, link
from tokenprune.vit.trunk import Part, Prunable, Trace


def match(keys: Tensor, r: int, prefix: int) -> Tensor:
    """Bipartite soft matching: each token's place after the `r` likest pairs are merged, `(images, tokens)`."""
    images, tokens = keys.shape[:2]
    likeness = F.normalize(keys.mean(2), dim=-1)
    scores = likeness[:, ::2] @ likeness[:, 1::2].mT
    scores[:, : (prefix + 1) // 2] = -torch.inf  # prefix tokens neither merge nor are merged into
    scores[:, :, : prefix // 2] = -torch.inf
    best, partner = scores.max(-1)
    merged = best.topk(r).indices
    stays = torch.ones(images, tokens, dtype=torch.bool, device=keys.device).scatter_(1, 2 * merged, False)
    place = stays.cumsum(1) - 1
    return place.scatter(1, 2 * merged, place.gather(1, 2 * partner.gather(1, merged) + 1))


def merged_states(model: Prunable, stream: Stream, r: int) -> list[Tensor]:
    """Merge `r` tokens in every block, with proportional attention. Outputs are copied back to the grid."""
    (images, tokens, width), prefix, states = stream.x.shape, model.num_prefix_tokens, []
    first = torch.arange(images, device=stream.x.device)[:, None]
    source = torch.arange(tokens, device=stream.x.device).expand(images, -1)
    for number, block in model.live_blocks().items():
        attended = block.attn(block.norm1(stream.x), stream)
        x, size, count = add_branch(stream.x, attended.x, block.ls1), stream.size, stream.x.shape[1]
        if merges := min(r, (count - prefix) // 2):
            place = match(attended.keys, merges, prefix)
            rows, source = (place + first * (count - merges)).flatten(), place.gather(1, source)
            weight = x.new_ones(images * count, 1) if size is None else size.reshape(-1, 1)
            total = weight.new_zeros(images * (count - merges), 1).index_add_(0, rows, weight)
            x = x.new_zeros(len(total), width).index_add_(0, rows, x.flatten(0, 1) * weight) / total
            x, size = x.view(images, -1, width), total.view(images, -1)
        stream = Stream(add_branch(x, block.mlp(block.norm2(x)), block.ls2), size=size)
        if number in model.reads:
            states.append(take(model.norm(stream.x), source + first * stream.x.shape[1]))
    return states


class ToMe(nn.Module):
    """A plain ViT under token merging."""

    def __init__(self, model: nn.Module, r: int) -> None:
        super().__init__()
        self.model, self.r = prunable(model), r

    def forward_features(self, x: Tensor) -> Tensor:
        return merged_states(self.model, self.model.embed(x), self.r)[0]

    def forward(self, x: Tensor) -> Tensor:
        return self.model.forward_head(self.forward_features(x))


class MergingPipeline(Pipeline):
    """A pipeline under token merging. With `early`, a read-out can be fitted that also sees each patch's embedding."""

    def __init__(self, dense: Pipeline, r: int, early: bool = False) -> None:
        super().__init__(dense.host, duplicate(dense))
        self.r, self.early = r, early
        self.readout = nn.ModuleList([nn.Identity()])  # so that the slots run the trunk as a whole

    def trace(self, stream: Stream, grid: tuple[int, int], start: int = 0) -> Trace:
        rows, early = torch.arange(stream.x.shape[:2].numel()), stream.x if self.early else None
        parts = [self.parts(Stream(state), rows, early) for state in merged_states(self, stream, self.r)]
        return Trace(parts, [], rows, stream.x.shape)

    def read_out(self, parts: list[list[Part]], shape: Sequence[int]) -> list[Tensor]:
        return super().read_out(parts, shape) if self.early else [own[0].inputs.view(*shape) for own in parts]

    def for_user(self) -> nn.Module:
        model = copy_model(self.host)
        link(slots_in(model), self)
        return model
