"""Splatting on the CPU with numba.

The feature map is divided into 4 x 4 tiles, each one SIMD vector per channel, and each Gaussian visits only the tiles
near its cutoff ellipse. The forward pass partitions cells among the threads and the backward pass Gaussians, so results
are bit-identical for any thread count.
"""

import math
from typing import Any

import numba
import numpy as np
import torch
from numpy import float32 as f32
from numpy import ndarray
from numpy import uint64 as u64
from torch import Tensor

from gaussiantoken.ops.cpu_runtime import compile_kernel, run_kernel
from gaussiantoken.ops.simd import LANE_COUNT, compute_exp2, load_vector, make_zero_vector, store_vector, sum_lanes
from gaussiantoken.ops.splat.constants import CUTOFF_SIGMAS, MAX_SCALE, MIN_SCALE

TILE_SIZE = math.isqrt(LANE_COUNT)
CELL_YS, CELL_XS = np.indices((TILE_SIZE, TILE_SIZE), f32) + f32(0.5)  # the cell centers in a tile
# A mean is clamped to this, which is outside every cutoff, so that the square of an offset in sigmas stays finite.
MAX_COORDINATE = 10 * MAX_SCALE
# A forward chunk needs a scratch copy of its part of the feature map, so a large map uses several chunks per thread.
MAX_SCRATCH_BYTES = 1 << 28


@compile_kernel(inline="always")
def _clamp(value: Any, low: Any, high: Any) -> Any:
    """Clamp `value`. Unlike min and max, this propagates NaN."""
    return low if value < low else (high if value > high else value)


@compile_kernel(inline="always")
def _compute_tile_span(low: float, high: float, tile_count: int) -> tuple[int, int]:
    """Return the range of tiles on one axis with cell centers from `low` to `high`. NaN gives all tiles."""
    first, stop = (low + 0.5) / TILE_SIZE, (high - 0.5) / TILE_SIZE + 1.0
    return int(min(first, tile_count) if first > 0 else 0.0), int(max(stop, 0.0) if stop < tile_count else tile_count)


@compile_kernel(inline="always")
def _load_gaussian(means: ndarray, scales: ndarray, rotations: ndarray, features: ndarray, k: int) -> Any:
    """Return the arguments of `_compute_weights` and of `_compute_column_span` for Gaussian k, and its two scales."""
    cos, sin = np.cos(rotations[k]), np.sin(rotations[k])
    x = _clamp(means[k, 0], f32(-MAX_COORDINATE), f32(MAX_COORDINATE))
    y = _clamp(means[k, 1], f32(-MAX_COORDINATE), f32(MAX_COORDINATE))
    s1 = _clamp(abs(scales[k, 0]), f32(MIN_SCALE), f32(MAX_SCALE))
    s2 = _clamp(abs(scales[k, 1]), f32(MIN_SCALE), f32(MAX_SCALE))
    variance1, variance2 = np.float64(s1) * s1, np.float64(s2) * s2
    variance_y = variance1 * sin * sin + variance2 * cos * cos
    total = np.float64(x)  # in float64, only non-finite inputs make it non-finite
    for channel in range(features.shape[1]):
        total += features[k, channel]
    # A non-finite Gaussian covers every cell, as in the reference. Reassociation can make `isfinite` always true.
    if not abs(total + y) < math.inf:
        variance_y = math.nan
    inverse = 1 / variance_y
    radius_y, slope = CUTOFF_SIGMAS * math.sqrt(variance_y), (variance2 - variance1) * cos * sin * inverse
    ellipse = np.float64(x), np.float64(y), radius_y, slope, math.sqrt(variance1 * variance2) * inverse
    return (x, y, cos, sin, f32(1) / s1, f32(1) / s2), ellipse, s1, s2


@compile_kernel(inline="always")
def _compute_row_span(ellipse: Any, rows: int) -> tuple[int, int]:
    _, y, radius_y, _, _ = ellipse
    return _compute_tile_span(y - radius_y, y + radius_y, rows)


