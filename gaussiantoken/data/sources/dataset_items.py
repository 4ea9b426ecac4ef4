"""Find the image in an item of a map-style dataset. An ambiguous column, layout or value range is rejected."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import Tensor

from gaussiantoken.data.sources.parquet import IMAGE_COLUMNS
from gaussiantoken.errors import InputError
from gaussiantoken.images.image_io import to_pillow
from gaussiantoken.utils.filesystem import expand_path
from gaussiantoken.utils.pixels import to_pixels
from gaussiantoken.utils.validation import describe_value

type EncodedImage = bytes | pa.Buffer | Path
type ItemImage = EncodedImage | Image.Image | Tensor  # a tensor is [3, H, W], uint8 or float in [-1, 1]

IMAGE_KEYS = (*IMAGE_COLUMNS, "pixel_values")
CHANNEL_COUNTS = (1, 3)
MAX_MAGNITUDE = 1.01  # allows for rounding in a normalization
# Floats that never fall below this may be in [0, 1], with the overshoot of a bicubic resize, or in [-0.5, 0.5].
SIGNED_RANGE_THRESHOLD = -0.5
RANGE_HINT = "Return PIL images or uint8, or scale to [-1, 1], as Normalize(0.5, 0.5) does after ToTensor"


def extract_image(item: object, location: str) -> ItemImage:
    """Return the image of `item`: itself, the first element of a tuple or list, or the image column of a mapping."""
    if isinstance(item, tuple | list) and item:
        item = item[0]
    if isinstance(item, Mapping) and not _is_file_record(item):
        item = item[_get_image_key(item, location)]
    if isinstance(item, Mapping) and _is_file_record(item):
        item = item["path"] if item["bytes"] is None else item["bytes"]
    if isinstance(item, Image.Image | bytes | pa.Buffer):
        return item
    if isinstance(item, str | os.PathLike):
        return expand_path(item)
    if isinstance(item, Tensor | np.ndarray):
        return _convert_array(item, location)
    raise InputError(
        f"the image of {location} must be a PIL image, a tensor, an array, a path or encoded bytes, not "
        f"{describe_value(item)}. An item is an image, a tuple that starts with one, or a dict with one"
    )


def check_signed_range(images: Iterable[ItemImage], dataset_name: str) -> None:
    """Reject a sample of a dataset whose float images could be in [0, 1] as well as in [-1, 1]."""
    minima = [float(image.min()) for image in images if isinstance(image, Tensor) and image.is_floating_point()]
    if minima and min(minima) >= SIGNED_RANGE_THRESHOLD:
        raise InputError(
            f"the float images of {dataset_name} have no value below {min(minima):.3g} in {len(minima)} items, so "
            f"their range may be [0, 1] or [-1, 1]. {RANGE_HINT}"
        )


def convert_to_pillow(image: Tensor) -> Image.Image:
    return to_pillow(to_pixels(image.float()) if image.is_floating_point() else image)


def _is_file_record(item: Mapping[object, object]) -> bool:
    """Return whether `item` is a value of Hugging Face's `Image(decode=False)`."""
    return item.keys() == {"bytes", "path"}


def _get_image_key(row: Mapping[object, object], location: str) -> object:
    keys: list[object] = [key for key in row if key in IMAGE_KEYS]
    keys = keys or [key for key in row if isinstance(row[key], Image.Image)]
    if len(keys) > 1:
        raise InputError(f"the image of {location} may be {keys[0]!r} or {keys[1]!r}: remove all but one of these keys")
    if not keys:
        raise InputError(f"{location} must have the key 'image' or one PIL image, but its keys are {list(row)}")
    return keys[0]


def _convert_array(array: Tensor | np.ndarray, location: str) -> Tensor:
    if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
        array = torch.from_numpy(array.copy())  # the original may be read-only, or have negative strides
    if not isinstance(array, Tensor) or not (array.dtype == torch.uint8 or array.is_floating_point()):
        raise InputError(f"the image of {location} must be uint8, or float in [-1, 1], not {array.dtype}")
    if not array.is_cpu:
        raise InputError(f"the image of {location} must be on the CPU, not on {array.device}")
    image = _move_channels_first(array.detach().as_subclass(Tensor), location)
    if image.is_floating_point():
        low, high = map(float, image.aminmax())
        if not -MAX_MAGNITUDE <= low <= high <= MAX_MAGNITUDE:
            raise InputError(
                f"the float image of {location} must be in [-1, 1], but spans {low:.4g} to {high:.4g}. {RANGE_HINT}"
            )
    return image.expand(3, -1, -1)


def _move_channels_first(image: Tensor, location: str) -> Tensor:
    if image.ndim == 2 and image.numel():
        return image[None]
    axes = [axis for axis in (0, 2) if image.ndim == 3 and image.numel() and image.shape[axis] in CHANNEL_COUNTS]
    if len(axes) > 1:
        raise InputError(
            f"the image of {location}, {describe_value(image)}, may be [C, H, W] or [H, W, C]: return a PIL image"
        )
    if not axes:
        raise InputError(
            f"the image of {location} must be [C, H, W], [H, W, C] or [H, W] with 1 or 3 channels, not "
            f"{describe_value(image)}"
        )
    return image.movedim(axes[0], 0)
