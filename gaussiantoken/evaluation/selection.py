"""Select and fingerprint the images that an evaluation uses."""

import logging
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from gaussiantoken.data.discovery import EVALUATION_SPLITS, TRAINING_SPLITS, DataSplits, open_on_all_ranks
from gaussiantoken.data.fingerprints import ContentIndex
from gaussiantoken.data.history import find_training_overlap
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.data.spec import ImageData
from gaussiantoken.data.workers import resolve_worker_count
from gaussiantoken.errors import InputError
from gaussiantoken.models.tokenizer import GaussianTokenizer
from gaussiantoken.utils.distributed import DistributedContext

log = logging.getLogger(__name__)


class ImageSelection(NamedTuple):
    source: ImageSource  # without labels
    indices: np.ndarray  # of the images to evaluate
    description: str


def select_images(
    tokenizer: GaussianTokenizer | None,
    data: ImageData,
    split: str | None,
    workers: int | None = 0,
) -> ImageSelection:
    """Select the images to evaluate. Under a launcher, call it on all ranks.

    All images of an evaluation split or an explicit `split` are used. Otherwise the training images of `tokenizer`
    are excluded.
    """
    distributed = DistributedContext()
    (source,) = open_on_all_ranks(data, lambda splits: [_open_split(splits, split)], distributed)
    if split is not None:
        return ImageSelection(source, np.arange(len(source)), source.description)
    contents = ContentIndex(source, resolve_worker_count(workers, distributed.device))
    provenance = {} if tokenizer is None else tokenizer.provenance
    name = str(data) if isinstance(data, str | os.PathLike) else "the dataset"
    return ImageSelection(source, *distributed.run_on_main_rank(lambda: _select_unseen(contents, provenance, name)))


def _open_split(splits: DataSplits, split: str | None) -> ImageSource:
    name = splits.choose_split(EVALUATION_SPLITS + TRAINING_SPLITS) if split is None else splits.resolve_split(split)
    source = splits.open_split(name, with_labels=False)
    splits.log_omissions()
    return source


def _select_unseen(contents: ContentIndex, provenance: Mapping[str, Any], data_name: str) -> tuple[np.ndarray, str]:
    source, all_indices = contents.source, np.arange(len(contents.source))
    if source.split in EVALUATION_SPLITS:
        if "images" in provenance and (count := find_training_overlap(contents, provenance).trained.sum()):
            log.warning("The model was trained on at least %d of the %s", count, source.description)
        return all_indices, source.description

    overlap = find_training_overlap(contents, provenance)
    held_out = contents.deduplicate_indices(np.flatnonzero(overlap.held_out & overlap.unseen))
    if len(held_out) and (overlap.has_holdout or overlap.unverified.any()):
        return held_out, f"the {len(held_out):,} held-out images, of {source.description}"
    if source.split is not None:
        raise InputError(f"{data_name} has only a train split: pass --split train to evaluate on it")
    unseen = np.flatnonzero(overlap.unseen)
    if not len(unseen):
        raise InputError(
            f"the model was trained on images in {data_name}, and none there is known to be held out: evaluate on "
            "other images, or pass --split all to include training images"
        )
    if len(unseen) < len(source):
        return unseen, f"the {len(unseen):,} images not recognized as training images, of {source.description}"
    return all_indices, source.description


def hash_images(source: ImageSource, indices: np.ndarray, distributed: DistributedContext) -> str:
    """Return the sum of the images' content hashes, which is independent of their order and of the rank count."""
    rank_indices = indices[distributed.get_rank_slice(len(indices))]
    progress = tqdm(rank_indices, "hashing", unit="image", disable=not distributed.is_main, delay=2)
    total = distributed.run_on_all_ranks(lambda: sum(int(source.hash_content(int(index)), 16) for index in progress))
    return f"{sum(distributed.gather_objects(total)):x}"
