"""Range coding of a multiset of atoms, without the bits of any order.

The box of all (row, column, shape) triples is split recursively: first in halves along its longer spatial side, then
into its first shape and the rest. At each split, the number of atoms in the first part is coded with a beta-binomial
distribution. For each level the writer chooses the prior that fits best, and stores its index.
"""

from collections.abc import Iterator

import numpy as np
from constriction import stream

from gaussiantoken.serialization.entropy_model import SYMBOL_MODEL, PayloadReader

# The file format depends on these. A prior is (concentration, factor on the odds of the first part).
SPATIAL_PRIORS = [(concentration, 1.0) for concentration in (3.0, 8.0, 20.0, 48.0)]
SHAPE_PRIORS = [(48.0, 1.0), (48.0, 0.5), (48.0, 2.0), (6.0, 1.0)]
MAX_TOKEN_COUNT = 1 << 22  # the coder's probabilities have 24 bits

type Prior = tuple[float, float]


class TreeLevel:
    """The non-empty boxes of one level of the tree, and their splits."""

    def __init__(
        self, starts: np.ndarray, stops: np.ndarray, atom_counts: np.ndarray, shape_weights: np.ndarray
    ) -> None:
        self.shape_weights = shape_weights  # [S], integers
        self.starts, self.stops, self.atom_counts = starts, stops, atom_counts  # [M, 3], [M, 3] and [M]
        extents = stops - starts
        self.is_leaf = extents.max() == 1
        self.axis = int(extents[:, :2].max(axis=0).argmax()) if extents[:, :2].max() > 1 else 2
        self.priors = SHAPE_PRIORS if self.axis == 2 else SPATIAL_PRIORS
        first_extents = np.ones_like(atom_counts) if self.axis == 2 else (extents[:, self.axis] + 1) // 2
        self.split_coordinates, self.fractions = (
            starts[:, self.axis] + first_extents,
            first_extents / extents[:, self.axis],
        )
        if self.axis == 2:
            shape_fractions = shape_weights / shape_weights[::-1].cumsum()[::-1]
            self.fractions = np.where(extents[:, 2] > 1, shape_fractions[starts[:, 2]], 1.0)

    def iterate_weights(self, prior: Prior) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the divisible boxes with each total n, and the weights [M, n + 1] of their first parts' counts."""
        is_divisible, (concentration, factor) = self.fractions < 1, prior
        for total in np.unique(self.atom_counts[is_divisible]):
            boxes = np.flatnonzero(is_divisible & (self.atom_counts == total))
            first, second = factor * self.fractions[boxes, None], 1 - self.fractions[boxes, None]
            alpha, beta, k = (
                concentration * first / (first + second),
                concentration * second / (first + second),
                np.arange(total),
            )
            ratios = (total - k) * (k + alpha) / ((k + 1) * (total - k - 1 + beta))
            yield boxes, np.hstack([np.ones_like(alpha), ratios]).cumprod(axis=1)

    def split_boxes(self, first_counts: np.ndarray) -> tuple["TreeLevel", np.ndarray]:
        """Return the next level, and the index in it of each part, [M, 2]."""
        starts, stops = np.repeat(self.starts, 2, axis=0), np.repeat(self.stops, 2, axis=0)
        starts[1::2, self.axis] = stops[::2, self.axis] = self.split_coordinates
        atom_counts = np.column_stack([first_counts, self.atom_counts - first_counts]).ravel()
        return TreeLevel(
            starts[atom_counts > 0], stops[atom_counts > 0], atom_counts[atom_counts > 0], self.shape_weights
        ), (atom_counts > 0).cumsum().reshape(-1, 2) - 1


def write_multiset(
    atoms: np.ndarray, map_size: tuple[int, int], shape_weights: np.ndarray, encoder: stream.queue.RangeEncoder
) -> np.ndarray:
    """Encode `atoms` [K], flat indices into (h, w, S), whose shapes have the prior `shape_weights` [S].

    Returns the key by which `read_multiset` sorts each.
    """
    coordinates, box_indices = np.unravel_index(atoms, (*map_size, len(shape_weights))), np.zeros(len(atoms), np.int64)
    level = _make_root(map_size, shape_weights, len(atoms))
    while not level.is_leaf:
        is_second = coordinates[level.axis] >= level.split_coordinates[box_indices]
        first_counts = np.bincount(box_indices[~is_second], minlength=len(level.atom_counts)).astype(np.int32)
        prior_index = int(np.argmax([_compute_log_likelihood(level, prior, first_counts) for prior in level.priors]))
        encoder.encode(prior_index, stream.model.Uniform(len(level.priors)))
        for boxes, weights in level.iterate_weights(level.priors[prior_index]):
            encoder.encode(first_counts[boxes], SYMBOL_MODEL, weights)
        level, children = level.split_boxes(first_counts)
        box_indices = children[box_indices, is_second.astype(np.int64)]
    return box_indices


def read_multiset(
    count: int, map_size: tuple[int, int], shape_weights: np.ndarray, reader: PayloadReader
) -> np.ndarray:
    level = _make_root(map_size, shape_weights, count)
    while not level.is_leaf:
        prior, first_counts = (
            level.priors[reader.decoder.decode(stream.model.Uniform(len(level.priors)))],
            level.atom_counts.copy(),
        )
        for boxes, weights in level.iterate_weights(prior):
            first_counts[boxes] = reader.read_symbols(weights)
        level, _ = level.split_boxes(first_counts)
    return np.repeat(np.ravel_multi_index(tuple(level.starts.T), (*map_size, len(shape_weights))), level.atom_counts)


def _make_root(map_size: tuple[int, int], shape_weights: np.ndarray, count: int) -> TreeLevel:
    return TreeLevel(
        np.zeros((1, 3), np.int64), np.array([(*map_size, len(shape_weights))]), np.array([count]), shape_weights
    )


def _compute_log_likelihood(level: TreeLevel, prior: Prior, first_counts: np.ndarray) -> float:
    return sum(
        np.log(weights[np.arange(len(boxes)), first_counts[boxes]] / weights.sum(axis=1) + 1e-300).sum()
        for boxes, weights in level.iterate_weights(prior)
    )
