"""The commands on a CUDA device, with their default data workers."""

import numpy as np
import pytest
import torch
from PIL import Image

from gaussiantoken import EntropyCoder, GaussianTokenizer, TokenShards
from gaussiantoken.images.image_io import stack_pixels
from gaussiantoken.utils.pixels import to_float
from tests.helpers import (
    GAN_OVERRIDES,
    MODEL_VARIANTS,
    assert_same_tokens,
    make_test_image,
    read_logged_metric,
    run_cli,
)

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("variant", MODEL_VARIANTS)
def test_training_resumes_on_cuda(variant, image_directory, vgg_file, tmp_path):
    preset, overrides = MODEL_VARIANTS[variant]
    settings = [*overrides, *GAN_OVERRIDES, "loss.lpips=1", f"loss.vgg_weights={vgg_file}", "train.compile=false"]
    for steps in (20, 40):
        arguments = ["--config", preset, "--data", image_directory, "--out", tmp_path, "train.batch_size=8"]
        run_cli("train", *arguments, *settings, f"train.steps={steps}", "train.log_every=1")
    losses = read_logged_metric(tmp_path, "train/l1")
    assert list(read_logged_metric(tmp_path, "validation/psnr")) == [20, 40] and list(losses) == list(range(1, 41))
    assert losses[40] < losses[1]


@pytest.mark.parametrize("model", ["small", "small-discrete", "small-elastic"])
def test_file_commands_match_the_python_api(model, tmp_path):
    image = make_test_image(0, (70, 45))
    image.save(tmp_path / "a.png")
    for name, output, file in [
        ("reconstruct", "direct", "a.png"),
        ("encode", ".", "a.png"),
        ("decode", "out", "a.gtok"),
    ]:
        run_cli(name, "--model", model, "--out", tmp_path / output, tmp_path / file)
    run_cli("show", tmp_path / "a.png", "--model", model, "--out", tmp_path / "figure.png")
    assert np.array_equal(*(Image.open(tmp_path / directory / "a.png") for directory in ("direct", "out")))
    tokenizer = GaussianTokenizer.from_pretrained(model).cuda()
    expected = tokenizer.encode(to_float(stack_pixels([image]))).compact()
    assert_same_tokens(EntropyCoder(tokenizer).decompress((tmp_path / "a.gtok").read_bytes()), expected)


def test_generation_pipeline_runs_on_the_encoded_ids(image_directory, tmp_path):
    model = ["--model", "small-discrete"]
    run_cli("encode", *model, "--data", image_directory, "--out", tmp_path / "shards")
    tokenizer = GaussianTokenizer.from_pretrained("small-discrete").cuda()
    expected = tokenizer.to_ids(
        tokenizer.encode(to_float(stack_pixels([make_test_image(seed) for seed in range(101)])))
    )
    shards = TokenShards(tmp_path / "shards", tokenizer)
    assert torch.equal(torch.stack([shards[index]["ids"] for index in range(101)]), expected.cpu())
    run_cli("train-generator", *model, "--shards", tmp_path / "shards", "--out", tmp_path / "generator", "--steps", 4)
    run_cli("sample", *model, "--generator", tmp_path / "generator", "--out", tmp_path / "samples", "--count", 3)
    assert [Image.open(path).size for path in (tmp_path / "samples").glob("*.png")] == [(32, 32)] * 3


def test_report_has_a_row_for_each_model(image_directory, tmp_path, capsys):
    run_cli(
        "report", "--model", "small", "small-elastic", "--data", image_directory, "--metrics", "ssim", "--out", tmp_path
    )
    rows = [line.split(" | ")[0] for line in capsys.readouterr().out.splitlines()]
    assert rows[2:5] == ["| small", "| small-elastic", "| JPEG, quality 5"]
