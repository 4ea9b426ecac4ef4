"""Sort Gaussians into a pyramid of bins, so that a tile of the map finds those near it without testing the others.

A bin of level l is 2^l tiles wide. A Gaussian belongs to the finest level at which its bounding box spans at most 2 x 2
bins, and there to the bin of the box's top-left corner. Bins are numbered by level, and then in raster order. Every
tensor's size follows from the shapes alone, so nothing synchronizes with the host.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gaussiantoken.ops.splat.constants import CUTOFF_SIGMAS


class Bins(NamedTuple):
    order: Tensor  # int64 [B * K]: the flat indices of the Gaussians, sorted by image and bin
    starts: Tensor  # int64 [B, bin_count + 1]: where each bin starts among its image's sorted Gaussians
    level_count: int

    def sort_gaussians(self, tensor: Tensor) -> Tensor:
        """Reorder `tensor` [B, K, ...]."""
        return tensor.flatten(0, 1).index_select(0, self.order).view_as(tensor)


def sort_into_bins(
    means: Tensor, scales: Tensor, rotations: Tensor, features: Tensor, map_size: tuple[int, int], tile_size: int
) -> Bins:
    (batch_size, count), device = rotations.shape, means.device
    last_row, last_column = ((side - 1) // tile_size for side in map_size)
    level_count = max(last_row, last_column).bit_length() + 1
    radii = CUTOFF_SIGMAS * scales.abs().amax(dim=2)
    is_finite = (means.sum(dim=2) + radii + rotations + features.sum(dim=2)).isfinite()

    def find_tile_span(centers: Tensor, last_tile: int) -> tuple[Tensor, Tensor]:
        """Return the first tile on one axis, and the distance to the last. A non-finite Gaussian spans them all."""
        first = torch.where(is_finite, (centers - radii) / tile_size, 0).clamp(0, last_tile).long()
        last = torch.where(is_finite, (centers + radii) / tile_size, last_tile).clamp(0, last_tile).long()
        return first, last - first

    (columns, widths), (rows, heights) = map(find_tile_span, means.unbind(dim=2), (last_column, last_row))
    bin_sides = 2 ** torch.arange(level_count, device=device)
    column_counts = last_column // bin_sides + 1
    bin_counts = (last_row // bin_sides + 1) * column_counts
    levels = torch.bucketize(widths.maximum(heights), bin_sides)
    keys = (bin_counts.cumsum(0) - bin_counts)[levels] + (rows >> levels) * column_counts[levels] + (columns >> levels)
    keys, order = keys.sort(dim=1, stable=True)
    bin_count = sum(((last_row >> level) + 1) * ((last_column >> level) + 1) for level in range(level_count))
    starts = torch.searchsorted(keys, torch.arange(bin_count + 1, device=device).repeat(batch_size, 1))
    return Bins((order + count * torch.arange(batch_size, device=device)[:, None]).flatten(), starts, level_count)
