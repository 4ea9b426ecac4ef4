"""The search on CUDA with Triton: one launch, in which each program runs all steps of one image.

Each row of atoms is divided into blocks. A step updates the blocks that overlap the chosen atom, and their maxima, and
selects candidates from those maxima. Barriers order a program's stores before its own later loads.
"""

# Triton writes constexpr parameters in uppercase.
# ruff: noqa: N803

import torch
import triton
import triton.language as tl
from torch.nn import functional as F

from gaussiantoken.ops.backends import select_triton_device
from gaussiantoken.ops.pursuit.state import PursuitResult, SearchState, correlate_atoms

BLOCK_SIZES = {"BLOCK": 128, "BLOCK_N": 256}
LAUNCH_OPTIONS = {"num_warps": 8, "num_stages": 1, "enable_fp_fusion": True}
NEGATIVE_INFINITY = tl.constexpr(-float("inf"))


@triton.jit
def _find_first_maximum(values: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    best_index, best_value = 0, NEGATIVE_INFINITY
    for start in range(0, length, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        value, index = tl.max(
            tl.load(values + offsets, offsets < length, NEGATIVE_INFINITY), axis=0, return_indices=True
        )
        best_index = tl.where(value > best_value, start + index, best_index)
        best_value = tl.maximum(value, best_value)
    return best_index


@triton.jit
def _find_best_code(
    target: tl.tensor,
    codes: tl.tensor,
    code_count: tl.tensor,
    channels: tl.tensor,
    channel: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    best_index, best_score = 0, NEGATIVE_INFINITY
    for start in range(0, code_count, BLOCK_N):
        code_indices = start + tl.arange(0, BLOCK_N)
        block = tl.load(
            codes + code_indices[:, None] * channels + channel[None, :],
            (code_indices < code_count)[:, None] & (channel < channels)[None, :],
            0,
        )
        scores = tl.sum(block * (target[None, :] - 0.5 * block), axis=1)
        score, index = tl.max(
            tl.where((code_indices < code_count) & (scores == scores), scores, NEGATIVE_INFINITY),
            0,
            return_indices=True,
        )
        best_index = tl.where(score > best_score, start + index, best_index)
        best_score = tl.maximum(score, best_score)
    return best_index, best_score


@triton.jit
def _store_energies(
    energies: tl.tensor, maxima: tl.tensor, block: tl.tensor, values: tl.tensor, BLOCK: tl.constexpr
) -> None:
    tl.store(energies + block * BLOCK + tl.arange(0, BLOCK), values)
    tl.store(maxima + block, tl.max(values, axis=0))


@triton.jit
def search_kernel(
    correlations: tl.tensor,
    inverse_norms: tl.tensor,
    kernels: tl.tensor,
    codes: tl.tensor,
    counts: tl.tensor,
    flipped_kernels: tl.tensor,
    radii: tl.tensor,
    energies: tl.tensor,
    maxima: tl.tensor,
    atoms: tl.tensor,
    indices: tl.tensor,
    targets: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    shape_count: tl.tensor,
    channels: tl.tensor,
    code_count: tl.tensor,
    radius: tl.tensor,
    max_count: tl.tensor,
    CANDIDATES: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_X: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    image, row_length, side = tl.program_id(0).to(tl.int64), width * shape_count, 2 * radius + 1
    blocks_per_row = tl.cdiv(row_length, BLOCK)
    correlations += image * height * channels * row_length
    energies += image * height * blocks_per_row * BLOCK
    maxima += image * height * blocks_per_row
    lanes, channel, ranks = tl.arange(0, BLOCK), tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_C)
    for step in range(tl.load(counts + image).to(tl.int32)):
        best_row, best_position, best_index, best_gain = 0, 0, 0, NEGATIVE_INFINITY
        best_target = tl.zeros((BLOCK_D,), tl.float32)
        saved_slots, saved_energies = tl.zeros((BLOCK_C,), tl.int32), tl.zeros((BLOCK_C,), tl.float32)
        for rank in range(CANDIDATES):
            block = _find_first_maximum(maxima, height * blocks_per_row, 8 * BLOCK)
            block_energies = tl.load(energies + block * BLOCK + lanes)
            energy, lane = tl.max(block_energies, axis=0, return_indices=True)
            saved_slots = tl.where(ranks == rank, block * BLOCK + lane, saved_slots)
            saved_energies = tl.where(ranks == rank, energy, saved_energies)
            tl.debug_barrier()
            _store_energies(energies, maxima, block, tl.where(lanes == lane, -1.0, block_energies), BLOCK)
            tl.debug_barrier()
            row, position = block // blocks_per_row, block % blocks_per_row * BLOCK + lane
            inverse_norm = tl.load(inverse_norms + row * row_length + position)
            target = (
                tl.load(correlations + (row * channels + channel) * row_length + position, channel < channels, 0)
                * inverse_norm
            )
            index, score = _find_best_code(target, codes, code_count, channels, channel, BLOCK_N)
            is_better = (rank == 0) | (score / inverse_norm > best_gain)
            best_row, best_position = tl.where(is_better, row, best_row), tl.where(is_better, position, best_position)
            best_index, best_gain = (
                tl.where(is_better, index, best_index),
                tl.where(is_better, score / inverse_norm, best_gain),
            )
            best_target = tl.where(is_better, target, best_target)
        for rank in range(CANDIDATES):
            slot = tl.sum(tl.where(ranks == rank, saved_slots, 0), axis=0)
            restored_energies = tl.load(energies + slot // BLOCK * BLOCK + lanes)
            restored_energies = tl.where(
                lanes == slot % BLOCK, tl.sum(tl.where(ranks == rank, saved_energies, 0), axis=0), restored_energies
            )
            tl.debug_barrier()
            _store_energies(energies, maxima, slot // BLOCK, restored_energies, BLOCK)
            tl.debug_barrier()
        token = image * max_count + step
        tl.store(atoms + token, best_row * row_length + best_position)
        tl.store(indices + token, best_index)
        tl.store(targets + token * channels + channel, best_target, channel < channels)

        column, shape = best_position // shape_count, best_position % shape_count
        atom_radius = tl.load(radii + shape).to(tl.int32)
        overlap_radius, code = (
            atom_radius + radius,
            tl.load(codes + best_index * channels + channel, channel < channels, 0),
        )
        xs = column - radius + tl.arange(0, BLOCK_X)  # the columns of the chosen atom's kernel
        is_in_atom = (tl.abs(xs - column) <= atom_radius) & (xs >= 0) & (xs < width)
        first_block = tl.maximum(0, column - overlap_radius) * shape_count // BLOCK
        stop_block = tl.cdiv(tl.minimum(width, column + overlap_radius + 1) * shape_count, BLOCK)
        for other_row in range(
            tl.maximum(0, best_row - overlap_radius), tl.minimum(height, best_row + overlap_radius + 1)
        ):
            top = tl.maximum(tl.maximum(0, best_row - atom_radius), other_row - radius)
            bottom = tl.minimum(tl.minimum(height, best_row + atom_radius + 1), other_row + radius + 1)
            for other_block in range(first_block, stop_block):
                positions = other_block * BLOCK + lanes
                is_atom = positions < row_length
                offsets = positions[None, :] + (radius - xs[:, None]) * shape_count  # into a row of `flipped_kernels`
                mask = is_in_atom[:, None] & (offsets >= 0) & (offsets < side * shape_count)
                products = tl.zeros((BLOCK_X, BLOCK), tl.float32)
                for y in range(top, bottom):
                    atom = tl.load(
                        kernels + (shape * side + y - best_row + radius) * side + xs - column + radius, is_in_atom, 0
                    )
                    products += atom[:, None] * tl.load(
                        flipped_kernels + (other_row - y + radius) * side * shape_count + offsets, mask, 0
                    )
                pointers = correlations + (other_row * channels + channel[:, None]) * row_length + positions[None, :]
                is_stored = (channel < channels)[:, None] & is_atom[None, :]
                values = tl.load(pointers, is_stored, 0) - code[:, None] * tl.sum(products, axis=0)[None, :]
                tl.store(pointers, values, is_stored)
                new_energies = tl.sum(values * values, axis=0) * tl.load(
                    inverse_norms + other_row * row_length + positions, is_atom, 0
                )
                new_energies = tl.where(
                    is_atom, tl.where(new_energies == new_energies, new_energies, 0), NEGATIVE_INFINITY
                )
                _store_energies(energies, maxima, other_row * blocks_per_row + other_block, new_energies, BLOCK)
        tl.debug_barrier()


def search_atoms(state: SearchState, candidate_count: int, result: PursuitResult) -> None:
    batch_size, (shape_count, side, _) = len(state.counts), state.kernels.shape
    height, width = len(state.inverse_norms), state.inverse_norms.shape[1] // shape_count
    (code_count, channels), block_size = state.codes.shape, BLOCK_SIZES["BLOCK"]
    correlations = correlate_atoms(state.latents, state.kernels)
    energies = (correlations.square().sum(dim=2) * state.inverse_norms).nan_to_num()
    energies = F.pad(energies, (0, -energies.shape[2] % block_size), value=-torch.inf)
    maxima = energies.view(batch_size, -1, block_size).amax(dim=2)
    sizes = height, width, shape_count, channels, code_count, side // 2, result.atoms.shape[1]
    padded_sizes = map(triton.next_power_of_2, (candidate_count, channels, side))
    with select_triton_device(state.codes.device):
        tensors = correlations, *state[1:], state.flip_kernels(), state.compute_radii(), energies, maxima, *result
        search_kernel[(batch_size,)](*tensors, *sizes, candidate_count, *padded_sizes, **BLOCK_SIZES, **LAUNCH_OPTIONS)
