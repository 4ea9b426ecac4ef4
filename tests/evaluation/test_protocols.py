"""`--protocol authors` against direct computations with the libraries that the authors' code calls."""

import json

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from skimage.metrics import peak_signal_noise_ratio, structural_similarity
from torchvision import transforms

from gaussiantoken import GaussianTokenizer, InputError
from gaussiantoken.evaluation import evaluate, feature_extractors
from gaussiantoken.images.crops import crop_center
from tests.helpers import (
    compute_relative_error,
    get_real_data_path,
    make_test_image,
    make_tiny_tokenizer,
    run_cli,
    start_ranks,
    wait_for_processes,
    write_test_images,
)


def compute_reference_metrics(tokenizer, paths, size):
    """Compute PSNR and SSIM with only torchvision and scikit-image."""
    transform = transforms.Compose([transforms.CenterCrop(size), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    psnr_values, ssim_values = [], []
    for start in range(0, len(paths), 64):
        images = torch.stack([transform(Image.open(path).convert("RGB")) for path in paths[start : start + 64]])
        decoded = torch.cat([tokenizer.decode(tokenizer.encode(chunk)).cpu() for chunk in images.split(8)])
        pair = [(((batch + 1) / 2).clamp(0, 1) * 255).byte().numpy() / 255 for batch in (images, decoded)]
        psnr_values.append(peak_signal_noise_ratio(*pair, data_range=1))
        ssim_values += [structural_similarity(a, b, data_range=1, channel_axis=0) for a, b in zip(*pair, strict=True)]
    return {"psnr": np.mean(psnr_values), "ssim": np.mean(ssim_values)}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_authors_metrics_equal_the_reference_implementation(tmp_path, device):
    for index, size in enumerate([(35, 33), (37, 29), (32, 32), (25, 39)]):
        write_test_images(tmp_path, 20, first=20 * index, size=size)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    make_test_image(0, (90, 20)).save(tmp_path / "0000.png", exif=exif)
    tokenizer = GaussianTokenizer.from_pretrained("small")
    result = evaluate(tokenizer, tmp_path, ["psnr", "ssim"], protocol="authors", batch_size=7, workers=2)
    expected = compute_reference_metrics(tokenizer, sorted(tmp_path.iterdir()), 32)
    assert tokenizer.device.type == device
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_authors_metrics_equal_the_reference_implementation_on_photographs():
    directory, tokenizer = get_real_data_path("imagenet-sample"), GaussianTokenizer.from_pretrained("small")
    result = evaluate(tokenizer, directory, ["psnr", "ssim"], protocol="authors", size=256)
    expected = compute_reference_metrics(tokenizer, sorted(directory.iterdir()), 256)
    assert {name: result[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_center_crop_equals_torchvision_at_every_margin():
    for size in ((width, height) for width in range(4, 15) for height in range(4, 15)):
        assert np.array_equal(
            crop_center(make_test_image(0, size), 9), transforms.CenterCrop(9)(make_test_image(0, size))
        ), size


def test_center_crop_equals_torchvision_on_photographs():
    images = [Image.open(path).convert("RGB") for path in get_real_data_path("imagenet-sample").iterdir()]
    assert [np.array_equal(crop_center(i, 256), transforms.CenterCrop(256)(i)) for i in images] == [True] * 150


def test_pooled_psnr_does_not_depend_on_the_rank_count(image_directory, tmp_path):
    options = ["--model", "small", "--data", image_directory, "--metrics", "psnr", "--protocol", "authors", "--json"]
    run_cli("eval", *options, tmp_path / "single.json")
    wait_for_processes(*start_ranks(["-m", "gaussiantoken", "eval", *options, tmp_path / "distributed.json"], 2))
    single, distributed = (json.loads((tmp_path / name).read_text()) for name in ("single.json", "distributed.json"))
    assert distributed["psnr"] == pytest.approx(single["psnr"], abs=1e-4)


def test_inception_features_equal_pytorch_fid(inception_file, monkeypatch):
    inception = pytest.importorskip("pytorch_fid.inception")
    monkeypatch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: torch.load(inception_file))
    pixels = torch.rand(2, 3, 40, 40) * 255
    with torch.no_grad():
        expected = inception.InceptionV3().eval()(pixels / 255)[0].flatten(1)
        errors = [
            compute_relative_error(
                feature_extractors.load_feature_extractor(inception_file, torch.device("cpu"), resize).extract(pixels),
                expected,
            )
            for resize in ("pytorch-fid", "tensorflow")
        ]
    assert errors[0] < 1e-5 and errors[1] > 1e-3


@pytest.mark.cuda
@pytest.mark.parametrize("protocol", ["default", "authors"])
def test_cuda_metrics_equal_cpu_metrics(protocol, inception_file, vgg_file, tmp_path):
    options = ["--model", "small", "--data", write_test_images(tmp_path / "data", 8), "--metrics", "psnr,ssim,lpips"]
    options += ["--protocol", protocol, "--fd-network", inception_file, "--vgg-weights", vgg_file, "--json"]
    run_cli("eval", *options, tmp_path / "cuda.json")
    wait_for_processes(*start_ranks(["-m", "gaussiantoken", "eval", *options, tmp_path / "cpu.json"], 1))
    cuda, cpu = (json.loads((tmp_path / f"{device}.json").read_text()) for device in ("cuda", "cpu"))
    expected = {name: value for name, value in cpu.items() if isinstance(value, float)}
    assert len(expected) == 5 and {name: cuda[name] for name in expected} == pytest.approx(expected, rel=1e-2)


def test_result_records_the_protocol(image_directory):
    default, authors, mixed = (
        evaluate(make_tiny_tokenizer(), image_directory, ["psnr"], **options)["protocol"]
        for options in ({}, {"protocol": "authors"}, {"crop": "authors"})
    )
    keys = ("name", "crop", "geometry_bits", "psnr_group_size", "exif_orientation", "color_profile")
    assert [default[key] for key in keys] == ["default", "adm", 16, 1, True, False]
    assert [authors[key] for key in keys] == ["authors", "authors", 32, 64, False, False]
    assert "LlamaGen" in default["comparable_with"] and "GaussianToken" in authors["comparable_with"]
    assert mixed["comparable_with"].startswith("no paper")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "authors", "crop": "adm"}, "--crop adm cannot apply"),
        ({"protocol": "authors", "compact": True}, "--geometry-bits 16 cannot apply"),
        ({"protocol": "adm"}, "unknown protocol 'adm'"),
    ],
)
def test_options_that_contradict_the_protocol_are_rejected(image_directory, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(make_tiny_tokenizer(), image_directory, ["psnr"], **options)
