import io
import struct
from unittest.mock import Mock

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms
from skimage import data_dir

from gaussiantoken.evaluation import evaluate
from gaussiantoken.images import crops
from gaussiantoken.images.image_io import ImageDecodeError, decode_image
from gaussiantoken.utils.pixels import to_float, to_pixels
from tests.helpers import make_test_image, make_tiny_tokenizer, run_cli


def encode_image(image, image_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def decode_to_array(content):
    image = decode_image(content, "x.JPEG")
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("CMYK", "JPEG"), ("L", "JPEG"), ("RGB", "JPEG"), ("RGB", "PNG"), ("RGB", "WEBP"), ("P", "GIF")],
)
def test_modes_and_formats_decode_to_rgb_regardless_of_extension(mode, image_format):
    image = make_test_image(0, (64, 64)).convert(mode)
    assert (
        np.abs(decode_to_array(encode_image(image, image_format, quality=98)) - np.asarray(image.convert("RGB"))).mean()
        < 3
    )


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "PPM"])
def test_16_bit_samples_are_scaled_to_8_bits(image_format):
    ramp = Image.fromarray((np.arange(256, dtype=np.uint16) * 257)[None])
    assert decode_to_array(encode_image(ramp, image_format))[0, :, 1].tolist() == list(range(256))


def encode_tiff(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


@pytest.mark.parametrize("byteorder", ["<", ">"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_white_is_zero_tiff_is_inverted(dtype, byteorder):
    ramp = np.linspace(np.iinfo(dtype).max, 0, 256).astype(dtype)[None]
    try:
        actual = decode_to_array(encode_tiff(ramp, photometric="miniswhite", byteorder=byteorder))
    except ImageDecodeError:  # older versions of Pillow reject this combination
        assert (dtype, byteorder) == (np.uint16, ">")
    else:
        assert actual[0, :, 0].tolist() == list(range(256))


def test_12_bit_samples_are_scaled_to_8_bits():
    samples = bytes.fromhex("".join(f"{round(level * 4095 / 255):03x}" for level in range(256)))
    content = encode_tiff(np.frombuffer(samples, np.uint8)[None])
    for tag, old, new in ((256, 384, 256), (258, 8, 12)):  # ImageWidth and BitsPerSample
        field_type = 4 if tag == 256 else 3
        content = content.replace(
            struct.pack("<HHII", tag, field_type, 1, old), struct.pack("<HHII", tag, field_type, 1, new)
        )
    assert decode_to_array(content)[0, :, 0].tolist() == list(range(256))


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.uint32, np.float32])
def test_tiff_samples_without_a_defined_range_are_rejected(dtype):
    with pytest.raises(ImageDecodeError, match="save it with 8 or 16 unsigned bits"):
        decode_to_array(encode_tiff(np.arange(100, dtype=dtype)[None]))


ADOBE_RGB = Image.open(f"{data_dir}/rocket.jpg").info["icc_profile"]
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def convert_from_adobe_rgb(image):
    converted = ImageCms.profileToProfile(image, io.BytesIO(ADOBE_RGB), ImageCms.createProfile("sRGB"))
    return np.asarray(converted).astype(int)


def make_profile(device_class, color_space, connection_space, tags):
    """An ICC version 2 profile with a D50 white point."""
    white = struct.pack(">3i", 63190, 65536, 54061)
    tags = {b"wtpt": b"XYZ " + bytes(4) + white} | tags
    table, content = struct.pack(">I", len(tags)), b""
    for name, value in tags.items():
        table += struct.pack(">4sII", name, 132 + 12 * len(tags) + len(content), len(value))
        content += value + bytes(-len(value) % 4)
    spaces = device_class + color_space + connection_space
    header = struct.pack(">I4xI12s12x4s28x12s48x", 128 + len(table + content), 0x02100000, spaces, b"acsp", white)
    return header + table + content


@pytest.mark.parametrize(("mode", "image_format"), [("RGB", "PNG"), ("RGB", "TIFF"), ("RGB", "JPEG"), ("P", "PNG")])
def test_an_rgb_profile_is_converted_to_srgb(mode, image_format):
    content = encode_image(make_test_image(0).convert(mode), image_format, icc_profile=ADOBE_RGB)
    stored = Image.open(io.BytesIO(content)).convert("RGB")
    assert np.array_equal(decode_to_array(content), convert_from_adobe_rgb(stored))
    assert np.abs(decode_to_array(content) - np.asarray(stored)).mean() > 3


def test_a_profile_applies_before_transparency():
    expected = (convert_from_adobe_rgb(Image.new("RGB", (1, 1), (200, 60, 60))) + 4 * 255) / 5
    content = encode_image(Image.new("RGBA", (1, 1), (200, 60, 60, 51)), icc_profile=ADOBE_RGB)
    assert np.abs(decode_to_array(content) - expected).max() < 1


@pytest.mark.parametrize(("mode", "level"), [("L", 55), ("I;16", 55 * 257), ("LA", (55, 255))])
def test_a_linear_gray_profile_gets_the_srgb_curve(mode, level):
    profile = make_profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": b"curv" + bytes(8)})
    assert np.abs(decode_to_array(encode_image(Image.new(mode, (1, 1), level), icc_profile=profile)) - 128).max() <= 1


def test_a_cmyk_profile_is_applied():
    # Lab values of a press on which cyan prints middle gray, and each other ink black.
    grid = bytes(value for inks in range(16) for value in ({0b0000: 255, 0b1000: 128}.get(inks, 0), 128, 128))
    identity, matrix = bytes(range(256)), struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat)
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + matrix + identity * 4 + grid + identity * 3
    profile = make_profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": table})
    content = encode_image(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "TIFF", icc_profile=profile)
    assert np.abs(decode_to_array(content) - 119).max() <= 2


