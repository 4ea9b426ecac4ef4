"""Square crops for training and evaluation."""

import math

import numpy as np
from PIL import Image

from gaussiantoken.utils.validation import MAX_PIXELS

# Inception's random resized crop: the fraction of the image's area, and the aspect ratio.
AREA_RANGE = (0.08, 1.0)
ASPECT_RATIO_RANGE = (3 / 4, 4 / 3)

type Box = tuple[int, int, int, int]  # left, top, right, bottom


def crop_adm(image: Image.Image, size: int) -> Image.Image:
    """Resize the short side to `size` and crop the center, as ADM's evaluation does (Dhariwal and Nichol, 2021)."""
    if image.size == (size, size):
        return image
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    scale = size / min(image.size)
    if image.width * image.height * scale**2 > MAX_PIXELS:  # an extreme aspect ratio would need gigabytes
        return image.resize((size, size), Image.Resampling.BICUBIC, _get_center_box(image, min(image.size)))
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    return image.crop(_get_center_box(image, size))


def crop_center(image: Image.Image, size: int) -> Image.Image:
    """Crop as the paper does, with torchvision's `CenterCrop`: no resizing, and black padding for a short side."""
    # An odd margin is halved to the even offset. An odd padding has its extra pixel at the right and bottom.
    left, top = (round((side - size) / 2) if side > size else -((size - side) // 2) for side in image.size)
    return image.crop((left, top, left + size, top + size))


def crop_randomly(image: Image.Image, size: int, generator: np.random.Generator) -> Image.Image:
    """Crop a random patch without resizing. An image smaller than `size` uses `crop_adm`."""
    if min(image.size) < size:
        return crop_adm(image, size)
    left, top = (int(generator.integers(side - size + 1)) for side in image.size)
    return image.crop((left, top, left + size, top + size))


def sample_crop_box(image_size: tuple[int, int], generator: np.random.Generator) -> Box | None:
    """Draw the region of a random resized crop. Return None if no attempt fits inside the image."""
    image_width, image_height = image_size
    for _ in range(10):
        area = image_width * image_height * generator.uniform(*AREA_RANGE)
        aspect_ratio = math.exp(generator.uniform(*np.log(ASPECT_RATIO_RANGE)))
        width, height = round(math.sqrt(area * aspect_ratio)), round(math.sqrt(area / aspect_ratio))
        if 0 < width <= image_width and 0 < height <= image_height:
            left = int(generator.integers(image_width - width + 1))
            top = int(generator.integers(image_height - height + 1))
            return left, top, left + width, top + height
    return None


class RandomResizedCrop:
    """One random resized crop. Its region can be drawn from a JPEG file's header, so that fewer pixels are decoded."""

    def __init__(self, size: int, generator: np.random.Generator) -> None:
        self.size, self.generator = size, generator
        self._full_size: tuple[int, int] | None = None
        self._box: Box | None = None

    def choose_reduction(self, full_size: tuple[int, int]) -> int:
        """Draw the region, and return the largest downscaling factor that leaves it `size` pixels on each side."""
        self._full_size, self._box = full_size, sample_crop_box(full_size, self.generator)
        left, top, right, bottom = self._box or (0, 0, *full_size)
        return min(right - left, bottom - top) // self.size

    def apply(self, image: Image.Image) -> Image.Image:
        """Crop `image`, which is downscaled only if `choose_reduction` was called for it."""
        if self._full_size is None:
            self.choose_reduction(image.size)
        if self._box is None:
            return crop_adm(image, self.size)
        box = np.multiply(self._box, image.size * 2) / np.tile(self._full_size or (), 2)
        return image.resize((self.size, self.size), Image.Resampling.BILINEAR, tuple(box))


def _get_center_box(image: Image.Image, side: int) -> Box:
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return left, top, left + side, top + side


EVALUATION_CROPS = {"adm": crop_adm, "authors": crop_center}
