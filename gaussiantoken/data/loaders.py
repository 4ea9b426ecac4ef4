"""Batch loading. A training batch is a function of the step, so a run resumes exactly on any number of ranks."""

import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gaussiantoken.config.schema import DataConfig
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.errors import InputError
from gaussiantoken.images.crops import EVALUATION_CROPS, RandomResizedCrop, crop_adm, crop_randomly
from gaussiantoken.images.image_io import APPLY_METADATA, DecodeOptions, ImageDecodeError, stack_pixels

# A data set whose decoded size is within this limit is decoded only once in each process.
MAX_DECODED_BYTES = 1 << 28
MIN_THREADED_BYTES = 1 << 15  # of an average file. Smaller ones spend most of their time under the GIL.
MIN_REDUCED_CENTER_PIXELS = 1 << 20  # a reduction can shift the center crop by a pixel, so smaller images avoid it
MAX_CONSECUTIVE_DECODE_ERRORS = 1000
PIXELS_PER_BATCH = {"cpu": 1 << 18, "cuda": 1 << 21}  # outside training


class TrainingBatch(NamedTuple):
    pixels: Tensor  # uint8 [b, 3, size, size]
    decode_errors: list[str]  # the error message of each image that was replaced


class Sample(NamedTuple):
    number: int  # in the whole run
    order: np.ndarray  # the image indices of its epoch
    offset: int  # in `order`


class BatchLoader:
    source: ImageSource

    def _map_images[T](self, load_image: Callable[[T], Image.Image], keys: Sequence[T]) -> list[Image.Image]:
        """Load large files on torch's thread count, which is 1 in a data worker."""
        if (thread_count := min(torch.get_num_threads(), len(keys))) <= 1 or not self._has_large_files:
            return list(map(load_image, keys))
        # Each thread's `catch_warnings` may restore the filters of another. This one restores the caller's.
        with warnings.catch_warnings(), ThreadPoolExecutor(thread_count) as pool:
            return list(pool.map(load_image, keys))

    @cached_property
    def _has_large_files(self) -> bool:
        indices = np.linspace(0, len(self.source) - 1, 16, dtype=np.int64)
        return self.source.is_thread_safe and self.source.get_sizes(indices).mean() >= MIN_THREADED_BYTES


class TrainingBatches(BatchLoader):
    """The samples at `rank_offsets` in each step's batch. Batches span epochs, and each epoch is reshuffled."""

    def __init__(
        self,
        source: ImageSource,
        indices: np.ndarray,
        config: DataConfig,
        size: int,
        seed: int,
        batch_size: int,
        rank_offsets: range,
    ) -> None:
        self.source, self.indices, self.config, self.size, self.seed = source, indices, config, size, seed
        self.batch_size, self.rank_offsets = batch_size, rank_offsets
        self._epoch, self._order = -1, indices
        self._decoded_cache: dict[int, Image.Image] = {}

    def __call__(self, step: int) -> TrainingBatch:
        errors: list[str] = []
        samples = [self._locate_sample(step * self.batch_size + offset) for offset in self.rank_offsets]
        images = self._map_images(partial(self._load_sample, errors=errors), samples)
        return TrainingBatch(stack_pixels(images), errors)

    def _locate_sample(self, sample_index: int) -> Sample:
        epoch, epoch_offset = divmod(sample_index, len(self.indices))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self.seed, 0, epoch]).permutation(self.indices)
        return Sample(sample_index, self._order, epoch_offset)

    def _load_sample(self, sample: Sample, errors: list[str]) -> Image.Image:
        for attempt in range(min(MAX_CONSECUTIVE_DECODE_ERRORS, len(self.indices))):
            generator = np.random.default_rng([self.seed, 1, sample.number])
            try:
                image = self._load_crop(int(sample.order[(sample.offset + attempt) % len(self.indices)]), generator)
                break
            except ImageDecodeError as error:
                errors.append(str(error))
        else:
            raise InputError(f"{attempt + 1} consecutive training images cannot be read. Last error: {errors[-1]}")
        is_flipped = self.config.flip and generator.random() < 0.5
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if is_flipped else image

    def _load_crop(self, index: int, generator: np.random.Generator) -> Image.Image:
        """A JPEG file is decoded at the smallest scale that its crop allows, unless all of it stays in the cache."""
        size, cached = self.size, self._decoded_cache.get(index)
        if self.config.crop == "center":
            options = DecodeOptions(choose_reduction=self._choose_center_reduction)
            return cached or self._cache_image(index, crop_adm(self.source.load_image(index, options), size))
        if self.config.crop == "random":
            return crop_randomly(cached or self._cache_image(index, self.source.load_image(index)), size, generator)
        crop, is_reduced = RandomResizedCrop(size, generator), False

        def choose_reduction(full_size: tuple[int, int]) -> int:
            nonlocal is_reduced
            is_reduced = not self._fits_cache(full_size)
            return crop.choose_reduction(full_size) if is_reduced else 1

        image = cached or self.source.load_image(index, DecodeOptions(choose_reduction=choose_reduction))
        return crop.apply(image if cached or is_reduced else self._cache_image(index, image))

    def _choose_center_reduction(self, full_size: tuple[int, int]) -> int:
        return min(full_size) // self.size if math.prod(full_size) >= MIN_REDUCED_CENTER_PIXELS else 1

    def _cache_image(self, index: int, image: Image.Image) -> Image.Image:
        if self._fits_cache(image.size):
            self._decoded_cache[index] = image.copy()  # the copy drops the decoder's state
        return image

    def _fits_cache(self, image_size: tuple[int, int]) -> bool:
        return 4 * math.prod(image_size) * len(self.indices) <= MAX_DECODED_BYTES  # Pillow uses 4 bytes per pixel


class EvaluationBatches(BatchLoader):
    def __init__(self, source: ImageSource, crop: str, size: int, options: DecodeOptions = APPLY_METADATA) -> None:
        self.source, self.crop, self.size, self.options = source, EVALUATION_CROPS[crop], size, options

    def __call__(self, indices: Sequence[int]) -> Tensor:
        return stack_pixels(self._map_images(self._load_crop, indices))

    def _load_crop(self, index: int) -> Image.Image:
        return self.crop(self.source.load_image(int(index), self.options), self.size)


def get_default_batch_size(size: int, device: torch.device) -> int:
    return max(1, min(256, PIXELS_PER_BATCH.get(device.type, 1 << 19) // size**2))
