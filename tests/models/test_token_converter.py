"""Validation of tokens, and their conversion to and from ids and latents."""

import math
import re
from dataclasses import replace

import pytest
import torch

from gaussiantoken import GaussianTokenizer, InputError, Tokens
from gaussiantoken.training import train
from tests.helpers import (
    assert_same_tokens,
    compute_relative_error,
    make_quick_config,
    make_random_images,
    make_tiny_tokenizer,
    read_logged_metric,
)

DISCRETE_VARIANTS = ["discrete", "query-discrete", "grid", "residual"]
LATENT_VARIANTS = ["dense", "query", "discrete", "query-discrete"]
IMAGE_SIZES = [(32, 32), (45, 70), (1, 1)]


@pytest.mark.parametrize("size", IMAGE_SIZES)
@pytest.mark.parametrize("variant", DISCRETE_VARIANTS)
def test_discrete_tokens_round_trip_through_ids_and_files(variant, size, tmp_path):
    tokenizer = make_tiny_tokenizer(variant)
    tokens = tokenizer.encode(make_random_images(3, size))
    ids = tokenizer.to_ids(tokens)
    assert ids.dtype == torch.int64 and ids.shape == (3, tokenizer.ids_per_image(size))
    assert tokenizer.allowed_ids(torch.arange(ids.shape[1])).gather(1, ids.T).all()
    assert_same_tokens(tokenizer.from_ids(ids.to(torch.uint16), size), tokens)
    tokens[1:].compact().save(tmp_path / "tokens.safetensors")
    assert_same_tokens(Tokens.load(tmp_path / "tokens.safetensors"), tokens[1:])


@pytest.mark.parametrize("size", IMAGE_SIZES)
@pytest.mark.parametrize("variant", DISCRETE_VARIANTS)
def test_every_allowed_id_sequence_decodes(variant, size):
    tokenizer = make_tiny_tokenizer(variant)
    masks = torch.stack([tokenizer.allowed_ids(position) for position in range(tokenizer.ids_per_image(size))])
    min_ids, max_ids = masks.int().argmax(dim=1), tokenizer.vocab_size - 1 - masks.int().flip(1).argmax(dim=1)
    ids = torch.cat([masks.float().multinomial(8, replacement=True).T, min_ids[None], max_ids[None]])
    tokens = tokenizer.from_ids(ids, size)
    images = tokenizer.decode(tokens)
    assert images.shape == (10, 3, *size) and images.isfinite().all()
    assert torch.equal(tokenizer.to_ids(tokens), ids)


def test_ids_interleave_feature_and_shape_indices():
    tokenizer = GaussianTokenizer.from_config("small-discrete").eval()
    ids = torch.stack([torch.randint(1024, (1000, 64)), torch.randint(1024, 2048, (1000, 64))], dim=-1).flatten(1)
    tokens = tokenizer.from_ids(ids)
    assert (tokenizer.vocab_size, tokens.bits_per_image) == (2048, 1280)
    assert torch.equal(tokens.indices, ids[:, ::2]) and torch.equal(tokens.shape_indices, ids[:, 1::2] - 1024)


def test_discrete_token_file_stores_two_bytes_per_id(tmp_path):
    ids = (torch.randint(1024, (1000, 64, 2)) + torch.tensor([0, 1024])).flatten(1)
    GaussianTokenizer.from_config("small-discrete").from_ids(ids).save(tmp_path / "tokens.safetensors")
    assert (tmp_path / "tokens.safetensors").stat().st_size < 1.1 * 2 * ids.numel()


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda ids: ids.float(), "integer tensor [B, 128], not float32"),
        (lambda ids: ids > 0, "not bool"),
        (lambda ids: ids[0], "integer tensor [B, 128], not int64 [128]"),
        (lambda ids: ids.tolist(), "not list"),
        (lambda ids: ids[:, :-2], "expected 128 ids for this image size, got 126"),
        (lambda ids: ids.roll(1, dims=1), "position 0 takes ids from 0 to 63, but image 0"),
        (
            lambda ids: ids.index_fill(1, torch.tensor([3]), 96),
            "position 3 takes ids from 64 to 95, but image 0 has 96",
        ),
        (lambda ids: ids.index_fill(1, torch.tensor([4]), -1), "has -1"),
    ],
)
def test_invalid_ids_error_names_the_cause(mutate, message):
    tokenizer = make_tiny_tokenizer("discrete")
    with pytest.raises(InputError, match=re.escape(message)):
        tokenizer.from_ids(mutate(tokenizer.to_ids(tokenizer.encode(make_random_images()))))


