"""Select the training images that are held out for validation, and exclude their duplicates from training."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gaussiantoken.data.content_sample import ContentSample
from gaussiantoken.data.fingerprints import ContentIndex, encode_fingerprints
from gaussiantoken.data.history import HOLDOUT_FRACTION, HoldoutRecord, find_training_overlap
from gaussiantoken.data.sources.base import ImageSource, hash_name
from gaussiantoken.errors import InputError
from gaussiantoken.images.image_io import ImageDecodeError

log = logging.getLogger(__name__)

MIN_HOLDOUT_COUNT, MAX_HOLDOUT_COUNT = 8, 512
MAX_RECORDED_COUNT = 4096  # training images whose fingerprints a model stores: 44 kB
# A run resumes with up to this fraction of its images missing, so that users can delete damaged files.
MAX_MISSING_FRACTION = 0.01
CHANGED_IMAGES = "the training images are not the same as when the run in this directory started"


class Holdout(NamedTuple):
    validation: np.ndarray  # indices into the source
    excluded: np.ndarray  # neither trained nor validated on: copies of held-out images, and those of earlier runs
    name_hashes: np.ndarray  # uint64 [count], the hash of each image name
    record: HoldoutRecord
    provenance_entry: dict[str, Any]  # a new run's entry for `history.add_run`
    content_sample: ContentSample | None = None  # if the source is named by index

    @property
    def training(self) -> np.ndarray:
        return np.delete(np.arange(len(self.name_hashes)), np.union1d(self.validation, self.excluded))

    def state_dict(self) -> dict[str, Any]:
        """Return the checkpoint entry. Its "validation" has all indices outside training, including "excluded"."""
        return {
            "names": torch.from_numpy(self.name_hashes.view(np.int64).copy()),
            "validation": torch.from_numpy(np.union1d(self.validation, self.excluded)),
            "excluded": torch.from_numpy(self.excluded),
            "record": self.record,
            **({} if self.content_sample is None else {"content_sample": self.content_sample.state_dict()}),
        }


def select_holdout(
    source: ImageSource,
    provenance: Mapping[str, Any] | None = None,
    evaluation_sources: Sequence[ImageSource] = (),
    worker_count: int = 0,
) -> Holdout:
    """Hold out the readable images with the lowest name hashes. The result depends on no seed, order or location.

    Args:
        source: The training images.
        provenance: Of the model to fine-tune. Its held-out images stay held out; its training images are ineligible.
        evaluation_sources: Splits whose images are not trained on if `source` has copies of them.
        worker_count: Processes that decode images, if they are identified by their pixels.
    """
    if len(source) < 2:
        raise InputError(f"training needs at least 2 images, since some are held out; found {source.description}")
    content_index, name_hashes = ContentIndex(source, worker_count), source.hash_names()
    overlap = find_training_overlap(content_index, provenance or {})
    is_excluded = overlap.held_out | _find_evaluation_duplicates(content_index, evaluation_sources)
    order = np.argsort(name_hashes, kind="stable")
    holdout_count = min(max(round(HOLDOUT_FRACTION * len(source)), MIN_HOLDOUT_COUNT), MAX_HOLDOUT_COUNT)
    holdout_count = min(holdout_count, max(1, len(source) // 5))
    eligible_indices = order[(overlap.unseen & (overlap.held_out | ~is_excluded))[order]]
    selected_indices = _select_readable_images(
        source, eligible_indices, holdout_count, is_required=len(eligible_indices) == len(source)
    )
    if not len(selected_indices):
        log.warning("The initial model may have been trained on all of these images, so validation may be biased")
        selected_indices = _select_readable_images(source, order, holdout_count, is_required=True)
    duplicate_indices = _find_duplicates(content_index, selected_indices)
    validation = content_index.deduplicate_indices(duplicate_indices)
    is_excluded[duplicate_indices] = True
    training = order[~is_excluded[order]]
    if not len(training):
        raise InputError(
            f"no training images remain: the {source.description} are all held out, by this run or by the initial "
            "model, or are copies of held-out images. Add other images"
        )
    is_excluded[validation] = False
    provenance_entry = {
        "held_out": encode_fingerprints(content_index.get_fingerprints(validation)),
        "training": encode_fingerprints(content_index.get_fingerprints(training[:MAX_RECORDED_COUNT])),
        "training_count": len(training),
        "is_complete": len(training) <= MAX_RECORDED_COUNT,
    }
    if content_index.by_pixels:
        provenance_entry["by_pixels"] = True
    else:
        pixel_fingerprints = content_index.pixel_index.get_fingerprints(validation)
        provenance_entry["held_out_pixels"] = encode_fingerprints(pixel_fingerprints)
    content_sample = ContentSample.from_index(content_index) if source.is_named_by_index else None
    record = {source.hash_content(image): _hash_file_name(source.get_name(image)) for image in validation.tolist()}
    return Holdout(validation, np.flatnonzero(is_excluded), name_hashes, record, provenance_entry, content_sample)


def resume_holdout(source: ImageSource, state: dict[str, Any], unreadable_count: int, worker_count: int = 0) -> Holdout:
    """Return the holdout of a checkpoint's `state`, if `source` still has its images."""
    content_sample = _check_content_sample(source, state, worker_count)
    old_name_hashes, name_hashes = state["names"].numpy().view(np.uint64), source.hash_names()
    new_indices, missing_count = (
        np.flatnonzero(~np.isin(name_hashes, old_name_hashes)),
        int((~np.isin(old_name_hashes, name_hashes)).sum()),
    )

    def remap_indices(old_indices: np.ndarray) -> np.ndarray:
        is_unchanged = np.array_equal(name_hashes, old_name_hashes)  # shards in different directories can share a name
        return old_indices if is_unchanged else np.flatnonzero(np.isin(name_hashes, old_name_hashes[old_indices]))

    old_excluded = state["excluded"].numpy() if "excluded" in state else np.zeros(0, np.int64)
    old_validation = np.setdiff1d(state["validation"].numpy(), old_excluded)
    candidates = remap_indices(old_validation).tolist()
    validation = [index for index in candidates if source.hash_content(index) in state["record"]]
    if len(new_indices):
        example = source.get_location(int(new_indices[0]))
        difference = f"{len(new_indices):,} are new, such as {example}, and {missing_count:,} are missing"
    elif missing_count > unreadable_count + MAX_MISSING_FRACTION * len(old_name_hashes):
        difference = f"{missing_count:,} of {len(old_name_hashes):,} are missing"
    elif 2 * len(validation) <= len(old_validation):
        difference = "the names match, but the content has changed"
    else:
        excluded = np.setdiff1d(remap_indices(old_excluded), validation)
        return Holdout(np.array(validation), excluded, name_hashes, state["record"], {}, content_sample)
    raise InputError(
        f"{CHANGED_IMAGES}: {difference}. "
        "Select the same images with --train-data, or choose another --out; train.init_from loads its weights"
    )


