import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image

from gaussiantoken import EntropyCoder, GaussianTokenizer, InputError, QualityWarning, Tokens, TokenShards, splat, train
from tests.helpers import (
    PURSUIT_OVERRIDES,
    assert_same_state,
    assert_same_tokens,
    load_last_checkpoint,
    load_real_crops,
    make_tiny_tokenizer,
    measure_psnr,
    read_logged_metric,
    run_cli,
)

RUN_OVERRIDES = ["train.batch_size=8", "train.log_every=1", "train.trackers=[]", "train.learning_rate=0.01"]


@pytest.fixture(scope="module")
def run_directory(image_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pursuit")
    train(
        "photo",
        image_directory,
        directory,
        [*PURSUIT_OVERRIDES, *RUN_OVERRIDES, "train.steps=120", "train.checkpoint_every=110"],
    )
    return directory


@pytest.fixture
def tokenizer(run_directory):
    return GaussianTokenizer.from_pretrained(run_directory)


@pytest.fixture
def images():
    return load_real_crops()[:3]


def test_resuming_with_muon_is_exact(run_directory, image_directory, tmp_path):
    shutil.copytree(run_directory, tmp_path / "run")
    max((tmp_path / "run" / "checkpoints").glob("*.pt")).unlink()
    train(
        "photo",
        image_directory,
        tmp_path / "run",
        [*PURSUIT_OVERRIDES, *RUN_OVERRIDES, "train.steps=120", "train.checkpoint_every=110"],
    )
    actual, expected = (load_last_checkpoint(path)["trainer"] for path in (tmp_path / "run", run_directory))
    assert actual["optimizer"]["muon"]["state"]
    assert_same_state(actual, expected)


def test_quality_increases_with_the_budget(run_directory, tokenizer):
    losses, images = read_logged_metric(run_directory, "train/log_l2"), load_real_crops()
    assert losses[120] < losses[1] - 1
    psnrs = [measure_psnr(tokenizer, tokenizer.encode(images, budget), images).mean() for budget in (4, 12, 96)]
    assert psnrs == sorted(psnrs) and psnrs[-1] > psnrs[0] + 1


@pytest.mark.parametrize("budget", [7, 60, [60, 7, 20]])
@pytest.mark.parametrize("size", [(32, 32), (30, 21)])
def test_truncation_equals_encoding_with_the_budget(tokenizer, images, size, budget):
    images = images[..., : size[0], : size[1]]
    assert_same_tokens(tokenizer.encode(images).truncate(budget), tokenizer.encode(images, budget))


@pytest.mark.parametrize(
    ("budget", "message"),
    [(0, "not 0"), (21, "the 20 Gaussians of image 0"), (9, "the 8 Gaussians of image 1"), (1.5, "integer")],
)
def test_truncation_rejects_an_invalid_budget(tokenizer, images, budget, message):
    with pytest.raises(InputError, match=message):
        tokenizer.encode(images, [20, 8, 12]).truncate(budget)


def test_the_feature_map_is_a_splat_of_the_tokens(tokenizer, images):
    tokens = tokenizer.encode(images)
    amplitudes = (math.pi * tokens.scales.prod(dim=-1, keepdim=True)).clamp(min=1) ** -0.5
    feature_map = splat(*tokens.geometry, amplitudes * tokenizer.codebook[tokens.indices], tokens.map_size)
    torch.testing.assert_close(tokenizer.feature_map(tokens), feature_map)
    torch.testing.assert_close(tokens.weights, amplitudes[..., 0])
    latents = tokenizer.encoder(images)
    assert (feature_map - latents).square().mean() < 0.1 * latents.square().mean()


def test_forward_equals_decoding_the_encoding(tokenizer, images):
    output, tokens = tokenizer(images, budget=10), tokenizer.encode(images, budget=10)
    assert torch.equal(output.indices, tokens.indices)
    torch.testing.assert_close(output.reconstruction.clamp(-1, 1), tokenizer.decode(tokens))


def test_padding_reaches_neither_the_map_nor_the_codebook(tokenizer, images):
    output = tokenizer.train().reconstruct(images)
    assert output.assignments.mask.sum(dim=1).tolist() == output.counts.tolist() and output.counts.min() < 96
    assert not output.features[~output.assignments.mask].any()


def test_a_psnr_target_gives_a_prefix_at_its_threshold(tokenizer, images):
    full = tokenizer.encode(images)
    target = float(measure_psnr(tokenizer, full, images).min()) - 0.5
    tokens = tokenizer.encode(images, psnr=target)
    assert_same_tokens(tokens, full.truncate(tokens.counts))
    assert (measure_psnr(tokenizer, tokens, images) >= target).all()
    assert (
        (measure_psnr(tokenizer, full.truncate(tokens.counts - 1), images) < target + 0.01) | (tokens.counts == 4)
    ).all()
    with pytest.warns(QualityWarning):
        assert tokenizer.encode(images, psnr=70).counts.tolist() == [96] * 3


@pytest.mark.parametrize("size", [None, (20, 70)])
def test_every_prefix_of_the_ids_decodes(tokenizer, size):
    tokens = tokenizer.encode(torch.rand(2, 3, *(size or (32, 32))) * 2 - 1, budget=30)
    ids = tokenizer.to_ids(tokens)
    assert ids.shape[1] == tokenizer.ids_per_image(size, budget=30) == 60
    assert tokenizer.get_vocab_size(size) == 64 + 16 * math.prod(tokens.map_size)
    assert tokenizer.allowed_ids(torch.arange(60), size)[torch.arange(60), ids].all()
    for count in (1, 7, 30):
        assert_same_tokens(tokenizer.from_ids(ids[:, : 2 * count], size), tokens.truncate(count))


@pytest.mark.parametrize("length", [0, 5, 2 * 97])
def test_ids_of_an_invalid_length_are_rejected(tokenizer, length):
    with pytest.raises(InputError):
        tokenizer.from_ids(torch.tensor([[0, 64] * 100])[:, :length])


@pytest.mark.parametrize("is_ordered", [True, False])
def test_a_token_file_keeps_the_order_flag(tokenizer, images, tmp_path, is_ordered):
    tokens = replace(tokenizer.encode(images, [20, 8, 12]), is_ordered=is_ordered)
    tokens.save(tmp_path / "tokens.safetensors")
    loaded = Tokens.load(tmp_path / "tokens.safetensors")
    assert_same_tokens(loaded, tokens)
    assert loaded.is_ordered == is_ordered


@pytest.mark.parametrize(("size", "budget"), [((32, 32), 1), ((32, 32), 96), ((9, 50), 40)])
def test_a_gtok_file_holds_the_multiset(tokenizer, size, budget):
    tokens, coder = tokenizer.encode(torch.rand(1, 3, *size) * 2 - 1).truncate(budget), EntropyCoder(tokenizer)
    content = coder.compress(tokens)
    decoded = coder.decompress(content)
    assert content[2] == 4
    expected, actual = (
        sorted(zip(t.table_indices[0].tolist(), t.indices[0].tolist(), strict=True)) for t in (tokens, decoded)
    )
    assert actual == expected
    torch.testing.assert_close(tokenizer.decode(decoded), tokenizer.decode(tokens))
    assert coder.compress(decoded) == content


def test_usage_counts_the_chosen_pairs_without_padding(images):
    tokenizer = make_tiny_tokenizer("pursuit").train()
    output = tokenizer(images)
    _, indices, _, shape_indices, mask = output.assignments
    expected = torch.bincount((shape_indices * 64 + indices[..., 0])[mask], minlength=16 * 64)
    assert torch.equal(tokenizer.head.usage.flatten(), expected.float()) and expected.sum() == output.counts.sum()


@pytest.mark.parametrize("freeze", [lambda model: model.requires_grad_(False), lambda model: model.quantizer.eval()])
def test_a_frozen_model_without_encoder_parameters_keeps_its_codebook(tokenizer, images, freeze):
    expected = tokenizer.token_id, EntropyCoder(tokenizer).model_fingerprint
    freeze(tokenizer.train())
    tokenizer(images)
    assert (tokenizer.token_id, EntropyCoder(tokenizer).model_fingerprint) == expected


def test_files_are_smaller_than_the_counted_bits(tokenizer):
    tokens, coder = tokenizer.encode(torch.cat([*load_real_crops()], dim=2)[None], budget=600), EntropyCoder(tokenizer)
    assert 8 * len(coder.compress(tokens)) < tokens.bits_per_image


def test_tokens_without_their_order_have_no_prefixes_or_ids(tokenizer, images):
    tokens, coder = tokenizer.encode(images[:1], 20), EntropyCoder(tokenizer)
    rebuilt = tokenizer.make_tokens(
        tokens.indices.flip(1), *(part.flip(1) for part in tokens.geometry), size=(32, 32), counts=tokens.counts
    )
    assert torch.equal(rebuilt.table_indices, tokens.table_indices.flip(1))
    for unordered in (
        coder.decompress(coder.compress(tokens)),
        rebuilt,
        tokens.select_gaussians(torch.arange(20).flip(0)[None]),
    ):
        with pytest.raises(InputError, match="not in order of importance"):
            unordered.truncate(5)
        with pytest.raises(InputError, match="not in order of importance"):
            tokenizer.to_ids(unordered)


def test_make_tokens_rejects_undeclared_padding(tokenizer, images):
    tokens = tokenizer.encode(images, [20, 8, 12])
    with pytest.raises(InputError, match="pass counts="):
        tokenizer.make_tokens(tokens.indices, *tokens.geometry)


def test_make_tokens_detects_a_missing_size(tokenizer, images):
    tokens = tokenizer.encode(images[..., :16, :20])
    with pytest.raises(InputError, match="pass the image's size="):
        tokenizer.make_tokens(tokens.indices, *tokens.geometry, counts=tokens.counts)


def test_a_psnr_target_finds_an_early_peak(tokenizer):
    images = torch.zeros(1, 3, 32, 32)
    target = float(measure_psnr(tokenizer, tokenizer.encode(images, 4), images)) - 0.5
    assert tokenizer.encode(images, psnr=target).counts.tolist() == [4]


def test_the_bundled_model_improves_with_each_doubling_of_the_budget():
    tokenizer, images = GaussianTokenizer.from_pretrained("photo"), torch.cat([*load_real_crops()], dim=2)[None]
    tokens = tokenizer.encode(images)
    psnrs = torch.cat([measure_psnr(tokenizer, tokens.truncate(6 << doubling), images) for doubling in range(6)])
    assert (psnrs.diff() > 0.5).all()


def test_counted_bits_are_those_of_a_multiset(tokenizer, images):
    expected = 20 * 6 + math.log2(math.comb(16 * 64 + 19, 20)) + 16
    assert tokenizer.encode(images, 20).bits_per_image == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(0, 3, 32, 32), (1, 3, 1, 1), (2, 3, 32, 32)])
