"""The elastic head's networks, and its implementation of the `Head` interface."""

import math
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gaussiantoken.config.schema import ModelConfig
from gaussiantoken.models.heads.base import Head, HeadOutput, Stages
from gaussiantoken.models.heads.dense import check_feature_dim, fix_feature_mean
from gaussiantoken.models.heads.elastic.policy import DensificationPolicy
from gaussiantoken.models.heads.elastic.progressive import ProgressiveEncoder, truncate_budgets
from gaussiantoken.models.heads.elastic.refinement import IterativeRefiner
from gaussiantoken.models.heads.elastic.state import (
    ADDITIONS_PER_CELL,
    EMPTY,
    SLOT_COUNT,
    DensificationProposal,
    SlotState,
)
from gaussiantoken.models.output import TokenizerOutput
from gaussiantoken.tokens.geometry import GEOMETRY_DIM, Geometry
from gaussiantoken.tokens.layouts.block import MAX_SCALE, MIN_SCALE, BlockLayout
from gaussiantoken.utils.precision import disable_autocast
from gaussiantoken.utils.validation import check_size, get_image_size
from vqgan_trunk.blocks import ResidualBlock, make_strided_conv

MAX_PIXELS = 16_777_216  # the rounds keep every slot of every cell in memory
GEOMETRY_GAIN = 0.3  # the decoder is sensitive to small changes of geometry, so small updates train best
RESIDUAL_GAIN = 4.0  # multiplies residuals and divides gradients, to about the magnitude of the other inputs


def compute_aspect_ratio(anisotropy: Tensor, is_bounded: bool) -> Tensor:
    """Return the ratio of a Gaussian's scales. If bounded, it is a + sqrt(1 + a^2), which grows linearly, else e^a."""
    return (anisotropy.asinh() if is_bounded else anisotropy).exp()


