"""Look up images by content, without reading every file."""

import base64
from collections.abc import Iterable
from contextlib import closing
from functools import cached_property
from hashlib import sha256

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from tqdm import tqdm

from gaussiantoken.data.sources.base import ImageSource, iterate_readable
from gaussiantoken.data.workers import prefetch_batches

# A fingerprint is a uint64: the low 24 bits of the image's size in bytes, then the first 40 bits of its SHA-256.
HASH_BITS = 40
HASH_MASK = np.uint64((1 << HASH_BITS) - 1)
SIZE_MASK = (1 << 64 - HASH_BITS) - 1
UNREADABLE = 0
HASHING_BATCH_SIZE, DECODING_BATCH_SIZE = 2048, 256
# A source within both limits may be read in full at start-up.
MAX_SCAN_COUNT, MAX_SCAN_BYTES = 1 << 16, 1 << 30


class ContentIndex:
    """The fingerprints of a source's images, each computed at most once.

    They are of the files, or of the pixels if `by_pixels` is True or the source has no files. Pixels are decoded in
    `worker_count` processes.
    """

    def __init__(self, source: ImageSource, worker_count: int = 0, by_pixels: bool = False) -> None:
        self.source, self.worker_count, self.by_pixels = source, worker_count, by_pixels or source.is_decoded
        self._fingerprints = np.zeros(len(source), np.uint64)
        self._is_computed = np.zeros(len(source), bool)

    @cached_property
    def pixel_index(self) -> "ContentIndex":
        """The index of the same source by pixels."""
        return self if self.by_pixels else ContentIndex(self.source, self.worker_count, by_pixels=True)

    @cached_property
    def sizes(self) -> np.ndarray:
        indices = np.arange(len(self.source))
        # The size of the pixels is known only after decoding, which also gives the fingerprint.
        return _get_sizes(self.get_fingerprints(indices)) if self.by_pixels else self.source.get_sizes(indices)

    @cached_property
    def file_name_hashes(self) -> np.ndarray:
        return self.source.hash_names(directories=False)

    @property
    def is_small(self) -> bool:
        """Whether the source is within MAX_SCAN_COUNT and MAX_SCAN_BYTES."""
        return len(self.source) <= MAX_SCAN_COUNT and int(self.sizes.sum()) <= MAX_SCAN_BYTES

    def get_fingerprints(self, indices: np.ndarray) -> np.ndarray:
        uncomputed_indices = indices[~self._is_computed[indices]]
        batch_size = DECODING_BATCH_SIZE if self.by_pixels else HASHING_BATCH_SIZE
        starts = range(0, len(uncomputed_indices), batch_size)
        batches = [uncomputed_indices[start : start + batch_size] for start in starts]
        if self.by_pixels and self.worker_count and len(batches) > 1:
            results = prefetch_batches(self._hash_batch, batches, self.worker_count, torch.device("cpu"))
        else:
            results = (self._hash_batch(batch) for batch in batches)
        with closing(results), tqdm(desc="hashing", total=len(uncomputed_indices), unit="image", delay=2) as progress:
            for batch, result in zip(batches, results, strict=True):
                self._fingerprints[batch] = np.frombuffer(result, np.uint64)
                progress.update(len(batch))
        self._is_computed[uncomputed_indices] = True
        return self._fingerprints[indices]

    def deduplicate_indices(self, indices: np.ndarray) -> np.ndarray:
        """Return the sorted `indices` with only the first image of each content."""
        return np.sort(indices[np.unique(self.get_fingerprints(indices), return_index=True)[1]])

    def find_matches(self, fingerprints: np.ndarray) -> np.ndarray:
        """Return the indices of the images with one of `fingerprints`. Only files of a matching size are read."""
        sizes = _get_sizes(fingerprints)
        if not len(sizes):
            return sizes
        candidates = np.arange(len(self.source))
        # Where most files would match, as in an uncompressed format, filtering by size saves no reads.
        sample = candidates[:: max(1, len(candidates) // 256)]
        if not self.by_pixels and np.isin(self.source.get_sizes(sample) & SIZE_MASK, sizes).mean() < 0.75:
            candidates = candidates[np.isin(self.sizes & SIZE_MASK, sizes)]
        valid_fingerprints = pa.array(fingerprints[fingerprints != UNREADABLE])  # a hash lookup, where numpy would sort
        is_match = pc.is_in(self.get_fingerprints(candidates), valid_fingerprints)
        return candidates[is_match.to_numpy(zero_copy_only=False)]

    def _hash_batch(self, indices: np.ndarray) -> bytes:
        """Return the fingerprints as bytes, because a data loader would convert an array to a tensor."""
        source = self.source
        contents = iterate_readable(source.read_pixels, indices) if self.by_pixels else source.iterate_contents(indices)
        return compute_fingerprints(contents).tobytes()


def compute_fingerprints(contents: Iterable[bytes | None]) -> np.ndarray:
    """Return uint64 [count], with UNREADABLE for None."""
    rows = [(0, bytes(32)) if content is None else (len(content), sha256(content).digest()) for content in contents]
    sizes, digests = zip(*rows, strict=True)
    hashes = np.frombuffer(b"".join(digests), ">u8")[::4] >> np.uint64(64 - HASH_BITS)
    return np.array(sizes, np.uint64) << np.uint64(HASH_BITS) | hashes


def encode_fingerprints(fingerprints: np.ndarray) -> str:
    return base64.b64encode(np.unique(fingerprints).astype("<u8").tobytes()).decode()


def decode_fingerprints(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u8")


def _get_sizes(fingerprints: np.ndarray) -> np.ndarray:
    """Return the low 24 bits of each size."""
    return (fingerprints >> np.uint64(HASH_BITS)).astype(np.int64)
