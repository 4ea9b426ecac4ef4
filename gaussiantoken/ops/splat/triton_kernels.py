"""Splatting on CUDA with Triton: one forward and one backward launch for the whole batch.

The sum is a [cells, K] weight matrix times a [K, D] feature matrix. Both kernels compute the weights blockwise in
registers. A forward program owns a tile of cells and a backward program owns a block of Gaussians, so no two programs
write the same address: there are no atomics, and results are deterministic.

Many Gaussians are first sorted into bins. A tile then tests only the bins near it, and a block of Gaussians covers few
tiles, so the work grows linearly with the area.
"""

# Triton writes constexpr parameters in uppercase.
# ruff: noqa: N803
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gaussiantoken.ops.backends import select_triton_device
from gaussiantoken.ops.splat import constants
from gaussiantoken.ops.splat.binning import Bins, sort_into_bins

MIN_SCALE = tl.constexpr(constants.MIN_SCALE)
MAX_SCALE = tl.constexpr(constants.MAX_SCALE)
CUTOFF_SIGMAS = tl.constexpr(constants.CUTOFF_SIGMAS)
MAX_OFFSET_SIGMAS = tl.constexpr(constants.MAX_OFFSET_SIGMAS)
INFINITY = tl.constexpr(float("inf"))

# 16 is the minimum dimension of `tl.dot`.
BLOCK_SIZES = {"TILE": 8, "BLOCK_K": 16, "BLOCK_D": 16}
# Up to this many Gaussians in an image, every tile tests them all, which saves the launches of the sort.
MAX_UNSORTED_COUNT = 4096
# These options avoid register spills on sm_80 or sm_90.
LAUNCH_OPTIONS = {
    "forward_kernel": {"num_warps": 4, "maxnreg": 168, "enable_fp_fusion": True},
    "backward_kernel": {"num_warps": 8, "enable_fp_fusion": True},
}


@triton.jit
def _clamp(value: tl.tensor, low: float, high: float) -> tl.tensor:
    # `tl.clamp` does not propagate NaN by default, and the interpreter treats it differently from the GPU.
    return tl.where(value < low, low, tl.where(value > high, high, value))


@triton.jit
def _load_block(
    means: tl.tensor,
    scales: tl.tensor,
    rotations: tl.tensor,
    features: tl.tensor,
    k: tl.tensor,
    mask: tl.tensor,
    d: tl.tensor,
    channels: tl.tensor,
) -> Any:
    """Load Gaussians `k` [BLOCK_K] with the feature values of channels `d` [BLOCK_D], and their bounding boxes."""
    x = tl.load(means + 2 * k, mask, 0.0)
    y = tl.load(means + 2 * k + 1, mask, 0.0)
    s1 = _clamp(tl.abs(tl.load(scales + 2 * k, mask, 1.0)), MIN_SCALE, MAX_SCALE)
    s2 = _clamp(tl.abs(tl.load(scales + 2 * k + 1, mask, 1.0)), MIN_SCALE, MAX_SCALE)
    rotation = tl.load(rotations + k, mask, 0.0)
    cos, sin = tl.cos(rotation), tl.sin(rotation)
    values = tl.load(features + k[:, None] * channels + d[None, :], mask[:, None] & (d < channels)[None, :], 0.0)
    radius_x = CUTOFF_SIGMAS * tl.sqrt(s1 * s1 * cos * cos + s2 * s2 * sin * sin)
    radius_y = CUTOFF_SIGMAS * tl.sqrt(s1 * s1 * sin * sin + s2 * s2 * cos * cos)
    # A Gaussian with NaN or infinity covers every cell, as it does in the reference.
    is_finite = tl.abs(x) + tl.abs(y) + radius_x + tl.sum(tl.abs(values), axis=1) < INFINITY
    left, right = tl.where(is_finite, x - radius_x, -INFINITY), tl.where(is_finite, x + radius_x, INFINITY)
    top, bottom = tl.where(is_finite, y - radius_y, -INFINITY), tl.where(is_finite, y + radius_y, INFINITY)
    return x, y, s1, s2, cos, sin, values, left, right, top, bottom


@triton.jit
def _compute_weights(
    row: tl.tensor,
    column: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    s1: tl.tensor,
    s2: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
) -> Any:
    """Return weights, and offsets along the two axes in standard deviations, each [BLOCK_K, cells]."""
    dx = (column.to(tl.float32) + 0.5)[None, :] - x[:, None]
    dy = (row.to(tl.float32) + 0.5)[None, :] - y[:, None]
    u = _clamp((dx * cos[:, None] - dy * sin[:, None]) * (1.0 / s1)[:, None], -MAX_OFFSET_SIGMAS, MAX_OFFSET_SIGMAS)
    v = _clamp((dx * sin[:, None] + dy * cos[:, None]) * (1.0 / s2)[:, None], -MAX_OFFSET_SIGMAS, MAX_OFFSET_SIGMAS)
    return tl.exp(-0.5 * (u * u + v * v)), u, v


