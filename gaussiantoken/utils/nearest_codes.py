"""Nearest-neighbor search in a table of vectors."""

import torch
from torch import Tensor

from gaussiantoken.utils.tracing import is_dynamic, is_traced

# The distance matrix is computed in chunks of this many entries. On the CPU a chunk fits the cache.
DISTANCES_PER_CHUNK = {"cpu": 1 << 19, "cuda": 1 << 25}


def find_nearest_codes(vectors: Tensor, codes: Tensor) -> Tensor:
    """For each of `vectors` [..., D], return the index of the closest of `codes` [N, D] by Euclidean distance."""
    # |v - c|^2 = |v|^2 - 2 v.c + |c|^2, and the first term is the same for every code. Centering on the mean of the
    # codes avoids cancellation between the other two.
    center = codes.mean(dim=0)
    queries, codes = vectors - center, codes - center
    squared_norms = codes.square().sum(dim=1)
    row_count = max(1, DISTANCES_PER_CHUNK.get(codes.device.type, 1 << 23) // len(codes))

    def search(chunk: Tensor) -> Tensor:
        distances = torch.addmm(squared_norms, chunk, codes.T, alpha=-2)
        if distances.is_cpu and not is_traced(distances):  # NumPy's argmin has SIMD code, and is five times as fast
            return torch.from_numpy(distances.detach().numpy().argmin(axis=1))
        return distances.min(dim=1).indices

    if any(is_dynamic(size) for size in vectors.shape[:-2]):  # the chunk count must not depend on the batch size
        chunks = queries.split(row_count, dim=-2)
        return torch.cat([search(chunk.flatten(0, -2)).view(chunk.shape[:-1]) for chunk in chunks], dim=-1)
    queries = queries.flatten(0, -2)
    # Filled in place: small results allocated between the chunks would stop malloc from reusing the chunks' memory.
    indices = queries.new_empty(len(queries), dtype=torch.int64)
    for start in range(0, len(queries), row_count):
        indices[start : start + row_count] = search(queries[start : start + row_count])
    return indices.view(vectors.shape[:-1])
