"""Training crops from JPEG files that are decoded at a reduced scale, and in threads."""

import warnings

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from gaussiantoken.config.schema import DataConfig
from gaussiantoken.data import loaders
from gaussiantoken.data.discovery import TRAINING_SPLITS, open_source
from gaussiantoken.images import image_io
from gaussiantoken.images.crops import crop_adm
from gaussiantoken.utils.pixels import compute_psnr

IMAGE_COUNT, CROP_SIZE = 8, 32


@pytest.fixture
def sources(tmp_path):
    """JPEG files in all eight EXIF orientations, and their fully decoded pixels as PNG files."""
    generator = np.random.default_rng(0)
    for name in ("jpg", "png"):
        (tmp_path / name).mkdir()
    for index in range(IMAGE_COUNT):
        coarse = Image.fromarray(generator.integers(0, 256, (6, 9, 3), dtype=np.uint8))
        exif, path = Image.Exif(), tmp_path / "jpg" / f"{index}.jpg"
        exif[ExifTags.Base.Orientation] = index + 1
        coarse.resize((451, 293), Image.Resampling.BICUBIC).save(path, quality=95, exif=exif)
        image_io.decode_image(path.read_bytes(), "").save(tmp_path / "png" / f"{index}.png", exif=b"")
    return [open_source(tmp_path / name, TRAINING_SPLITS) for name in ("jpg", "png")]


def make_batches(source, crop):
    config = DataConfig(crop=crop, flip=True)
    return loaders.TrainingBatches(source, np.arange(len(source)), config, CROP_SIZE, 0, 24, range(24))


@pytest.mark.parametrize(("crop", "min_psnr"), [("center", 23), ("random_resized", 28)])  # center can shift by a pixel
def test_reduced_decoding_gives_the_same_region(sources, crop, min_psnr, monkeypatch):
    monkeypatch.setattr(loaders, "MAX_DECODED_BYTES", 0)
    monkeypatch.setattr(loaders, "MIN_REDUCED_CENTER_PIXELS", 0)
    reduced, full = (make_batches(source, crop)(0).pixels for source in sources)
    psnr = compute_psnr(reduced, full)
    assert psnr.min() > min_psnr and psnr.median() < 100  # another region gives about 12 dB


@pytest.mark.parametrize("crop", ["center", "random", "random_resized"])
@pytest.mark.parametrize("cache_bytes", [0, 1 << 28])
def test_a_batch_does_not_depend_on_threads_or_earlier_batches(sources, crop, cache_bytes, monkeypatch):
    monkeypatch.setattr(loaders, "MAX_DECODED_BYTES", cache_bytes)
    expected, filters = make_batches(sources[0], crop)(2).pixels, list(warnings.filters)
    monkeypatch.setattr(loaders, "MIN_THREADED_BYTES", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    batches = make_batches(sources[0], crop)
    assert torch.equal([batches(step) for step in range(3)][-1].pixels, expected)
    assert warnings.filters == filters


def test_center_crops_below_a_megapixel_are_exact(sources):
    assert torch.equal(*(make_batches(source, "center")(0).pixels for source in sources))


def test_evaluation_decodes_at_full_scale(sources):
    expected = image_io.stack_pixels([crop_adm(sources[1].load_image(i), CROP_SIZE) for i in range(IMAGE_COUNT)])
    assert torch.equal(loaders.EvaluationBatches(sources[0], "adm", CROP_SIZE)(range(IMAGE_COUNT)), expected)


def test_the_pixel_limit_applies_before_the_reduction(sources, monkeypatch):
    monkeypatch.setattr(image_io, "MAX_PIXELS", 100_000)
    with pytest.raises(image_io.ImageDecodeError, match="exceeds the limit"):
        sources[0].load_image(0, image_io.DecodeOptions(choose_reduction=lambda size: 8))
