"""The position, scale and rotation of Gaussians, and the coordinates of cells."""

from typing import NamedTuple

import torch
from torch import Tensor

GEOMETRY_DIM = 5


class Geometry(NamedTuple):
    """The continuous parameters of K Gaussians in each of B images.

    Attributes:
        means: [B, K, 2], (x, y) in cells of the feature map. The center of the first cell is (0.5, 0.5).
        scales: [B, K, 2], standard deviations in cells.
        rotations: [B, K], radians, counter-clockwise on screen.
    """

    means: Tensor
    scales: Tensor
    rotations: Tensor


def compute_cell_centers(cell_indices: Tensor, column_count: int) -> Tensor:
    """Return the (x, y) centers, float32 [..., 2], of the cells with the raster indices `cell_indices` [...]."""
    return torch.stack([cell_indices % column_count, cell_indices // column_count], dim=-1).float() + 0.5


def find_cells(points: Tensor, grid_size: tuple[int, int], cell_size: int) -> Tensor:
    """Return the raster index of the cell nearest to each of `points` [..., 2], in a grid of (rows, columns) cells."""
    x, y = (points.detach() / cell_size).floor().unbind(-1)
    return y.clamp(0, grid_size[0] - 1).long() * grid_size[1] + x.clamp(0, grid_size[1] - 1).long()


def compute_tile_corners(map_size: tuple[int, int], tile_size: int, device: torch.device) -> Tensor:
    """Return each tile's top left corner as (x, y), int64 [T, 1, 2], in raster order."""
    ys, xs = (torch.arange(0, side, tile_size, device=device) for side in map_size)
    return torch.cartesian_prod(ys, xs).flip(-1)[:, None]
