"""Token merging (Bolya et al. 2023), written from the paper, on tokenprune's blocks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tokenprune.vit.gates import take
from tokenprune.vit.layers import Stream, add_branch
from tokenprune.vit.model import prunable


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


class ToMe(nn.Module):
    """Merges `r` tokens in every block, with proportional attention, and copies them back to the grid at the end."""

    def __init__(self, model: nn.Module, r: int) -> None:
        super().__init__()
        self.model, self.r = prunable(model), r

    def forward_features(self, x: Tensor) -> Tensor:
        stream, prefix = self.model.embed(x), self.model.num_prefix_tokens
        images, tokens, width = stream.x.shape
        first = torch.arange(images, device=x.device)[:, None]
        source = torch.arange(tokens, device=x.device).expand(images, -1)
        for block in self.model.live_blocks().values():
            attended = block.attn(block.norm1(stream.x), stream)
            x, size, count = add_branch(stream.x, attended.x, block.ls1), stream.size, stream.x.shape[1]
            if r := min(self.r, (count - prefix) // 2):
                place = match(attended.keys, r, prefix)
                rows, source = (place + first * (count - r)).flatten(), place.gather(1, source)
                weight = x.new_ones(images * count, 1) if size is None else size.reshape(-1, 1)
                total = weight.new_zeros(images * (count - r), 1).index_add_(0, rows, weight)
                x = x.new_zeros(len(total), width).index_add_(0, rows, x.flatten(0, 1) * weight) / total
                x, size = x.view(images, -1, width), total.view(images, -1)
            stream = Stream(add_branch(x, block.mlp(block.norm2(x)), block.ls2), size=size)
        return take(self.model.norm(stream.x), source + first * stream.x.shape[1])

    def forward(self, x: Tensor) -> Tensor:
        return self.model.forward_head(self.forward_features(x))
