"""The result of a differentiable pass through a tokenizer."""

from typing import NamedTuple

from torch import Tensor

from gaussiantoken.models.quantizers.base import Assignments
from gaussiantoken.tokens.geometry import Geometry


class TokenizerOutput(NamedTuple):
    """What calling a `GaussianTokenizer` returns, and what a registered loss receives.

    Attributes:
        reconstruction: [B, 3, H, W], not clamped.
        losses: The unweighted auxiliary losses of the quantizer and the head, by name.
        geometry: The Gaussians as they were splatted, or None for a grid.
        assignments: The inputs and indices from which the codebooks learn.
        counts: int64 [B] from a variable-count model, else None. Tokens past an image's count are padding.
        features: [B, K, D], the quantized features.
    """

    reconstruction: Tensor
    losses: dict[str, Tensor]
    geometry: Geometry | None
    assignments: Assignments
    counts: Tensor | None
    features: Tensor

    @property
    def indices(self) -> Tensor:
        """int64 [B, K]. If a head quantizes several times, `assignments` holds every pass, and these are the last."""
        return self.assignments.indices[:, -self.features.shape[1] :].flatten(1)
