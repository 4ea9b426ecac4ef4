"""A layout with a variable number of Gaussians in each encoder cell, and the cells in blocks of 2 x 2.

Tokens run through the blocks in raster order, and likewise through a block's cells. Every block starts with a Gaussian
in its first cell, so five position codes locate any Gaussian: the start of the next block, or a cell of this one.
"""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from gaussiantoken.errors import InputError
from gaussiantoken.tokens.geometry import compute_cell_centers, compute_tile_corners, find_cells
from gaussiantoken.tokens.layouts.base import TokenLayout
from gaussiantoken.tokens.packing import DELTA_CODING
from gaussiantoken.tokens.shapes import ShapeNormalizer, ShapeTable

# In encoder cells. With an offset below half a cell, a rounded mean still identifies its cell.
MAX_OFFSET = 0.49
MIN_SCALE, MAX_SCALE = 0.15, 1.0


class BlockLayout(TokenLayout):
    """`cell_size` is the side of an encoder cell in cells of the feature map."""

    block_size: int
    position_code_count = 5

    def __init__(self, map_size: tuple[int, int], cell_size: int, max_count: int = 0) -> None:
        self.grid_size = map_size[0] // cell_size, map_size[1] // cell_size
        self.block_count = self.grid_size[0] * self.grid_size[1] // 4
        super().__init__(map_size, range(self.block_count, max_count + 1))
        self.cell_size, self.block_size, self.packing_block_size = cell_size, 2 * cell_size, DELTA_CODING

    def compute_cell_order(self, device: torch.device) -> Tensor:
        """Return the raster indices of the encoder cells in token order."""
        cells = torch.arange(4 * self.block_count, device=device).view(self.grid_size)
        return rearrange(cells, "(rows i) (columns j) -> (rows columns i j)", i=2, j=2)

    def find_cells(self, means: Tensor) -> Tensor:
        return find_cells(means, self.grid_size, self.cell_size)

    def get_cell_normalizer(self, cell_indices: Tensor) -> ShapeNormalizer:
        origins = self.cell_size * compute_cell_centers(cell_indices, self.grid_size[1])
        offset_unit, min_scale, max_scale = (self.cell_size * length for length in (MAX_OFFSET, MIN_SCALE, MAX_SCALE))
        return ShapeNormalizer(origins, offset_unit, min_scale, max_scale, max_offset=1.0)

    def get_shape_normalizer(self, device: torch.device, means: Tensor | None = None) -> ShapeNormalizer:
        assert means is not None
        return self.get_cell_normalizer(self.find_cells(means))

    def compute_position_codes(self, means: Tensor, valid_mask: Tensor) -> Tensor:
        """Return 0 for a Gaussian that starts a block, and otherwise 1 plus its cell's index in the block."""
        positions = self.compute_cell_order(means.device).argsort()[self.find_cells(means)]
        blocks, local_cells = positions // 4, positions % 4
        is_start = blocks.diff(dim=1, prepend=torch.full_like(blocks[:, :1], -1)) != 0
        is_ordered = ((is_start.cumsum(dim=1) - 1) % self.block_count == blocks) & ~(is_start & (local_cells > 0))
        if not is_ordered[valid_mask].all():
            raise InputError(
                "discrete elastic Gaussians must run block by block as `encode` gives them, with one in the first cell "
                f"of each block, but Gaussian {int((valid_mask & ~is_ordered).nonzero()[0, 1])} does not"
            )
        return torch.where(is_start, 0, 1 + local_cells)

    def check_position_codes(self, position_codes: Tensor) -> None:
        is_start = position_codes == 0
        is_ordered = is_start[:, 0] & (is_start[:, 1:] | (position_codes.diff(dim=1) >= 0)).all(dim=1)
        block_counts = is_start.sum(dim=1)
        if (is_mismatch := is_ordered & (block_counts != self.block_count)).any():
            raise InputError(
                f"these ids describe {int(block_counts[is_mismatch][0])} blocks, but an image of the training size has "
                f"{self.block_count}: pass the image's size=(H, W)"
            )

    def make_shape_table(self, shape_codes: Tensor) -> ShapeTable:
        """The offsets are relative to the corner of the block."""
        cells = shape_codes.new_tensor([0, 0, 1, self.grid_size[1], self.grid_size[1] + 1], dtype=torch.int64)
        normalizer = self.get_cell_normalizer(cells)
        rows = normalizer.denormalize_shapes(shape_codes).repeat(self.position_code_count, 1, 1)
        rows[..., :2] += normalizer.origins[:, None]
        corners = compute_tile_corners(self.map_size, self.block_size, shape_codes.device)[:, 0].float()
        return ShapeTable(rows.flatten(0, 1), corners, block_start_count=len(shape_codes))


def blur_cells(values: Tensor) -> Tensor:
    """Filter `values` [B, h, w] with the separable kernel (1/4, 1, 1/4), which approximates a Gaussian's support."""
    padded = F.pad(values, (1, 1, 1, 1))
    rows = padded[:, 1:-1] + (padded[:, :-2] + padded[:, 2:]) / 4
    return rows[..., 1:-1] + (rows[..., :-2] + rows[..., 2:]) / 4