def _check_content_sample(source: ImageSource, state: dict[str, Any], worker_count: int) -> ContentSample | None:
    """Return the sample in a checkpoint's `state`, if `source` has the same images at its indices."""
    sample = ContentSample.from_state_dict(state["content_sample"]) if "content_sample" in state else None
    difference: str | None = None
    if source.is_named_by_index != (sample is not None):
        difference = "it read a path, and data is a dataset" if sample is None else "it read a dataset, not a path"
    elif sample is not None:
        difference = sample.describe_difference(ContentIndex(source, worker_count))
    if difference is not None:
        raise InputError(
            f"{CHANGED_IMAGES}: {difference}. Pass the same data in the same order, or choose another output "
            "directory; train.init_from loads its weights"
        )
    return sample


def _hash_file_name(name: str) -> str:
    return hash_name(name.rpartition("/")[2].encode(errors="surrogateescape"))[::-1].hex()


def _select_readable_images(source: ImageSource, candidates: np.ndarray, count: int, is_required: bool) -> np.ndarray:
    """Return the first `count` candidates that decode. If `is_required`, fewer raise InputError."""
    selected_indices: list[int] = []
    first_error = None
    for index in candidates[: 10 * count + 100].tolist():
        try:
            source.load_image(index)
        except ImageDecodeError as error:  # it remains a training image, and training reports it
            first_error = first_error or error
            continue
        selected_indices.append(index)
        if len(selected_indices) == count:
            break
    if is_required and len(selected_indices) < count:
        raise InputError(f"too few of the {source.description} can be read: {first_error}")
    return np.array(selected_indices, dtype=np.int64)


def _find_duplicates(content_index: ContentIndex, selected_indices: np.ndarray) -> np.ndarray:
    """Return the selected images with their duplicates. Above half of the source, drop the most duplicated ones."""
    duplicate_indices = content_index.find_matches(content_index.get_fingerprints(selected_indices))
    fingerprints, counts = np.unique(content_index.get_fingerprints(duplicate_indices), return_counts=True)
    order = np.argsort(counts, kind="stable")
    retained_count = max(1, int((np.cumsum(counts[order]) <= len(content_index.source) // 2).sum()))
    return duplicate_indices[
        np.isin(content_index.get_fingerprints(duplicate_indices), fingerprints[order[:retained_count]])
    ]


def _find_evaluation_duplicates(content_index: ContentIndex, evaluation_sources: Sequence[ImageSource]) -> np.ndarray:
    """Return a bool [count] mask of the duplicates of evaluation images. Only small sources are compared."""
    is_duplicate = np.zeros(len(content_index.source), bool)
    for source in evaluation_sources:
        index = content_index.pixel_index if source.is_decoded else content_index
        evaluation_index = ContentIndex(source, index.worker_count, index.by_pixels)
        if index.is_small and evaluation_index.is_small:
            candidates = np.flatnonzero(np.isin(evaluation_index.sizes, index.sizes))
            is_duplicate[index.find_matches(evaluation_index.get_fingerprints(candidates))] = True
    if is_duplicate.sum() > len(is_duplicate) - 2:
        log.warning("The train split is a copy of the evaluation images, so evaluation will measure training images")
        return np.zeros_like(is_duplicate)
    return is_duplicate
