"""Run a network on parts of a map: in blended windows of its training size, or in tiles that bound its memory."""

from collections.abc import Callable, Sequence
from itertools import pairwise, product

import torch
from torch import Tensor

from gaussiantoken.config.schema import ModelConfig
from gaussiantoken.utils.tracing import get_chunking_batch_size

# Tiles and windows go through a network in groups of about this many image pixels, which bounds the memory.
PIXELS_PER_PASS = 1 << 18
# Convolutions on an image of more pixels than this run in tiles of at most TILE_SIDE pixels a side, plus a halo.
MAX_UNTILED_PIXELS = 2048 * 1536
TILE_SIDE = 1024


def run_trunk(
    network: Callable[[Tensor], Tensor], x: Tensor, config: ModelConfig, in_scale: int, out_scale: int
) -> Tensor:
    """Apply the encoder or decoder. The scales are the sides of an encoder cell in `x` and in the result."""
    stride, size = config.encoder_stride, [side // in_scale for side in x.shape[2:]]

    def apply_to_tile(rows: slice, columns: slice) -> list[Tensor]:
        tile = x[..., scale_slice(rows, in_scale), scale_slice(columns, in_scale)]
        return [network(tile.contiguous(memory_format=torch.channels_last)).movedim(1, -1)]

    if config.norm == "none" and needs_tiles(size, stride):
        return run_in_tiles(apply_to_tile, size, stride, config.trunk_radius)[0].movedim(-1, 1)
    x = x.contiguous(memory_format=torch.channels_last)
    if config.norm == "none":
        return network(x)
    return run_in_windows(network, x, config.image_size // stride, in_scale, out_scale)


def needs_tiles(size: Sequence[int], stride: int) -> bool:
    """Whether a map of `size` (h, w), in cells of `stride` pixels, exceeds `MAX_UNTILED_PIXELS`."""
    return size[0] * size[1] * stride**2 > MAX_UNTILED_PIXELS


def scale_slice(cells: slice, scale: int) -> slice:
    return slice(cells.start * scale, cells.stop * scale)


def run_in_tiles(
    compute: Callable[[slice, slice], Sequence[Tensor]], size: Sequence[int], stride: int, halo: int
) -> list[Tensor]:
    """Evaluate a local function tile by tile. The results have no seams if `halo` covers its receptive field.

    Args:
        compute: Maps slices of rows and columns to tensors [B, rows * scale, columns * scale, ...], each with an
            integer scale of its own. Slices start at even cells.
        size: (h, w) of the map, in cells.
        stride: Pixels on the side of a cell.
        halo: Cells of context on each side of a tile, whose results are discarded.
    """
    outputs: list[Tensor] = []
    spans = (_split_axis(length, max(2, TILE_SIDE // stride), halo + halo % 2) for length in size)
    for (rows, row_context, inner_rows), (columns, column_context, inner_columns) in product(*spans):
        for index, tile in enumerate(compute(row_context, column_context)):
            scale = tile.shape[1] // (row_context.stop - row_context.start)
            if index == len(outputs):
                outputs.append(tile.new_empty(tile.shape[0], size[0] * scale, size[1] * scale, *tile.shape[3:]))
            interior = tile[:, scale_slice(inner_rows, scale), scale_slice(inner_columns, scale)]
            outputs[index][:, scale_slice(rows, scale), scale_slice(columns, scale)] = interior
    return outputs


def _split_axis(length: int, side: int, halo: int) -> list[tuple[slice, slice, slice]]:
    """Return for each tile its cells, its cells with the halo, and the first slice relative to the second."""
    tile_count = -(-length // side)
    step = 2 * -(-length // (2 * tile_count))
    spans = []
    for start, stop in pairwise([*range(0, length, step), length]):
        first = max(0, start - halo)
        spans.append((slice(start, stop), slice(first, min(length, stop + halo)), slice(start - first, stop - first)))
    return spans


def run_in_windows(
    network: Callable[[Tensor], Tensor],
    x: Tensor,  # [B, C, h * in_scale, w * in_scale]
    window: int,
    in_scale: int,
    out_scale: int,
) -> Tensor:  # [B, C', h * out_scale, w * out_scale]
    """Apply `network` to square windows of `window` cells that overlap, and blend the results linearly.

    A normalization layer so computes its statistics over the same area as in training.
    """
    height, width = x.shape[-2] // in_scale, x.shape[-1] // in_scale
    if height <= window and width <= window:
        return network(x)
    rows, columns = min(window, height), min(window, width)
    corners = list(product(_list_window_starts(height, rows), _list_window_starts(width, columns)))
    blend_weights = _make_triangular_window(rows * out_scale, x.device)[:, None] * _make_triangular_window(
        columns * out_scale, x.device
    )

    def get_region(top: int, left: int, scale: int) -> tuple[slice, ...]:
        return (
            *[slice(None)] * 2,
            slice(top * scale, (top + rows) * scale),
            slice(left * scale, (left + columns) * scale),
        )

    weighted_sum = None
    weight_sum = blend_weights.new_zeros(1, 1, height * out_scale, width * out_scale)
    window_pixels = get_chunking_batch_size(x.shape[0]) * rows * columns * max(in_scale, out_scale) ** 2
    windows_per_pass = max(1, PIXELS_PER_PASS // window_pixels)
    for first in range(0, len(corners), windows_per_pass):
        group = corners[first : first + windows_per_pass]
        results = network(torch.cat([x[get_region(*corner, in_scale)] for corner in group]))
        if weighted_sum is None:
            weighted_sum = weight_sum.new_zeros(x.shape[0], results.shape[1], *weight_sum.shape[2:])
        for corner, result in zip(group, results.unflatten(0, (len(group), x.shape[0])), strict=True):
            weighted_sum[get_region(*corner, out_scale)] += result * blend_weights
            weight_sum[get_region(*corner, out_scale)] += blend_weights
    assert weighted_sum is not None
    return weighted_sum / weight_sum


def _list_window_starts(length: int, window: int) -> list[int]:
    return [*range(0, length - window, max(1, window * 3 // 4)), length - window]


def _make_triangular_window(length: int, device: torch.device) -> Tensor:
    """Return a triangular window, which is positive at both ends."""
    centers = torch.arange(length, device=device, dtype=torch.float32) + 0.5
    return torch.minimum(centers, length - centers)
