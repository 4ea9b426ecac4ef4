"""The probabilities with which symbols are range coded.

Writer and reader must agree on every probability to the last bit, on any machine. So each comes from sums of integers,
which are exact in any order, and then from single multiplications and divisions, which IEEE 754 specifies exactly.
"""

from collections.abc import Callable, Iterator

import numpy as np
from constriction import stream

from gaussiantoken.errors import InputError
from gaussiantoken.tokens.layouts.base import ScanOrder

# The file format depends on these.
SMOOTHING_LEVELS = (1 / 256, 1 / 32, 1 / 4, 1, 4, 1 << 20)  # times the codes' variance; the last ignores the neighbors
PRIOR_WEIGHT = 16  # for a code with uniform usage in training
OCCURRENCE_WEIGHT = 16  # for each occurrence of a code in this image
SYMBOL_MODEL, SMOOTHING_MODEL = stream.model.Categorical(perfect=False), stream.model.Uniform(len(SMOOTHING_LEVELS))

CODER_STATE_BITS = 64
PROBABILITY_ROUNDING = 2.0**-22  # above what constriction's 24-bit fixed point can add to a probability
SAMPLE_COUNT = 128  # symbols on which the writer compares the smoothing levels
PROBABILITIES_PER_STEP = 1 << 16
MAX_CACHED_SYMBOLS = 1024  # up to this many symbols, all pairwise distances are computed at once
MIN_KERNEL_WEIGHTS = 1 << 27  # from this many weights, the numba kernel saves more time than its import takes


