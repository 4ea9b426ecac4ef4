"""The interface of quantizers, and the quantization of geometry that they all inherit."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn import functional as F

from gaussiantoken.config.schema import ModelConfig
from gaussiantoken.config.section import Section
from gaussiantoken.models.quantizers.codebook import Codebook, Float32Module, all_gather_tensor
from gaussiantoken.tokens.geometry import GEOMETRY_DIM


class QuantizerOutput(NamedTuple):
    """Quantized features.

    Attributes:
        features: [B, K, D], equal to `lookup(indices)`, with gradients to the input.
        indices: int64 [B, K, R]. R is `model.codes_per_cell`, which is 1 unless the quantizer is residual.
        losses: Unweighted scalar losses by name.
    """

    features: Tensor
    indices: Tensor
    losses: Mapping[str, Tensor] | None = None


class Assignments(NamedTuple):
    """The detached inputs of a quantizer and the indices that it chose, from which the codebooks learn."""

    features: Tensor  # [B, K, D]
    indices: Tensor  # [B, K, R]
    shapes: Tensor | None = None  # [B, K, 5], for Gaussians
    shape_indices: Tensor | None = None  # [B, K], for discrete geometry
    mask: Tensor | None = None  # bool [B, K], false for padding; None if there is none

    @classmethod
    def concatenate(cls, batches: Sequence["Assignments"], dim: int = 0) -> "Assignments":
        return cls._make(None if parts[0] is None else torch.cat(parts, dim) for parts in zip(*batches, strict=True))


class Quantizer(Float32Module):
    """Maps feature vectors to code indices and back. A subclass implements `forward` and `lookup`.

    It runs without autocast, and its tensors stay float32 under `half()`. The base class quantizes geometry.

    Args:
        config: The model's config. It is kept as `self.config`, and its `quantizer_options` as `self.options`.

    Attributes:
        settings: The keys of `model` that the quantizer reads, apart from `feature_dim` and `codebook_decay`.
        options_class: A pydantic model that validates `model.quantizer_options`.
        default_loss_weights: Weights of the losses in `QuantizerOutput.losses`, which `loss.extra` can override.
        is_idempotent: Whether quantizing a code returns that code. An atlas requires it.
        codebook_size: N, the number of indices. The default is `model.codebook_size`.
    """

    settings: ClassVar[tuple[str, ...]] = ("codebook_size",)
    options_class: ClassVar[type[BaseModel]] = Section
    default_loss_weights: ClassVar[Mapping[str, float]] = {}
    is_idempotent: ClassVar[bool] = False
    shape_moments: Tensor  # [2, 5]: the EMA of the shapes' mean and mean square, which normalizes latents

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.codebook_size = config, config.codebook_size
        self.options: Any = self.options_class.model_validate(config.quantizer_options)
        size = config.shape_codebook_size
        self.shapes = (
            None if size is None else Codebook(size, GEOMETRY_DIM, config.codebook_decay, config.restart_below)
        )
        self.register_buffer("shape_moments", make_initial_shape_moments())

    @classmethod
    def validate_config(cls, config: ModelConfig) -> None:
        """Raise `ValueError` if the quantizer cannot be built from `config`."""
        if config.codes_per_cell != 1 and "codes_per_cell" not in cls.settings:
            raise ValueError(f"the {config.quantizer} quantizer is not residual, so codes_per_cell must be 1")

    def forward(self, features: Tensor, mask: Tensor | None = None) -> QuantizerOutput:
        """Quantize differentiably. State that learns without gradients must change only in `update_codes`.

        Args:
            features: float32 [B, K, D].
            mask: bool [B, K], false for padding, which the losses must ignore. None if there is no padding.

        Returns:
            The quantized features, their indices and the losses.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement forward")

    def lookup(self, indices: Tensor) -> Tensor:
        """Return the features [B, K, D] of `indices` [B, K, R]."""
        raise NotImplementedError(f"{type(self).__name__} must implement lookup")

    def assign_codes(self, features: Tensor) -> Tensor:
        """Return the indices [B, K, R] of `features` [B, K, D], for inference. The default calls `forward`."""
        return self(features, None).indices

    def update_codes(self, features: Tensor, indices: Tensor, accept: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        """Learn without gradients, once per training step. The default does nothing.

        Args:
            features: This rank's inputs, [M, D]. The update must leave all ranks with the same state.
            indices: Their indices, [M, R].
            accept: A bool scalar on the device. If it is false, the step is skipped and nothing may change.
            mask: bool [M], false for padding, or None.

        Returns:
            For each buffer with reinitialized rows, its name and a bool mask [N]. The EMA copies those rows.
        """
        return {}

    def get_codes(self) -> Tensor:
        """Return every code, [R, N, D]. The default looks up all indices."""
        return self.lookup(torch.arange(self.codebook_size, device=self.shape_moments.device).view(1, -1, 1))

    def get_usage(self) -> Tensor:
        """Return each code's frequency in training relative to uniform, [R, N], the prior of the entropy coder."""
        return self.shape_moments.new_ones(1, self.codebook_size)

    def list_identity_tensors(self) -> list[Tensor]:
        """Return the state that `token_id` hashes: all but the statistics `usage` and `shape_moments`."""
        return [
            tensor
            for name, tensor in self.state_dict().items()
            if name.rpartition(".")[2] not in ("usage", "shape_moments")
        ]

    def quantize_shapes(self, shapes: Tensor, mask: Tensor | None) -> QuantizerOutput:
        """Quantize `shapes` [B, K, 5] with the shape codebook. The indices are [B, K]."""
        assert self.shapes is not None
        indices = self.shapes.assign_codes(shapes.detach())
        codes = self.shapes.codes[indices]
        loss = compute_commitment_loss(shapes, codes, mask)
        return QuantizerOutput(apply_straight_through(shapes, codes), indices, {"shape_commitment": loss})

    @torch.no_grad()
    def update_state(self, assignments: Assignments, accept: Tensor) -> dict[str, Tensor]:
        """Call `update_codes`, and update the shape codebook and moments likewise."""
        features, indices, shapes, shape_indices, mask = (t if t is None else t.flatten(0, 1) for t in assignments)
        assert features is not None and indices is not None
        restarted_masks = dict(self.update_codes(features, indices, accept, mask) or {})
        if shapes is not None:
            moments = _compute_moments(shapes, mask).lerp(self.shape_moments, self.config.codebook_decay)
            self.shape_moments.copy_(torch.where(accept & moments.isfinite().all(), moments, self.shape_moments))
            if self.shapes is not None and shape_indices is not None:
                restarted_masks["shapes.codes"] = self.shapes.update_codes(shapes, shape_indices, accept, mask)
        return restarted_masks

    def compute_latent_statistics(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation in training of a shape and its code, each [5 + D]."""
        probabilities = F.normalize(self.get_usage()[0] + 1e-6, p=1, dim=0)[:, None]
        feature_moments = (probabilities * torch.stack([codes, codes.square()])).sum(dim=1)
        mean, mean_square = torch.cat([self.shape_moments, feature_moments], dim=1)
        return mean, (mean_square - mean.square()).clamp(min=1e-6).sqrt()


def apply_straight_through(vectors: Tensor, codes: Tensor) -> Tensor:
    """Return `codes`, with the gradient of `vectors`."""
    return codes + (vectors - vectors.detach())


def compute_commitment_loss(vectors: Tensor, codes: Tensor, mask: Tensor | None) -> Tensor:
    """Return the mean squared error of `vectors` [B, K, D] over those for which `mask` [B, K] is true."""
    if mask is None:
        return F.mse_loss(vectors, codes)
    return (F.mse_loss(vectors, codes, reduction="none").mean(dim=-1) * mask).sum() / mask.sum()


def make_initial_shape_moments() -> Tensor:
    """Return the mean and mean square [2, 5] of a uniform distribution over -1 to 1."""
    return torch.tensor([[0.0], [1 / 3]], dtype=torch.float32).repeat(1, GEOMETRY_DIM)


def _compute_moments(shapes: Tensor, mask: Tensor | None) -> Tensor:
    """Return the mean and mean square [2, 5] of the `shapes` [M, 5] of all ranks, without padding."""
    shapes = all_gather_tensor(shapes)
    powers = torch.stack([shapes, shapes.square()])
    if mask is None:
        return powers.mean(dim=1)
    mask = all_gather_tensor(mask)
    return (powers * mask[:, None]).sum(dim=1) / mask.sum()
