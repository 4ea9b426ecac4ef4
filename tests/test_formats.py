"""Every later release must read the files that a release wrote. The fixtures are never regenerated."""

import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import default_collate

from gaussiantoken import Atlas, EntropyCoder, GaussianTokenizer, InputError, Tokens, TokenShards
from gaussiantoken.config.loader import load_config
from gaussiantoken.generation.model import get_unconditional_id, load_generator
from gaussiantoken.generation.sampling import sample_tokens
from gaussiantoken.generation.training import train_generator
from gaussiantoken.pipelines.encode_dataset import write_token_shards
from gaussiantoken.training import train
from tests.helpers import (
    FIXTURES,
    MaliciousPickle,
    assert_same_tokens,
    compute_relative_error,
    load_last_checkpoint,
    make_quick_config,
    read_logged_metric,
)

V1, V2, V3, V4, V5 = (FIXTURES / f"v{version}" for version in range(1, 6))
V1_VARIANTS = ["dense", "query", "residual", "discrete"]


@pytest.mark.parametrize("variant", V1_VARIANTS)
def test_version_1_tokens_decode_to_the_recorded_images(variant):
    tokenizer, expected = (
        GaussianTokenizer.from_pretrained(V1 / variant),
        load_file(V1 / variant / "expected.safetensors"),
    )
    for name in ("full", "compact"):
        decoded = tokenizer.decode(Tokens.load(V1 / variant / f"{name}.safetensors"))
        assert compute_relative_error(decoded, expected[name]) < 1e-4


@pytest.mark.parametrize("variant", V1_VARIANTS)
def test_version_1_models_encode_to_the_recorded_tokens(variant):
    tokens = GaussianTokenizer.from_pretrained(V1 / variant).encode(
        load_file(V1 / variant / "expected.safetensors")["images"]
    )
    expected = Tokens.load(V1 / variant / "full.safetensors")
    assert (tokens.indices == expected.indices).float().mean() > 0.97
    for pair in zip(tokens.geometry or (), expected.geometry or (), strict=True):
        assert compute_relative_error(*pair) < 1e-4


@pytest.mark.parametrize("variant", V1_VARIANTS)
def test_version_1_gtok_files_decompress_to_the_recorded_tokens(variant):
    coder = EntropyCoder(GaussianTokenizer.from_pretrained(V1 / variant))
    tokens = coder.decompress((V1 / variant / "first.gtok").read_bytes())
    expected = Tokens.load(V1 / variant / "compact.safetensors")[0]
    assert torch.equal(tokens.indices, expected.indices) and tokens.size == expected.size
    torch.testing.assert_close(tokens.geometry, expected.geometry)


@pytest.mark.parametrize("variant", ["dense", "discrete"])
def test_version_1_shards_yield_the_recorded_items(variant):
    shards = TokenShards(V1 / variant / "shards", GaussianTokenizer.from_pretrained(V1 / variant))
    torch.testing.assert_close(default_collate(list(shards)), load_file(V1 / variant / "items.safetensors"))
    assert (shards.augment, shards.view_count) == (None, 1)
    with pytest.raises(InputError, match="without names: repeat their `encode` command"):
        shards.get_name(0)


@pytest.mark.parametrize("variant", ["dense", "discrete"])
def test_encode_adds_names_to_version_1_shards_without_encoding(variant, tmp_path, monkeypatch):
    tokenizer = GaussianTokenizer.from_pretrained(V1 / variant)
    directory = shutil.copytree(V1 / variant / "shards", tmp_path / "shards")
    with pytest.raises(InputError, match=r"differ in augment \(None -> flip\)"):
        write_token_shards(tokenizer, V1 / "images", directory, augment="flip")
    monkeypatch.delattr(GaussianTokenizer, "encode")
    write_token_shards(tokenizer, V1 / "images", directory)
    shards = TokenShards(directory)
    assert [shards.get_name(index) for index in range(5)] == [f"{index:04d}.png" for index in range(5)]
    assert shards.content_id == TokenShards(V1 / variant / "shards").content_id
    assert json.loads((directory / "manifest.json").read_text())["format_version"] == 2
    torch.testing.assert_close(default_collate(list(shards)), load_file(V1 / variant / "items.safetensors"))


