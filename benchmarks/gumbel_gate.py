"""The rival of the cascade's doubt: a gate that is trained with the Gumbel mask under the constraint."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenprune.cascade.doubt import LEAST_DOUBT, doubt_of
from tokenprune.theory.gumbel import gumbel_sigmoid

TEMPERATURES = (0.5, 1, 2, 4)
ROUNDS, RATE, PRICE_RATE = 300, 0.02, 0.05


def gate_features(margins: Tensor) -> Tensor:
    """The logarithms of our doubt, of the summed odds at several temperatures, and of the area that is marked."""
    is_beside_mark = F.max_pool2d(margins, 3, stride=1, padding=1) > 0
    sums = [(margins / each).exp().masked_fill(is_beside_mark, 0).sum((1, 2, 3)) for each in TEMPERATURES]
    columns = [doubt_of(margins), *sums, 1 + (margins > 0).sum((1, 2, 3))]
    return torch.stack([column.double() for column in columns], dim=1).clamp_min(LEAST_DOUBT).log()


def train_gate(features: Tensor, loss: Tensor, epsilon: float) -> Tensor:
    """Weights for `features`, by descent on the work and ascent on μ. They start as our own doubt.

    `loss` is what each scan loses unless it goes on, and `epsilon` is what they may lose between them.
    """
    mean, spread = features.mean(0), features.std(0).clamp_min(1e-6)
    weights = torch.zeros(features.shape[1] + 1, dtype=torch.float64)
    weights[0], log_price = 2, 0.0
    optimiser = torch.optim.SGD([weights.requires_grad_()], RATE, momentum=0.9)
    for _ in range(ROUNDS):
        with torch.enable_grad():
            goes_on = gumbel_sigmoid((features - mean) / spread @ weights[:-1] + weights[-1])
            violation = (loss * (1 - goes_on)).sum() / epsilon - 1
            optimiser.zero_grad()
            (goes_on.mean() + torch.tensor(log_price).exp() * violation).backward()
        torch.nn.utils.clip_grad_norm_([weights], 1.0)
        optimiser.step()
        log_price += PRICE_RATE * float(violation.clamp(-1, 1))
    return weights.detach()[:-1] / spread
