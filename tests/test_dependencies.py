"""Every module imports and every command runs. `scripts/test-lowest-versions` repeats this at minimum versions."""

import json
import pkgutil
from importlib import import_module

import numpy as np
import timm
import torch
from PIL import Image

import gaussiantoken
from tests.authors_layout import write_authors_layout
from tests.helpers import (
    GAN_OVERRIDES,
    QUICK_OVERRIDES,
    make_tiny_tokenizer,
    read_logged_metric,
    run_cli,
    write_test_images,
)


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(gaussiantoken.__path__, "gaussiantoken.")]
    names = [name for name in names if not name.endswith("__main__")]
    assert len(names) > 80 and [import_module(name).__name__ for name in names] == names


def test_every_command_runs(vgg_file, inception_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create_model(name, **options))
    data_arguments, model_arguments = ["--data", write_test_images(tmp_path / "data", 10)], ["--model", "run"]
    overrides = [
        *QUICK_OVERRIDES,
        *GAN_OVERRIDES,
        "loss.lpips=1",
        f"loss.vgg_weights={vgg_file}",
        "train.trackers=tensorboard",
    ]
    for steps in (2, 4):
        run_cli(
            "train", "--config", "small-discrete", *data_arguments, "--out", "run", *overrides, f"train.steps={steps}"
        )
    assert list(read_logged_metric(tmp_path / "run", "validation/psnr")) == [2, 4]

    network_arguments = ["--fd-network", "test_resnet", "--fd-network", inception_file, "--vgg-weights", vgg_file]
    run_cli(
        "eval",
        *model_arguments,
        *data_arguments,
        *network_arguments,
        "--protocol",
        "authors",
        "--json",
        "eval.json",
        "--plot",
        "codes.png",
    )
    assert json.loads((tmp_path / "eval.json").read_text())["fd_test_resnet"] > 0
    run_cli("crop", *data_arguments, "--size", 32, "--out", "crops")
    run_cli(
        "report",
        *model_arguments,
        "--reconstructions",
        "crops",
        *data_arguments,
        "--metrics",
        "ssim",
        "--out",
        "report",
    )
    run_cli("show", "data/0000.png", "--model", "small-elastic")

    run_cli("reconstruct", *model_arguments, "--out", "direct", "data/0000.png")
    run_cli("encode", *model_arguments, "--out", "coded", "data/0000.png")
    run_cli("decode", *model_arguments, "--out", "decoded", "coded/0000.gtok")
    assert np.array_equal(Image.open("direct/0000.png"), Image.open("decoded/0000.png"))

    run_cli("encode", *model_arguments, *data_arguments, "--out", "shards")
    run_cli(
        "train-generator", *model_arguments, "--shards", "shards", "--out", "generator", "--steps", 2, "--batch-size", 2
    )
    run_cli("sample", *model_arguments, "--generator", "generator", "--out", "samples", "--count", 2)
    assert len(list((tmp_path / "samples").glob("*.png"))) == 2

    source_tokenizer = make_tiny_tokenizer("query")
    run_cli("convert", write_authors_layout(source_tokenizer, tmp_path / "log"), "--out", "converted")
    assert torch.equal(gaussiantoken.GaussianTokenizer.from_pretrained("converted").codebook, source_tokenizer.codebook)
