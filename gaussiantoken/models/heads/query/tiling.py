"""Encoding and splatting in square tiles, for a head that is built for one map size."""

from collections.abc import Callable

import torch
from einops import rearrange
from torch import Tensor

from gaussiantoken.config.schema import ModelConfig
from gaussiantoken.models.heads.base import HeadOutput
from gaussiantoken.models.tiled_inference import PIXELS_PER_PASS
from gaussiantoken.ops.splat import splat
from gaussiantoken.tokens.geometry import Geometry, compute_tile_corners
from gaussiantoken.utils.tracing import is_dynamic


def encode_tiles(encode: Callable[[Tensor], HeadOutput], images: Tensor, config: ModelConfig) -> HeadOutput:
    """Encode each tile of the padded `images`, and concatenate the tiles' Gaussians in raster order."""
    side, map_size = config.image_size, (images.shape[2] // config.map_stride, images.shape[3] // config.map_stride)
    tiles = rearrange(images, "b c (rows i) (columns j) -> (b rows columns) c i j", i=side, j=side)
    outputs = map(encode, [tiles] if is_dynamic(tiles.shape[0]) else tiles.split(max(1, PIXELS_PER_PASS // side**2)))
    corners = compute_tile_corners(map_size, config.map_size, images.device)
    by_field = zip(*((output.features, *(output.geometry or ())) for output in outputs), strict=True)
    features, means, scales, rotations = (torch.cat(parts).unflatten(0, (-1, len(corners))) for parts in by_field)
    return HeadOutput(
        features.flatten(1, 2), Geometry(*(t.flatten(1, 2) for t in (means + corners, scales, rotations)))
    )


def splat_tiles(features: Tensor, geometry: Geometry, map_size: tuple[int, int], tile_size: int) -> Tensor:
    """Return one map [B, D, *map_size], on which each Gaussian is clipped to its tile.

    Training clips every Gaussian to the map, so the head never learns to keep it out of a neighboring tile.
    """
    corners = compute_tile_corners(map_size, tile_size, features.device)
    features, means, scales, rotations = (part.unflatten(1, (len(corners), -1)) for part in (features, *geometry))
    means, scales, rotations, features = (part.flatten(0, 1) for part in (means - corners, scales, rotations, features))
    maps = splat(means, scales, rotations, features, (tile_size, tile_size))
    rows, columns = (side // tile_size for side in map_size)
    return rearrange(maps, "(b rows columns) d i j -> b d (rows i) (columns j)", rows=rows, columns=columns)