def test_continuous_model_has_no_ids():
    tokenizer = make_tiny_tokenizer()
    with pytest.raises(InputError, match="geometry is continuous"):
        _ = tokenizer.vocab_size
    with pytest.raises(InputError, match="geometry is continuous"):
        tokenizer.to_ids(tokenizer.encode(make_random_images()))


def test_to_ids_rejects_tokens_of_another_shape_codebook():
    tokenizer, other_tokenizer = make_tiny_tokenizer("discrete"), make_tiny_tokenizer("discrete")
    other_tokenizer.quantizer.levels.load_state_dict(tokenizer.quantizer.levels.state_dict())
    with pytest.raises(InputError, match="another model"):
        other_tokenizer.to_ids(tokenizer.encode(make_random_images()))


def test_to_ids_rejects_edited_geometry():
    tokenizer = make_tiny_tokenizer("discrete")
    tokens = tokenizer.encode(make_random_images())
    with pytest.raises(InputError, match="does not match shape_indices"):
        tokenizer.to_ids(replace(tokens, means=tokens.means + 0.1))


def test_make_tokens_rejects_a_wrong_discrete_count():
    tokenizer = make_tiny_tokenizer("discrete")
    tokens = tokenizer.encode(make_random_images())
    with pytest.raises(InputError, match="takes 64 Gaussians"):
        tokenizer.make_tokens(*(tensor[:, :9] for tensor in (tokens.indices, *tokens.geometry)))


def test_allowed_ids_rejects_a_negative_position():
    with pytest.raises(InputError, match="non-negative integer"):
        make_tiny_tokenizer("discrete").allowed_ids(-1)


def test_grid_model_has_no_latents():
    tokenizer = make_tiny_tokenizer("grid")
    with pytest.raises(InputError, match="not latents"):
        tokenizer.to_latents(tokenizer.encode(make_random_images()))


@pytest.mark.parametrize(
    ("latents", "message"), [(torch.zeros(1, 64, 8), r"\[B, 64, 9\]"), (torch.full((1, 64, 9), torch.nan), "NaN")]
)
def test_from_latents_rejects_invalid_latents(latents, message):
    with pytest.raises(InputError, match=message):
        make_tiny_tokenizer().from_latents(latents)


@pytest.mark.parametrize("variant", ["discrete", "query-discrete"])
def test_forward_uses_the_quantized_geometry_with_gradients(variant):
    tokenizer, images = make_tiny_tokenizer(variant), make_random_images()
    tokens, output = tokenizer.encode(images), tokenizer(images)
    assert compute_relative_error(output.reconstruction.clamp(-1, 1), tokenizer.decode(tokens)) < 1e-5
    assert torch.autograd.grad(output.geometry.means.sum(), tokenizer.encoder.conv_in.weight)[0].any()


@pytest.mark.parametrize("variant", ["discrete", "query-discrete"])
def test_make_tokens_quantizes_perturbed_means(variant):
    tokenizer = make_tiny_tokenizer(variant)
    tokens = tokenizer.encode(make_random_images())
    assert_same_tokens(tokenizer.make_tokens(tokens.indices, tokens.means + 1e-4, *tokens.geometry[1:]), tokens)


@pytest.mark.parametrize("size", IMAGE_SIZES)
@pytest.mark.parametrize("variant", LATENT_VARIANTS)
def test_latents_round_trip(variant, size):
    tokenizer = make_tiny_tokenizer(variant)
    tokens = tokenizer.encode(make_random_images(2, size))
    latents = tokenizer.to_latents(tokens)
    restored = tokenizer.from_latents(latents, size)
    assert latents.shape == (2, tokenizer.converter.get_token_count(size), 5 + tokenizer.config.feature_dim)
    assert torch.equal(restored.indices, tokens.indices)
    assert all(compute_relative_error(*pair) < 1e-5 for pair in zip(restored.geometry, tokens.geometry, strict=True))


@pytest.mark.parametrize("size", IMAGE_SIZES)
@pytest.mark.parametrize("variant", LATENT_VARIANTS)
def test_extreme_latents_decode_to_finite_images(variant, size):
    tokenizer = make_tiny_tokenizer(variant)
    latents = 1000 * torch.randn(2, tokenizer.converter.get_token_count(size), 5 + tokenizer.config.feature_dim)
    assert tokenizer.decode(tokenizer.from_latents(latents, size)).isfinite().all()


