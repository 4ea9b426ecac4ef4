"""Loading the authors' checkpoints. Only the tests that call `get_real_data_path` need the authors' files."""

import argparse
import hashlib
import os
import shutil
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file

from gaussiantoken import GaussianTokenizer, InputError
from gaussiantoken.evaluation import evaluate
from gaussiantoken.models.convert import read_checkpoint
from gaussiantoken.models.convert.config import read_settings
from gaussiantoken.models.convert.key_mapping import UNUSED_KEYS
from tests.authors_layout import to_authors_name, write_authors_layout
from tests.helpers import (
    MaliciousPickle,
    assert_same_state,
    compute_relative_error,
    get_real_data_path,
    make_tiny_tokenizer,
    run_cli,
)

AUTHORS_CONFIG = """
model:
  class_path: gstk.models.gqgan.GQGAN
  init_args:
    fm_shape: [32, 32]
    z_channels: 8
    embed_dim: 64
    num_gs: 256
    include_opa: false
    img_encoder_cfg: {resolution: 128, ch: 128, ch_mult: [1, 2, 2, 4], num_res_blocks: 4}
    vq_cfg: {codebook_size: 1024}
    gs_embed_cfg:
      spconv_cfg: {kernel_size: 5}
      operation_order: [cross_attn, ffn, refine, cross_attn, ffn, refine, cross_attn, ffn, refine]
"""


@pytest.fixture
def source_tokenizer():
    tokenizer = make_tiny_tokenizer("query")
    tokenizer.quantizer.levels[0].usage.fill_(1)
    with torch.no_grad():
        for parameter in tokenizer.parameters():  # layers are initialized equal, which would hide swapped keys
            parameter.add_(0.01 * torch.randn_like(parameter))
    return tokenizer


@pytest.fixture
def checkpoint_path(source_tokenizer, tmp_path):
    return write_authors_layout(source_tokenizer, tmp_path / "log")


@torch.no_grad()
def test_every_stage_matches_the_authors_modules(tmp_path):
    directory = get_real_data_path("paper-checkpoint")
    run_cli("convert", directory / "last.ckpt", "--out", tmp_path)
    model, expected = GaussianTokenizer.from_pretrained(tmp_path), load_file(directory / "expected.safetensors")
    features, geometry, *_ = model.head(expected["encoder_map"])
    expected_geometry = geometry._make(expected[name] for name in geometry._fields)
    stages = {
        "encoder_map": model.encoder(expected["images"]),
        "coefficients": features,
        **geometry._asdict(),
        "feature_map": model.head.render(model.codebook[expected["indices"]], expected_geometry, (16, 16)),
        "reconstruction": model.decoder(expected["feature_map"]),
    }
    assert [name for name, actual in stages.items() if not compute_relative_error(actual, expected[name]) < 1e-4] == []
    assert torch.equal(model.quantizer.assign_codes(expected["coefficients"])[..., 0], expected["indices"])
    assert torch.equal(model.encode(expected["images"]).indices, expected["indices"])


def test_generated_layout_has_the_keys_of_the_authors_checkpoint():
    path = get_real_data_path("paper-checkpoint") / "last.ckpt"
    expected = {name for name in torch.load(path)["state_dict"] if not UNUSED_KEYS.match(name)}
    assert set(map(to_authors_name, read_checkpoint(path).weights)) - {"quantizer.shape_moments"} == expected


def test_generated_layout_has_the_recorded_keys_of_the_authors_checkpoint():
    """The count and digest were recorded from the keys that the previous test reads from the authors' file."""
    tokenizer = make_tiny_tokenizer("query", "model.blocks=2", "model.multipliers=[1, 2]")
    keys = sorted(set(map(to_authors_name, tokenizer.state_dict())) - {"quantizer.shape_moments"})
    assert (len(keys), hashlib.sha256(" ".join(keys).encode()).hexdigest()[:16]) == (401, "68326f93f70b8420")


@pytest.mark.parametrize("config_source", ["generated", "saved by Lightning"])
def test_full_size_checkpoint_converts_to_the_source_weights(config_source, tmp_path):
    saved_config = (
        config_source != "generated" and get_real_data_path("paper-checkpoint") / "config-as-saved-by-lightning.yaml"
    )
    expected = GaussianTokenizer.from_config("cifar100")
    expected.quantizer.levels[0].usage.fill_(1)
    checkpoint_path = write_authors_layout(expected, tmp_path / "log")
    if saved_config:
        shutil.copyfile(saved_config, tmp_path / "log" / "config.yaml")
    run_cli("convert", checkpoint_path, "--out", tmp_path / "converted")
    for directory in ("converted", "log"):
        actual = GaussianTokenizer.from_pretrained(tmp_path / directory)
        assert actual.config == expected.config
        assert_same_state(actual.state_dict(), expected.state_dict())


def test_from_pretrained_accepts_a_file_a_directory_or_a_subfolder(source_tokenizer, checkpoint_path, tmp_path):
    for source, subfolder in [
        (checkpoint_path, None),
        (checkpoint_path.parent, None),
        (tmp_path, "log"),
        (str(tmp_path), "log/"),
    ]:
        actual = GaussianTokenizer.from_pretrained(source, subfolder=subfolder)
        assert_same_state(actual.state_dict(), source_tokenizer.state_dict())
        assert not actual.training


def test_conversion_preserves_the_rng_state(checkpoint_path):
    expected = torch.get_rng_state()
    GaussianTokenizer.from_pretrained(checkpoint_path)
    assert torch.equal(torch.get_rng_state(), expected)


