"""Layouts whose blocks follow each other in raster order, each with the same number of tokens."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from gaussiantoken.errors import InputError
from gaussiantoken.tokens.geometry import Geometry, compute_cell_centers, compute_tile_corners, find_cells
from gaussiantoken.tokens.layouts.base import ScanOrder, TokenLayout
from gaussiantoken.tokens.shapes import ShapeNormalizer
from gaussiantoken.utils.nearest_codes import find_nearest_codes

type Size = tuple[int, int]
type ScaleRange = tuple[float, float]
TILE_MARGIN = 2.0  # in cells: how far a mean may lie outside its tile
TOLERANCE = 0.01  # in cells: above the float32 and 16-bit rounding of a mean


class RasterLayout(TokenLayout):
    """Equally many Gaussians near the center of each square block, block after block in raster order.

    Args:
        map_size: (h, w) of the feature map, in cells.
        block_size: Cells on the side of a block. `config.map_scale` gives one block per encoder cell.
        tokens_per_block: Gaussians in each block.
        scale_range: The smallest and largest typical scale, in blocks. Shapes and latents map them to -1 and 1.
    """

    block_size: int

    def __init__(
        self, map_size: Size, block_size: int, tokens_per_block: int = 1, scale_range: ScaleRange = (0.15, 0.6)
    ) -> None:
        self.grid_size = map_size[0] // block_size, map_size[1] // block_size
        self.block_count = self.grid_size[0] * self.grid_size[1]
        super().__init__(map_size, self.block_count * tokens_per_block)
        self.block_size = self.packing_block_size = block_size
        self.tokens_per_block, self.scale_range = tokens_per_block, scale_range

    def compute_block_centers(self, device: torch.device) -> Tensor:
        """Return the (x, y) center of each token's block, float32 [K, 2], in units of blocks."""
        token_indices = torch.arange(self.block_count * self.tokens_per_block, device=device)
        return compute_cell_centers(token_indices // self.tokens_per_block, self.grid_size[1])

    def get_scan_order(self, count: int) -> ScanOrder:
        return ScanOrder(count, self.grid_size[1] * self.tokens_per_block)

    def get_shape_normalizer(self, device: torch.device, means: Tensor | None = None) -> ShapeNormalizer:
        origins, (min_scale, max_scale) = self.block_size * self.compute_block_centers(device), self.scale_range
        return ShapeNormalizer(origins, self.block_size / 2, self.block_size * min_scale, self.block_size * max_scale)

    def find_token_order(self, geometry: Geometry, shape_codes: Tensor | None) -> Tensor | None:
        """Sort an image's Gaussians by block, if each block has equally many.

        Gaussians that are exact rows of the shape table also return to their own index within the block.
        """
        means, scales, rotations = (part.detach() for part in geometry)
        if not means.numel() or means.shape[1] % self.block_count:
            return None
        identity, per_block = torch.arange(means.shape[1], device=means.device), means.shape[1] // self.block_count
        blocks, order = self._find_blocks(means).sort(dim=1, stable=True)
        order = torch.where((blocks == identity // per_block).all(dim=1, keepdim=True), order, identity)
        if shape_codes is not None:
            table = self.make_shape_table(shape_codes)
            rows = find_nearest_codes(torch.cat([scales, rotations[..., None]], dim=-1), table.rows[:, 2:])
            origins = means - table.rows[rows, :2]
            blocks = self._find_blocks(origins)
            local_origins = origins - compute_tile_corners(self.map_size, self.block_size, means.device)[blocks, 0]
            local_indices = find_nearest_codes(local_origins, table.origins[:per_block])
            exact_order = (blocks * per_block + local_indices).argsort(dim=1, stable=True)
            errors = (origins.take_along_dim(exact_order[..., None], dim=1) - table.origins).abs().amax(dim=(1, 2))
            order = torch.where(errors[:, None] < TOLERANCE, exact_order, order)
        return None if not torch.compiler.is_compiling() and (order == identity).all() else order

    def _find_blocks(self, points: Tensor) -> Tensor:
        return find_cells(points - self.mean_offset, self.grid_size, self.block_size)


class GridLayout(RasterLayout):
    """One token without geometry in each cell. It has `codes_per_cell` code indices."""

    def __init__(self, map_size: tuple[int, int], codes_per_cell: int = 1) -> None:
        super().__init__(map_size, block_size=1)
        self.codes_per_cell = codes_per_cell

    def check_index_count(self, index_count: int) -> None:
        if index_count != (expected := self.block_count * self.codes_per_cell):
            rows, columns = self.map_size
            raise InputError(
                f"a grid of {rows} x {columns} cells needs {expected} indices per image, not {index_count}"
            )


class TiledLayout(RasterLayout):
    """Square tiles that are encoded and rendered separately. A Gaussian's origin is its anchor in its tile.

    Args:
        map_size: (h, w) of the feature map, in cells.
        tile_size: Cells on the side of a tile.
        anchor_count: Gaussians in each tile.
        scale_range: The smallest and largest scale, in cells.
        compute_anchor_means: Returns the anchors' positions in a tile, [anchor_count, 2].
    """

    mean_offset = 0.5  # the authors' renderer samples cells at integer coordinates, and ours at their centers

    def __init__(
        self, map_size: Size, tile_size: int, anchor_count: int, scale_range: ScaleRange, compute_anchor_means: Callable
    ) -> None:
        super().__init__(map_size, tile_size, anchor_count, scale_range)
        self.compute_anchor_means = compute_anchor_means

    def get_scan_order(self, count: int) -> ScanOrder:
        return ScanOrder(count, self.tokens_per_block)

    def get_shape_normalizer(self, device: torch.device, means: Tensor | None = None) -> ShapeNormalizer:
        origins = compute_tile_corners(self.map_size, self.block_size, device) + self.compute_anchor_means()
        anchor_spacing = self.block_size / math.sqrt(self.tokens_per_block)
        return ShapeNormalizer(origins.flatten(0, 1), anchor_spacing, *self.scale_range)

    def clamp_means(self, means: Tensor) -> Tensor:
        if self.block_count == 1:
            return means
        corners = compute_tile_corners(self.map_size, self.block_size, means.device).float()
        by_tile = means.unflatten(1, (self.block_count, means.shape[1] // self.block_count))
        return by_tile.clamp(corners - TILE_MARGIN, corners + self.block_size + TILE_MARGIN).flatten(1, 2)

    def check_means(self, means: Tensor) -> None:
        if self.block_count == 1:
            return
        means = means.detach().clamp(min=0).minimum(means.new_tensor(self.map_size[::-1]))
        if (is_outside := (self.clamp_means(means) - means).abs().amax(dim=-1) > TOLERANCE).any():
            image, index = is_outside.nonzero()[0].tolist()
            raise InputError(
                f"Gaussian {index} of image {image} lies outside its tile: this model's Gaussians must keep the order "
                "of `encode`, tile after tile, with equally many in each"
            )

    def check_index_count(self, index_count: int) -> None:
        if index_count % self.block_count:
            raise InputError(f"the count of {index_count} Gaussians is not a multiple of the {self.block_count} tiles")
