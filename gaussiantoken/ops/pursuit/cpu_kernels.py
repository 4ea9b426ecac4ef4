"""The search on the CPU with numba, one image per thread at a time.

A step updates only the atoms that overlap the chosen one, from a cached sparse table of inner products, and a
tournament tree over blocks of atoms finds the largest energies. So its time does not depend on the map's size. The
innermost loops have unsigned indices, because numba's check for negative ones prevents vectorization.
"""

from functools import lru_cache

import numba
import numpy as np
import torch
from numpy import float32 as f32
from numpy import ndarray
from numpy import uint64 as u64
from torch import Tensor
from torch.nn import functional as F

from gaussiantoken.ops.cpu_runtime import compile_kernel, run_kernel
from gaussiantoken.ops.pursuit.state import PursuitResult, SearchState, correlate_atoms

BLOCK_SIZE = 64  # atoms in a leaf of the tree
# Energies are compared as the int32 with the same bits, which has the same order and vectorizes.
EXCLUDED = -(1 << 31)


@compile_kernel()
def _update_tree(tree: ndarray, keys: ndarray, first_atom: int, last_atom: int) -> None:
    """Recompute the leaves that hold these atoms and all between them, and their ancestors."""
    leaf_count, first, last = len(tree) // 2, first_atom // BLOCK_SIZE, last_atom // BLOCK_SIZE
    for block in range(first, last + 1):
        maximum, start = np.int32(EXCLUDED), u64(block * BLOCK_SIZE)
        for i in range(BLOCK_SIZE):
            maximum = max(maximum, keys[start + u64(i)])
        tree[leaf_count + block] = maximum
    first, last = (leaf_count + first) // 2, (leaf_count + last) // 2
    while first:
        for node in range(first, last + 1):
            tree[node] = max(tree[2 * node], tree[2 * node + 1])
        first, last = first // 2, last // 2