@compile_kernel(inline="always")
def _compute_column_span(ellipse: Any, row: int, columns: int) -> tuple[int, int]:
    """Bound the cutoff ellipse in a row of tiles. Its chord at dy is centered on x + slope * dy."""
    x, y, radius_y, slope, aspect_ratio = ellipse
    dy, half_height = (row + 0.5) * TILE_SIZE - y, (TILE_SIZE - 1) / 2
    nearest = max(abs(dy) - half_height, 0.0)
    radius_x = aspect_ratio * math.sqrt(abs(radius_y * radius_y - nearest * nearest)) + abs(slope) * half_height
    return _compute_tile_span(x + slope * dy - radius_x, x + slope * dy + radius_x, columns)


@compile_kernel(inline="always")
def _compute_weights(gaussian: Any, row: int, column: int) -> Any:
    """Return a tile's weights, and its cells' offsets along the Gaussian's two axes in standard deviations."""
    x, y, cos, sin, inverse1, inverse2 = gaussian
    dx = load_vector(CELL_XS, 0) + f32(column * TILE_SIZE) - x
    dy = load_vector(CELL_YS, 0) + f32(row * TILE_SIZE) - y
    u, v = dx * (cos * inverse1) - dy * (sin * inverse1), dx * (sin * inverse2) + dy * (cos * inverse2)
    return compute_exp2((u * u + v * v) * f32(-0.5 / math.log(2))), u, v