def test_latents_are_normalized_over_the_training_images():
    tokenizer, images = make_tiny_tokenizer("dense", "model.codebook_decay=0.5").train(), make_random_images(16)
    for _ in range(30):
        tokenizer(images)
    deviation, mean = torch.std_mean(tokenizer.to_latents(tokenizer.encode(images)), dim=(0, 1))
    assert mean.abs().max() < 0.1 and (deviation - 1).abs().max() < 0.1


def test_continuous_model_fine_tunes_to_discrete_geometry(image_directory, tmp_path):
    train(make_quick_config("train.steps=40"), image_directory, tmp_path / "continuous")
    overrides = [
        f"train.init_from={tmp_path / 'continuous'}",
        "model.shape_codebook_size=32",
        "train.learning_rate=1e-4",
    ]
    with pytest.raises(InputError, match="would change this model's tokens"):
        train(make_quick_config(*overrides, "train.decoder_only=true"), image_directory, tmp_path / "rejected")
    for steps in (6, 9):  # the second run resumes the first
        train(make_quick_config(*overrides, f"train.steps={steps}"), image_directory, tmp_path / "discrete")
    assert GaussianTokenizer.from_pretrained(tmp_path / "discrete").vocab_size == 64 + 32
    assert read_logged_metric(tmp_path / "discrete", "validation/shape_utilization")[9] > 0.8
    continuous_psnr, discrete_psnr = (
        read_logged_metric(tmp_path / name, "validation/psnr") for name in ("continuous", "discrete")
    )
    assert discrete_psnr[9] > continuous_psnr[40] - 2


@pytest.mark.parametrize("variant", ["discrete", "query-discrete"])
def test_equivalent_parameterizations_quantize_to_the_same_shape(variant):
    tokenizer = make_tiny_tokenizer(variant)
    tokenizer.shape_codebook.uniform_(-1, 1)
    tokens = tokenizer.encode(make_random_images())
    for scales, rotation_offset in [
        (tokens.scales, -math.pi),
        (-tokens.scales, 4 * math.pi),
        (tokens.scales.flip(-1), math.pi / 2),
    ]:
        assert_same_tokens(
            tokenizer.make_tokens(tokens.indices, tokens.means, scales, tokens.rotations + rotation_offset), tokens
        )


def test_elastic_shape_indices_are_rows_of_the_shape_codebook():
    tokenizer = make_tiny_tokenizer("elastic-discrete")
    tokens = tokenizer.encode(make_random_images())
    rotations = (tokenizer.shape_codebook[tokens.shape_indices][..., 4] + 1) * math.pi / 2
    torch.testing.assert_close(rotations, tokens.rotations)
    assert torch.equal(tokenizer.to_ids(tokens)[:, 1::2], 64 + 32 * tokens.position_codes + tokens.shape_indices)
    assert tokens.position_codes.unique().tolist() == [0, 1, 2, 3, 4]


def test_make_tokens_accepts_int32_indices():
    tokenizer = make_tiny_tokenizer()
    tokens = tokenizer.encode(make_random_images(2, (20, 40)))
    rebuilt = tokenizer.make_tokens(tokens.indices.int(), *tokens.geometry, size=(20, 40))
    assert torch.equal(tokenizer.decode(rebuilt), tokenizer.decode(tokens)) and tokenizer.codebook.shape == (64, 4)


def test_make_tokens_rejects_invalid_tensors():
    tokenizer = make_tiny_tokenizer()
    tokens = tokenizer.encode(make_random_images(2, (20, 40)))
    for arguments, message in [
        ((tokens.indices,), "indices but no geometry"),
        ((tokens.indices, tokens.means), "scales must be"),
        ((tokens.indices + 64, *tokens.geometry), "0 to 63"),
        ((tokens.indices - 64, *tokens.geometry), "0 to 63"),
        ((tokens.indices.float(), *tokens.geometry), "integer tensor"),
        ((tokens.indices, tokens.means / 0, tokens.scales, tokens.rotations), "means contains NaN or infinity"),
    ]:
        with pytest.raises(InputError, match=message):
            tokenizer.make_tokens(*arguments)


def test_make_tokens_rejects_a_wrong_residual_index_count():
    with pytest.raises(InputError, match="needs 128 indices"):
        make_tiny_tokenizer("residual").make_tokens(torch.zeros(1, 64, dtype=torch.int64))
