"""An image source over a map-style dataset. Its images are named by their indices."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.ImageFile import ImageFile
from torch import Tensor
from torch.utils.data import get_worker_info

from gaussiantoken.data.fingerprints import compute_fingerprints
from gaussiantoken.data.sources.base import ImageSource, serialize_pixels
from gaussiantoken.data.sources.dataset_files import unwrap_files
from gaussiantoken.data.sources.dataset_items import ItemImage, check_signed_range, convert_to_pillow, extract_image
from gaussiantoken.data.spec import MapStyleDataset
from gaussiantoken.errors import InputError
from gaussiantoken.images.image_io import APPLY_METADATA, DecodeOptions, ImageDecodeError, decode_image, load_rgb_image

PROBE_COUNT = 64  # evenly spaced items that are checked before a job starts


class DatasetSource(ImageSource):
    """Each rank opens its own, because a dataset need not be picklable. Messages refer to it as `dataset_name`."""

    is_named_by_index = True
    is_thread_safe = False

    def __init__(self, dataset: MapStyleDataset, dataset_name: str) -> None:
        count = len(dataset)
        super().__init__([f"{index:0{len(str(count))}d}" for index in range(count)], None)
        self._dataset, self._dataset_name = unwrap_files(dataset), dataset_name
        indices = np.linspace(0, count - 1, min(count, PROBE_COUNT), dtype=np.int64)
        self.is_decoded = any(isinstance(image, Image.Image | Tensor) for image in self._iterate_images(indices))
        self.kind = "decoded images" if self.is_decoded else "image files"
        check_signed_range(self._iterate_images(indices), dataset_name)
        self._signature = count, self._check_deterministic(indices).tobytes()

    def get_signature(self) -> object:
        return self._signature

    def get_location(self, index: int) -> str:
        return f"item {index} of {self._dataset_name}"

    def load_image(self, index: int, options: DecodeOptions = APPLY_METADATA) -> Image.Image:
        return self._convert_image(self._get_image(index), index, options)

    def get_sizes(self, indices: np.ndarray) -> np.ndarray:
        return np.array([self._get_size(index) for index in indices.tolist()], dtype=np.int64)

    def hash_content(self, index: int) -> str:
        """Unlike a fingerprint, this covers the EXIF orientation of a decoded image, since it changes the crop."""
        if not self.is_decoded:
            return super().hash_content(index)
        image, digest = self._get_image(index), hashlib.sha256()
        for is_upright in (False, True):
            digest.update(serialize_pixels(self._convert_image(image, index, DecodeOptions(is_upright, False))))
        return digest.hexdigest()[:32]

    def _read_bytes(self, index: int) -> bytes:
        if self.is_decoded or isinstance(image := self._get_image(index), Image.Image | Tensor):
            return self.read_pixels(index)
        return image.read_bytes() if isinstance(image, Path) else bytes(image)

    def _get_size(self, index: int) -> int:
        with suppress(ImageDecodeError, OSError):
            if self.is_decoded or isinstance(image := self._get_image(index), Image.Image | Tensor):
                return len(self.read_pixels(index))
            return image.stat().st_size if isinstance(image, Path) else len(image)
        return 0

    def _get_image(self, index: int) -> ItemImage:
        try:
            item = self._dataset[index]
        except (OSError, Image.DecompressionBombError) as error:  # the dataset opened a damaged or missing file
            raise ImageDecodeError(f"{self.get_location(index)} cannot be read: {error}") from error
        return extract_image(item, self.get_location(index))

    def _iterate_images(self, indices: np.ndarray) -> Iterator[ItemImage]:
        for index in indices.tolist():
            with suppress(ImageDecodeError):
                yield self._get_image(index)

    def _convert_image(self, image: ItemImage, index: int, options: DecodeOptions) -> Image.Image:
        location = self.get_location(index)
        if isinstance(image, Tensor):
            return convert_to_pillow(image)
        if isinstance(image, ImageFile) and _shares_file_offset(image):
            image = Path(str(image.filename))
        if isinstance(image, Image.Image):
            return load_rgb_image(image, location, options)
        if not isinstance(image, Path):
            return decode_image(bytes(image), location, options)
        try:
            return decode_image(image.read_bytes(), str(image), options)
        except OSError as error:
            raise ImageDecodeError(f"{image} cannot be read: {error.strerror or error}") from error

    def _check_deterministic(self, indices: np.ndarray) -> np.ndarray:
        """Return the fingerprints at `indices`, if a second read gives the same."""
        first, second = (compute_fingerprints(self.iterate_contents(indices)) for _ in range(2))
        if len(changed := indices[first != second]):
            raise InputError(
                f"{self.get_location(changed[0])} must be the same image on every read, but it changed, so held-out "
                "images could not be recognized nor a run resumed exactly. Remove random transforms from the dataset; "
                "the settings data.crop and data.flip augment reproducibly"
            )
        return first


def _shares_file_offset(image: ImageFile) -> bool:
    """Return whether a worker would load `image` through a file descriptor that it may share with other workers."""
    is_unloaded = bool(image.tile) and not image.tell() and not image.decoderconfig  # `draft` sets the latter
    return get_worker_info() is not None and is_unloaded and isinstance(image.filename, str) and bool(image.filename)