def test_from_pretrained_rejects_a_missing_subfolder(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent is not a model directory"):
        GaussianTokenizer.from_pretrained(tmp_path, subfolder="absent")


def test_multiple_checkpoints_are_rejected_without_last_ckpt(source_tokenizer, tmp_path):
    for name in ("a", "b"):
        write_authors_layout(make_tiny_tokenizer("query"), tmp_path, f"{name}.ckpt")
    with pytest.raises(InputError, match=r"2 checkpoints \(a\.ckpt, b\.ckpt\)"):
        GaussianTokenizer.from_pretrained(tmp_path)
    write_authors_layout(source_tokenizer, tmp_path, "last.ckpt")
    assert GaussianTokenizer.from_pretrained(tmp_path).token_id == source_tokenizer.token_id


@pytest.mark.parametrize("file_name", ["last.ckpt", "checkpoints/epoch=29-step=3900.ckpt"])
def test_hub_repository_in_the_authors_layout_loads_by_subfolder(file_name, source_tokenizer, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--models", "a" * 40
    write_authors_layout(source_tokenizer, repository / "snapshots" / commit / "first", file_name)
    source_tokenizer.save_pretrained(repository / "snapshots" / commit / "converted" / "first")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for source, options in [
        ("someone/models", {"subfolder": "first"}),
        ("someone/models", {"subfolder": "converted/first", "revision": commit}),
        ("someone/models/first@main", {}),
    ]:
        assert_same_state(
            GaussianTokenizer.from_pretrained(source, **options).state_dict(), source_tokenizer.state_dict()
        )
    with pytest.raises(FileNotFoundError, match="needs subfolder="):
        GaussianTokenizer.from_pretrained("someone/models")


def test_use_ema_false_selects_the_trained_weights(source_tokenizer, checkpoint_path):
    actual = read_checkpoint(checkpoint_path, use_ema=False).weights["encoder.conv_in.weight"]
    assert torch.equal(actual, 2 * source_tokenizer.encoder.conv_in.weight)


def test_checkpoint_without_ema_loads_the_trained_weights(source_tokenizer, checkpoint_path):
    state = torch.load(checkpoint_path)["state_dict"]
    torch.save(
        {"state_dict": {name: tensor for name, tensor in state.items() if "model_ema" not in name}}, checkpoint_path
    )
    actual = GaussianTokenizer.from_pretrained(checkpoint_path).encoder.conv_in.weight
    assert torch.equal(actual, 2 * source_tokenizer.encoder.conv_in.weight)


class AttributeDict(dict):
    pass


def test_pickled_lightning_objects_are_ignored(checkpoint_path, tmp_path):
    extras = {"hyper_parameters": argparse.Namespace(directory=tmp_path), "callbacks": {"best": tmp_path}}
    extras["loops"] = [AttributeDict(learning_rate=0.1, steps=2), defaultdict(list, a=[1])]
    torch.save(torch.load(checkpoint_path) | extras, checkpoint_path)
    assert GaussianTokenizer.from_pretrained(checkpoint_path).config.num_gaussians == 12


def test_pickled_code_is_not_executed(checkpoint_path, tmp_path):
    torch.save(torch.load(checkpoint_path) | {"callbacks": MaliciousPickle(tmp_path / "executed")}, checkpoint_path)
    with pytest.raises(InputError, match="without running pickled code"):
        GaussianTokenizer.from_pretrained(checkpoint_path)
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda state: state.pop("img_decoder.conv_out.bias"), "decoder.conv_out.bias is missing"),
        (lambda state: state.pop("model_ema.img_decoderconv_outbias"), "no EMA copy"),
        (lambda state: state.update({"img_decoder.extra": torch.ones(1)}), "decoder.extra is not part of the model"),
    ],
)
def test_missing_or_unexpected_keys_are_rejected(checkpoint_path, mutate, message):
    content = torch.load(checkpoint_path)
    mutate(content["state_dict"])
    torch.save(content, checkpoint_path)
    with pytest.raises(InputError, match=message):
        GaussianTokenizer.from_pretrained(checkpoint_path)


def test_image_size_is_derived_from_fm_shape(tmp_path):
    (tmp_path / "config.yaml").write_text(AUTHORS_CONFIG)
    assert read_settings(tmp_path / "config.yaml").image_size == 256


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ("include_opa: false", "include_opa: true", "include_opa=True"),
        ("[cross_attn,", "[spconv, cross_attn,", r"gs_embed_cfg\.operation_order=.*spconv"),
        ("codebook_size:", "use_cosine_sim: true, codebook_size:", r"vq_cfg\.use_cosine_sim=True"),
        ("num_gs:", "new_idea: 3\n    num_gs:", r"new_idea=3 \(unknown\)"),
        ("[32, 32]", "[32, 16]", "fm_shape"),
        ("gqgan.GQGAN", "vqgan.VQModel", "VQModel is not implemented"),
        ("num_gs: 256", "", "has no 'num_gs'"),
    ],
)
def test_unsupported_setting_error_names_the_key(tmp_path, old_text, new_text, message):
    (tmp_path / "config.yaml").write_text(AUTHORS_CONFIG.replace(old_text, new_text))
    with pytest.raises(InputError, match=message):
        read_settings(tmp_path / "config.yaml")


@pytest.mark.skipif("GAUSSIANTOKEN_TEST_CHECKPOINT" not in os.environ, reason="needs GAUSSIANTOKEN_TEST_CHECKPOINT")
def test_released_checkpoint_reaches_the_published_psnr():
    model = GaussianTokenizer.from_pretrained(os.environ["GAUSSIANTOKEN_TEST_CHECKPOINT"])
    dataset_name, published_psnr = ("cifar100", 25.84) if model.config.image_size == 32 else ("imagenet-sample", 19.84)
    assert (
        evaluate(model, get_real_data_path(dataset_name), ["psnr"], protocol="authors")["psnr"] > published_psnr - 1.5
    )
