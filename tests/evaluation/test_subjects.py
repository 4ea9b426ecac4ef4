"""Evaluation of callables, and of directories of reconstructions."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from skimage.metrics import peak_signal_noise_ratio

from gaussiantoken import InputError, evaluate, train
from gaussiantoken.evaluation import Reconstructions
from gaussiantoken.evaluation.crop_export import write_crops
from gaussiantoken.evaluation.report import write_report
from tests.data.builders import make_image, make_tar, write_files
from tests.helpers import make_quick_config, make_test_image, make_tiny_tokenizer, run_cli, write_test_images

TOKEN_KEYS = {"bits_per_image", "file_bits", "utilization", "perplexity", "token_id", "geometry_bits", "budget"}
NAMES = ("cats/a.jpg", "cats/a.png", "cats/b.v2.JPEG", "dogs/b.v2.JPEG", "dogs/c.webp")


def mirror_images(images):
    return images.flip(-1)


def transform_files(directory, transform):
    for path in directory.rglob("*.png"):
        transform(Image.open(path)).save(path)


@pytest.fixture
def data(tmp_path):
    """Images whose names share stems and file names."""
    for seed, name in enumerate(NAMES):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        make_test_image(seed, (70, 50)).save(tmp_path / "data" / name)
    return tmp_path / "data"


@pytest.fixture
def crops(data, tmp_path):
    write_crops(data, tmp_path / "crops", 32)
    return tmp_path / "crops"


@pytest.mark.parametrize("protocol", ["default", "authors"])
def test_wrapped_tokenizer_has_the_same_image_metrics_and_no_token_metrics(data, vgg_file, protocol):
    tokenizer = make_tiny_tokenizer("grid")
    options = {"protocol": protocol, "vgg_weights": vgg_file, "size": 32}
    expected = evaluate(tokenizer, data, **options)
    result = evaluate(lambda images: tokenizer.decode(tokenizer.encode(images)), data, **options)
    for name in ("count", "psnr", "ssim", "lpips"):
        assert result[name] == pytest.approx(expected[name], rel=1e-4)
    assert TOKEN_KEYS.isdisjoint(result) and TOKEN_KEYS.isdisjoint(result["protocol"])


@pytest.mark.parametrize("protocol", ["default", "authors"])
def test_directory_and_callable_give_the_same_metrics(data, tmp_path, vgg_file, protocol):
    run_cli("crop", "--data", data, "--size", 40, "--protocol", protocol, "--workers", 1, "--out", tmp_path / "out")
    transform_files(tmp_path / "out", lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT))
    options = ["--protocol", protocol, "--vgg-weights", vgg_file, "--workers", 1, "--batch-size", 2]
    run_cli("eval", "--reconstructions", tmp_path / "out", "--data", data, *options, "--json", tmp_path / "a.json")
    result = json.loads((tmp_path / "a.json").read_text())
    expected = evaluate(mirror_images, data, size=40, protocol=protocol, vgg_weights=vgg_file)
    assert result.keys() == expected.keys() and result["psnr"] < 30
    for name in ("count", "psnr", "ssim", "lpips"):
        assert result[name] == pytest.approx(expected[name], rel=1e-5)


def test_psnr_of_a_directory_equals_a_direct_computation(data, crops):
    paths = sorted(crops.rglob("*.png"))
    originals = [np.asarray(Image.open(path)) for path in paths]
    transform_files(crops, lambda image: image.filter(ImageFilter.GaussianBlur(2)))
    expected = np.mean(list(map(peak_signal_noise_ratio, originals, (np.asarray(Image.open(path)) for path in paths))))
    assert evaluate(Reconstructions(crops), data, ["psnr"])["psnr"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda images: images.numpy(), "not ndarray"),
        (lambda images: SimpleNamespace(sample=images), "not SimpleNamespace: return its .sample"),
        (lambda images: images.byte(), r"not uint8 \[5, 3, 32, 32\]"),
        (lambda images: images.movedim(1, -1), r"not float32 \[5, 32, 32, 3\]"),
        (lambda images: images[:1], r"not float32 \[1, 3, 32, 32\]"),
        (lambda images: images.to("meta"), "not one on meta"),
        (lambda images: images / 0, "NaN or infinity"),
        (lambda images: (images + 1) * 127.5, "span 0 to 255"),
        (lambda images: (images + 1) / 2, r"span 0 to 1, and match the images in \[0, 1\]"),
    ],
)
def test_invalid_output_of_a_callable_is_refused(data, function, message):
    with pytest.raises(InputError, match=rf"float tensor \[5, 3, 32, 32\] on cpu, in \[-1, 1\].*{message}"):
        evaluate(function, data, ["psnr"], size=32)


@pytest.mark.parametrize(
    "function",
    [torch.zeros_like, lambda images: 1.4 * images, lambda images: -images.bfloat16(), lambda images: images.mul_(0.5)],
)
def test_poor_or_overshooting_output_is_measured(data, function):
    assert 0 < evaluate(function, data, ["psnr"], size=32)["psnr"] < 100


def test_module_runs_in_eval_mode_and_keeps_its_modes(data):
    module = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Identity().eval())
    assert evaluate(module, data, ["psnr"], size=32)["psnr"] == 100
    assert [part.training for part in module.modules()] == [True, True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": None}, "size must be the side of the crops"),
        ({"metrics": ["psnr", "file_bits"]}, "the metric file_bits needs the tokens"),
        ({"budget": 4}, "budget needs the tokens"),
        ({"compact": False}, "compact .* needs the tokens"),
        ({"plot": "codes.png"}, "plot needs the tokens"),
        ({"tokenizer": "small"}, "not 'small': load a model with `from_pretrained`"),
    ],
)
def test_inapplicable_argument_is_refused(data, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(**{"tokenizer": mirror_images, "data": data, "metrics": ["psnr"], "size": 32} | options)


def test_names_may_have_another_suffix_or_fewer_directories_and_other_files_are_ignored(data, crops):
    Image.open(crops / "dogs" / "c.png").save(crops / "c.BMP")
    (crops / "dogs" / "c.png").unlink()
    write_files(crops, dict.fromkeys([".DS_Store", "cats/._a.png", ".ipynb_checkpoints/c.png", "log.txt"], b"x"))
    (crops / "cats" / "parent").symlink_to(crops)
    result = evaluate(Reconstructions(crops), data, ["psnr"])
    assert (result["count"], result["psnr"], result["protocol"]["size"]) == (5, 100, 32)


@pytest.mark.parametrize(
    ("change_directory", "message"),
    [
        (lambda path: (path / "dogs/c.png").unlink(), "has 1 missing: dogs/c.webp$"),
        (lambda path: shutil.copy(path / "dogs/c.png", path / "d.png"), "has 1 extra: d.png$"),
        (lambda path: (path / "dogs/c.png").rename(path / "cats/c.png"), "missing: dogs/c.webp; and 1 extra: cats/c"),
        (lambda path: shutil.copy(path / "dogs/c.png", path / "dogs/c.jpg"), "two .* dogs/c.jpg and dogs/c.png"),
        (lambda path: (path / "cats/a.jpg.png").rename(path / "cats/a.png"), "of cats/a.jpg or of cats/a.png"),
        (lambda path: (path / "dogs/b.v2.png").rename(path / "b.v2.png"), "of cats/b.v2.JPEG or of dogs/b.v2.JPEG"),
        (lambda path: make_test_image(0, (32, 30)).save(path / "dogs/c.png"), "must be 32 x 32 pixels, not 32 x 30"),
        (lambda path: (path / "dogs/c.png").write_bytes(b""), "c.png is empty"),
        (lambda path: [file.unlink() for file in path.rglob("*.png")], "has no image file"),
        (shutil.rmtree, "no directory of reconstructions"),
    ],
)
def test_mismatched_directory_is_refused(data, crops, change_directory, message):
    change_directory(crops)
    with pytest.raises(SystemExit, match=message):
        run_cli("eval", "--reconstructions", crops, "--data", data, "--metrics", "psnr")


@pytest.mark.parametrize("container", ["tar", "list file", "dataset"])
def test_crops_of_other_containers_stay_in_the_directory_and_match(tmp_path, container):
    data = [make_test_image(seed) for seed in range(3)]
    if container == "tar":
        members = {name: make_image(seed) for seed, name in enumerate(["./a.png", "x/b.png", "/c.png"])}
        data = write_files(tmp_path / "data", {"0.tar": make_tar(members)})
    if container == "list file":
        write_test_images(tmp_path / "photos", 3)
        data = write_files(tmp_path / "lists", {"a.txt": b"../photos/0000.png\n../photos/0001.png\n../photos/0002.png"})
        data /= "a.txt"
    assert write_crops(data, tmp_path / "crops", 16) == len(list((tmp_path / "crops").rglob("*.png"))) == 3
    assert evaluate(Reconstructions(tmp_path / "crops"), data, ["psnr"])["psnr"] == 100


def test_crop_does_not_replace_reconstructions_or_other_crops(data, crops):
    with pytest.raises(InputError, match="is not empty"):
        write_crops(data, crops, 16)
    make_test_image(0).save(crops / "dogs" / "c.png")
    with pytest.raises(InputError, match=r"c\.png will not be overwritten"):
        write_crops(data, crops, 32)


def test_report_evaluates_every_row_on_the_held_out_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(make_quick_config("train.steps=1"), write_test_images(tmp_path / "data", 20), "run")
    write_crops("data", tmp_path / "copies", 32)
    arguments = ["--reconstructions", "copies", "--data", "data", "--metrics", "utilization", "--out", "report"]
    for _ in range(2):  # the second report replaces the first
        run_cli("report", "--model", "run", *arguments)
    model_row, external_row, *_ = json.loads((tmp_path / "report" / "report.json").read_text())
    assert model_row["count"] == external_row["count"] == 4
    assert model_row["utilization"] > 0 and TOKEN_KEYS.isdisjoint(external_row)
    assert "| copies |  |  | 100 |  |" in (tmp_path / "report" / "report.md").read_text()


def test_report_takes_a_callable_without_a_model(data, tmp_path):
    table = write_report([], data, tmp_path / "report", metrics=["psnr"], external={"mirror": mirror_images}, size=32)
    assert f"| mirror |  |  | {evaluate(mirror_images, data, ['psnr'], size=32)['psnr']:.4g} |" in table
