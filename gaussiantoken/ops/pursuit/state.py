"""The inputs and outputs that all backends of the search have in common."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class SearchState(NamedTuple):
    """An atom's index is `(row * w + column) * S + shape`."""

    latents: Tensor  # [B, D, h, w]
    inverse_norms: Tensor  # [h, w * S]: 1 over the squared norm of each atom, clipped to the map
    kernels: Tensor  # [S, 2R + 1, 2R + 1]
    codes: Tensor  # [N, D]
    counts: Tensor  # int64 [B]

    def flip_kernels(self) -> Tensor:
        """Return [2R + 1, (2R + 1) * S]: the value at one cell of each atom around it, in the order of atom indices."""
        return self.kernels.flip(1, 2).permute(1, 2, 0).flatten(1).contiguous()

    def compute_radii(self) -> Tensor:
        """Return the largest row or column offset at which each kernel is nonzero, int64 [S]."""
        offsets = (torch.arange(self.kernels.shape[1], device=self.kernels.device) - self.kernels.shape[1] // 2).abs()
        return ((self.kernels != 0) * offsets.maximum(offsets[:, None])).amax(dim=(1, 2))


class PursuitResult(NamedTuple):
    """Tokens in the order in which they were chosen. Past an image's count, all entries are zero."""

    atoms: Tensor  # int64 [B, K]: (row * w + column) * S + shape
    indices: Tensor  # int64 [B, K]: rows of `codes`
    targets: Tensor  # [B, K, D]: the least-squares coefficients, which the codes approximate


def correlate_atoms(maps: Tensor, kernels: Tensor) -> Tensor:
    """Return the inner products of `maps` [B, C, h, w] with every atom, as [B, h, C, w * S]."""
    products = F.conv2d(maps.flatten(0, 1)[:, None], kernels[:, None], padding=kernels.shape[-1] // 2)
    return products.unflatten(0, maps.shape[:2]).permute(0, 3, 1, 4, 2).flatten(3).contiguous()


def compute_squared_norms(kernels: Tensor, height: int, width: int) -> Tensor:
    """Return the squared norm of every atom, clipped to the map, as [h, w * S]."""
    offsets = torch.arange(kernels.shape[1], device=kernels.device) - kernels.shape[1] // 2

    def make_mask(side: int) -> Tensor:
        coordinates = torch.arange(side, device=kernels.device)[:, None] + offsets
        return ((coordinates >= 0) & (coordinates < side)).float()

    return (make_mask(height) @ kernels.square() @ make_mask(width).T).permute(1, 2, 0).flatten(1).contiguous()
