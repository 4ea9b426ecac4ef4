"""One round of the elastic head: render the Gaussians, differentiate the error, then add and move Gaussians."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gaussiantoken.models.heads.base import HeadOutput
from gaussiantoken.models.heads.elastic.policy import compute_policy_loss, select_additions
from gaussiantoken.models.heads.elastic.state import SLOT_COUNT, DensificationProposal, SlotState
from gaussiantoken.models.output import TokenizerOutput
from gaussiantoken.models.quantizers.base import Assignments
from gaussiantoken.models.tiled_inference import needs_tiles, run_in_tiles, scale_slice
from gaussiantoken.tokens.batch import make_valid_mask
from gaussiantoken.utils.precision import disable_autocast
from gaussiantoken.utils.validation import get_image_size

if TYPE_CHECKING:
    from gaussiantoken.models.heads.elastic.head import ElasticHead

# Receptive fields, in encoder cells on each side.
PROPOSAL_RADIUS = 4  # of a Gaussian's support and the convolutions of `propose_additions`
UPDATE_RADIUS = 2  # of `update_slots`


class RenderedState(NamedTuple):
    state: SlotState
    slots: Tensor  # [B, K], from `gather_active_slots`
    parameters: Tensor  # [B, K, 5 + D], with respect to which the error is differentiated
    output: TokenizerOutput
    residual: Tensor  # [B, 3, H, W], padded to whole cells
    errors: Tensor  # [B, h, w]: the mean square of the residual in each cell


class IterativeRefiner(NamedTuple):
    """In every method, `max_count` is an upper bound on the images' counts, which avoids a host synchronization."""

    head: "ElasticHead"
    render_tokens: Callable[[HeadOutput, tuple[int, int]], TokenizerOutput]

    def render_state(self, state: SlotState, images: Tensor, max_count: int, needs_gradients: bool) -> RenderedState:
        slots, parameters = self.head.gather_active_slots(state, max_count)
        if needs_gradients and not parameters.requires_grad:
            parameters.requires_grad_()
        with torch.set_grad_enabled(needs_gradients or torch.is_grad_enabled()):
            output = self.render_tokens(self.head.to_tokens(state, slots, parameters), get_image_size(images))
        stride, (rows, columns) = self.head.config.encoder_stride, state.grid_size
        # The residual is not detached, so that a round learns to leave errors that the next can correct.
        residual = images - output.reconstruction
        residual = F.pad(residual, (0, stride * columns - images.shape[3], 0, stride * rows - images.shape[2]))
        errors = F.avg_pool2d(residual.detach().square().mean(dim=1, keepdim=True), stride)[:, 0] + 1e-6
        return RenderedState(state, slots, parameters, output, residual, errors)

    def render_and_propose(self, state: SlotState, images: Tensor, max_count: int) -> DensificationProposal:
        """For inference. A large image runs in tiles, which bounds the memory of the activations."""
        config, growth = self.head.config, _compute_growth(state)
        stride = config.encoder_stride
        if config.norm != "none" or not needs_tiles(state.grid_size, stride):  # a norm's windows depend on the size
            return self.propose_additions(self.render_state(state, images, max_count, needs_gradients=True), growth)

        def propose_in_tile(rows: slice, columns: slice) -> tuple[Tensor, ...]:
            tile = state.crop_cells(rows, columns)
            tile_images = images[..., scale_slice(rows, stride), scale_slice(columns, stride)]
            rendered = self.render_state(tile, tile_images, max(tile.counts.tolist(), default=1), needs_gradients=True)
            proposal = self.propose_additions(rendered, growth)
            return proposal.state.features, proposal.hidden, proposal.predicted_gains, rendered.errors

        halo = 2 * config.trunk_radius + PROPOSAL_RADIUS  # the decoder runs forward and backward
        features, hidden, gains, errors = run_in_tiles(propose_in_tile, state.grid_size, stride, halo)
        priorities = self.head.policy.compute_priorities(gains, errors, state.occupied_mask)
        return DensificationProposal(state._replace(features=features), hidden, gains, priorities)

    def propose_additions(self, rendered: RenderedState, growth: Tensor) -> DensificationProposal:
        reconstruction, state, parameters = rendered.output.reconstruction, rendered.state, rendered.parameters
        residual = rendered.residual.detach()[..., : reconstruction.shape[2], : reconstruction.shape[3]]
        negative_gradients, valid_mask = parameters, make_valid_mask(state.counts, parameters.shape[1])
        if len(parameters):  # pixel_shuffle has no gradient for an empty batch
            retain_graph = torch.is_grad_enabled()
            (negative_gradients,) = torch.autograd.grad(reconstruction, parameters, residual, retain_graph=retain_graph)

        def scatter_to_slots(values: Tensor) -> Tensor:
            flat = values.new_zeros(len(values), math.prod(state.grid_size) * SLOT_COUNT, values.shape[-1])
            flat.scatter_add_(1, rendered.slots[..., None].expand_as(values), values * valid_mask[..., None])
            return flat.unflatten(1, (*state.grid_size, SLOT_COUNT))

        # Features are replaced by their codes, so that later geometry updates compensate a fixed quantization error.
        state = state._replace(features=scatter_to_slots(rendered.output.features))
        with disable_autocast(parameters.device):
            slot_gradients = scatter_to_slots(negative_gradients)
            return self.head.propose_additions(state, slot_gradients, rendered.residual, rendered.errors, growth)

    def update_slots(self, proposal: DensificationProposal, counts: Tensor, max_count: int) -> SlotState:
        """Add Gaussians until the images have `counts` [B], and move all Gaussians."""
        added_order = select_additions(proposal, counts, max_count)  # over the whole image, also if it is tiled
        grid_size, stride = proposal.state.grid_size, self.head.config.encoder_stride

        def update_tile(rows: slice, columns: slice) -> SlotState:
            tile = proposal.state.crop_cells(rows, columns)
            return self.head.update_slots(tile, proposal.hidden[:, rows, columns], added_order[:, rows, columns])

        with disable_autocast(counts.device):
            if needs_tiles(grid_size, stride):
                return SlotState(*run_in_tiles(update_tile, grid_size, stride, UPDATE_RADIUS))
            return self.head.update_slots(proposal.state, proposal.hidden, added_order)

    def run_training_rounds(
        self, state: SlotState, images: Tensor, budgets: Sequence[int], partial_fraction: float
    ) -> TokenizerOutput:
        """Run all rounds differentiably, with no host synchronization.

        For each image, a round stops at a random count below its budget with probability `partial_fraction`.
        Returns the output of the last round, with the assignments and losses of all rounds.
        """
        history, policy_losses = [self.render_state(state, images, budgets[0], len(budgets) > 1)], []
        for round_count, (previous_budget, budget) in enumerate(pairwise(budgets), start=2):
            previous = history[-1]
            counts = previous.state.counts
            if budget > previous_budget:
                counts = _sample_counts(previous_budget, budget, partial_fraction, images)
            proposal = self.propose_additions(previous, _compute_growth(previous.state))
            state = self.update_slots(proposal, counts, budget)
            history.append(self.render_state(state, images, budget, round_count < len(budgets)))
            added = (state.occupied_mask & ~previous.state.occupied_mask)[..., 1:].float()
            policy_losses.append(
                compute_policy_loss(proposal.predicted_gains, added, previous.errors, history[-1].errors)
            )
        outputs = [rendered.output for rendered in history]
        losses = {name: torch.stack([output.losses[name] for output in outputs]).mean() for name in outputs[0].losses}
        # The error is roughly inversely proportional to the count, so weighting by the count balances the rounds.
        errors = [(each.residual.square().mean(dim=(1, 2, 3)) * each.state.counts).mean() for each in history[:-1]]
        zero = images.new_zeros(())
        losses |= {"rounds": sum(errors, zero) / budgets[-1], "policy": sum(policy_losses, zero)}
        assignments = Assignments.concatenate([output.assignments for output in outputs], dim=1)
        return outputs[-1]._replace(assignments=assignments, losses=losses)


def _compute_growth(state: SlotState) -> Tensor:
    """Return each image's count as a multiple of its initial count, float32 [B]."""
    return state.counts.float() / (math.prod(state.grid_size) // 4)


def _sample_counts(previous_budget: int, budget: int, partial_fraction: float, images: Tensor) -> Tensor:
    if not partial_fraction:
        return images.new_full((len(images),), budget, dtype=torch.int64)
    fractions = (torch.rand(len(images), device=images.device, dtype=torch.float32) / partial_fraction).clamp(max=1)
    return previous_budget + ((budget - previous_budget) * fractions).long()