def test_version_2_shards_yield_the_recorded_items_and_names():
    shards = TokenShards(V5 / "flip-shards", GaussianTokenizer.from_pretrained(V1 / "discrete"))
    torch.testing.assert_close(default_collate(list(shards)), load_file(V5 / "flip-items.safetensors"))
    assert (shards.augment, shards.view_count) == ("flip", 2)
    assert [shards.get_name(index) for index in (0, 1, 9)] == ["cat/0000.png", "cat/0000.png", "dog/0004.png"]


def test_generator_without_label_dropout_gives_the_recorded_logits_and_samples():
    tokenizer = GaussianTokenizer.from_pretrained(V1 / "discrete")
    generator = load_generator(V2 / "generator" / "model", tokenizer)
    expected = load_file(V2 / "generator" / "expected.safetensors")
    assert compute_relative_error(generator(expected["sequences"]).logits[:, ::32], expected["logits"]) < 1e-4
    assert tokenizer.decode(sample_tokens(generator, tokenizer, [0, 1], top_k=5, top_p=0.9)).shape == (2, 3, 32, 32)
    with pytest.raises(InputError, match=r"guidance_scale must be 1, not 2, .* without label dropout"):
        sample_tokens(generator, tokenizer, [0], guidance_scale=2)


def test_generator_without_a_stored_label_dropout_resumes_without_it(tmp_path):
    tokenizer = GaussianTokenizer.from_pretrained(V1 / "discrete")
    directory = shutil.copytree(V2 / "generator" / "model", tmp_path / "generator")
    settings = {"steps": 20, "batch_size": 2, "width": 32, "layers": 1, "learning_rate": 3e-3}
    with pytest.raises(InputError, match=r"label_dropout: 0\.0 -> 0\.1"):
        train_generator(tokenizer, V2 / "generator" / "shards", directory, **settings, label_dropout=0.1)
    train_generator(tokenizer, V2 / "generator" / "shards", directory, **settings)
    assert (directory / "checkpoint-20").is_dir() and get_unconditional_id(load_generator(directory, tokenizer)) is None


@pytest.mark.parametrize("variant", ["elastic", "elastic-discrete"])
def test_version_2_elastic_files_decode_to_the_recorded_images(variant):
    directory = V2 / variant
    tokenizer, expected = GaussianTokenizer.from_pretrained(directory), load_file(directory / "expected.safetensors")
    stored = {name: Tokens.load(directory / f"{name}.safetensors") for name in ("ragged", "gated")}
    stored["first"] = EntropyCoder(tokenizer).decompress((directory / "first.gtok").read_bytes())
    stored["atlas"] = Atlas.load(directory / "atlas.safetensors").at(17)
    stored["encoded"] = tokenizer.encode(expected["images"], budget=[31, 9])
    for name, tokens in stored.items():
        assert compute_relative_error(tokenizer.decode(tokens), expected[name]) < 1e-3, name


@pytest.mark.parametrize("variant", [*V1_VARIANTS, "elastic", "elastic-discrete"])
def test_version_3_gtok_files_round_trip_byte_for_byte(variant):
    directory = (V1 if variant in V1_VARIANTS else V2) / variant
    coder, content = EntropyCoder(GaussianTokenizer.from_pretrained(directory)), (V3 / f"{variant}.gtok").read_bytes()
    tokens = coder.decompress((directory / "first.gtok").read_bytes())
    assert_same_tokens(coder.decompress(content), tokens)
    assert content[:3] == b"GT\3" and coder.compress(tokens) == content


