"""Gaussians chosen by matching pursuit: each removes the largest remaining error from the encoder's latent map."""

import math
from typing import Annotated, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor
from torch.nn import functional as F

from gaussiantoken.config.schema import ModelConfig
from gaussiantoken.config.section import Section
from gaussiantoken.models.heads.base import Head, HeadOutput, Stages
from gaussiantoken.models.output import TokenizerOutput
from gaussiantoken.models.quantizers.base import Assignments, apply_straight_through
from gaussiantoken.models.quantizers.codebook import Float32Module, all_gather_tensor
from gaussiantoken.models.rate_control import bisect_counts, compute_decoded_psnr
from gaussiantoken.ops.backends import Backend
from gaussiantoken.ops.pursuit import run_pursuit
from gaussiantoken.ops.splat import splat
from gaussiantoken.tokens.batch import make_valid_mask
from gaussiantoken.tokens.geometry import Geometry
from gaussiantoken.tokens.layouts.cell import CellLayout, make_cell_normalizer
from gaussiantoken.tokens.shapes import compute_amplitudes
from gaussiantoken.utils.validation import get_image_size

KERNEL_CUTOFF_SIGMAS = 3.0  # the search ignores a Gaussian beyond this, which holds 0.01% of its squared norm
MAX_COUNT_PER_CELL = 64
USAGE_TOKEN_COUNT = 1 << 20  # `usage` is an EMA over about this many tokens

Scale = Annotated[float, Field(ge=0.25, le=8)]
Shape = tuple[Scale, Scale, Annotated[float, Field(ge=0, lt=180)]]  # two scales in cells, and a rotation in degrees
DEFAULT_SHAPES = (
    *((scale, scale, 0.0) for scale in (0.35, 0.7, 1.2, 2.2, 4.0)),
    *((*scales, rotation) for scales in ((0.9, 0.3), (1.6, 0.4), (3.3, 0.5)) for rotation in (0.0, 90.0)),
    *((*scales, rotation) for scales in ((1.4, 0.42), (2.5, 0.9)) for rotation in (45.0, 135.0)),
    (3.0, 1.1, 0.0),
)


class PursuitOptions(Section):
    # The range of counts at `image_size`. Training samples it with a density of 1 / sqrt(count - min_count).
    min_count: PositiveInt = 32
    max_count: PositiveInt = 1024
    shapes: Annotated[tuple[Shape, ...], Field(min_length=1, max_length=64)] = DEFAULT_SHAPES
    candidate_count: Annotated[int, Field(ge=1, le=16)] = 4

    @model_validator(mode="after")
    def _validate_counts(self) -> Self:
        if self.min_count > self.max_count:
            raise ValueError(f"min_count={self.min_count} must not exceed max_count={self.max_count}")
        return self


