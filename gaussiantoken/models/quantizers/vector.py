"""Vector quantization with EMA codebooks, residual if a cell has several codes."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gaussiantoken.config.schema import ModelConfig
from gaussiantoken.models.quantizers.base import (
    Quantizer,
    QuantizerOutput,
    apply_straight_through,
    compute_commitment_loss,
)
from gaussiantoken.models.quantizers.codebook import Codebook


def apply_rotation_trick(features: Tensor, codes: Tensor) -> Tensor:
    """Return `codes`, with the gradient of the rotation and scaling of `features` onto them (arXiv 2410.06424, 4.2)."""
    with torch.no_grad():
        source, target = F.normalize(features, dim=-1), F.normalize(codes, dim=-1)
        bisector = F.normalize(source + target, dim=-1)
        norm_ratio = codes.norm(dim=-1, keepdim=True) / features.norm(dim=-1, keepdim=True).clamp(min=1e-6)
    zero = features - features.detach()  # it has a gradient, and leaves the value exactly equal to the code
    reflected = zero - 2 * bisector * (zero * bisector).sum(-1, keepdim=True)
    return codes + norm_ratio * (reflected + 2 * target * (zero * source).sum(-1, keepdim=True))


class VectorQuantizer(Quantizer):
    settings = ("codebook_size", "rotation_trick", "restart_below")
    is_idempotent = True

    def __init__(self, config: ModelConfig) -> None:
        # A seeded model draws its feature codes before its shape codes.
        arguments = config.codebook_size, config.feature_dim, config.codebook_decay, config.restart_below
        levels = [Codebook(*arguments) for _ in range(config.codes_per_cell)]
        super().__init__(config)
        self.levels: Any = nn.ModuleList(levels)

    @classmethod
    def validate_config(cls, config: ModelConfig) -> None:
        """Every value of `codes_per_cell` that the head accepts is valid."""

    def forward(self, features: Tensor, mask: Tensor | None = None) -> QuantizerOutput:
        indices = self.assign_codes(features)
        codes = self.lookup(indices)
        losses = {"commitment": compute_commitment_loss(features, codes, mask)}
        estimate_gradient = apply_rotation_trick if self.config.rotation_trick else apply_straight_through
        return QuantizerOutput(estimate_gradient(features, codes), indices, losses)

    def lookup(self, indices: Tensor) -> Tensor:
        return torch.stack([codebook.codes[indices[..., level]] for level, codebook in enumerate(self.levels)]).sum(0)

    def assign_codes(self, features: Tensor) -> Tensor:
        residual, indices = features.detach(), []
        for codebook in self.levels:
            indices.append(codebook.assign_codes(residual))
            residual = residual - codebook.codes[indices[-1]]
        return torch.stack(indices, dim=2)

    def update_codes(self, features: Tensor, indices: Tensor, accept: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
        restarted_masks = {}
        for level, codebook in enumerate(self.levels):
            residual = features - codebook.codes[indices[:, level]]  # with the codes before their update
            restarted_masks[f"levels.{level}.codes"] = codebook.update_codes(features, indices[:, level], accept, mask)
            features = residual
        return restarted_masks

    def get_codes(self) -> Tensor:
        return torch.stack([codebook.codes for codebook in self.levels])

    def get_usage(self) -> Tensor:
        return torch.stack([codebook.usage for codebook in self.levels])

    def list_identity_tensors(self) -> list[Tensor]:
        return [codebook.codes for codebook in (*self.levels, self.shapes) if codebook is not None]
