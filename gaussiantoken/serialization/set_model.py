"""The entropy model of a pursuit model's tokens: the multiset of atoms, then each atom's code given its shape.

A smaller budget uses larger codes. So a code is coded as its bucket of similar norms, whose probabilities adapt to
the image, and then as its index in the bucket. As in `entropy_model`, all sums are of integers.
"""

from collections.abc import Iterator

import numpy as np
from constriction import stream

from gaussiantoken.serialization.entropy_model import SYMBOL_MODEL, PayloadReader, round_codes
from gaussiantoken.serialization.multiset_coder import read_multiset, write_multiset

# The file format depends on these.
BUCKET_COUNT = 16
MARGINAL_TOKEN_COUNT = 4096  # each shape's counts are smoothed by this many tokens from the distribution of all shapes
COUNT_SCALE = 16  # the fixed-point unit of the counts
PROBABILITY_SCALE = 1 << 12
PSEUDOCOUNT = 1  # tokens that each bucket is assumed to have had, at its expected rate

TOKENS_PER_BATCH = 4096


class SetModel:
    """`codes` are [N, D], and `usage` [S, N] counts each shape and code in training."""

    def __init__(self, codes: np.ndarray, usage: np.ndarray) -> None:
        counts = np.rint(COUNT_SCALE * usage.astype(np.float64)) + 1
        self.prior = counts + np.rint(COUNT_SCALE * MARGINAL_TOKEN_COUNT * (counts.sum(axis=0) / counts.sum()))
        self.shape_weights = counts.sum(axis=1)
        self.codes_by_norm = np.square(round_codes(codes)).sum(axis=1).argsort(kind="stable")
        self.bucket_size = max(2, -(-len(codes) // BUCKET_COUNT))
        padding = (0, 0), (0, BUCKET_COUNT * self.bucket_size - len(codes))
        padded = np.pad(self.prior[:, self.codes_by_norm], padding, constant_values=1)
        self.code_weights = padded.reshape(len(usage), BUCKET_COUNT, self.bucket_size)
        totals = self.code_weights.sum(axis=2)
        self.bucket_weights = np.rint(PROBABILITY_SCALE * (totals / totals.sum(axis=1, keepdims=True))) + 1

    def write_tokens(
        self, symbols: np.ndarray, map_size: tuple[int, int], encoder: stream.queue.RangeEncoder
    ) -> np.ndarray:
        """Encode `symbols` [K, 2], each a code and an atom. Returns them in the order that `read_tokens` gives."""
        sort_keys = write_multiset(symbols[:, 1], map_size, self.shape_weights, encoder)
        symbols = symbols[np.lexsort([symbols[:, 0], sort_keys])]
        shapes = symbols[:, 1] % len(self.prior)
        buckets, offsets = divmod(self.codes_by_norm.argsort().astype(np.int32)[symbols[:, 0]], self.bucket_size)
        for batch, weights in self._iterate_bucket_weights(shapes, buckets):
            encoder.encode(buckets[batch], SYMBOL_MODEL, weights)
            encoder.encode(offsets[batch], SYMBOL_MODEL, self.code_weights[shapes[batch], buckets[batch]])
        return symbols

    def read_tokens(self, count: int, map_size: tuple[int, int], reader: PayloadReader) -> np.ndarray:
        atoms = read_multiset(count, map_size, self.shape_weights, reader)
        shapes, buckets, offsets = atoms % len(self.prior), np.zeros(count, np.int32), np.zeros(count, np.int32)
        for batch, weights in self._iterate_bucket_weights(shapes, buckets):
            buckets[batch] = reader.read_symbols(weights)
            offsets[batch] = reader.read_symbols(self.code_weights[shapes[batch], buckets[batch]])
        # Only a corrupt payload selects padding, and the checksum of the symbols then rejects it.
        return np.column_stack([self.codes_by_norm.take(buckets * self.bucket_size + offsets, mode="clip"), atoms])

    def _iterate_bucket_weights(self, shapes: np.ndarray, buckets: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield growing batches with their weights. A reader fills `buckets` there before it takes the next item."""
        observed, expected = np.full((2, BUCKET_COUNT), float(PSEUDOCOUNT * PROBABILITY_SCALE))
        start = 0
        while start < len(shapes):
            batch = slice(start, start + min(TOKENS_PER_BATCH, 2 + start // 4))
            weights = self.bucket_weights[shapes[batch]]
            yield batch, weights * (observed / expected)
            observed += PROBABILITY_SCALE * np.bincount(buckets[batch], minlength=BUCKET_COUNT)
            expected += weights.sum(axis=0)
            start = batch.stop