def iterate_diagonals(scan_order: ScanOrder) -> Iterator[np.ndarray]:
    """Yield symbol indices in groups, whose neighbors above and to the left are all in the previous group."""
    row_count = -(-scan_order.length // scan_order.column_count)
    for diagonal in range(row_count + scan_order.column_count - 1):
        rows = np.arange(max(0, diagonal - scan_order.column_count + 1), min(row_count, diagonal + 1))
        indices = rows * scan_order.column_count + diagonal - rows
        yield indices[indices < scan_order.length]


def round_codes(codes: np.ndarray) -> np.ndarray:
    """Scale `codes` to a range of 256 and round them, so that sums of their products are exact."""
    return np.rint(codes.astype(np.float64) * (256 / max(float(np.ptp(codes)), 1e-9)))


class PayloadReader:
    """A range decoder that stops at the end of its payload. constriction's own would continue to decode zeros."""

    def __init__(self, payload: bytes, name: str) -> None:
        self.decoder = stream.queue.RangeDecoder(np.frombuffer(payload, "<u4").astype(np.uint32))
        self.remaining_bits, self.name = 8.0 * len(payload) + CODER_STATE_BITS, name

    def read_symbols(self, weights: np.ndarray) -> np.ndarray:
        """Decode one symbol for each row of the unnormalized probabilities `weights` [M, N]."""
        symbols = self.decoder.decode(SYMBOL_MODEL, weights)
        probabilities = weights[np.arange(len(symbols)), symbols] / (weights @ np.ones(weights.shape[1]))
        self.remaining_bits += np.log2(probabilities + PROBABILITY_ROUNDING).sum()  # a lower bound on their bits
        if self.remaining_bits < 0:
            raise InputError(
                f"{self.name} does not decode to the symbols that were written: it holds too few bytes for the image "
                "size or count that it declares"
            )
        return symbols


class ContextModel:
    """A symbol is likely if it is common in training or in this image, and near those above and to the left."""

    def __init__(self, codes: np.ndarray, usage: np.ndarray) -> None:
        self.prior = np.rint(PRIOR_WEIGHT * usage.astype(np.float64)) + 1
        self.points = round_codes(codes)
        self.squared_norms = np.square(self.points).sum(axis=1)
        center = np.rint(self.points.sum(axis=0) / len(codes))
        self.variance = np.square(self.points - center).sum() / len(codes) + 1

    def write_symbols(self, symbols: np.ndarray, scan_order: ScanOrder, encoder: stream.queue.RangeEncoder) -> None:
        """Encode `symbols`, int32 [length], with the smoothing level that fits a sample of them best."""
        indices = np.arange(0, symbols.size, -(-symbols.size // min(SAMPLE_COUNT, self._batch_size)) | 1)
        distances = [self._compute_distances(each) for each in self._find_neighbors(symbols, scan_order, indices)]
        log_likelihoods = []
        for smoothing in SMOOTHING_LEVELS:
            weights = _compute_weights(self.prior, *(each + smoothing * self.variance for each in distances))
            log_likelihoods.append(
                np.log(weights[np.arange(len(indices)), symbols[indices]] / weights.sum(axis=1)).sum()
            )
        level = int(np.argmax(log_likelihoods))
        encoder.encode(level, SMOOTHING_MODEL)
        for indices, weights in self._iterate_weights(symbols, scan_order, SMOOTHING_LEVELS[level]):
            encoder.encode(symbols[indices], SYMBOL_MODEL, weights)

    def read_symbols(self, scan_order: ScanOrder, reader: PayloadReader) -> np.ndarray:
        symbols = np.zeros(scan_order.length, np.int32)
        for indices, weights in self._iterate_weights(
            symbols, scan_order, SMOOTHING_LEVELS[reader.decoder.decode(SMOOTHING_MODEL)]
        ):
            symbols[indices] = reader.read_symbols(weights)
        return symbols

    @property
    def _batch_size(self) -> int:
        return max(1, PROBABILITIES_PER_STEP // len(self.prior))

    def _iterate_weights(
        self, symbols: np.ndarray, scan_order: ScanOrder, smoothing: float
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield indices with their symbols' weights. A reader fills `symbols` there before it takes the next item."""
        counts, compute_weights = self.prior.copy(), self._select_weight_function(scan_order.length, smoothing)
        for diagonal in iterate_diagonals(scan_order):
            neighbors = self._find_neighbors(symbols, scan_order, diagonal)
            for start in range(0, len(diagonal), self._batch_size):
                batch = slice(start, start + self._batch_size)
                yield diagonal[batch], compute_weights(counts, neighbors[:, batch].copy())
            np.add.at(counts, symbols[diagonal], OCCURRENCE_WEIGHT)

    def _select_weight_function(self, length: int, smoothing: float) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        """Return the fastest function from counts [N] and neighbors [2, M] to weights. All three give equal bits."""
        offset = smoothing * self.variance
        if len(self.prior) > min(MAX_CACHED_SYMBOLS, length):
            return lambda counts, rows: _compute_weights(counts, *(self._compute_distances(r) + offset for r in rows))
        table = self._compute_distances(np.arange(len(self.prior) + 1)) + offset
        if length * len(self.prior) < MIN_KERNEL_WEIGHTS:
            return lambda counts, rows: _compute_weights(counts, *table.take(rows, 0))
        from gaussiantoken.serialization.weight_kernel import gather_weights

        return lambda counts, rows: gather_weights(counts, table, rows)

    def _find_neighbors(self, symbols: np.ndarray, scan_order: ScanOrder, indices: np.ndarray) -> np.ndarray:
        """Return the symbols [2, M] above and to the left of `indices`. At an edge the symbol is N."""
        offsets = np.array([[scan_order.column_count], [1]])
        has_neighbor = np.array([(indices >= offsets[0]) & scan_order.is_aligned, indices % offsets[0] > 0])
        return np.where(has_neighbor, symbols[(indices - offsets) * has_neighbor], len(self.prior))

    def _compute_distances(self, neighbors: np.ndarray) -> np.ndarray:
        """Return the squared distances [M, N] of `neighbors` to all symbols, or 0 for the symbol N."""
        points, squared_norms = (each.take(neighbors, 0, mode="clip") for each in (self.points, self.squared_norms))
        distances = (-2 * points) @ self.points.T + self.squared_norms + squared_norms[:, None]
        distances[neighbors == len(self.prior)] = 0
        return distances


def _compute_weights(counts: np.ndarray, above: np.ndarray, left: np.ndarray) -> np.ndarray:
    """Return the unnormalized probabilities [M, N] from the smoothed distances to the neighbors. Overwrites `above`."""
    return np.divide(counts, np.multiply(above, left, out=above), out=above)
