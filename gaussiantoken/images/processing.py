"""Convert between Pillow images and batches in [-1, 1], with the same steps as the commands apply to files."""

from collections.abc import Sequence

from PIL import Image
from torch import Tensor

from gaussiantoken.errors import InputError
from gaussiantoken.images.crops import crop_adm
from gaussiantoken.images.image_io import load_rgb_image, stack_pixels, to_pillow
from gaussiantoken.utils.pixels import to_pixels
from gaussiantoken.utils.validation import MAX_FORWARD_MAGNITUDE, check_images, describe_value, parse_side


def convert_to_pixels(images: Image.Image | Sequence[Image.Image], size: int | None) -> Tensor:
    """Return uint8 [B, 3, H, W], with the evaluation crop if `size` is not None."""
    if size is not None:
        size = parse_side(size)
    if isinstance(images, Image.Image):
        return stack_pixels([_load_crop(images, "images", size)])
    if not isinstance(images, Sequence) or isinstance(images, str | bytes) or not images:
        actual = "an empty sequence" if isinstance(images, list | tuple) else describe_value(images)
        raise InputError(f"images must be a PIL image or a non-empty list of them, not {actual}")
    crops = [_load_crop(image, f"images[{index}]", size) for index, image in enumerate(images)]
    for index, crop in enumerate(crops):
        if crop.size != crops[0].size:
            raise InputError(
                f"images[{index}] must have the {crops[0].width} x {crops[0].height} pixels of images[0], not "
                f"{crop.width} x {crop.height}: pass size= to crop them, or one image at a time"
            )
    return stack_pixels(crops)


def convert_to_pillow(images: Tensor) -> list[Image.Image]:
    check_images(images, MAX_FORWARD_MAGNITUDE, allow_nan=False)
    return [to_pillow(pixels) for pixels in to_pixels(images.detach().float()).cpu()]


def _load_crop(image: object, name: str, size: int | None) -> Image.Image:
    if not isinstance(image, Image.Image):
        raise InputError(f"{name} must be a PIL image, not {describe_value(image)}")
    if not min(image.size):
        raise InputError(f"{name} must have at least one pixel, not {image.width} x {image.height}")
    image = load_rgb_image(image, name)
    return image if size is None else crop_adm(image, size)
