"""Count the work of the Triton splat kernels in Triton's interpreter, which needs no GPU."""

import os
import sys
from typing import Any
from unittest.mock import patch

import torch

from gaussiantoken import splat

MAP_SIDES = (32, 64, 128)
CELLS_PER_GAUSSIAN = 4  # as in the model `small`


def count_triton_blocks(size: tuple[int, int], count: int, is_sorted: bool) -> dict[str, int]:
    """Count the pairs of a tile and a block of Gaussians that each pass visits, for Gaussians in random order."""
    from gaussiantoken.ops.splat import triton_kernels as kernels

    torch.manual_seed(0)
    means, scales = torch.tensor(size[::-1]) * torch.rand(1, count, 2), 0.3 + 0.9 * torch.rand(1, count, 2)
    features = torch.randn(1, count, 8, requires_grad=True)
    with patch.object(kernels, "MAX_UNSORTED_COUNT", 0 if is_sorted else count):
        with patch.object(kernels, "_load_block", wraps=kernels._load_block) as forward_calls:
            feature_map = splat(means, scales, torch.rand(1, count), features, size, backend="triton")
        with patch.object(kernels, "_compute_weights", wraps=kernels._compute_weights) as backward_calls:
            feature_map.sum().backward()
    return {"forward": forward_calls.call_count, "backward": backward_calls.call_count}


def measure_triton_work() -> dict[str, Any]:
    """Count the blocks that the Triton splat kernels visit on growing maps, at a constant density of Gaussians."""
    if os.environ.get("TRITON_INTERPRET") != "1":  # Triton reads it at import, which has already happened
        sys.exit("error: set TRITON_INTERPRET=1")
    return {
        f"{side} x {side}, {name}": count_triton_blocks((side, side), side**2 // CELLS_PER_GAUSSIAN, name == "sorted")
        for side in MAP_SIDES
        for name in ("sorted", "unsorted")[: 1 + (side < MAP_SIDES[-1])]  # the last unsorted case takes too long
    }