def test_constant_and_empty_batches_encode(tokenizer, shape):
    decoded = tokenizer.decode(tokenizer.encode(torch.zeros(shape)))
    assert decoded.shape == shape and (decoded.abs() < 0.5).all()


def test_half_precision_keeps_the_shapes_and_the_token_id(tokenizer, images):
    tokens = tokenizer.encode(images, 20)
    assert_same_tokens(tokenizer.bfloat16().from_ids(tokenizer.to_ids(tokens)), tokens)
    assert (
        measure_psnr(tokenizer, tokenizer.encode(images, 20), images).mean()
        > measure_psnr(tokenizer, tokens, images).mean() - 0.5
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.head_options.min_count=2000", "must not exceed max_count"),
        ("model.head_options.max_count=100000", "at most 65536"),
        ("model.head_options.shapes=[[9, 1, 0]]", "shapes.0.0=9"),
        ("model.shape_codebook_size=8", "shape_codebook_size has no effect"),
        ("model.quantizer=fsq", "cannot use quantizer=fsq"),
    ],
)
def test_invalid_settings_are_named(override, message):
    with pytest.raises(InputError, match=message):
        GaussianTokenizer.from_config("photo", [override])


def test_commands_work_at_another_size(run_directory, image_directory, tmp_path):
    model, shards, generator = ("--model", run_directory), tmp_path / "shards", tmp_path / "generator"
    run_cli("encode", *model, "--data", image_directory, "--out", shards, "--size", 48, "--budget", 12)
    assert (TokenShards(shards)[0]["ids"].shape, TokenShards(shards).vocab_size) == ((24,), 64 + 16 * 144)
    run_cli(
        "train-generator", *model, "--shards", shards, "--out", generator, "--steps", 3, "--width", 32, "--layers", 1
    )
    for name, budget in (("all", ()), ("prefix", ("--budget", 3))):
        run_cli("sample", *model, "--generator", generator, "--out", tmp_path / name, "--count", 1, *budget)
    full, prefix = (Image.open(tmp_path / name / "0-class0.png") for name in ("all", "prefix"))
    assert full.size == prefix.size == (48, 48) and full.tobytes() != prefix.tobytes()
    with pytest.raises(SystemExit, match="at most 12"):
        run_cli("sample", *model, "--generator", generator, "--out", tmp_path / "long", "--budget", 13)

    run_cli("show", image_directory / "0000.png", *model, "--out", tmp_path / "figure.png")
    assert Image.open(tmp_path / "figure.png").height > 3 * 320
    run_cli(
        "eval",
        *model,
        "--data",
        image_directory,
        "--budget",
        40,
        "--metrics",
        "file_bits",
        "--json",
        tmp_path / "a.json",
    )
    result = json.loads((tmp_path / "a.json").read_text())
    assert result["file_bits"] < result["bits_per_image"] + 200 < 40 * (6 + 10) + 200
