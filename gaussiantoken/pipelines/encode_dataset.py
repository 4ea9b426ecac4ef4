"""Encode a data set to token shards, on any number of ranks. Rerunning the job resumes it."""

import hashlib
import logging
import os
from collections.abc import Container, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from gaussiantoken.data.discovery import TRAINING_SPLITS, open_source, open_split
from gaussiantoken.data.loaders import EvaluationBatches, get_default_batch_size
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.data.workers import prefetch_batches
from gaussiantoken.errors import InputError
from gaussiantoken.images.image_io import ImageDecodeError
from gaussiantoken.models.tokenizer import GaussianTokenizer
from gaussiantoken.pipelines.augmentation import Augmentation, get_augmentation
from gaussiantoken.serialization import shards
from gaussiantoken.utils.distributed import DistributedContext
from gaussiantoken.utils.mappings import describe_changes
from gaussiantoken.utils.outputs import OutputDirectory, OutputKind
from gaussiantoken.utils.pixels import to_float
from gaussiantoken.utils.precision import enforce_float32
from gaussiantoken.utils.validation import check_size

log = logging.getLogger(__name__)

# Enough shards to occupy many ranks, and few enough for a reader to keep all of them open.
MAX_SHARD_COUNT, MIN_SHARD_SIZE = 128, 1024
SHARD_DIRECTORY = OutputKind("a directory of token shards", lambda path: (path / shards.MANIFEST_FILE).exists())


class LoadedBatch(NamedTuple):
    pixels: Tensor  # uint8 [b, 3, crop size, crop size], of the images that could be decoded
    content_hashes: bytes  # the concatenated hashes of all its files
    decode_errors: dict[int, str]  # error messages, by index in the source


def write_token_shards(
    tokenizer: GaussianTokenizer,
    data: str | os.PathLike[str],
    output_directory: str | os.PathLike[str],
    *,
    split: str | None = None,
    crop: str = "adm",
    size: int | None = None,
    budget: int | None = None,
    augment: str | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
) -> None:
    """Write shards for `TokenShards`. Under a launcher, call it on every rank, with a shared `output_directory`."""
    output, distributed = OutputDirectory(output_directory, SHARD_DIRECTORY), DistributedContext()
    size = size or tokenizer.config.image_size
    check_size((size, size))
    augmentation = get_augmentation(augment)
    budget = tokenizer.converter.resolve_budget((size, size), budget)
    distributed.run_on_main_rank(output.check)
    tokenizer.to(distributed.device)
    source = distributed.run_on_main_rank(
        lambda: open_source(data, TRAINING_SPLITS) if split is None else open_split(data, split)
    )
    log.info("Encoding %s", source.description)
    writer = ShardWriter(tokenizer, source, crop, size, augmentation, budget, output.path)
    batch_size = batch_size or get_default_batch_size(size, distributed.device)
    with ExitStack() as cleanup:
        distributed.run_on_main_rank(lambda: cleanup.enter_context(output.acquire()))
        distributed.run_on_main_rank(writer.write_or_check_manifest)
        distributed.run_on_all_ranks(source.prepare)
        distributed.run_on_all_ranks(lambda: writer.write_rank_shards(distributed, batch_size, workers))
        distributed.run_on_main_rank(writer.verify_shards)


