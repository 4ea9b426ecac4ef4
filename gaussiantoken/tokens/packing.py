"""Geometry at 16 bits per value: int16 means, and float16 scales and rotations."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gaussiantoken.errors import InputError
from gaussiantoken.tokens.geometry import Geometry, compute_tile_corners

# A packed mean can lie at least this many cells outside its block.
MARGIN = 8
# The `block_size` that selects delta coding: each mean is relative to the previous one, in units of DELTA_STEP cells.
DELTA_CODING, DELTA_STEP = 0, 2.0**-10


class GeometryPacker(NamedTuple):
    """Converts geometry on one feature map to 16 bits and back.

    A decoder is sensitive to a thousandth of a cell, which 16 bits cannot resolve over a large map. So the map is
    divided into square blocks with equally many Gaussians, in raster order, and a mean is relative to the center of
    its block. Where the counts differ but consecutive means are close, they are delta coded modulo the map's width.
    """

    map_size: tuple[int, int]
    block_size: int  # cells on a side, or DELTA_CODING; the map's longer side gives one block

    @property
    def block_count(self) -> int:
        if self.block_size == DELTA_CODING:
            return 1
        return math.prod(-(-side // self.block_size) for side in self.map_size)

    @property
    def is_precise(self) -> bool:
        """Whether a mean is stored to a thousandth of a cell or better."""
        return self._step_size <= DELTA_STEP

    def is_representable(self, means: Tensor) -> bool:
        """Whether the offsets of `means` [B, K, 2] fit int16."""
        if means.shape[-2] % self.block_count:
            return False
        offsets = self._encode_means(means)
        fits = (offsets.abs() < 1 << 15).all()
        if self.block_size == DELTA_CODING:  # a mean outside the map would wrap around
            fits &= ((self._decode_means(offsets) - means).abs() <= DELTA_STEP).all()
        return bool(fits)

    def pack_geometry(self, geometry: Geometry) -> Geometry:
        scales, rotations = geometry.scales.half(), geometry.rotations.half()
        if not self.is_representable(geometry.means):
            region = "the map" if self.block_size >= max(self.map_size) else "their block in the order of `encode`"
            raise InputError(f"compact tokens need finite means within {MARGIN} cells of {region}")
        if not (scales.isfinite().all() and rotations.isfinite().all()):
            raise InputError("compact tokens need scales and rotations that are finite as float16")
        return Geometry(self._encode_means(geometry.means).to(torch.int16), scales, rotations)

    def unpack_geometry(self, packed: Geometry) -> Geometry:
        return Geometry(self._decode_means(packed.means), packed.scales.float(), packed.rotations.float())

    def to_words(self, geometry: Geometry) -> Tensor:
        """Return the bit patterns of the packed geometry, int16 [B, K, 5]."""
        means, scales, rotations = self.pack_geometry(geometry)
        return torch.cat([means, scales.view(torch.int16), rotations.view(torch.int16)[..., None]], dim=-1)

    def from_words(self, words: Tensor) -> Geometry:
        floats = words.view(torch.float16)
        return self.unpack_geometry(Geometry(words[..., :2], floats[..., 2:4], floats[..., 4]))

    @property
    def _step_size(self) -> float:
        return 2.0 ** (math.ceil(math.log2(self.block_size + 2 * MARGIN + 2)) - 16)

    def _encode_means(self, means: Tensor) -> Tensor:
        if self.block_size != DELTA_CODING:
            return ((means - self._compute_block_centers(means)) / self._step_size).round()
        points, period = (means / DELTA_STEP).round().long(), round(self.map_size[1] / DELTA_STEP)
        dx, dy = points.diff(dim=-2, prepend=torch.zeros_like(points[..., :1, :])).unbind(-1)
        return torch.stack([(dx + period // 2) % period - period // 2, dy], dim=-1)

    def _decode_means(self, offsets: Tensor) -> Tensor:
        if self.block_size != DELTA_CODING:
            return offsets.float() * self._step_size + self._compute_block_centers(offsets)
        x, y = offsets.long().cumsum(dim=-2).unbind(-1)
        return torch.stack([x % round(self.map_size[1] / DELTA_STEP), y], dim=-1).float() * DELTA_STEP

    def _compute_block_centers(self, means: Tensor) -> Tensor:
        if not means.shape[-2]:  # an empty file does not bound the block count
            return means.new_zeros(0, 2)
        corners = compute_tile_corners(self.map_size, self.block_size, means.device)
        return corners.expand(-1, means.shape[-2] // len(corners), -1).flatten(0, 1) + self.block_size // 2


def select_packer(means: Tensor, map_size: tuple[int, int], block_size: int) -> GeometryPacker | None:
    """Return the packer of `block_size` if it can represent `means`, else the one-block packer if that is precise."""
    preferred, fallback = GeometryPacker(map_size, block_size), GeometryPacker(map_size, max(map_size))
    if preferred.is_representable(means):
        return preferred
    return fallback if fallback.is_precise or fallback == preferred else None