def make_fixed_tokens(tokenizer):
    """Return tokens of a 32 x 32 image from integer arithmetic, so that they are equal on every machine."""
    positions = torch.arange(64)
    indices = positions**2 * 37 % 1024
    if tokenizer.is_discrete:
        return tokenizer.from_ids(torch.stack([indices, 1024 + positions * 101 % 1024], dim=1).view(1, -1))
    cell_centers = torch.stack([positions % 8, positions // 8], dim=1) + 0.5
    offsets = torch.stack([positions % 5 - 2, positions % 7 - 3], dim=1) / 16
    means = tokenizer.config.map_scale * (cell_centers + offsets)
    return tokenizer.make_tokens(indices[None], means[None], 1 + offsets[None], positions[None] / 32)


@pytest.mark.parametrize(
    ("name", "expected_length", "expected_digest"),
    [
        ("small", 400, "bca98175cec6ac4b"),
        ("small-discrete", 176, "45d92a6b6c57f792"),
        ("small-elastic", 384, "66dc10bc63d47f88"),
    ],
)
def test_bundled_models_write_the_pinned_gtok_bytes(name, expected_length, expected_digest):
    tokenizer = GaussianTokenizer.from_pretrained(name)
    content = EntropyCoder(tokenizer).compress(make_fixed_tokens(tokenizer))
    assert (len(content), hashlib.sha256(content).hexdigest()[:16]) == (expected_length, expected_digest)


def test_pursuit_files_decode_to_the_recorded_images():
    tokenizer, expected = GaussianTokenizer.from_pretrained("photo"), load_file(V4 / "expected.safetensors")
    coder, content, tokens = (
        EntropyCoder(tokenizer),
        (V4 / "photo.gtok").read_bytes(),
        Tokens.load(V4 / "photo.safetensors"),
    )
    assert torch.equal(tokenizer.to_ids(tokens), expected["ids"])
    assert coder.compress(tokens) == content
    for stored in (tokens, coder.decompress(content)):
        assert compute_relative_error(tokenizer.decode(stored), expected["images"]) < 1e-4


def test_version_2_atlas_gives_the_recorded_anchor_ids():
    tokenizer = GaussianTokenizer.from_pretrained(V2 / "elastic-discrete")
    atlas, expected = Atlas.load(V3 / "discrete-atlas.safetensors"), load_file(V3 / "discrete-atlas-ids.safetensors")
    torch.testing.assert_close({str(anchor): tokenizer.to_ids(atlas.at(anchor)) for anchor in atlas.anchors}, expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("photo", "0f8a33f271b1e633"),
        ("small", "9d29203728f69caa"),
        ("small-discrete", "545bffd312e83c49"),
        ("small-elastic", "749b5ae217d21cb9"),
    ],
)
def test_bundled_models_keep_their_token_id(name, expected):
    assert GaussianTokenizer.from_pretrained(name).token_id == expected


def test_version_1_checkpoint_resumes_with_the_recorded_loss(tmp_path):
    run_directory = shutil.copytree(V1 / "run", tmp_path / "run")
    train(load_config(run_directory / "config.yaml"), V1 / "images", run_directory)
    expected = read_logged_metric(V1 / "unbroken", "train/total")
    assert read_logged_metric(run_directory, "train/total") == pytest.approx(
        {step: expected[step] for step in (4, 5, 6)}, rel=1e-2
    )


def test_checkpoint_with_a_newer_format_is_rejected_without_deletion(image_directory, tmp_path):
    train(make_quick_config(), image_directory, tmp_path)
    path = tmp_path / "checkpoints" / "step-00000006.pt"
    torch.save(load_last_checkpoint(tmp_path) | {"format_version": 99}, path)
    with pytest.raises(InputError, match="upgrade gaussiantoken"):
        train(make_quick_config(), image_directory, tmp_path)
    assert path.exists()


def test_safetensors_loaders_do_not_execute_a_pickle(tmp_path):
    model_directory = shutil.copytree(V1 / "dense", tmp_path / "model")
    weights_path = model_directory / "model.safetensors"
    torch.save(MaliciousPickle(tmp_path / "executed"), weights_path)
    for load_path, path in ((GaussianTokenizer.from_pretrained, model_directory), (Tokens.load, weights_path)):
        with pytest.raises(InputError, match="damaged"):
            load_path(path)
    assert not (tmp_path / "executed").exists()


def test_resume_does_not_execute_a_pickle(tmp_path):
    run_directory = shutil.copytree(V1 / "run", tmp_path / "run")
    torch.save(MaliciousPickle(tmp_path / "executed"), run_directory / "checkpoints" / "step-00000005.pt")
    train(load_config(run_directory / "config.yaml"), V1 / "images", run_directory)
    assert not (tmp_path / "executed").exists()
