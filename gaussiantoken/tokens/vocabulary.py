"""One flat vocabulary over several codebooks. A token has one id per codebook, and each codebook its own id range."""

from itertools import accumulate

import torch
from torch import Tensor

from gaussiantoken.errors import InputError
from gaussiantoken.utils.validation import describe_value, is_integer_tensor


class Vocabulary:
    def __init__(self, codebook_sizes: list[int]) -> None:
        self.ids_per_token = len(codebook_sizes)
        self.offsets = [0, *accumulate(codebook_sizes)]
        self.size = self.offsets[-1]

    def to_ids(self, indices: Tensor) -> Tensor:
        """Convert code indices [B, K, ids_per_token] to ids [B, K * ids_per_token]."""
        return (indices + indices.new_tensor(self.offsets[:-1])).flatten(1)

    def to_indices(self, ids: Tensor, length: int) -> Tensor:
        """Invert `to_ids`, and validate that `ids` has `length` columns, each in its codebook's range."""
        if not is_integer_tensor(ids) or ids.ndim != 2:
            raise InputError(f"ids must be an integer tensor [B, {length}], not {describe_value(ids)}")
        if ids.shape[1] != length:
            raise InputError(
                f"expected {length} ids for this image size, got {ids.shape[1]}: pass size=(H, W) for a different size"
            )
        ids = ids.long()
        start, stop = self._get_id_ranges(torch.arange(length, device=ids.device))
        if not torch.compiler.is_compiling() and (is_outside := (ids < start) | (ids >= stop)).any():
            image, position = is_outside.nonzero()[0].tolist()
            raise InputError(
                f"position {position} takes ids from {start[position]} to {stop[position] - 1}, but image {image} has "
                f"{ids[image, position]}: sample under the mask of `allowed_ids`"
            )
        return (ids - start).unflatten(1, (-1, self.ids_per_token))

    def make_id_mask(self, positions: Tensor) -> Tensor:
        """Return the valid ids at each of `positions`, as bool [*positions.shape, size]."""
        if not is_integer_tensor(positions) or (positions < 0).any():
            raise InputError(f"position must be a non-negative integer, got {positions!r:.80}")
        start, stop = self._get_id_ranges(positions.long()[..., None])
        ids = torch.arange(self.size, device=positions.device)
        return (ids >= start) & (ids < stop)

    def _get_id_ranges(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        offsets, codebook_indices = positions.new_tensor(self.offsets), positions % self.ids_per_token
        return offsets[codebook_indices], offsets[codebook_indices + 1]