class ElasticHead(Head):
    settings = (
        *Head.settings,
        *("budgets", "partial_rounds", "largest_error", "additions", "update_network", "bounded_anisotropy"),
    )
    weight_matrix_count = 36
    has_variable_count = needs_gradients_to_encode = encodes_through_decoder = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.padding_unit = 2 * config.encoder_stride
        width, parameter_count = config.head_width, GEOMETRY_DIM + config.feature_dim
        # These names are state-dict keys. `before` and `after` run before and after the policy, and `newborn` holds
        # each slot's initial logits.
        self.to_first = nn.Linear(width, parameter_count)
        self.from_residual = make_strided_conv(3, width, config.encoder_stride)
        self.from_slots = nn.Linear(SLOT_COUNT * (2 * parameter_count + 1), width)
        self.before = ResidualBlock(width, width, None)
        self.policy = DensificationPolicy(width, config.additions)
        self.from_additions = nn.Linear(SLOT_COUNT, width)
        self.after = ResidualBlock(width, width, None)
        self.to_updates = nn.Linear(width, SLOT_COUNT * parameter_count)
        # The first slot starts wide and the others narrow. None is isotropic, where rotation has no gradient.
        self.newborn = nn.Parameter(
            torch.tensor([[0, 0, scale, 0.4, 0] for scale in (1, *[-0.5] * ADDITIONS_PER_CELL)])
        )
        with torch.no_grad():
            self.from_slots.weight /= 2
            self.to_updates.weight /= 2
            self.to_updates.bias.zero_()

    @classmethod
    def validate_config(cls, config: ModelConfig) -> None:
        check_feature_dim(config)
        if (budgets := config.budgets) is None:
            raise ValueError("the elastic head needs budgets")
        if config.image_size % (block_size := 2 * config.encoder_stride):
            raise ValueError(f"the elastic head needs an image_size that is a multiple of {block_size}")
        if config.map_scale > 4:
            raise ValueError("the elastic head needs a map_scale of at most 4")
        min_count = (config.image_size // block_size) ** 2
        max_count = min_count * (1 + 4 * ADDITIONS_PER_CELL)
        if budgets[0] != min_count or budgets[-1] > max_count or list(budgets) != sorted(budgets):
            raise ValueError(
                f"with this trunk, budgets must start at {min_count}, never decrease, and end at {max_count} or less"
            )

    def get_layout(self, map_size: tuple[int, int]) -> BlockLayout:
        return BlockLayout(map_size, self.config.map_scale, self._get_budgets(map_size)[-1])

    def forward(self, encoded: Tensor, counts: Tensor | None = None) -> HeadOutput:
        """Return the initial Gaussians, one per block. Higher counts need the images and the decoder: see `encode`."""
        state = self.initialize_state(encoded)
        return self.to_tokens(state, *self.gather_active_slots(state, math.prod(state.grid_size) // 4))

    def encode(self, stages: Stages, images: Tensor, counts: Tensor | None) -> HeadOutput:
        encoder = ProgressiveEncoder(*self._start_rounds(stages, images))
        deque(encoder.refine_to_counts(counts), maxlen=0)
        return encoder.gather_tokens()[0]

    def encode_to_psnr(self, stages: Stages, images: Tensor, psnr: float) -> tuple[HeadOutput, Tensor]:
        encoder = ProgressiveEncoder(*self._start_rounds(stages, images))
        below_target = encoder.refine_to_psnr(psnr)
        return encoder.gather_tokens()[0], below_target

    def encode_anchors(self, stages: Stages, images: Tensor) -> Iterator[tuple[HeadOutput, Tensor]]:
        encoder = ProgressiveEncoder(*self._start_rounds(stages, images))
        return (encoder.gather_tokens() for _ in encoder.refine_to_counts(None))

    def reconstruct(self, stages: Stages, images: Tensor, budget: int | None) -> TokenizerOutput:
        refiner, state, images, budgets = self._start_rounds(stages, images)
        partial_fraction = self.config.partial_rounds if self.training and budget is None else 0.0
        budgets = budgets if budget is None else truncate_budgets(budgets, budget)
        return refiner.run_training_rounds(state, images, budgets, partial_fraction)

    def initialize_state(self, encoded: Tensor) -> SlotState:
        """Fill the first slot of each block from the encoder's map."""
        parameters = self.to_first(encoded[..., ::2, ::2].movedim(1, -1).to(self.newborn.dtype)).float()
        slots = parameters.new_zeros(len(encoded), *encoded.shape[2:], SLOT_COUNT, parameters.shape[-1])
        slots[:, ::2, ::2, 0] = parameters
        order, blocks = (
            torch.full(slots.shape[:-1], EMPTY, dtype=torch.int32, device=slots.device),
            parameters.shape[1:3],
        )
        order[:, ::2, ::2, 0] = torch.arange(blocks.numel(), device=slots.device).view(blocks)
        logits, features = slots.tensor_split([GEOMETRY_DIM], dim=-1)
        return SlotState(logits, features, order)

    def propose_additions(
        self, state: SlotState, negative_gradients: Tensor, residual: Tensor, errors: Tensor, growth: Tensor
    ) -> DensificationProposal:
        """Run the first half of a round.

        Args:
            state: The slots of the images, or of one tile of them.
            negative_gradients: Of the squared error with respect to each slot, [B, h, w, SLOT_COUNT, 5 + D].
            residual: The images minus their reconstruction, [B, 3, H, W].
            errors: The mean square of `residual` in each cell, [B, h, w].
            growth: Each whole image's count as a multiple of its initial count, [B].
        """
        occupied_mask, dtype = state.occupied_mask, self.newborn.dtype
        if self.config.largest_error is not None and not self.training:
            damping = self._compute_damping(growth, errors, self.config.largest_error)
            negative_gradients = negative_gradients * damping[..., None, None]
            residual = residual * F.interpolate(damping[:, None], residual.shape[2:])
        inputs = [state.logits, state.features, (negative_gradients / RESIDUAL_GAIN).asinh(), occupied_mask[..., None]]
        hidden = self.from_slots(torch.cat(inputs, dim=-1).flatten(3).to(dtype)).movedim(-1, 1)
        hidden = self.before(hidden + self.from_residual(RESIDUAL_GAIN * residual.to(dtype))).movedim(1, -1)
        gains = self.policy(hidden, errors, occupied_mask)
        return DensificationProposal(state, hidden, gains, self.policy.compute_priorities(gains, errors, occupied_mask))

    def update_slots(self, state: SlotState, hidden: Tensor, added_order: Tensor) -> SlotState:
        """Run the second half of a round: add the Gaussians of `select_additions`, and move all Gaussians."""
        added_mask, order = added_order < EMPTY, torch.minimum(added_order, state.insertion_order)
        hidden = hidden + self.from_additions(added_mask.to(hidden.dtype))
        updates = self.to_updates(self.after(hidden.movedim(-1, 1)).movedim(1, -1)).float()
        logits, features = updates.unflatten(-1, (SLOT_COUNT, -1)).tensor_split([GEOMETRY_DIM], dim=-1)
        updated_mask = order < EMPTY if self.config.update_network else added_mask
        logits = state.logits + updated_mask[..., None] * logits
        return SlotState(logits, state.features + added_mask[..., None] * features, order)

    def gather_active_slots(self, state: SlotState, max_count: int) -> tuple[Tensor, Tensor]:
        """Return the flat indices [B, max_count] of the occupied slots in token order, and their parameters.

        The parameters, [B, max_count, 5 + D], are the logits and the features. Rows are padded cyclically.
        """
        device = state.logits.device
        cells = self._get_state_layout(state).compute_cell_order(device)
        order = (SLOT_COUNT * cells[:, None] + torch.arange(SLOT_COUNT, device=device)).flatten()
        totals = state.occupied_mask.flatten(1)[:, order].cumsum(dim=1)
        slots = order[torch.searchsorted(totals, torch.arange(max_count, device=device) % totals[:, -1:] + 1)]
        parts = [part.flatten(1, 3).take_along_dim(slots[..., None], dim=1) for part in (state.logits, state.features)]
        return slots, torch.cat(parts, dim=-1)

    def to_tokens(self, state: SlotState, slots: Tensor, parameters: Tensor) -> HeadOutput:
        """Apply the activations to the result of `gather_active_slots`."""
        logits, features = parameters.tensor_split([GEOMETRY_DIM], dim=-1)
        logits = GEOMETRY_GAIN * logits + self.newborn[slots % SLOT_COUNT]
        offsets, scale, anisotropy, rotations = logits.split([2, 1, 1, 1], dim=-1)
        normalizer = self._get_state_layout(state).get_cell_normalizer(slots // SLOT_COUNT)
        scale = normalizer.min_scale * torch.exp(math.log(MAX_SCALE / MIN_SCALE) * (2 * scale).sigmoid())
        sqrt_ratio = compute_aspect_ratio(anisotropy, self.config.bounded_anisotropy).sqrt()
        features = fix_feature_mean(features)
        geometry = Geometry(
            means=normalizer.origins + normalizer.offset_unit * offsets.tanh(),
            scales=torch.cat([scale * sqrt_ratio, scale / sqrt_ratio], dim=-1),
            rotations=math.pi * rotations.squeeze(-1).sigmoid(),
        )
        return HeadOutput(features, geometry, state.counts)

    def _start_rounds(self, stages: Stages, images: Tensor) -> tuple[IterativeRefiner, SlotState, Tensor, list[int]]:
        check_size(size := get_image_size(images), MAX_PIXELS)
        encoded = stages.run_encoder(images)
        with disable_autocast(encoded.device):
            state = self.initialize_state(encoded)
        refiner = IterativeRefiner(self, stages.render_tokens)
        return refiner, state, images.float(), self._get_budgets(self.get_map_size(size))

    def _get_budgets(self, map_size: tuple[int, int]) -> list[int]:
        """Return the count after each round, which is proportional to the map's area."""
        assert self.config.budgets is not None
        return [budget * math.prod(map_size) // self.config.map_size**2 for budget in self.config.budgets]

    def _get_state_layout(self, state: SlotState) -> BlockLayout:
        return self.get_layout((self.config.map_scale * state.grid_size[0], self.config.map_scale * state.grid_size[1]))

    def _compute_damping(self, growth: Tensor, errors: Tensor, max_error: float) -> Tensor:
        """Return a factor [B, h, w]. Late rounds are trained on small errors, and overshoot on those of sharp text."""
        return (max_error / growth[:, None, None] ** 2 / errors.sqrt()).clamp(max=1)
