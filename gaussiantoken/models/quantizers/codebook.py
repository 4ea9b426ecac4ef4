"""A codebook in which each code is the EMA of the vectors assigned to it."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch import distributed as dist

from gaussiantoken.utils.nearest_codes import find_nearest_codes
from gaussiantoken.utils.precision import disable_autocast

KMEANS_ITERATIONS = 10
# With fewer vectors per code than this, a step counts as a fraction of an EMA step, so that codes decay more slowly.
VECTORS_PER_CODE = 2


def _accumulate_clusters(vectors: Tensor, indices: Tensor, size: int, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the count [N] and sum [N, D] of each code's valid vectors. `bincount` would synchronize with the host."""
    weights = vectors.new_ones(len(vectors)) if mask is None else mask.to(vectors.dtype)
    vectors = vectors if mask is None else vectors * weights[:, None]
    counts = vectors.new_zeros(size).index_add_(0, indices, weights)
    return counts, vectors.new_zeros(size, vectors.shape[1]).index_add_(0, indices, vectors)


def _count_valid(vectors: Tensor, mask: Tensor | None) -> int | Tensor:
    return len(vectors) if mask is None else mask.sum().clamp(min=1)


def _sample_vectors(vectors: Tensor, mask: Tensor | None, sample_indices: Tensor) -> Tensor:
    """Shuffle the valid `vectors` and return those at the indices `sample_indices`, modulo their count."""
    order = torch.randperm(len(vectors), device=vectors.device)
    if mask is not None:
        order = order[(~mask[order]).byte().argsort(stable=True)]
    return vectors[order[sample_indices % _count_valid(vectors, mask)]]


def compute_step_fraction(count: int | Tensor, size: int) -> float | Tensor:
    """Return the fraction of a full EMA step that `count` vectors make for `size` codes."""
    if isinstance(count, Tensor):
        return (count.float() / (VECTORS_PER_CODE * size)).clamp(max=1)
    return min(1.0, count / (VECTORS_PER_CODE * size))


def all_gather_tensor(tensor: Tensor) -> Tensor:
    if not dist.is_initialized():
        return tensor
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.contiguous())
    return torch.cat(parts)


class Float32Module(nn.Module):
    """A module whose tensors move to any device, but keep their dtype."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `.half()` and similar casts would merge neighboring codes and change `token_id`.
        def keep_float32(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(keep_float32, recurse)


class Codebook(Float32Module):
    codes: Tensor  # [N, D]
    usage: Tensor  # [N]: the EMA of each code's frequency, relative to uniform. All zero before k-means.

    def __init__(self, size: int, width: int, decay: float, restart_below: float) -> None:
        super().__init__()
        self.decay = decay
        self.restart_below = restart_below
        self.register_buffer("codes", torch.randn(size, width))
        self.register_buffer("usage", torch.zeros(size))
        self._is_initialized = False
        self.register_load_state_dict_post_hook(Codebook._reset_initialized_flag)

    def assign_codes(self, vectors: Tensor) -> Tensor:
        """Return the index [...] of the nearest code to each of `vectors` [..., D]."""
        with disable_autocast(vectors.device):  # 16-bit distances cannot separate close codes
            return find_nearest_codes(vectors, self.codes)

    @torch.no_grad()
    def update_codes(self, vectors: Tensor, indices: Tensor, accept: Tensor, mask: Tensor | None = None) -> Tensor:
        """Learn from one step's `vectors` [M, D] and their `indices` [M], on all ranks together.

        Vectors for which the bool `mask` [M] is false are padding and have no effect.
        Nothing changes unless `accept` is true and every vector is finite. Returns the mask [N] of restarted codes.
        """
        vectors, indices = all_gather_tensor(vectors), all_gather_tensor(indices)
        mask = None if mask is None else all_gather_tensor(mask)
        accept = accept & vectors.isfinite().all()
        # The host reads `usage` only until the codebook is initialized.
        self._is_initialized = self._is_initialized or bool(self.usage.any())
        if self._is_initialized:
            codes, usage, restarted_mask = self._compute_ema_update(vectors, indices, mask)
        else:
            codes, usage, restarted_mask = self._run_kmeans(vectors, mask)
        state = torch.cat([codes, usage[:, None], restarted_mask[:, None]], dim=1)
        if dist.is_initialized():
            dist.broadcast(state, src=0)  # ranks draw different restarts, and a GPU's sums differ in the last bit
        self.codes.copy_(torch.where(accept, state[:, :-2], self.codes))
        self.usage.copy_(torch.where(accept, state[:, -2], self.usage))
        return accept & state[:, -1].bool()

    def _compute_ema_update(
        self, vectors: Tensor, indices: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        count, size = _count_valid(vectors, mask), len(self.codes)
        decay = self.decay ** compute_step_fraction(count, size)
        gain = (1 - decay) * size / count
        counts, sums = _accumulate_clusters(vectors, indices, size, mask)
        usage = decay * self.usage + gain * counts
        codes = self.codes + gain * (sums - counts[:, None] * self.codes) / usage.clamp(min=1e-12)[:, None]

        # Each dead code is replaced by a different vector of the batch, as far as there are enough.
        dead_mask = usage < self.restart_below
        dead_indices = dead_mask.cumsum(0) - 1
        restarted_mask = dead_mask & (dead_indices < count)
        replacements = _sample_vectors(vectors, mask, dead_indices)
        # Uniform usage keeps a new code from being restarted again at once.
        return (
            torch.where(restarted_mask[:, None], replacements, codes),
            usage.masked_fill(restarted_mask, 1.0),
            restarted_mask,
        )

    def _run_kmeans(self, vectors: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        count, size = (
            int(_count_valid(vectors, mask)),
            len(self.codes),
        )  # the first update synchronizes with the host anyway
        codes = _sample_vectors(vectors, mask, torch.arange(size, device=vectors.device))
        for _ in range(KMEANS_ITERATIONS):
            counts, sums = _accumulate_clusters(vectors, find_nearest_codes(vectors, codes), size, mask)
            codes = torch.where(counts[:, None] > 0, sums / counts.clamp(min=1)[:, None], codes)
        return codes, counts * size / max(count, size), torch.ones_like(counts, dtype=torch.bool)

    def _reset_initialized_flag(self, incompatible_keys: Any) -> None:
        self._is_initialized = False
