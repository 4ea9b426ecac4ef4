"""The interface of token layouts."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gaussiantoken.errors import InputError
from gaussiantoken.tokens.geometry import Geometry
from gaussiantoken.tokens.shapes import ShapeNormalizer, ShapeTable


class ScanOrder(NamedTuple):
    """A token sequence as rows. The entropy coder predicts a token from those above it and to its left."""

    length: int
    column_count: int
    is_aligned: bool = True  # whether the tokens of a column are correlated


class TokenLayout:
    """How many tokens one feature map has, and what a token's index says about its position.

    This class assumes nothing: any Gaussian may lie anywhere. A subclass that ties indices to positions gets more
    precise 16-bit means, smaller files, and validation of a generator's output.

    Args:
        map_size: (h, w) of the feature map, in cells.
        count: The number of tokens, or the consecutive counts that a variable-count head can produce.

    Attributes:
        count_range: The possible token counts.
        packing_block_size: See `GeometryPacker`.
        block_size: If not None, the map consists of squares of this many cells a side, and each holds a Gaussian.
        mean_offset: The shift in cells of the means against those squares.
        position_code_count: The number of values that `compute_position_codes` can return.
        is_set: Whether the position code is the cell's raster index. The tokens' order then carries only importance.
    """

    block_size: int | None = None
    mean_offset = 0.0
    position_code_count = 1
    is_set = False

    def __init__(self, map_size: tuple[int, int], count: int | range) -> None:
        self.map_size, self.packing_block_size = map_size, max(map_size)
        self.count_range = count if isinstance(count, range) else range(count, count + 1)

    def get_scan_order(self, count: int) -> ScanOrder:
        """Arrange `count` tokens in rows. Rows without a spatial meaning still let the coder work in batches."""
        return ScanOrder(count, math.isqrt(count), is_aligned=False)

    def get_shape_normalizer(self, device: torch.device, means: Tensor | None = None) -> ShapeNormalizer:
        """Return the normalizer of this map's Gaussians. Only a layout with position codes reads `means` [B, K, 2]."""
        center = torch.stack([torch.full((1,), side / 2, device=device).float() for side in self.map_size[::-1]], dim=1)
        return ShapeNormalizer(center, max(self.map_size) / 2, 0.1, max(self.map_size))

    def compute_position_codes(self, means: Tensor, valid_mask: Tensor) -> Tensor | int:
        """Return each Gaussian's position code, int64 [B, K], or 0 if the token index determines its origin."""
        return 0

    def make_shape_table(self, shape_codes: Tensor) -> ShapeTable:
        """Return the table of `shape_codes` [S, 5], whose row index is `position_code * S + shape_index`."""
        normalizer = self.get_shape_normalizer(shape_codes.device)
        return ShapeTable(normalizer.denormalize_shapes(shape_codes), normalizer.origins)

    def find_token_order(self, geometry: Geometry, shape_codes: Tensor | None) -> Tensor | None:
        """Return the indices [B, K] that undo a permutation of the Gaussians, or None to keep their order."""
        return None

    def clamp_means(self, means: Tensor) -> Tensor:
        """Move generated continuous `means` [B, K, 2] to where `check_means` accepts them."""
        return means

    def check_means(self, means: Tensor) -> None:
        """Raise `InputError` if the head would render the continuous `means` [B, K, 2] incorrectly."""

    def check_index_count(self, index_count: int) -> None:
        """Raise `InputError` if the head cannot render `index_count` code indices per image."""

    def check_position_codes(self, position_codes: Tensor) -> None:
        """Raise `InputError` if `position_codes` [B, K] describe a map of a different size."""

    def check_extent(self, means: Tensor, image_size: tuple[int, int], is_size_explicit: bool) -> None:
        """Raise `InputError` if `means` [B, K, 2] span a different map than this one.

        If the caller passed `image_size`, only a different aspect ratio is rejected, such as (W, H) for (H, W).
        """
        if (block_size := self.block_size) is None or not means.numel():
            return
        extent = (means.detach().amax(dim=(0, 1)) - self.mean_offset) / block_size
        columns, rows = extent.ceil().clamp(min=1).tolist()
        excess = rows - self.map_size[0] // block_size, columns - self.map_size[1] // block_size
        is_larger, is_smaller, count = max(excess) > 0, min(excess) < 0, means.shape[1]
        is_fixed_count = len(self.count_range) == 1
        # Generated means may leave the map, or leave a part of it empty.
        if is_size_explicit or (is_fixed_count and count in self.count_range):
            is_mismatch = is_larger and is_smaller and (not is_fixed_count or count in self.count_range)
        else:  # a few Gaussians in one corner do not imply a smaller image
            is_mismatch = is_larger or (is_smaller and 2 * count > rows * columns)
        if is_mismatch:
            raise InputError(
                f"these Gaussians span a map of {rows * block_size:.0f} x {columns * block_size:.0f} cells, but "
                f"{'size' if is_size_explicit else 'the training size'} {image_size} has {self.map_size[0]} x "
                f"{self.map_size[1]}: pass the image's size=(H, W), such as tokens.size"
            )