@pytest.mark.parametrize(
    ("mode", "profile"),
    [("RGB", SRGB), ("RGB", b"damaged"), ("RGB", ADOBE_RGB[:200]), ("L", ADOBE_RGB)],
    ids=["srgb", "damaged", "truncated", "other color space"],
)
def test_srgb_and_unusable_profiles_change_nothing(mode, profile):
    image = make_test_image(0).convert(mode)
    assert np.array_equal(decode_to_array(encode_image(image, icc_profile=profile)), image.convert("RGB"))


def test_a_profile_of_several_megabytes_is_read():
    profile = (struct.pack(">I", 3_000_000) + ADOBE_RGB[4:]).ljust(3_000_000, b"\0")
    assert np.array_equal(
        decode_to_array(encode_image(make_test_image(0), icc_profile=profile)),
        convert_from_adobe_rgb(make_test_image(0)),
    )


def test_reconstruct_applies_a_color_profile(tmp_path):
    make_test_image(0).save(tmp_path / "adobe.png", icc_profile=ADOBE_RGB)
    Image.fromarray(convert_from_adobe_rgb(make_test_image(0)).astype(np.uint8)).save(tmp_path / "srgb.png")
    run_cli("reconstruct", "--model", "small", "--out", tmp_path / "out", tmp_path / "adobe.png", tmp_path / "srgb.png")
    assert np.array_equal(Image.open(tmp_path / "out" / "adobe.png"), Image.open(tmp_path / "out" / "srgb.png"))


def test_evaluation_ignores_a_color_profile(tmp_path):
    make_test_image(0).save(tmp_path / "adobe.png", icc_profile=ADOBE_RGB)
    for protocol in ("default", "authors"):
        evaluate(make_tiny_tokenizer(), tmp_path / "adobe.png", ["psnr"], protocol=protocol, npz=tmp_path / protocol)
        assert np.array_equal(np.load(tmp_path / protocol / "reference.npz")["arr_0"][0], make_test_image(0))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_exif_orientation_is_applied(orientation, image_format):
    upright = np.asarray(make_test_image(0, (6, 4)))
    transposed = upright.transpose(1, 0, 2)
    stored = [
        upright,
        upright[:, ::-1],
        upright[::-1, ::-1],
        upright[::-1],
        transposed,
        transposed[::-1],
        transposed[::-1, ::-1],
        transposed[:, ::-1],
    ]
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.array_equal(
        decode_to_array(encode_image(Image.fromarray(stored[orientation - 1]), image_format, exif=exif)), upright
    )


