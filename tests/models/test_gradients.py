from dataclasses import replace

import pytest
import torch
from torch import nn

from benchmarks.integration import fit_latents
from gaussiantoken import GaussianTokenizer, InputError, Tokens
from tests.helpers import MODEL_VARIANTS, load_real_crops, make_random_images, make_tiny_tokenizer, measure_psnr
from vqgan_trunk.blocks import checkpoint_activations

LATENT_VARIANTS = ["dense", "discrete", "query", "query-discrete"]


def make_latents(tokenizer, size=(32, 32)):
    return tokenizer.to_latents(tokenizer.encode(make_random_images(size=size)))


@pytest.mark.parametrize(
    "arguments", [*zip(MODEL_VARIANTS), ("dense", "model.quantizer=fsq", "model.codebook_size=1024")]
)
def test_results_of_plain_tokens_require_no_gradients(arguments):
    tokenizer = make_tiny_tokenizer(*arguments).train()
    images = tokenizer.decode(tokenizer.encode(make_random_images().requires_grad_()))
    assert not images.requires_grad and images.numpy().shape == (2, 3, 32, 32)


@pytest.mark.parametrize("variant", ["dense", "query"])
@pytest.mark.parametrize("has_checkpointing", [False, True])
def test_gradients_reach_the_inputs_and_no_parameter(variant, has_checkpointing):
    tokenizer = make_tiny_tokenizer(variant)
    if has_checkpointing:
        checkpoint_activations(tokenizer)
    tokens, latents = tokenizer.encode(make_random_images()), nn.Parameter(make_latents(tokenizer))
    tracked = replace(tokens, means=nn.Parameter(tokens.means))
    assert torch.equal(tokenizer.decode(tracked), tokenizer.decode(tokens))
    (tokenizer.decode(tracked) * tokenizer.decode_latents(latents)).sum().backward()
    assert tracked.means.grad.any() and latents.grad.any()
    assert all(parameter.grad is None and parameter.requires_grad for parameter in tokenizer.parameters())
    assert not tokenizer.decode_latents(latents.detach()).requires_grad
    with torch.no_grad():
        assert not tokenizer.decode(tracked).requires_grad and not tokenizer.decode_latents(latents).requires_grad


def test_gradients_reach_the_gates():
    tokenizer = make_tiny_tokenizer("elastic")
    tokens = tokenizer.encode(make_random_images())
    gates = torch.ones(tokens.indices.shape, requires_grad=True)
    tokenizer.decode(replace(tokens, gates=gates)).sum().backward()
    assert gates.grad.any()


def test_tokens_that_require_gradients_can_be_saved(tmp_path):
    tokens = make_tiny_tokenizer().encode(make_random_images())
    replace(tokens, means=nn.Parameter(tokens.means)).save(tmp_path / "tokens")
    assert torch.equal(Tokens.load(tmp_path / "tokens").means, tokens.means)


def test_gradient_matches_a_finite_difference():
    tokenizer = GaussianTokenizer.from_pretrained("small")
    latents = tokenizer.to_latents(tokenizer.encode(load_real_crops()[:2]))

    def compute_loss(latents):
        return tokenizer.decode_latents(latents).double().square().sum()

    (gradient,) = torch.autograd.grad(compute_loss(latents.requires_grad_()), latents)
    for channels in (torch.arange(13) < 5, torch.arange(13) >= 5):  # geometry, then features
        step = 2e-3 * gradient.sign() * channels
        difference = (compute_loss(latents + step) - compute_loss(latents - step)).item() / 2
        assert difference == pytest.approx((gradient * step).sum().item(), rel=0.02)


@pytest.mark.parametrize("variant", LATENT_VARIANTS)
@pytest.mark.parametrize("size", [(32, 32), (40, 70)])
def test_decode_latents_agrees_with_decode(variant, size):
    tokenizer = make_tiny_tokenizer(variant)
    tokens = tokenizer.encode(make_random_images(size=size))
    latents = tokenizer.to_latents(tokens)
    torch.testing.assert_close(
        tokenizer.decode_latents(latents, size=size), tokenizer.decode(tokens), atol=1e-4, rtol=0
    )
    noisy = (latents + torch.randn_like(latents)).requires_grad_()
    quantized = tokenizer.decode_latents(noisy, quantize=True, size=size)
    assert torch.equal(quantized, tokenizer.decode(tokenizer.from_latents(noisy, size)))
    assert not torch.allclose(quantized, tokenizer.decode_latents(noisy, size=size), atol=1e-4)


def test_straight_through_gradient_is_the_gradient_at_the_nearest_tokens():
    tokenizer = make_tiny_tokenizer("discrete")
    nearest = make_latents(tokenizer).requires_grad_()
    noisy = (nearest + 1e-3 * torch.randn_like(nearest)).detach().requires_grad_()
    tokenizer.decode_latents(nearest).square().sum().backward()
    tokenizer.decode_latents(noisy, quantize=True).square().sum().backward()
    torch.testing.assert_close(noisy.grad, nearest.grad, atol=1e-4, rtol=1e-2)


def test_descent_from_noise_is_within_one_decibel_of_the_encoder():
    tokenizer, images = GaussianTokenizer.from_pretrained("small"), load_real_crops()[4:7]
    errors = (tokenizer.decode_latents(fit_latents(tokenizer, images, 600)) - images).square().mean(dim=(1, 2, 3))
    assert (10 * torch.log10(4 / errors) > measure_psnr(tokenizer, tokenizer.encode(images), images) - 1).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[0.0]], r"latents must be a float tensor \[B, 64, 9\] at this size, not list"),
        ([torch.zeros(1, 64, 9).long()], r"latents must be .* not int64 \[1, 64, 9\]"),
        ([torch.zeros(64, 9)], r"latents must be .* not float32 \[64, 9\]"),
        ([torch.zeros(1, 64, 9, device="meta")], "latents must be on a device .* not on meta"),
        ([torch.full((1, 64, 9), torch.inf)], "latents contain NaN or infinity"),
        ([torch.zeros(1, 64, 9), (32, 32)], r"quantize must be True or False, not \(32, 32\)"),
        ([torch.zeros(1, 64, 9), False, 32], "size must be .* not 32"),
    ],
)
def test_decode_latents_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        make_tiny_tokenizer().decode_latents(*arguments)
