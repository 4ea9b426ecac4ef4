"""Record the training and held-out images in a model's provenance, and recognize them in a source.

A model's provenance has one entry for each run, newest first, in two lists:

    kept_out   {content hash: file name hash} of the held-out images
    images     {"held_out": fingerprints, "training": fingerprints, "training_count": n, "is_complete": bool}

The oldest runs have no entry under "images" if they predate that list. The fingerprints are of files, unless a run on
decoded images has "by_pixels": true. Newer runs on files also have "held_out_pixels", the fingerprints of pixels.
"""

import logging
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from gaussiantoken.data.fingerprints import HASH_BITS, HASH_MASK, ContentIndex, decode_fingerprints

log = logging.getLogger(__name__)

type HoldoutRecord = dict[str, str]

HOLDOUT_FRACTION = 0.02
# Large data sets share a few files by chance. Matches of a sample count only if they imply this fraction of overlap.
MIN_OVERLAP_FRACTION = 0.02


class TrainingOverlap(NamedTuple):
    """Masks over a source, bool [count]."""

    held_out: np.ndarray  # held out by some run of the model
    trained: np.ndarray  # recognized as training images
    unverified: np.ndarray  # possibly trained on: the source overlaps a run that recorded only a sample
    has_holdout: bool  # most of some run's held-out images are in the source

    @property
    def unseen(self) -> np.ndarray:
        return ~(self.trained | self.unverified)


def add_run(provenance: Mapping[str, Any], record: HoldoutRecord, images: dict[str, Any]) -> dict[str, Any]:
    """Return `provenance` with a new run. A fine-tuned model has also seen the images of its earlier runs."""
    runs = {"kept_out": [record, *provenance.get("kept_out", [])], "images": [images, *provenance.get("images", [])]}
    return {**provenance, **runs}


def find_training_overlap(content_index: ContentIndex, provenance: Mapping[str, Any]) -> TrainingOverlap:
    """Return which images of `content_index.source` the model with `provenance` has held out or trained on."""
    count = len(content_index.source)
    held_out, trained, unverified = (np.zeros(count, bool) for _ in range(3))
    has_holdout = False
    for index, record, entry in _list_comparable_runs(content_index, provenance):
        holdout = (
            index.find_matches(decode_fingerprints(entry["held_out"]))
            if entry
            else _find_holdout_by_hash(index, record)
        )
        _, copy_ids, copy_counts = np.unique(index.get_fingerprints(holdout), return_inverse=True, return_counts=True)
        is_holdout_found = 2 * len(copy_counts) > len(record)
        has_holdout |= is_holdout_found
        held_out[holdout] = True
        if entry is None:
            # Such a run trained on the copies of its held-out images, and on the held-out images of earlier runs.
            if is_holdout_found or len(holdout) / HOLDOUT_FRACTION >= MIN_OVERLAP_FRACTION * count:
                unverified |= ~np.isin(np.arange(count), holdout[copy_counts[copy_ids] == 1])
        elif is_holdout_found and not entry["is_complete"]:
            unverified |= ~held_out
        else:
            sample = decode_fingerprints(entry["training"])
            matches = index.find_matches(sample)
            trained[matches] = True
            overlap = (len(matches) + len(holdout)) * entry["training_count"] / max(1, len(sample) + len(record))
            if not entry["is_complete"] and overlap >= MIN_OVERLAP_FRACTION * count:
                unverified |= ~held_out
    return TrainingOverlap(held_out, trained, unverified, has_holdout)


def _list_comparable_runs(
    content_index: ContentIndex, provenance: Mapping[str, Any]
) -> list[tuple[ContentIndex, HoldoutRecord, dict[str, Any] | None]]:
    """Return each run's record and entry, oldest first, with the index that has their kind of fingerprints."""
    records, entries = provenance.get("kept_out", []), provenance.get("images", [])
    runs: list[tuple[ContentIndex, HoldoutRecord, dict[str, Any] | None]] = []
    for record, entry in zip_longest(records, entries[: len(records)]):
        if entry and entry.get("by_pixels"):
            runs.append((content_index.pixel_index, record, entry))
        elif not content_index.by_pixels:
            runs.append((content_index, record, entry))
        elif entry and "held_out_pixels" in entry:
            held_out_only = {"held_out": entry["held_out_pixels"], "training": "", "is_complete": False}
            runs.append((content_index, record, entry | held_out_only))
    if len(runs) < len(records):
        log.warning(
            "The model identifies its training and held-out images by their files, so they cannot be recognized among "
            "the %s. To exclude them, pass a path, or a dataset without transforms",
            content_index.source.description,
        )
    return runs[::-1]


def _find_holdout_by_hash(content_index: ContentIndex, record: HoldoutRecord) -> np.ndarray:
    """Find held-out images by their hashes alone. In a large source, only files of the same name are read."""
    if content_index.is_small:
        candidates = np.arange(len(content_index.source))
    else:
        names = np.array([int(name, 16) for name in record.values()], dtype=np.uint64)
        candidates = np.flatnonzero(np.isin(content_index.file_name_hashes, names))
    hashes = np.array([int(content[: HASH_BITS // 4], 16) for content in record], dtype=np.uint64)
    return candidates[np.isin(content_index.get_fingerprints(candidates) & HASH_MASK, hashes)]