@pytest.mark.parametrize("exif", [b"Exif\0\0garbage!garbage", b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x12\x01"])
def test_damaged_exif_still_loads(exif):
    assert np.array_equal(
        decode_to_array(encode_image(make_test_image(0), "JPEG", exif=exif)),
        decode_to_array(encode_image(make_test_image(0), "JPEG")),
    )


def test_transparency_is_composited_over_white():
    palette = Image.new("P", (1, 1), 0)
    palette.putpalette([9, 9, 9])
    assert decode_to_array(encode_image(Image.new("RGBA", (1, 1), (255, 0, 0, 51)))).tolist() == [[[255, 204, 204]]]
    assert decode_to_array(encode_image(Image.new("LA", (1, 1), (0, 51)))).tolist() == [[[204] * 3]]
    assert decode_to_array(encode_image(palette, transparency=0)).tolist() == [[[255] * 3]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<html>", "is not an image"),
        (encode_image(make_test_image(0, (99, 99)), "JPEG")[:-400], "cannot be read: .*truncated"),
        (encode_image(make_test_image(0))[:-400], "cannot be read"),
        (b"P6 9000 9000 255 ", "exceeds the limit of 50,000,000 pixels"),
        (b"P6 90000 90000 255 ", "exceeds the limit of 50,000,000 pixels"),
    ],
    ids=range(6),
)
def test_decode_errors_name_the_file(content, message):
    with pytest.raises(ImageDecodeError, match=f"x.JPEG {message}"):
        decode_to_array(content)


def test_running_out_of_memory_is_not_a_decode_error(monkeypatch):
    monkeypatch.setattr(Image, "open", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        decode_image(b"content", "image.png")


def test_to_pixels_quantizes_to_the_nearest_valid_level():
    levels = torch.arange(256, dtype=torch.uint8)
    assert torch.equal(to_pixels(to_float(levels) - 0.003), levels)
    assert to_pixels(torch.tensor([-1.5, 1.01])).tolist() == [0, 255]


def test_adm_crop_matches_the_reference_steps():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (150, 207, 3), dtype=np.uint8))
    expected = image.resize((103, 75), Image.BOX).resize((51, 37), Image.BOX).resize((44, 32), Image.BICUBIC)
    assert np.array_equal(crops.crop_adm(image, 32), np.asarray(expected)[:, 6:38])


def test_adm_crop_accepts_an_extreme_aspect_ratio():
    assert crops.crop_adm(Image.new("RGB", (60000, 1), "red"), 256).getcolors() == [(256 * 256, (255, 0, 0))]


def test_center_crop_pads_with_black_instead_of_resizing():
    image = make_test_image(0, (41, 27))
    expected = np.pad(np.asarray(image)[:, 4:36], ((2, 3), (0, 0), (0, 0)))
    assert np.array_equal(crops.crop_center(image, 32), expected)


def crop_and_resize_randomly(image, size, generator):
    return crops.RandomResizedCrop(size, generator).apply(image)


@pytest.mark.parametrize("crop", [crops.crop_randomly, crop_and_resize_randomly])
@pytest.mark.parametrize("size", [(1, 1), (500, 3), (32, 32), (70, 45)])
def test_training_crops_accept_any_image_size(crop, size):
    result = crop(Image.new("RGB", size, "red"), 32, np.random.default_rng(0))
    assert result.getcolors() == [(32 * 32, (255, 0, 0))]
