import io

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageCms

from gaussiantoken import InputError
from gaussiantoken.data.discovery import EVALUATION_SPLITS, open_source
from gaussiantoken.data.loaders import EvaluationBatches
from gaussiantoken.images.image_io import decode_image, stack_pixels
from gaussiantoken.utils.pixels import to_float
from tests.helpers import make_test_image, make_tiny_tokenizer

SIZE = (70, 45)


@pytest.fixture(scope="module")
def tokenizer():
    return make_tiny_tokenizer()


def make_orientation_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif


def make_swapped_profile():
    """Return sRGB with the red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")


def make_transparent_image():
    image = make_test_image(0, SIZE)
    image.putalpha(make_test_image(1, SIZE).convert("L"))
    return image


FILES = {
    "rotated.jpg": (make_test_image(0, SIZE), {"exif": make_orientation_exif()}),
    "rotated.tiff": (make_test_image(0, SIZE), {"exif": make_orientation_exif()}),
    "cmyk.jpg": (make_test_image(0, SIZE).convert("CMYK"), {}),
    "alpha.png": (make_transparent_image(), {}),
    "palette.gif": (make_test_image(0, SIZE).quantize(8), {"transparency": 1}),
    "16-bit.png": (Image.fromarray(np.asarray(make_test_image(0, SIZE))[..., 0].astype(np.uint16) * 257), {}),
    "profile.png": (make_test_image(0, SIZE), {"icc_profile": make_swapped_profile()}),
}


@pytest.mark.parametrize("name", FILES)
def test_preprocess_gives_the_pixels_of_the_commands(tokenizer, tmp_path, name):
    (source_image, options), path = FILES[name], tmp_path / name
    source_image.save(path, **options)
    expected = to_float(stack_pixels([decode_image(path.read_bytes(), name)]))
    expected_crop = to_float(EvaluationBatches(open_source(tmp_path, EVALUATION_SPLITS), "adm", 20)([0]))
    with Image.open(path) as image:
        assert torch.equal(tokenizer.preprocess(image), expected)
        assert torch.equal(tokenizer.preprocess([image, image], size=20), expected_crop.repeat(2, 1, 1, 1))
    if name != "cmyk.jpg":  # the metadata has an effect
        assert not torch.equal(expected, to_float(stack_pixels([source_image.convert("RGB")])))


def test_postprocess_inverts_preprocess(tokenizer):
    images = [make_test_image(seed, SIZE) for seed in range(3)]
    batch = tokenizer.preprocess(images)
    assert (batch.shape, batch.dtype, batch.is_contiguous()) == ((3, 3, 45, 70), torch.float32, True)
    assert tokenizer.postprocess(batch.requires_grad_()) == images
    assert tokenizer.postprocess(batch.half()) == images
    assert tokenizer.postprocess(batch[:0]) == []
    assert tokenizer.postprocess(torch.full((1, 3, 1, 1), 1.5))[0].getpixel((0, 0)) == (255, 255, 255)


def make_truncated_image():
    file = io.BytesIO()
    make_test_image(0, SIZE).save(file, "PNG")
    return Image.open(io.BytesIO(file.getvalue()[:200]))


@pytest.mark.parametrize(
    ("images", "size", "message"),
    [
        ("a.png", None, "images must be a PIL image or a non-empty list of them, not str"),
        (torch.zeros(3, 8, 8), None, r"images must be a PIL image .* not float32 \[3, 8, 8\]"),
        ([], None, "not an empty sequence"),
        ([make_test_image(0), np.zeros(3)], None, r"images\[1\] must be a PIL image, not ndarray"),
        ([make_test_image(0), make_test_image(0, SIZE)], None, r"images\[1\] .* 32 x 32 .* not 70 x 45: pass size="),
        (Image.new("RGB", (0, 4)), 8, "images must have at least one pixel, not 0 x 4"),
        (Image.new("F", (4, 4)), None, "images cannot be read: float"),
        ([make_truncated_image()], None, r"images\[0\] cannot be read"),
        *((make_test_image(0), size, "size must be None or an integer") for size in (0, 2.0, True, (8, 8), 10**5)),
    ],
)
def test_preprocess_rejects_invalid_arguments(tokenizer, images, size, message):
    with pytest.raises(InputError, match=message):
        tokenizer.preprocess(images, size)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.zeros(3, 8, 8), r"not float32 \[3, 8, 8\]"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.uint8), "not uint8"),
        (torch.full((1, 3, 8, 8), 255.0), "span 255 to 255"),
        (torch.full((1, 3, 8, 8), torch.nan), "NaN"),
        (torch.zeros(1, 3, 8, 8, device="meta"), "not on meta"),
    ],
)
def test_postprocess_rejects_invalid_images(tokenizer, images, message):
    with pytest.raises(InputError, match=f"images must .*{message}"):
        tokenizer.postprocess(images)
