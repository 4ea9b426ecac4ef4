"""The search in plain PyTorch. Each step updates the whole map, so the time grows with the square of its area."""

import torch
from torch.nn import functional as F

from gaussiantoken.ops.pursuit.state import PursuitResult, SearchState, correlate_atoms


def search_atoms(state: SearchState, candidate_count: int, result: PursuitResult) -> None:
    latents, inverse_norms, kernels, codes, counts = state
    correlations = correlate_atoms(latents, kernels)
    batch_size, shape_count, device = len(counts), len(kernels), counts.device
    height, width = len(inverse_norms), inverse_norms.shape[1] // shape_count
    image_indices, squared_norms, radius = (
        torch.arange(batch_size, device=device),
        codes.square().sum(1),
        kernels.shape[1] // 2,
    )
    padded_kernels = F.pad(kernels, (1, 1, 1, 1))  # offsets outside a kernel are clamped to this border of zeros
    row_offsets, column_offsets = (torch.arange(side, device=device) + radius + 1 for side in (height, width))
    for step in range(result.atoms.shape[1]):
        energies = (correlations.square().sum(dim=2) * inverse_norms).flatten(1)
        candidates = energies.sort(dim=1, descending=True, stable=True).indices[:, :candidate_count]
        rows, positions = candidates // (width * shape_count), candidates % (width * shape_count)
        candidate_inverse_norms = inverse_norms[rows, positions]
        targets = correlations[image_indices[:, None], rows, :, positions] * candidate_inverse_norms[..., None]
        scores, indices = (2 * targets @ codes.T - squared_norms).max(dim=2)
        best_candidates = image_indices, (scores / candidate_inverse_norms).argmax(dim=1)
        for output, values in zip(result, (candidates, indices, targets), strict=True):
            output[:, step] = torch.where(
                (step < counts).view(-1, *[1] * (output.ndim - 2)), values[best_candidates], 0
            )

        ys = (row_offsets - rows[best_candidates][:, None]).clamp(0, 2 * radius + 2)
        xs = (column_offsets - positions[best_candidates][:, None] // shape_count).clamp(0, 2 * radius + 2)
        atom = padded_kernels[positions[best_candidates][:, None, None] % shape_count, ys[:, :, None], xs[:, None]]
        correlations -= correlate_atoms(atom[:, None], kernels) * codes[indices[best_candidates]][:, None, :, None]
