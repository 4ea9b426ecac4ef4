"""Where to add Gaussians. The policy predicts each addition's gain, and is trained on the observed gains."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gaussiantoken.models.heads.elastic.state import ADDITIONS_PER_CELL, EMPTY, DensificationProposal
from gaussiantoken.tokens.layouts.block import blur_cells

EXPLORATION_NOISE = 0.3  # in training, the standard deviation of the noise on the logarithm of a cell's gains
MASKED_SCORE = -1e9


class DensificationPolicy(nn.Module):
    def __init__(self, width: int, rule: str) -> None:
        super().__init__()
        self.rule = rule
        # Predicts each addition's gain as a fraction of its cell's error. The name is a state-dict key.
        self.shares = nn.Sequential(
            nn.Linear(width + 2 + ADDITIONS_PER_CELL, width), nn.SiLU(), nn.Linear(width, ADDITIONS_PER_CELL)
        )

    def forward(self, hidden: Tensor, errors: Tensor, occupied_mask: Tensor) -> Tensor:
        """Return the predicted decrease in squared error of each addition, [B, h, w, ADDITIONS_PER_CELL]."""
        # abs() makes the predicted gain sign-invariant. detach() keeps the policy loss from updating `hidden`.
        inputs = torch.cat([hidden.detach().abs(), errors[..., None].log() / 4 + 1, occupied_mask.float()], dim=-1)
        return self.shares(inputs.to(hidden.dtype)).float().sigmoid() * errors[..., None]

    @torch.no_grad()
    def compute_priorities(self, gains: Tensor, errors: Tensor, occupied_mask: Tensor) -> Tensor:
        """Return [B, h, w, ADDITIONS_PER_CELL]. A cell fills its slots in order, so its priorities decrease."""
        free_mask = ~occupied_mask[..., 1:]
        queue_index = free_mask.cumsum(dim=-1) - 1  # the number of free slots before this one
        match self.rule:
            case "policy":
                scores = gains.clamp(min=1e-30).log()
                scores = scores + EXPLORATION_NOISE * torch.randn_like(scores[..., :1]) if self.training else scores
            case "error":  # assumes that each addition halves its cell's error
                scores = (errors[..., None] / 2**queue_index).log()
            case "uniform":
                thresholds = _compute_bayer_thresholds(errors)[..., None]
                scores = -(occupied_mask.sum(dim=-1, keepdim=True) + queue_index + thresholds)
            case _:  # Poisson arrival times, so that an addition is equally likely in every cell
                scores = -(torch.empty_like(gains).exponential_() * free_mask).cumsum(dim=-1)
        scores = scores.masked_fill(~free_mask, -MASKED_SCORE).cummin(dim=-1).values - 1e-3 * queue_index
        return scores.masked_fill(~free_mask, MASKED_SCORE)


def select_additions(proposal: DensificationProposal, counts: Tensor, max_count: int) -> Tensor:
    """Choose the slots that bring the images to `counts` [B], none of which is above `max_count`.

    Returns their insertion order, [B, h, w, SLOT_COUNT], and EMPTY for all other slots.
    """
    priorities = proposal.priorities.flatten(1)
    slots = priorities.topk(min(max_count, priorities.shape[1]), dim=1).indices
    order = proposal.state.counts[:, None] + torch.arange(slots.shape[1], device=slots.device)
    order = order.masked_fill(order >= counts[:, None], EMPTY).int()
    order = torch.full_like(priorities, EMPTY, dtype=torch.int32).scatter(1, slots, order)
    return F.pad(order.view(proposal.priorities.shape), (1, 0), value=EMPTY)


def assign_credit(gains: Tensor, added_counts: Tensor) -> Tensor:
    """Distribute each cell's decrease in squared error over the additions near it. All tensors are [B, h, w]."""
    return added_counts * blur_cells(gains / (blur_cells(added_counts) + 1e-6))


def compute_policy_loss(predicted_gains: Tensor, added: Tensor, errors_before: Tensor, errors_after: Tensor) -> Tensor:
    """Only a cell's total gain is observed, so the loss sums `predicted_gains` over the slots where `added` is 1."""
    added_counts = added.sum(dim=-1)
    observed_gains = assign_credit(errors_before - errors_after, added_counts)
    relative_errors = ((predicted_gains * added).sum(dim=-1) - observed_gains) / errors_before
    return (relative_errors.clamp(-2, 2).square() * (added_counts > 0)).sum() / ((added_counts > 0).sum() + 1)


def _compute_bayer_thresholds(cells: Tensor) -> Tensor:
    """Return the ordered-dithering matrix in [0, 1), [h, w], for `cells` [B, h, w]."""
    y, x = (torch.arange(side, device=cells.device) for side in cells.shape[1:])
    digits = [2 * ((x ^ y[:, None]) >> bit & 1) + (y[:, None] >> bit & 1) for bit in range(8)]
    return torch.stack([digit.float() / 4 ** (bit + 1) for bit, digit in enumerate(digits)]).sum(dim=0)