@compile_kernel()
def _find_best_atom(tree: ndarray, keys: ndarray) -> int:
    node = 1
    while node < len(tree) // 2:
        node = 2 * node + (tree[2 * node] < tree[node])
    atom = (node - len(tree) // 2) * BLOCK_SIZE
    while keys[atom] != tree[1]:
        atom += 1
    return atom


@compile_kernel(inline="always")
def _subtract_code(correlations: ndarray, atom: int, overlap: float, code: ndarray) -> f32:
    """Subtract `overlap` times `code` from one atom's correlation, and return its squared norm."""
    total = f32(0)
    for channel in range(u64(len(code))):
        value = correlations[u64(atom), channel] - overlap * code[channel]
        correlations[u64(atom), channel] = value
        total += value * value
    return total


@compile_kernel()
def _correlate_latents(latents: ndarray, kernels: ndarray, correlations: ndarray) -> None:
    """Write the inner products of `latents` [h, w, D] with every atom to `correlations` [h * w * S, D]."""
    (height, width, channel_count), radius = latents.shape, kernels.shape[1] // 2
    rows, sums = latents.reshape(height, -1), np.empty(width * channel_count, f32)
    for row in range(height):
        for shape in range(len(kernels)):
            sums[:] = 0
            for y in range(max(0, row - radius), min(height, row + radius + 1)):
                for offset in range(max(-radius, 1 - width), min(radius + 1, width)):
                    value = kernels[shape, y - row + radius, offset + radius]
                    if value == 0:
                        continue
                    source, destination = u64(max(0, offset) * channel_count), u64(max(0, -offset) * channel_count)
                    for i in range(u64((width - abs(offset)) * channel_count)):
                        sums[destination + i] += value * rows[y, source + i]
            for column in range(width):
                atom, start = (row * width + column) * len(kernels) + shape, u64(column * channel_count)
                for channel in range(u64(channel_count)):
                    correlations[atom, channel] = sums[start + channel]


@compile_kernel()
def _find_best_code(target: ndarray, codes: ndarray, half_norms: ndarray, scores: ndarray) -> tuple[int, f32]:
    """Return the index and the value of the largest `target . code - |code|^2 / 2`. `codes` is [D, N]."""
    for i in range(len(scores)):
        scores[i] = -half_norms[i]
    channel = 0
    while channel + 4 <= len(target):  # four channels per pass, because the stores limit the speed
        c0, c1, c2, c3 = codes[channel], codes[channel + 1], codes[channel + 2], codes[channel + 3]
        t0, t1, t2, t3 = target[channel], target[channel + 1], target[channel + 2], target[channel + 3]
        for i in range(len(scores)):
            scores[i] += t0 * c0[i] + t1 * c1[i] + t2 * c2[i] + t3 * c3[i]
        channel += 4
    for remaining in range(channel, len(target)):
        for i in range(len(scores)):
            scores[i] += target[remaining] * codes[remaining, i]
    bits, best_key = scores.view(np.int32), np.int32(EXCLUDED)
    for i in range(len(bits)):  # flipping the magnitude bits of negative floats orders all floats as integers
        best_key = max(best_key, np.int32(bits[i] ^ ((bits[i] >> 31) & 0x7FFFFFFF)))
    best_bits, index = best_key ^ ((best_key >> 31) & 0x7FFFFFFF), 0
    while bits[index] != best_bits:
        index += 1
    return index, scores[index]


@compile_kernel()
def _clip_overlaps(
    overlaps: ndarray, buffer: ndarray, kernel: ndarray, flipped_kernels: ndarray, cell: tuple, map_size: tuple
) -> ndarray:
    """Return an atom's `overlaps` without the terms of its cells outside the map, in `buffer` if there are any."""
    (row, column), (height, width), radius = cell, map_size, len(kernel) // 2
    shape_count, is_clipped = flipped_kernels.shape[1] // len(kernel), False
    top, bottom = max(0, 2 * radius - row), min(len(overlaps), 2 * radius - row + height)  # the map, in `overlaps`
    first = max(0, 2 * radius - column) * shape_count
    stop = (2 * radius - column + width) * shape_count
    for y in range(len(kernel)):
        for x in range(len(kernel)):
            value = kernel[y, x]
            if value == 0 or (0 <= row + y - radius < height and 0 <= column + x - radius < width):
                continue
            if not is_clipped:
                is_clipped = True
                for other_row in range(top, bottom):
                    for i in range(u64(first), u64(min(stop, overlaps.shape[1]))):
                        buffer[other_row, i] = overlaps[other_row, i]
            start = max(first, x * shape_count)
            source, destination = u64(start - x * shape_count), u64(start)
            length = u64(max(0, min(stop, x * shape_count + flipped_kernels.shape[1]) - start))
            for other_row in range(max(top, y), min(bottom, y + len(kernel))):
                for i in range(length):
                    buffer[other_row, destination + i] -= value * flipped_kernels[other_row - y, source + i]
    return buffer if is_clipped else overlaps


@compile_kernel()
def _choose_token(
    correlations: ndarray,
    inverse_norms: ndarray,
    keys: ndarray,
    tree: ndarray,
    codes: tuple,
    candidates: ndarray,
    gains: ndarray,
    target: ndarray,
) -> tuple[int, int]:
    """Return the best atom and code.

    `candidates` [2, C, 3] holds the atom, key and best code of the last step's candidates and of this one's, and
    `gains` [2, C] their gains. A candidate that the last step did not change keeps its code.
    """
    candidates[0], gains[0] = candidates[1], gains[1]
    for rank in range(gains.shape[1]):
        atom = _find_best_atom(tree, keys)
        for previous in range(gains.shape[1]):
            if candidates[0, previous, 0] == atom and candidates[0, previous, 1] == keys[atom]:
                index, gain = candidates[0, previous, 2], gains[0, previous]
                break
        else:
            for channel in range(len(target)):
                target[channel] = correlations[atom, channel] * inverse_norms[atom]
            index, score = _find_best_code(target, *codes)
            gain = score / inverse_norms[atom]
        candidates[1, rank], gains[1, rank] = (atom, np.int64(keys[atom]), index), gain
        keys[atom] = -1
        _update_tree(tree, keys, atom, atom)
    best_rank = 0
    for rank, (atom, key, _) in enumerate(candidates[1]):
        keys[atom] = key
        _update_tree(tree, keys, atom, atom)
        if gains[1, rank] > gains[1, best_rank]:
            best_rank = rank
    return candidates[1, best_rank, 0], candidates[1, best_rank, 2]


@compile_kernel()
def _search_chunk(
    chunk: int,
    chunk_count: int,
    latents: ndarray,
    inverse_norms: ndarray,
    kernels: ndarray,
    codes: ndarray,
    counts: ndarray,
    flipped_kernels: ndarray,
    overlap_table: ndarray,
    row_pointers: ndarray,
    nonzero_positions: ndarray,
    candidates: ndarray,
    atoms: ndarray,
    indices: ndarray,
    targets: ndarray,
) -> None:
    """Search one chunk of the `latents` [B, h, w, D]. See `_make_overlap_table` for its three arrays."""
    (_, height, width, channel_count), shape_count, max_offset = latents.shape, len(kernels), kernels.shape[1] - 1
    images = range(chunk * len(counts) // chunk_count, (chunk + 1) * len(counts) // chunk_count)
    if not len(images):
        return
    row_length, leaf_count = width * shape_count, 1
    while leaf_count * BLOCK_SIZE < len(inverse_norms):
        leaf_count *= 2
    keys, tree = np.full(leaf_count * BLOCK_SIZE, EXCLUDED, np.int32), np.empty(2 * leaf_count, np.int32)
    energies, correlations = keys.view(f32), np.empty((len(inverse_norms), channel_count), f32)
    code_arrays = np.ascontiguousarray(codes.T), (codes * codes).sum(axis=1) * f32(0.5), np.empty(len(codes), f32)
    buffer, gains = np.empty_like(overlap_table[0]), np.zeros((2, candidates.shape[2]), f32)
    for image in images:
        _correlate_latents(latents[image], kernels, correlations)
        for atom in range(len(correlations)):  # `abs`, because NaN may have its sign bit set
            energies[atom] = abs(_subtract_code(correlations, atom, f32(0), codes[0]) * inverse_norms[atom])
        _update_tree(tree, keys, 0, len(keys) - 1)
        for step in range(counts[image]):
            target = targets[image, step]
            chosen, index = _choose_token(
                correlations, inverse_norms, keys, tree, code_arrays, candidates[image], gains, target
            )
            atoms[image, step], indices[image, step] = chosen, index
            target[:] = correlations[chosen] * inverse_norms[chosen]

            cell, shape = divmod(chosen, shape_count)
            (row, column), code = divmod(cell, width), codes[index]
            overlaps = _clip_overlaps(
                overlap_table[shape], buffer, kernels[shape], flipped_kernels, (row, column), (height, width)
            )
            origin = (column - max_offset) * shape_count  # the position in a row of the first column of `overlaps`
            for y in range(max(0, row - max_offset), min(height, row + max_offset + 1)):
                table_row, first, last = y - row + max_offset, -1, -1
                pointer = shape * len(overlaps) + table_row
                for entry in range(u64(row_pointers[pointer]), u64(row_pointers[pointer + 1])):
                    position = nonzero_positions[entry]
                    if 0 <= origin + position < row_length:
                        last = y * row_length + origin + position
                        first = last if first < 0 else first
                        energy = _subtract_code(correlations, last, overlaps[u64(table_row), u64(position)], code)
                        energies[u64(last)] = abs(energy * inverse_norms[u64(last)])
                if first >= 0:
                    _update_tree(tree, keys, first, last)


@compile_kernel(parallel=True)
def _search_parallel(chunk_count: int, *arrays: ndarray) -> None:
    for chunk in numba.prange(chunk_count):
        _search_chunk(np.int64(chunk), chunk_count, *arrays)


@lru_cache(maxsize=4)
def _make_overlap_table(kernel_bytes: bytes, side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each kernel's inner products with the atoms around it, [S, 4R + 1, (4R + 1) * S], and CSR indices."""
    kernels = torch.frombuffer(bytearray(kernel_bytes), dtype=torch.float32).view(-1, side, side)
    table = correlate_atoms(F.pad(kernels, (side // 2,) * 4)[:, None], kernels)[:, :, 0].contiguous()
    is_nonzero = table.flatten(0, 1) != 0
    return table, F.pad(is_nonzero.sum(dim=1).cumsum(0), (1, 0)), is_nonzero.nonzero()[:, 1].contiguous()


def search_atoms(state: SearchState, candidate_count: int, result: PursuitResult) -> None:
    latents, inverse_norms, kernels, codes, counts = state
    inputs = latents.permute(0, 2, 3, 1).contiguous(), inverse_norms.flatten(), kernels, codes, counts
    table = _make_overlap_table(kernels.numpy().tobytes(), kernels.shape[1])
    candidates = counts.new_full((len(counts), 2, candidate_count, 3), -1)
    run_kernel(_search_chunk, _search_parallel, [*inputs, state.flip_kernels(), *table, candidates, *result])