class PursuitHead(Head, Float32Module):
    """It has no parameters. Gradients pass straight through from the splatted map to the latent map."""

    settings = ("dct_shortcut", "learned_encoder")
    options_class = PursuitOptions
    has_variable_count = has_fixed_shapes = True
    backend: Backend = "cpu"  # of the search; set it on an instance to choose another
    shape_codes: Tensor  # [S, 5]
    kernels: Tensor  # [S, 2R + 1, 2R + 1]: each shape, rendered around the central cell
    usage: Tensor  # [S, N]: how often training chose each shape with each code, which is the prior of .gtok files

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.in_width, shapes = config.feature_dim, torch.tensor(self.options.shapes)[:, None]
        radius = math.floor(KERNEL_CUTOFF_SIGMAS * float(shapes[..., :2].max()))
        center = torch.full((len(shapes), 1, 2), radius + 0.5)
        geometry = Geometry(center, shapes[..., :2], shapes[..., 2].deg2rad())
        kernels = splat(*geometry, torch.ones(len(shapes), 1, 1), (2 * radius + 1,) * 2, backend="reference")[:, 0]
        kernels = (
            F.threshold(kernels, math.exp(-(KERNEL_CUTOFF_SIGMAS**2) / 2), 0)
            * compute_amplitudes(geometry.scales)[..., None]
        )
        self.register_buffer("shape_codes", make_cell_normalizer(center).to_shapes(geometry)[:, 0], persistent=False)
        self.register_buffer("kernels", kernels, persistent=False)
        self.register_buffer("usage", torch.zeros(len(shapes), config.codebook_size))

    @classmethod
    def validate_config(cls, config: ModelConfig) -> None:
        if not config.quantizer_class.is_idempotent:
            raise ValueError(f"the pursuit head searches a codebook, so it cannot use quantizer={config.quantizer}")
        if config.head_options["max_count"] > (limit := MAX_COUNT_PER_CELL * config.map_size**2):
            raise ValueError(f"head_options.max_count must be at most {limit}, which is {MAX_COUNT_PER_CELL} per cell")

    def get_layout(self, map_size: tuple[int, int]) -> CellLayout:
        counts = self.options.min_count, self.options.max_count
        low, high = (max(1, count * math.prod(map_size) // self.config.map_size**2) for count in counts)
        return CellLayout(map_size, range(low, high + 1))

    def get_shape_codes(self) -> Tensor:
        return self.shape_codes

    def get_shape_usage(self) -> Tensor:
        return self.usage

    def forward(
        self, encoded: Tensor, counts: Tensor | None = None, codes: Tensor | None = None, max_count: int | None = None
    ) -> HeadOutput:
        """Search with the codebook `codes` [N, D], and pad to `max_count`. The features are not yet quantized."""
        assert codes is not None
        layout = self.get_layout((encoded.shape[2], encoded.shape[3]))
        counts = self._sample_counts(layout.count_range, encoded) if counts is None else counts
        arguments = encoded, self.kernels, codes, counts, max_count or layout.count_range[-1]
        atoms, indices, targets = run_pursuit(
            *arguments, candidate_count=self.options.candidate_count, backend=self.backend
        )
        geometry = layout.make_shape_table(self.shape_codes).lookup_geometry(atoms)
        return HeadOutput(targets, geometry, counts, indices=indices, shape_indices=atoms % len(self.kernels))

    def encode(self, stages: Stages, images: Tensor, counts: Tensor | None) -> HeadOutput:
        max_count = None if counts is None else max(counts.tolist(), default=1)
        return self(stages.run_encoder(images), counts, stages.get_codes()[0], max_count)

    def encode_to_psnr(self, stages: Stages, images: Tensor, psnr: float) -> tuple[HeadOutput, Tensor]:
        """Search once, double the prefix until it reaches `psnr`, and bisect. A flat image's PSNR can peak early."""
        size, output = get_image_size(images), self.encode(stages, images, None)
        map_size, codes = self.get_map_size(size), stages.get_codes()[0]

        def reaches_target(counts: Tensor) -> Tensor:
            _, feature_map = self._render_output(output._replace(counts=counts), codes, map_size)
            return compute_decoded_psnr(stages.run_decoder(feature_map, size), images) >= psnr

        count_range = self.get_layout(map_size).count_range
        high = torch.full((len(images),), count_range.start, device=images.device)
        low = high - 1
        while (is_growing := ~reaches_target(high) & (high < count_range[-1])).any():
            low, high = (
                torch.where(is_growing, high, low),
                torch.where(is_growing, 2 * high, high).clamp(max=count_range[-1]),
            )
        counts, below_target = bisect_counts(reaches_target, low, high)
        return output._replace(counts=counts), below_target

    def reconstruct(self, stages: Stages, images: Tensor, budget: int | None) -> TokenizerOutput:
        latents, codes, size = stages.run_encoder(images).float(), stages.get_codes()[0], get_image_size(images)
        counts = None if budget is None else torch.full((len(images),), budget, device=images.device)
        output = self(latents, counts, codes, budget)
        features, feature_map = self._render_output(output, codes, self.get_map_size(size))
        reconstruction = stages.run_decoder(apply_straight_through(latents, feature_map), size)
        losses = {"commitment": F.mse_loss(latents, feature_map)}
        mask = make_valid_mask(output.counts, features.shape[1])
        assignments = Assignments(output.features, output.indices[..., None], None, output.shape_indices, mask)
        return TokenizerOutput(reconstruction, losses, output.geometry, assignments, output.counts, features)

    def update_state(self, assignments: Assignments, accept: Tensor) -> None:
        assert assignments.shape_indices is not None and assignments.mask is not None
        pairs = all_gather_tensor(assignments.shape_indices * self.usage.shape[1] + assignments.indices[..., 0])
        weights = all_gather_tensor(assignments.mask.float()) * accept
        counts = torch.zeros_like(self.usage).flatten().index_add_(0, pairs.flatten(), weights.flatten())
        self.usage.mul_((-weights.sum() / USAGE_TOKEN_COUNT).exp()).add_(counts.view_as(self.usage))

    def _render_output(self, output: HeadOutput, codes: Tensor, map_size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Return the quantized features [B, K, D], which are zero for padding, and their splatted map."""
        assert output.counts is not None and output.geometry is not None
        features = codes[output.indices] * make_valid_mask(output.counts, output.features.shape[1])[..., None]
        amplitudes = compute_amplitudes(output.geometry.scales)[..., None]
        return features, self.render(features * amplitudes, output.geometry, map_size)

    def _sample_counts(self, count_range: range, encoded: Tensor) -> Tensor:
        if not self.training:
            return torch.full((len(encoded),), count_range[-1], device=encoded.device)
        fractions = torch.rand(len(encoded), device=encoded.device, dtype=torch.float32).square()
        return (count_range.start + (len(count_range) * fractions).long()).clamp(max=count_range[-1])