@triton.jit
def _compute_tile_span(low: tl.tensor, high: tl.tensor, mask: tl.tensor, tile_count: int, TILE: tl.constexpr) -> Any:
    """Return the range of tiles on one axis that the unmasked Gaussians of a block overlap."""
    first = tl.min(tl.where(mask, low, INFINITY), axis=0) / TILE
    last = tl.max(tl.where(mask, high, -INFINITY), axis=0) / TILE + 1.0
    return _clamp(first, 0.0, tile_count * 1.0).to(tl.int32), _clamp(last, 0.0, tile_count * 1.0).to(tl.int32)


@triton.jit
def _accumulate_gaussians(
    total: tl.tensor,
    pointers: tl.tuple,
    first: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    tile_top: tl.tensor,
    tile_left: tl.tensor,
    d: tl.tensor,
    channels: tl.tensor,
    TILE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Add the Gaussians from `first + start` to `first + stop` to one tile's `total` [BLOCK_D, cells]."""
    means, scales, rotations, features = pointers
    cell = tl.arange(0, TILE * TILE)
    row, column = tile_top + cell // TILE, tile_left + cell % TILE
    for block_start in range(start, stop, BLOCK_K):
        k = block_start + tl.arange(0, BLOCK_K)
        mask = k < stop
        x, y, s1, s2, cos, sin, values, left, right, top, bottom = _load_block(
            means, scales, rotations, features, first + k, mask, d, channels
        )
        overlaps = mask & (right >= tile_left) & (left <= tile_left + TILE)
        overlaps = overlaps & (bottom >= tile_top) & (top <= tile_top + TILE)
        if tl.max(overlaps.to(tl.int32), axis=0) > 0:
            weights, _u, _v = _compute_weights(row, column, x, y, s1, s2, cos, sin)
            total = tl.dot(tl.trans(values), weights, total, input_precision="ieee")
    return total


@triton.jit
def forward_kernel(
    means: tl.tensor,
    scales: tl.tensor,
    rotations: tl.tensor,
    features: tl.tensor,
    feature_map: tl.tensor,
    bin_starts: tl.tensor,
    bin_stride: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    LEVEL_COUNT: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """With a `LEVEL_COUNT` of 0 the Gaussians are unsorted, and `bin_starts` is unused."""
    rows, columns = tl.cdiv(height, TILE), tl.cdiv(width, TILE)
    tile_count = rows * columns
    image, tile = (tl.program_id(0) // tile_count).to(tl.int64), tl.program_id(0) % tile_count
    tile_top, tile_left = tile // columns * TILE, tile % columns * TILE
    cell = tl.arange(0, TILE * TILE)
    row, column = tile_top + cell // TILE, tile_left + cell % TILE
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)

    total, pointers = tl.zeros((BLOCK_D, TILE * TILE), tl.float32), (means, scales, rotations, features)
    if LEVEL_COUNT == 0:
        total = _accumulate_gaussians(
            total, pointers, image * count, 0, count, tile_top, tile_left, d, channels, TILE, BLOCK_K
        )
    else:
        level_starts = bin_starts + image * bin_stride
        for level in range(LEVEL_COUNT):
            bin_row, bin_column = (tile // columns) >> level, (tile % columns) >> level
            bin_columns = ((columns - 1) >> level) + 1
            for other_row in range(tl.maximum(bin_row - 1, 0), bin_row + 1):
                start = tl.load(level_starts + other_row * bin_columns + tl.maximum(bin_column - 1, 0))
                stop = tl.load(level_starts + other_row * bin_columns + bin_column + 1)
                total = _accumulate_gaussians(
                    total, pointers, image * count, start, stop, tile_top, tile_left, d, channels, TILE, BLOCK_K
                )
            level_starts += (((rows - 1) >> level) + 1) * bin_columns

    address = ((image * channels + d[:, None]) * height + row[None, :]) * width + column[None, :]
    tl.store(feature_map + address, total, (d < channels)[:, None] & ((row < height) & (column < width))[None, :])


@triton.jit
def backward_kernel(
    grad_map: tl.tensor,
    means: tl.tensor,
    scales: tl.tensor,
    rotations: tl.tensor,
    features: tl.tensor,
    grad_means: tl.tensor,
    grad_scales: tl.tensor,
    grad_rotations: tl.tensor,
    grad_features: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    block_count = tl.cdiv(count, BLOCK_K)
    image = (tl.program_id(0) // block_count).to(tl.int64)
    local_k = tl.program_id(0) % block_count * BLOCK_K + tl.arange(0, BLOCK_K)
    k, mask = image * count + local_k, local_k < count
    cell = tl.arange(0, TILE * TILE)

    # With p = weight * dL/dweight, the geometry's gradients follow from the sums of p u, p v, p uu, p vv and p uv.
    pu = tl.zeros((BLOCK_K,), tl.float32)
    pv, puu, pvv, puv = pu, pu, pu, pu
    for first_channel in range(0, channels, BLOCK_D):
        d = first_channel + tl.arange(0, BLOCK_D)
        x, y, s1, s2, cos, sin, values, left, right, top, bottom = _load_block(
            means, scales, rotations, features, k, mask, d, channels
        )
        first_row, last_row = _compute_tile_span(top, bottom, mask, tl.cdiv(height, TILE), TILE)
        first_column, last_column = _compute_tile_span(left, right, mask, tl.cdiv(width, TILE), TILE)
        grad_values = tl.zeros((BLOCK_K, BLOCK_D), tl.float32)
        for tile_row in range(first_row, last_row):
            for tile_column in range(first_column, last_column):
                row, column = tile_row * TILE + cell // TILE, tile_column * TILE + cell % TILE
                address = ((image * channels + d[:, None]) * height + row[None, :]) * width + column[None, :]
                in_bounds = (d < channels)[:, None] & ((row < height) & (column < width))[None, :]
                grad = tl.load(grad_map + address, in_bounds, 0.0)  # [BLOCK_D, cells]
                weights, u, v = _compute_weights(row, column, x, y, s1, s2, cos, sin)
                grad_values = tl.dot(weights, tl.trans(grad), grad_values, input_precision="ieee")
                p = weights * tl.dot(values, grad, input_precision="ieee")
                pu += tl.sum(p * u, axis=1)
                pv += tl.sum(p * v, axis=1)
                puu += tl.sum(p * u * u, axis=1)
                pvv += tl.sum(p * v * v, axis=1)
                puv += tl.sum(p * u * v, axis=1)
        store_mask = mask[:, None] & (d < channels)[None, :]
        tl.store(grad_features + k[:, None] * channels + d[None, :], grad_values, store_mask)

    _x, _y, s1, s2, cos, sin, _values, _left, _right, _top, _bottom = _load_block(
        means, scales, rotations, features, k, mask, tl.arange(0, BLOCK_D), channels
    )
    raw_s1, raw_s2 = tl.load(scales + 2 * k, mask, 1.0), tl.load(scales + 2 * k + 1, mask, 1.0)
    tl.store(grad_means + 2 * k, pu * cos / s1 + pv * sin / s2, mask)
    tl.store(grad_means + 2 * k + 1, pv * cos / s2 - pu * sin / s1, mask)
    tl.store(grad_scales + 2 * k, puu / tl.where(s1 == tl.abs(raw_s1), raw_s1, INFINITY), mask)
    tl.store(grad_scales + 2 * k + 1, pvv / tl.where(s2 == tl.abs(raw_s2), raw_s2, INFINITY), mask)
    tl.store(grad_rotations + k, puv * (s2 / s1 - s1 / s2), mask)


def _launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
    with select_triton_device(arguments[0].device):
        if all(grid):
            kernel[grid](*arguments, **BLOCK_SIZES, **LAUNCH_OPTIONS[kernel.fn.__name__])


def _sort_if_needed(gaussians: Sequence[Tensor], feature_map: Tensor) -> tuple[Sequence[Tensor], Bins | None]:
    means, scales, rotations, features = gaussians
    if means.shape[1] <= MAX_UNSORTED_COUNT:
        return gaussians, None
    map_size = feature_map.shape[2], feature_map.shape[3]
    bins = sort_into_bins(means, scales, rotations, features, map_size, BLOCK_SIZES["TILE"])
    return [bins.sort_gaussians(tensor) for tensor in gaussians], bins


def forward(*tensors: Tensor) -> None:
    """Write the last tensor, [B, D, h, w], from means, scales, rotations and features. All are contiguous float32."""
    feature_map = tensors[4]
    gaussians, bins = _sort_if_needed(tensors[:4], feature_map)
    batch_size, channels, height, width = feature_map.shape
    tile_count = math.ceil(height / BLOCK_SIZES["TILE"]) * math.ceil(width / BLOCK_SIZES["TILE"])
    grid = (batch_size * tile_count, math.ceil(channels / BLOCK_SIZES["BLOCK_D"]))
    starts, stride, level_count = (
        (None, 0, 0) if bins is None else (bins.starts, bins.starts.shape[1], bins.level_count)
    )
    sizes = tensors[0].shape[1], channels, height, width
    _launch_kernel(forward_kernel, grid, *gaussians, feature_map, starts, stride, *sizes, level_count)


def backward(grad_map: Tensor, *inputs_and_gradients: Tensor) -> None:
    """Write the last four tensors, the gradients of the first four: means, scales, rotations and features."""
    gaussians, bins = _sort_if_needed(inputs_and_gradients[:4], grad_map)
    (batch_size, count, _), gradients = gaussians[0].shape, inputs_and_gradients[4:]
    outputs = gradients if bins is None else [torch.empty_like(gradient) for gradient in gradients]
    grid = (batch_size * math.ceil(count / BLOCK_SIZES["BLOCK_K"]),)
    _launch_kernel(backward_kernel, grid, grad_map, *gaussians, *outputs, count, *grad_map.shape[1:])
    if bins is not None:
        for gradient, output in zip(gradients, outputs, strict=True):
            gradient.flatten(0, 1).index_copy_(0, bins.order, output.flatten(0, 1))