@compile_kernel()
def _copy_tiles(tiles: ndarray, feature_map: ndarray, top: int, bottom: int, is_to_tiles: bool) -> None:
    """Copy between `tiles` [rows, columns, D, 16] and the tile rows `top` to `bottom` of `feature_map` [D, h, w]."""
    channels, height, width = feature_map.shape
    for i in range(top * TILE_SIZE, min(bottom * TILE_SIZE, height)):
        row, first_cell = u64(i // TILE_SIZE - top), u64(i % TILE_SIZE * TILE_SIZE)
        for channel in range(u64(channels)):
            for j in range(u64(width)):
                index = row, j // u64(TILE_SIZE), channel, first_cell + j % u64(TILE_SIZE)
                if is_to_tiles:
                    tiles[index] = feature_map[channel, u64(i), j]
                else:
                    feature_map[channel, u64(i), j] = tiles[index]


@compile_kernel()
def _run_forward_chunk(
    chunk: int,
    chunk_count: int,
    means: ndarray,  # [BK, 2]
    scales: ndarray,  # [BK, 2]
    rotations: ndarray,  # [BK]
    features: ndarray,  # [BK, D]
    feature_map: ndarray,  # [B, D, h, w], written
) -> None:
    """Fill one chunk of the batch's tile rows."""
    batch_size, channels, height, width = feature_map.shape
    rows, columns, count = -(-height // TILE_SIZE), -(-width // TILE_SIZE), len(means) // batch_size
    start, stop = batch_size * rows * chunk // chunk_count, batch_size * rows * (chunk + 1) // chunk_count
    tiles = np.empty((min(rows, stop - start), columns, channels, LANE_COUNT), f32)
    for image in range(start // rows, -(-stop // rows)):
        top, bottom = max(start - image * rows, 0), min(stop - image * rows, rows)
        tiles.fill(0)
        for k in range(u64(image * count), u64((image + 1) * count)):
            gaussian, ellipse, _, _ = _load_gaussian(means, scales, rotations, features, k)
            first_row, stop_row = _compute_row_span(ellipse, rows)
            for row in range(max(first_row, top), min(stop_row, bottom)):
                first_column, stop_column = _compute_column_span(ellipse, row, columns)
                for column in range(first_column, stop_column):
                    weights, _, _ = _compute_weights(gaussian, row, column)
                    first = ((row - top) * columns + column) * channels
                    for channel in range(channels):
                        total = load_vector(tiles, first + channel) + weights * features[k, u64(channel)]
                        store_vector(tiles, first + channel, total)
        _copy_tiles(tiles, feature_map[image], top, bottom, False)


@compile_kernel()
def _run_backward_chunk(
    chunk: int,
    chunk_count: int,
    grad_tiles: ndarray,  # [B, rows, columns, D, 16], zero past the map's edge
    means: ndarray,
    scales: ndarray,
    rotations: ndarray,
    features: ndarray,
    grad_means: ndarray,  # this and the next three are written
    grad_scales: ndarray,
    grad_rotations: ndarray,
    grad_features: ndarray,
) -> None:
    """Fill the gradients of one chunk of the batch's Gaussians."""
    batch_size, rows, columns, channels, _ = grad_tiles.shape
    feature_sums, zero = np.zeros((channels, LANE_COUNT), f32), make_zero_vector()
    for k in range(u64(len(means) * chunk // chunk_count), u64(len(means) * (chunk + 1) // chunk_count)):
        image = np.int64(k) // (len(means) // batch_size)
        gaussian, ellipse, s1, s2 = _load_gaussian(means, scales, rotations, features, k)
        # With p = weight * dL/dweight, the geometry's gradients follow from the sums of p u, p v, p uu, p vv and p uv.
        pu = pv = puu = pvv = puv = zero
        first_row, stop_row = _compute_row_span(ellipse, rows)
        for row in range(first_row, stop_row):
            first_column, stop_column = _compute_column_span(ellipse, row, columns)
            for column in range(first_column, stop_column):
                weights, u, v = _compute_weights(gaussian, row, column)
                first, grad_weights = ((image * rows + row) * columns + column) * channels, zero
                for channel in range(channels):
                    grad = load_vector(grad_tiles, first + channel)
                    store_vector(feature_sums, channel, load_vector(feature_sums, channel) + grad * weights)
                    grad_weights = grad_weights + grad * features[k, u64(channel)]
                p = weights * grad_weights
                pu, pv, puu, pvv, puv = pu + p * u, pv + p * v, puu + p * u * u, pvv + p * v * v, puv + p * u * v
        for channel in range(channels):
            grad_features[k, u64(channel)] = sum_lanes(load_vector(feature_sums, channel))
            store_vector(feature_sums, channel, zero)
        _, _, cos, sin, inverse1, inverse2 = gaussian
        grad_u, grad_v = sum_lanes(pu) * inverse1, sum_lanes(pv) * inverse2
        grad_means[k, 0], grad_means[k, 1] = grad_u * cos + grad_v * sin, grad_v * cos - grad_u * sin
        grad_scales[k, 0] = sum_lanes(puu) / (scales[k, 0] if s1 == abs(scales[k, 0]) else f32(math.inf))
        grad_scales[k, 1] = sum_lanes(pvv) / (scales[k, 1] if s2 == abs(scales[k, 1]) else f32(math.inf))
        grad_rotations[k] = sum_lanes(puv) * (s2 * inverse1 - s1 * inverse2)


@compile_kernel()
def _convert_to_tiles(feature_maps: ndarray) -> ndarray:
    batch_size, channels, height, width = feature_maps.shape
    rows, columns = -(-height // TILE_SIZE), -(-width // TILE_SIZE)
    tiles = np.zeros((batch_size, rows, columns, channels, LANE_COUNT), f32)
    for image in range(batch_size):
        _copy_tiles(tiles[image], feature_maps[image], 0, rows, True)
    return tiles


@compile_kernel(parallel=True)
def _run_forward_parallel(chunk_count: int, *arrays: ndarray) -> None:
    for chunk in numba.prange(chunk_count):
        _run_forward_chunk(np.int64(chunk), chunk_count, *arrays)


@compile_kernel(parallel=True)
def _run_backward_parallel(chunk_count: int, *arrays: ndarray) -> None:
    for chunk in numba.prange(chunk_count):
        _run_backward_chunk(np.int64(chunk), chunk_count, *arrays)


def forward(means: Tensor, scales: Tensor, rotations: Tensor, features: Tensor, feature_map: Tensor) -> None:
    """Write `feature_map` [B, D, h, w]. All tensors are contiguous float32."""
    if len(feature_map):
        gaussians = [tensor.flatten(0, 1) for tensor in (means, scales, rotations, features)]
        chunks_per_thread = 1 + feature_map[0].nbytes // MAX_SCRATCH_BYTES
        run_kernel(_run_forward_chunk, _run_forward_parallel, [*gaussians, feature_map], chunks_per_thread)


def backward(grad_map: Tensor, *inputs_and_gradients: Tensor) -> None:
    """Write the last four tensors, the gradients of the first four: means, scales, rotations and features."""
    tiles = torch.from_numpy(_convert_to_tiles(grad_map.detach().numpy()))
    gaussians = [tensor.flatten(0, 1) for tensor in inputs_and_gradients]
    run_kernel(_run_backward_chunk, _run_backward_parallel, [tiles, *gaussians])
