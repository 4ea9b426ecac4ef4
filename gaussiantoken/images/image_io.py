"""Decode image files to 8-bit RGB, and convert between Pillow images and tensors."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, JpegImagePlugin, PngImagePlugin, TiffImagePlugin
from torch import Tensor

from gaussiantoken.errors import InputError
from gaussiantoken.utils.validation import MAX_PIXELS

# The format is detected from the content, not the extension. Pillow's other formats can run external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
AXIS_SWAPS = {EXIF_TRANSPOSES[orientation] for orientation in (5, 6, 7, 8)}
UNSIGNED_INTEGER, WHITE_IS_ZERO = 1, 0  # values of TIFF's SampleFormat and PhotometricInterpretation
MODES_BY_COLOR_SPACE = {"RGB": ("RGB", "RGBA", "P", "PA"), "GRAY": ("L", "LA"), "CMYK": ("CMYK",)}
PROBE_LEVELS = np.arange(0, 256, 15, dtype=np.uint8)
# Pillow rejects a PNG whose color profile is over 1 MB, and print profiles are larger. It has only this global limit.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 1 << 24)


class DecodeOptions(NamedTuple):
    """The metadata that `decode_image` applies to the pixels, and their scale."""

    exif_orientation: bool = True
    color_profile: bool = True
    # For a JPEG file, it gets the oriented (width, height) and returns the largest acceptable downscaling factor.
    choose_reduction: Callable[[tuple[int, int]], int] | None = None


APPLY_METADATA = DecodeOptions()


class ImageDecodeError(InputError):
    """An image cannot be read. Training skips it, and evaluation fails."""


def decode_image(content: bytes, name: str, options: DecodeOptions = APPLY_METADATA) -> Image.Image:
    """Decode `content` to 8-bit RGB, with transparency composited over white. Errors refer to it as `name`."""
    if not content:
        raise ImageDecodeError(f"{name} is empty")
    with _translate_errors(name):
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        if options.choose_reduction is not None and isinstance(image, JpegImagePlugin.JpegImageFile):
            _check_pixel_count(image)
            is_transposed = options.exif_orientation and _read_exif_transpose(image) in AXIS_SWAPS
            factor = max(1, options.choose_reduction((image.height, image.width) if is_transposed else image.size))
            image.draft(None, (image.width // factor, image.height // factor))  # by 1, 2, 4 or 8, in the inverse DCT
    return load_rgb_image(image, name, options)


def load_rgb_image(image: Image.Image, name: str, options: DecodeOptions = APPLY_METADATA) -> Image.Image:
    """`decode_image` for an image that Pillow has opened or created. Its pixels and metadata are not modified."""
    with _translate_errors(name):
        _check_pixel_count(image)
        image.load()
        transpose_method = _read_exif_transpose(image) if options.exif_orientation else None
        image = _convert_to_rgb(image, options.color_profile)
    return image if transpose_method is None else image.transpose(transpose_method)


def _check_pixel_count(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of damaged EXIF and of sizes over MAX_PIXELS
            yield
    except Image.DecompressionBombError:
        raise ImageDecodeError(f"{name} exceeds the limit of {MAX_PIXELS:,} pixels in one image") from None
    except Image.UnidentifiedImageError:
        raise ImageDecodeError(f"{name} is not an image") from None
    except MemoryError:  # not a property of the image, so it must not be skipped
        raise
    except Exception as error:  # Pillow's decoders raise many exception types on damaged data
        raise ImageDecodeError(f"{name} cannot be read: {error}") from error


def _read_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    # `ImageOps.exif_transpose` also writes the EXIF back, which fails on damage in unrelated tags.
    try:
        return EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return None


def stack_pixels(images: list[Image.Image]) -> Tensor:
    """Return uint8 [B, 3, H, W] in channels-last memory format."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images])).permute(0, 3, 1, 2)


def to_pillow(pixels: Tensor) -> Image.Image:
    """Convert one image, uint8 [3, H, W]."""
    return Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy())


def _convert_to_rgb(image: Image.Image, apply_profile: bool) -> Image.Image:
    """Convert `image` to RGB, or to sRGB if `apply_profile`. Transparency is composited over white.

    Raises:
        ValueError: The samples have no defined range.
    """
    profile = image.info.get("icc_profile") if apply_profile else None
    image = _reduce_to_8_bits(image)
    transform = _build_transform(profile, image.mode) if isinstance(profile, bytes) else None
    rgba = image.convert("RGBA") if image.has_transparency_data else None
    if transform is not None:
        image = transform.apply((image if rgba is None else rgba).convert(transform.input_mode))
        if rgba is not None:
            rgba = Image.merge("RGBA", [*image.split(), rgba.getchannel("A")])
    if rgba is not None:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), rgba)
    return image if image.mode == "RGB" else image.convert("RGB")


def _reduce_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale gray images of 12 or 16 bits, which `Image.convert` would clip to white."""
    tags = image.tag_v2 if isinstance(image, TiffImagePlugin.TiffImageFile) else {}
    bit_depth = max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,)))
    is_32_bit = image.mode == "F" or bit_depth > 16 or (image.mode == "I" and image.format is None)  # from an array
    if is_32_bit or max(tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))) != UNSIGNED_INTEGER:
        raise ValueError("float, signed and 32-bit samples have no defined range; save it with 8 or 16 unsigned bits")
    if not image.mode.startswith("I"):
        return image
    levels = np.asarray(image)
    gray = np.rint(levels * (255 / (2**bit_depth - 1))).clip(0, 255).astype(np.uint8)
    if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO:  # Pillow inverts only up to 8 bits
        gray = 255 - gray
    gray[levels == image.info.get("transparency", -1)] = 255
    return Image.fromarray(gray)


@lru_cache(maxsize=16)
def _build_transform(profile: bytes, image_mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None for an sRGB profile, and, as viewers do, for one that is damaged or is for another color space."""
    try:
        source_profile = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        modes = MODES_BY_COLOR_SPACE.get(source_profile.profile.xcolor_space.strip(), ())
        if image_mode not in modes:
            return None
        transform = ImageCms.buildTransform(source_profile, ImageCms.createProfile("sRGB"), modes[0], "RGB")
    except (OSError, UnicodeError, ImageCms.PyCMSError):
        return None
    return None if _is_identity(transform) else transform


def _is_identity(transform: ImageCms.ImageCmsTransform) -> bool:
    """Return whether `transform` changes no color by more than one level, the variation among sRGB profiles."""
    colors = np.stack(np.meshgrid(*[PROBE_LEVELS] * 3), axis=-1).reshape(1, -1, 3)
    probe = Image.fromarray(colors).convert(transform.input_mode)
    return np.abs(np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))).max() <= 1
