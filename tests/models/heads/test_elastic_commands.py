"""The --budget and --psnr options of the commands, with elastic models."""

import json

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

from gaussiantoken import GaussianTokenizer, TokenShards
from gaussiantoken.images.image_io import stack_pixels
from gaussiantoken.utils.pixels import to_float
from tests.helpers import make_test_image, make_tiny_tokenizer, run_cli


@pytest.fixture
def model_directory(tmp_path):
    make_tiny_tokenizer("elastic-discrete").save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def shard_directory(model_directory, image_directory, tmp_path):
    run_cli(
        "encode", "--model", model_directory, "--data", image_directory, "--budget", 20, "--out", tmp_path / "shards"
    )
    return tmp_path / "shards"


def test_eval_reports_the_bits_of_the_budget(model_directory, image_directory, tmp_path):
    options = ["--data", image_directory, "--metrics", "psnr", "--budget", 40, "--json", tmp_path / "result.json"]
    run_cli("eval", "--model", model_directory, *options)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["protocol"]["budget"], result["bits_per_image"]) == (40, 16 + 40 * 14)


def test_report_has_one_row_per_budget(model_directory, image_directory, tmp_path):
    options = ["--data", image_directory, "--metrics", "psnr", "--budget", 16, 20, "--out", tmp_path / "report"]
    run_cli("report", "--model", model_directory, "small", *options)
    rows = json.loads((tmp_path / "report" / "report.json").read_text())
    assert [row["bits_per_image"] for row in rows[:3]] == [16 + 16 * 14, 16 + 20 * 14, 5760]


def test_shards_store_the_ids_of_the_budget(model_directory, shard_directory):
    tokenizer = GaussianTokenizer.from_pretrained(model_directory)
    expected = tokenizer.to_ids(tokenizer.encode(to_float(stack_pixels([make_test_image(0)])), budget=20))[0]
    assert expected.shape == (40,) and torch.equal(TokenShards(shard_directory)[0]["ids"], expected)


def test_encode_rejects_shards_of_another_budget(model_directory, shard_directory, image_directory):
    with pytest.raises(SystemExit, match="differ in budget"):
        run_cli("encode", "--model", model_directory, "--data", image_directory, "--out", shard_directory)


def test_generator_samples_images_from_budget_shards(model_directory, shard_directory, tmp_path):
    options = ["--steps", 2, "--width", 32, "--layers", 1, "--out", tmp_path / "generator"]
    run_cli("train-generator", "--model", model_directory, "--shards", shard_directory, *options)
    options = ["--generator", tmp_path / "generator", "--count", 2, "--out", tmp_path / "samples"]
    run_cli("sample", "--model", model_directory, *options)
    first, second = (np.asarray(Image.open(path)) for path in (tmp_path / "samples").iterdir())
    assert first.shape == second.shape == (32, 32, 3)
    assert first.std(axis=(0, 1)).all() and second.std(axis=(0, 1)).all() and not np.array_equal(first, second)


def test_continuous_shards_decode_to_the_output_of_reconstruct(image_directory, tmp_path):
    run_cli(
        "encode", "--model", "small-elastic", "--data", image_directory, "--budget", 20, "--out", tmp_path / "shards"
    )
    run_cli("decode", "--model", "small-elastic", "--out", tmp_path / "all", tmp_path / "shards")
    run_cli("reconstruct", "--model", "small-elastic", "--budget", 20, "--out", tmp_path, image_directory / "0000.png")
    actual, expected = (np.asarray(Image.open(tmp_path / name), int) for name in ("all/000.png", "0000.png"))
    assert np.abs(actual - expected).max() <= 1


def test_encoded_file_reaches_the_psnr_target(tmp_path):
    original = skimage.data.chelsea()[60:160, 100:230]
    Image.fromarray(original).save(tmp_path / "cat.png")
    run_cli("encode", "--model", "small-elastic", "--psnr", 30, "--out", tmp_path / "encoded", tmp_path / "cat.png")
    run_cli("decode", "--model", "small-elastic", "--out", tmp_path / "decoded", tmp_path / "encoded")
    squared_error = np.square(np.asarray(Image.open(tmp_path / "decoded" / "cat.png"), float) - original).mean()
    assert 30 <= 10 * np.log10(255**2 / squared_error) < 30.2


def test_unreachable_psnr_warning_names_the_file(tmp_path, capsys):
    paths = tmp_path / "constant.png", tmp_path / "noise.png"
    Image.new("RGB", (20, 20), "gray").save(paths[0])
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 20, 3), dtype=np.uint8)).save(paths[1])
    run_cli("encode", "--model", "small-elastic", "--psnr", 30, "--out", tmp_path / "encoded", *paths)
    stderr = capsys.readouterr().err
    assert (
        "noise.png cannot reach 30 dB, even with the maximum budget of 72\n" in stderr
        and "constant.png cannot" not in stderr
    )


def test_out_of_range_budget_error_names_the_file(tmp_path):
    make_test_image(0, (64, 64)).save(path := tmp_path / "larger.png")
    with pytest.raises(SystemExit, match=r"larger.png: at 64 x 64 pixels the budget must be from 64 to 512"):
        run_cli("reconstruct", "--model", "small-elastic", "--budget", 20, "--out", tmp_path / "decoded", path)
