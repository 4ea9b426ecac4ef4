"""Tokens with a missing size or in a different order decode correctly or raise an error."""

from dataclasses import replace

import pytest
import skimage.data
import torch
from PIL import Image

from gaussiantoken import EntropyCoder, GaussianTokenizer, InputError, Tokens
from tests.helpers import MODEL_VARIANTS, assert_same_tokens, make_random_images, make_tiny_tokenizer, measure_psnr

GAUSSIAN_VARIANTS = [variant for variant in MODEL_VARIANTS if variant not in ("grid", "residual")]


def get_token_tensors(tokens, order=slice(None)):
    return [tensor[:, order] for tensor in (tokens.indices, *(tokens.geometry or ()))]


def load_photograph(size):
    image = Image.fromarray(skimage.data.astronaut()).resize(size[::-1])
    return torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(1, *size, 3).movedim(-1, 1) / 127.5 - 1


@pytest.mark.parametrize("variant", MODEL_VARIANTS)
@pytest.mark.parametrize("size", [(64, 64), (32, 40), (40, 32)])
def test_make_tokens_requires_size_for_a_larger_image(variant, size):
    tokenizer = make_tiny_tokenizer(variant)
    tokens = tokenizer.encode(make_random_images(2, size))
    with pytest.raises(InputError, match="size="):
        tokenizer.make_tokens(*get_token_tensors(tokens))
    assert_same_tokens(tokenizer.make_tokens(*get_token_tensors(tokens), size=size), tokens)


@pytest.mark.parametrize("name", ["small", "small-discrete", "small-elastic"])
@pytest.mark.parametrize("size", [(16, 16), (24, 32), (16, 64), (64, 16), (8, 8)])
def test_make_tokens_requires_size_for_a_smaller_or_non_square_image(name, size):
    tokenizer = GaussianTokenizer.from_pretrained(name)
    budget = tokenizer.budget_range(size)[0] if name == "small-elastic" else None
    with pytest.raises(InputError, match="size="):
        tokenizer.make_tokens(*get_token_tensors(tokenizer.encode(load_photograph(size), budget)))


@pytest.mark.parametrize("variant", GAUSSIAN_VARIANTS)
def test_make_tokens_rejects_a_transposed_size(variant):
    tokenizer = make_tiny_tokenizer(variant)
    with pytest.raises(InputError, match=r"size \(96, 32\) has"):
        tokenizer.make_tokens(*get_token_tensors(tokenizer.encode(make_random_images(1, (32, 96)))), size=(96, 32))


@pytest.mark.parametrize("variant", MODEL_VARIANTS)
def test_make_tokens_defaults_to_the_training_size(variant):
    tokenizer = make_tiny_tokenizer(variant)
    tokens = tokenizer.encode(make_random_images())
    assert_same_tokens(tokenizer.make_tokens(*get_token_tensors(tokens)), tokens)


@pytest.mark.parametrize("variant", ["dense", "query"])
def test_make_tokens_accepts_means_outside_the_map(variant):
    tokenizer = make_tiny_tokenizer(variant)
    tokens = tokenizer.encode(make_random_images())
    means = tokens.means + 3 * torch.randn_like(tokens.means)
    assert torch.equal(tokenizer.make_tokens(tokens.indices, means, tokens.scales, tokens.rotations).means, means)


@pytest.mark.parametrize(("size", "budget"), [((64, 64), 64), ((64, 64), 128), ((64, 64), 300), ((16, 16), 20)])
def test_from_ids_requires_size_for_elastic_ids_of_another_size(size, budget):
    tokenizer = make_tiny_tokenizer("elastic-discrete")
    tokens = tokenizer.encode(make_random_images(1, size), budget)
    with pytest.raises(InputError, match="size="):
        tokenizer.from_ids(tokenizer.to_ids(tokens))
    assert_same_tokens(tokenizer.from_ids(tokenizer.to_ids(tokens), size), tokens)


@pytest.mark.parametrize("budget", [16, 50, 128])
def test_from_ids_defaults_to_the_training_size_for_elastic_ids(budget):
    tokenizer = make_tiny_tokenizer("elastic-discrete")
    tokens = tokenizer.encode(make_random_images(), budget)
    assert_same_tokens(tokenizer.from_ids(tokenizer.to_ids(tokens)), tokens)