class ShardWriter:
    """The steps of `write_token_shards`. Each shard has a contiguous range of the source's images, with all views."""

    def __init__(
        self,
        tokenizer: GaussianTokenizer,
        source: ImageSource,
        crop: str,
        size: int,
        augmentation: Augmentation,
        budget: int | None,
        directory: Path,
    ) -> None:
        self._tokenizer, self._source, self._budget, self._directory = tokenizer, source, budget, directory
        self._crop, self._size, self._augmentation = crop, size, augmentation
        self._batches = EvaluationBatches(source, crop, augmentation.get_crop_size(size))
        self._ranges = _split_range(range(len(source)), max(MIN_SHARD_SIZE, -(-len(source) // MAX_SHARD_COUNT)))

    def write_or_check_manifest(self) -> None:
        """Write the manifest, or raise if the directory has one with other settings."""
        labels = np.zeros(0, np.int64) if self._source.labels is None else self._source.labels
        manifest: dict[str, Any] = shards.describe_tokens(self._tokenizer, self._size) | {
            "crop": self._crop,
            "size": self._size,
            "augment": self._augmentation.name,
            "view_count": self._augmentation.view_count,
            "budget": self._budget,
            "classes": int(labels.max(initial=-1)) + 1,
            "class_names": self._source.class_names,
            "shards": len(self._ranges),
            "images": _hash_bytes(self._source.hash_names().tobytes() + labels.tobytes()),
        }
        if not (self._directory / shards.MANIFEST_FILE).exists():
            shards.write_manifest(self._directory, manifest)
        stored = shards.read_manifest(self._directory)
        if changes := describe_changes(stored, stored | manifest):
            details = ", ".join(f"{key} ({stored.get(key)!s:.40} -> {manifest[key]!s:.40})" for key in changes)
            raise InputError(f"the shards in {self._directory} differ in {details}: choose another --out")
        if stored["format_version"] < shards.FORMAT_VERSION:
            shards.write_manifest(self._directory, manifest)

    def write_rank_shards(self, distributed: DistributedContext, batch_size: int, workers: int | None) -> None:
        """Encode each of this rank's shards that is missing, damaged or stale."""
        shard_indices = range(distributed.rank, len(self._ranges), distributed.world_size)
        rank_shards = tqdm(shard_indices, "checking", disable=not distributed.is_main, delay=2)
        images_per_batch = max(1, batch_size // self._augmentation.view_count)
        pending = {}
        for index in rank_shards:
            metadata = shards.read_shard_metadata(self._directory, index)
            if not metadata or self._is_stale(index, metadata):
                pending[index] = _split_range(self._ranges[index], images_per_batch)
            elif "names" not in metadata["crc32"]:
                self._add_names(index, metadata)
        for index in pending:
            shards.check_shard_writable(self._directory, index)
        keys = list(chain.from_iterable(pending.values()))
        loader = prefetch_batches(partial(_load_batch, self._batches), keys, workers, distributed.device)
        progress = tqdm(
            total=sum(map(len, keys)), desc="encoding", unit="image", disable=not distributed.is_main, delay=1
        )
        with closing(loader), progress, enforce_float32(distributed.device):
            for index, shard_keys in pending.items():
                self._write_shard(index, islice(loader, len(shard_keys)), batch_size, progress)

    def verify_shards(self) -> None:
        """Check that every shard is complete, and log the skipped images."""
        shard_metadata = (shards.read_shard_metadata(self._directory, index) for index in range(len(self._ranges)))
        if len(metadata := list(filter(None, shard_metadata))) < len(self._ranges):
            raise InputError(f"{self._directory} lacks the shards of other ranks: all ranks must share that directory")
        errors = [error for shard in metadata for error in shard["unreadable"].values()]
        for error in errors:
            log.warning("Skipped an image: %s", error)
        if not (count := sum(shard["count"] for shard in metadata)):
            raise InputError("none of the images can be read")
        view_count = self._augmentation.view_count
        images = f"{count // view_count:,} images" + (f", in {view_count} views each" if view_count > 1 else "")
        log.info("%s has the tokens of %s; %d could not be read", self._directory, images, len(errors))

    def _is_stale(self, index: int, metadata: dict[str, Any]) -> bool:
        if metadata["content"] != _hash_bytes(_hash_images(self._source, self._ranges[index])):
            return True
        skipped_indices = [*map(int, metadata["unreadable"])]  # their errors may have been transient
        return bool(skipped_indices) and len(_load_batch(self._batches, skipped_indices).pixels) > 0

    def _add_names(self, index: int, metadata: dict[str, Any]) -> None:
        """Migrate a shard of format version 1, without encoding its images again."""
        source_indices = self._list_source_indices(index, {*map(int, metadata["unreadable"])})
        names = shards.to_name_array(map(self._source.get_name, source_indices))
        shards.check_shard_writable(self._directory, index)
        shards.add_shard_arrays(self._directory, index, {"names": names}, metadata)

    def _list_source_indices(self, index: int, skipped_indices: Container[int]) -> list[int]:
        """Return the index in the source for each item of shard `index`."""
        readable_indices = [image_index for image_index in self._ranges[index] if image_index not in skipped_indices]
        return np.repeat(readable_indices, self._augmentation.view_count).tolist()

    def _write_shard(self, index: int, batches: Iterable[LoadedBatch], batch_size: int, progress: tqdm) -> None:
        batch_arrays, content_hashes, decode_errors = [], b"", dict[int, str]()
        for batch in batches:
            crops = batch.pixels.to(self._tokenizer.device, non_blocking=True)
            for views in self._augmentation.make_views(crops, self._size).split(batch_size):
                tokens = self._tokenizer.encode(to_float(views), self._budget)
                batch_arrays.append(shards.to_arrays(self._tokenizer, tokens))
            content_hashes += batch.content_hashes
            decode_errors |= batch.decode_errors
            progress.update(len(crops) + len(batch.decode_errors))
        arrays = {name: np.concatenate([part[name] for part in batch_arrays]) for name in batch_arrays[0]}
        source_indices = self._list_source_indices(index, decode_errors)
        if (labels := self._source.labels) is not None:
            signed_dtype = np.min_scalar_type(min(int(labels.min()), -1 - int(labels.max()), -1))
            arrays["labels"] = labels[source_indices].astype(signed_dtype)
        arrays["names"] = shards.to_name_array(map(self._source.get_name, source_indices))
        metadata = {"count": len(source_indices), "content": _hash_bytes(content_hashes), "unreadable": decode_errors}
        shards.write_shard(self._directory, index, arrays, metadata)


def _load_batch(batches: EvaluationBatches, indices: Sequence[int]) -> LoadedBatch:
    """Load the images. After a decoding error, load them again one by one, and skip those that fail."""
    with suppress(ImageDecodeError):
        return LoadedBatch(batches(indices), _hash_images(batches.source, indices), {})
    images, decode_errors = [], {}
    for index in indices:
        try:
            images.append(batches([index]))
        except ImageDecodeError as error:
            decode_errors[index] = str(error)
    pixels = torch.cat(images) if images else torch.zeros(0, 3, batches.size, batches.size, dtype=torch.uint8)
    return LoadedBatch(pixels, _hash_images(batches.source, indices), decode_errors)


def _hash_images(source: ImageSource, indices: Sequence[int]) -> bytes:
    """Return the concatenated content hashes of the images."""
    hashes = []
    for index in indices:
        try:
            hashes.append(source.hash_content(index))
        except ImageDecodeError:
            hashes.append("unreadable")
    return "".join(hashes).encode()


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _split_range(indices: range, length: int) -> list[range]:
    return [indices[start : start + length] for start in range(0, len(indices), length)]
