"""Shapes: a Gaussian's geometry relative to its origin, normalized to five values of about -1 to 1."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gaussiantoken.tokens.geometry import Geometry, compute_cell_centers

# Generated shapes may lie far outside [-1, 1]. Clamping their normalized log scales keeps the scales finite.
MAX_LOG_SCALE = 4.0


class ShapeTable(NamedTuple):
    """The geometry that discrete shape indices stand for on one feature map."""

    rows: Tensor  # [S, 5]: the offset and scales in cells, and the rotation
    origins: Tensor  # [K, 2]
    # If not 0, consecutive Gaussians have one origin, and an index below this count advances to the next, cyclically.
    block_start_count: int = 0
    # If set, the map's (h, w). A table index is then `cell * S + row`, the origin is that cell's center, and `origins`
    # is empty.
    map_size: tuple[int, int] | None = None

    @property
    def index_count(self) -> int:
        return len(self.rows) * math.prod(self.map_size or ())

    @property
    def position_stride(self) -> int:
        """The factor of the position code in a table index, or 0 if there are no position codes."""
        return self.block_start_count if self.map_size is None else len(self.rows)

    def lookup_geometry(self, table_indices: Tensor) -> Geometry:
        if self.map_size is not None:
            centers = compute_cell_centers(table_indices // len(self.rows), self.map_size[1])
            return _make_geometry(self.rows[table_indices % len(self.rows)], centers)
        if not self.block_start_count:
            return _make_geometry(self.rows[table_indices], self.origins)
        block_indices = (table_indices < self.block_start_count).cumsum(dim=-1) - 1
        return _make_geometry(self.rows[table_indices], self.origins[block_indices % len(self.origins)])

    def make_token_fields(self, table_indices: Tensor) -> dict[str, Any]:
        """Return the fields of `Tokens` for `table_indices` [B, K]."""
        fields = self.lookup_geometry(table_indices)._asdict() | {"shape_table": self, "shape_indices": table_indices}
        if stride := self.position_stride:
            fields |= {"shape_indices": table_indices % stride, "position_codes": table_indices // stride}
        return fields

    def to(self, device: torch.device | str) -> "ShapeTable":
        return self._replace(rows=self.rows.to(device), origins=self.origins.to(device))


class ShapeNormalizer(NamedTuple):
    """Converts geometry on one feature map to shapes and back."""

    origins: Tensor  # broadcastable to [B, K, 2]: the points to which means are relative
    offset_unit: float  # the offset in cells that maps to 1
    min_scale: float  # these map to -1 and 1, on a log scale
    max_scale: float
    max_offset: float = math.inf  # in units of `offset_unit`

    def to_shapes(self, geometry: Geometry) -> Tensor:
        """Return [B, K, 5]: the offset, the two scales and the rotation."""
        offsets = (geometry.means - self.origins) / self.offset_unit
        scales = (geometry.scales.abs().clamp(min=1e-6) / self.min_scale).log() / self._half_log_range - 1
        return torch.cat([offsets, scales, geometry.rotations[..., None] * (2 / math.pi) - 1], dim=-1)

    def to_geometry(self, shapes: Tensor) -> Geometry:
        return _make_geometry(self.denormalize_shapes(shapes), self.origins)

    def denormalize_shapes(self, shapes: Tensor) -> Tensor:
        """Return `shapes` [..., 5] in the units of `ShapeTable.rows`."""
        offsets, scales, rotations = shapes.split([2, 2, 1], dim=-1)
        scales = self.min_scale * torch.exp((scales.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE) + 1) * self._half_log_range)
        offsets = offsets.clamp(-self.max_offset, self.max_offset)
        return torch.cat([offsets * self.offset_unit, scales, (rotations + 1) * (math.pi / 2)], dim=-1)

    @property
    def _half_log_range(self) -> float:
        return math.log(self.max_scale / self.min_scale) / 2


def compute_amplitudes(scales: Tensor) -> Tensor:
    """Return the factor [...] that gives a Gaussian with `scales` [..., 2] a norm of about 1 on the map."""
    return (math.pi * scales.prod(dim=-1).abs()).clamp(min=1).rsqrt()


def list_equivalent_forms(geometry: Geometry) -> list[Geometry]:
    """Return the same Gaussians as given, with the rotation modulo pi, and with their axes swapped."""
    means, scales, rotations = geometry
    swapped = Geometry(means, scales.flip(-1), (rotations + math.pi / 2) % math.pi)
    return [geometry, Geometry(means, scales, rotations % math.pi), swapped]


def _make_geometry(rows: Tensor, origins: Tensor) -> Geometry:
    return Geometry(origins + rows[..., :2], rows[..., 2:4].contiguous(), rows[..., 4].contiguous())
