"""Finite scalar quantization (FSQ; Mentzer et al., 2023, arXiv 2309.15505), between two learned projections."""

import math
from typing import Annotated

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from gaussiantoken.config.schema import MAX_CODEBOOK_SIZE, ModelConfig
from gaussiantoken.config.section import Section
from gaussiantoken.models.quantizers.base import Quantizer, QuantizerOutput, apply_straight_through
from gaussiantoken.models.quantizers.codebook import all_gather_tensor, compute_step_fraction


class FiniteScalarOptions(Section):
    levels: Annotated[tuple[Annotated[int, Field(ge=2)], ...], Field(min_length=1)] = (8, 5, 5, 5)  # per channel

    @field_validator("levels")
    @classmethod
    def _validate_product(cls, levels: tuple[int, ...]) -> tuple[int, ...]:
        if math.prod(levels) > MAX_CODEBOOK_SIZE:
            raise ValueError(
                f"the product of the levels is the codebook size, and must be at most {MAX_CODEBOOK_SIZE:,}"
            )
        return levels


class FiniteScalarQuantizer(Quantizer):
    """Rounds each of a few bounded channels to its own number of levels. It has no auxiliary loss."""

    settings = ()
    options_class = FiniteScalarOptions
    levels: Tensor  # int64 [C]
    strides: Tensor  # int64 [C]: an index is the mixed-radix number of the channels' digits
    usage: Tensor  # [N]: the EMA of each code's frequency, relative to uniform

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        levels = torch.tensor(self.options.levels)
        self.codebook_size = math.prod(self.options.levels)
        self.project_in = nn.Linear(config.feature_dim, len(levels))
        self.project_out = nn.Linear(len(levels), config.feature_dim)
        self.register_buffer("levels", levels, persistent=False)
        self.register_buffer("strides", levels.cumprod(dim=0) // levels, persistent=False)
        self.register_buffer("usage", torch.ones(self.codebook_size))

    def forward(self, features: Tensor, mask: Tensor | None = None) -> QuantizerOutput:
        # The sigmoid's range is cut into equal bins, so that the outermost digits are as reachable as the others.
        positions = (2 * self.project_in(features)).sigmoid() * self.levels - 0.5
        digits = positions.detach().nan_to_num().round().clamp(min=0).minimum(self.levels - 1)
        indices = (digits.long() * self.strides).sum(dim=-1, keepdim=True)
        return QuantizerOutput(self._project_digits(apply_straight_through(positions, digits)), indices)

    def lookup(self, indices: Tensor) -> Tensor:
        return self._project_digits((indices // self.strides % self.levels).float())

    def update_codes(self, features: Tensor, indices: Tensor, accept: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        weights = all_gather_tensor(features.new_ones(len(features)) if mask is None else mask.float())
        counts = torch.zeros_like(self.usage).index_add_(0, all_gather_tensor(indices[:, 0]), weights)
        total = weights.sum().clamp(min=1)
        decay = self.config.codebook_decay ** compute_step_fraction(total, self.codebook_size)
        self.usage.copy_(torch.where(accept, (counts * self.codebook_size / total).lerp(self.usage, decay), self.usage))
        return {}

    def get_usage(self) -> Tensor:
        return self.usage[None]

    def _project_digits(self, digits: Tensor) -> Tensor:
        # Elementwise operations in a fixed order give the same bits on every device, as the entropy coder requires.
        values, features = 2 * digits / (self.levels - 1) - 1, self.project_out.bias
        for channel, weight in enumerate(self.project_out.weight.T):
            features = features + values[..., channel, None] * weight
        return features