def test_decode_rejects_a_size_that_mismatches_the_map():
    tokenizer = make_tiny_tokenizer()
    with pytest.raises(InputError, match="map_size"):
        tokenizer.decode(replace(tokenizer.encode(make_random_images(1, (64, 64))), size=(32, 32)))


@pytest.mark.parametrize("variant", ["dense", "query", "discrete", "query-discrete"])
@pytest.mark.parametrize("size", [(32, 32), (40, 70)])
def test_permuted_gaussians_decode_to_the_same_image(variant, size):
    tokenizer = make_tiny_tokenizer(variant)
    tokens = tokenizer.encode(make_random_images(2, size))
    token_count = tokens.indices.shape[1]
    for order in (
        torch.randperm(token_count),
        torch.arange(token_count).roll(1),
        torch.tensor([1, 0, *range(2, token_count)]),
    ):
        rebuilt = tokenizer.make_tokens(*get_token_tensors(tokens, order), size=size)
        torch.testing.assert_close(tokenizer.decode(rebuilt), tokenizer.decode(tokens), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "size"), [("small-discrete", (32, 32)), ("small", (16, 2000)), ("small-elastic", (16, 2000))]
)
def test_permuted_gaussians_keep_their_psnr_when_compacted(name, size, tmp_path):
    tokenizer, images = GaussianTokenizer.from_pretrained(name), load_photograph(size)
    tokens = tokenizer.encode(images)
    order = torch.randperm(tokens.indices.shape[1])
    rebuilt = tokenizer.make_tokens(*get_token_tensors(tokens, order), size=size)
    assert rebuilt.compact().bits_per_image == (tokens if "elastic" in name else tokens.compact()).bits_per_image
    for permuted in (rebuilt, rebuilt if "discrete" in name else tokens.select_gaussians(order[None])):
        permuted.compact().save(tmp_path / "tokens")
        assert (
            measure_psnr(tokenizer, Tokens.load(tmp_path / "tokens"), images)
            > measure_psnr(tokenizer, tokens, images) - 0.05
        )


@pytest.mark.parametrize("variant", ["query-discrete", "elastic-discrete"])
def test_make_tokens_rejects_permuted_noisy_discrete_gaussians(variant):
    tokenizer = make_tiny_tokenizer(variant)
    tokenizer.shape_codebook.uniform_(-1, 1)  # the range of trained shapes
    tokens = tokenizer.encode(make_random_images())
    indices, means, scales, rotations = get_token_tensors(tokens, torch.randperm(tokens.indices.shape[1]))
    with pytest.raises(InputError, match="`encode`"):
        tokenizer.make_tokens(indices, means + 0.2 * torch.randn_like(means), 1.1 * scales, rotations)


def test_make_tokens_rejects_a_discrete_gaussian_far_from_its_cell():
    tokenizer = make_tiny_tokenizer("discrete")
    tokens = tokenizer.encode(make_random_images())
    means = tokens.means.index_fill(1, torch.tensor([0]), 20.0)
    with pytest.raises(InputError, match="would move Gaussian 0 of image 0"):
        tokenizer.make_tokens(tokens.indices, means, tokens.scales, tokens.rotations)


def test_gaussian_outside_its_tile_is_rejected():
    tokenizer = make_tiny_tokenizer("query")
    tokens = tokenizer.encode(make_random_images(1, (32, 64)))
    reversed_tokens = tokens.select_gaussians(torch.arange(24).flip(0)[None])
    for consume_tokens in (tokenizer.decode, tokenizer.to_latents, EntropyCoder(tokenizer).compress):
        with pytest.raises(InputError, match="outside its tile"):
            consume_tokens(reversed_tokens)
    with pytest.raises(InputError, match="outside its tile"):
        tokenizer.make_tokens(*get_token_tensors(tokens, slice(0, 12)), size=(32, 64))


def test_latents_are_permutation_invariant():
    tokenizer = make_tiny_tokenizer()
    tokens = tokenizer.encode(make_random_images(1))
    permuted = tokens.select_gaussians(torch.randperm(64)[None])
    assert torch.equal(tokenizer.to_latents(permuted), tokenizer.to_latents(tokens))


def test_make_tokens_requires_counts_for_padded_training_output():
    tokenizer = make_tiny_tokenizer("elastic").train()
    with torch.no_grad():
        output = tokenizer(make_random_images(8))
    assert output.counts.min() < 128
    with pytest.raises(InputError, match="pass counts="):
        tokenizer.make_tokens(output.indices, *output.geometry)
