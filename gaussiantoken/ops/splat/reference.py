"""The reference implementation in plain PyTorch. The kernels are tested against it, and other devices use it."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gaussiantoken.ops.splat.constants import MAX_OFFSET_SIGMAS, MAX_SCALE, MIN_SCALE
from gaussiantoken.utils.compat import is_functorch_differentiating
from gaussiantoken.utils.tracing import get_chunking_batch_size

# At least 32 MB, which glibc always unmaps. Smaller chunks fragment the heap until it is as large as all weights.
WEIGHTS_PER_CHUNK = 1 << 23


def splat_reference(
    means: Tensor, scales: Tensor, rotations: Tensor, features: Tensor, height: int, width: int
) -> Tensor:
    """Compute the K x hw weights in chunks. The backward pass recomputes each chunk."""
    batch_size, count, channels = features.shape
    cells = torch.arange(height * width, device=means.device)
    centers = torch.stack([cells % width, cells // width], dim=-1).to(means.dtype) + 0.5  # [hw, 2]
    cells_per_chunk = -(-WEIGHTS_PER_CHUNK // max(1, get_chunking_batch_size(batch_size) * count))
    gaussians = (means, scales, rotations, features)
    if cells_per_chunk >= height * width:
        flat_map = _evaluate_gaussians(centers, *gaussians)
    else:
        evaluate_chunk = partial(checkpoint, _evaluate_gaussians, use_reentrant=False, preserve_rng_state=False)
        if is_functorch_differentiating():  # it does not support checkpoints
            evaluate_chunk = partial(_evaluate_gaussians)
        chunks = [evaluate_chunk(points, *gaussians) for points in centers.split(cells_per_chunk)]
        flat_map = torch.cat(chunks, dim=-1)
    return flat_map.reshape(batch_size, channels, height, width)


def _evaluate_gaussians(points: Tensor, means: Tensor, scales: Tensor, rotations: Tensor, features: Tensor) -> Tensor:
    """Return the feature map at `points` [P, 2], as [B, D, P]."""
    dx, dy = (points[:, axis] - means[..., axis, None] for axis in (0, 1))  # [B, K, P]
    cos, sin = rotations.cos()[..., None], rotations.sin()[..., None]
    inverse_scales = scales.abs().clamp(MIN_SCALE, MAX_SCALE).reciprocal()
    u = ((dx * cos - dy * sin) * inverse_scales[..., :1]).clamp(-MAX_OFFSET_SIGMAS, MAX_OFFSET_SIGMAS)
    v = ((dx * sin + dy * cos) * inverse_scales[..., 1:]).clamp(-MAX_OFFSET_SIGMAS, MAX_OFFSET_SIGMAS)
    return features.mT @ torch.exp(-0.5 * (u * u + v * v))
