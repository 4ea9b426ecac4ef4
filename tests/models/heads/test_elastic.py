"""The elastic head: budgets, per-image counts, PSNR targets and the densification policy."""

import copy
import warnings
from itertools import pairwise

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

from gaussiantoken import EntropyCoder, GaussianTokenizer, InputError, QualityWarning, Tokens
from gaussiantoken.models.heads.elastic.head import compute_aspect_ratio
from gaussiantoken.models.heads.elastic.policy import assign_credit, compute_policy_loss
from tests.helpers import assert_same_tokens, load_real_crops, make_random_images, make_tiny_tokenizer, measure_psnr

parametrize_elastic_variants = pytest.mark.parametrize("variant", ["elastic", "elastic-discrete"])


@pytest.fixture(scope="module")
def pretrained_tokenizer():
    return GaussianTokenizer.from_pretrained("small-elastic")


@parametrize_elastic_variants
@pytest.mark.parametrize(("size", "budgets"), [((32, 32), [16, 17, 40, 64, 127, 128]), ((9, 45), [12, 50, 96])])
def test_encode_returns_exactly_the_budget(variant, size, budgets):
    tokenizer, images = make_tiny_tokenizer(variant), make_random_images(2, size)
    assert tokenizer.budget_range(size) == range(budgets[0], budgets[-1] + 1)
    for budget in budgets:
        tokens = tokenizer.encode(images, budget=budget)
        assert tokens.indices.shape == (2, budget) and tokens.counts.tolist() == [budget] * 2
        decoded = tokenizer.decode(tokens)
        torch.testing.assert_close(decoded, tokenizer(images, budget).reconstruction.clamp(-1, 1), atol=1e-4, rtol=0)
    assert_same_tokens(tokenizer.encode(images), tokens)


@parametrize_elastic_variants
def test_per_image_budgets_match_single_image_encoding(variant, tmp_path):
    tokenizer, images, budgets = make_tiny_tokenizer(variant), make_random_images(3), [100, 16, 37]
    tokens = tokenizer.encode(images, budget=budgets).compact()
    tokens.save(tmp_path / "tokens")
    assert_same_tokens(Tokens.load(tmp_path / "tokens"), tokens)
    assert tokens.bits_per_image == 16 + np.mean(budgets) * (6 + (80 if variant == "elastic" else 8))
    decoded, coder = tokenizer.decode(tokens), EntropyCoder(tokenizer)
    for index, budget in enumerate(budgets):
        expected = tokenizer.encode(images[index : index + 1], budget=budget).compact()
        assert torch.equal(tokens[index].indices, expected.indices)
        torch.testing.assert_close(decoded[index], tokenizer.decode(expected)[0], atol=2e-3, rtol=0)
        assert_same_tokens(coder.decompress(coder.compress(tokens[index])), tokens[index])


def test_discrete_tokens_round_trip_through_ids_at_any_budget():
    tokenizer, images = make_tiny_tokenizer("elastic-discrete"), make_random_images(2, (24, 40))
    tokens = tokenizer.encode(images, budget=41)
    ids = tokenizer.to_ids(tokens)
    assert ids.shape == (2, tokenizer.ids_per_image((24, 40), 41)) == (2, 82) and tokenizer.vocab_size == 64 + 5 * 32
    assert_same_tokens(tokenizer.from_ids(ids, (24, 40)), tokens)
    assert_same_tokens(tokenizer.make_tokens(tokens.indices, *tokens.geometry, size=(24, 40)), tokens)


def test_sampled_allowed_ids_round_trip():
    tokenizer = make_tiny_tokenizer("elastic-discrete")
    sampled_ids = torch.multinomial(tokenizer.allowed_ids(torch.arange(82)).float(), 8, replacement=True).T
    assert tokenizer.decode(tokenizer.from_ids(sampled_ids)).isfinite().all()
    assert torch.equal(tokenizer.to_ids(tokenizer.from_ids(sampled_ids)), sampled_ids)


def test_to_ids_rejects_a_batch_with_different_counts():
    tokenizer, images = make_tiny_tokenizer("elastic-discrete"), make_random_images(2, (24, 40))
    with pytest.raises(InputError, match="different counts"):
        tokenizer.to_ids(tokenizer.encode(images, budget=[20, 30]))


@pytest.mark.parametrize(
    ("variant", "arguments", "message"),
    [
        ("elastic", {"budget": 15}, "from 16 to 128 Gaussians, not 15"),
        ("elastic", {"budget": [20, 129]}, "from 16 to 128 Gaussians, not 129"),
        ("elastic", {"budget": 10**30}, "64-bit integer"),
        ("elastic", {"budget": 0}, "not 0"),
        ("elastic", {"budget": 20.5}, "must be an integer"),
        ("elastic", {"budget": True}, "must be an integer"),
        ("elastic", {"budget": [20, 30, 40]}, "one for each of the 2 images"),
        ("elastic", {"budget": 20, "psnr": 20}, "not both"),
        ("elastic", {"psnr": float("nan")}, "decibels above zero"),
        ("dense", {"budget": 64}, "fixed count"),
        ("grid", {"psnr": 20}, "fixed count"),
    ],
)
def test_invalid_budget_error_names_the_cause(variant, arguments, message):
    with pytest.raises(InputError, match=message):
        make_tiny_tokenizer(variant).encode(make_random_images(), **arguments)


def test_encode_leaves_no_parameter_gradients():
    tokenizer, images = make_tiny_tokenizer("elastic").train(), make_random_images()
    tokenizer.encode(images, budget=50)
    assert tokenizer.head.training and all(parameter.grad is None for parameter in tokenizer.parameters())


def test_encode_is_independent_of_the_autograd_mode():
    tokenizer, images = make_tiny_tokenizer("elastic").train(), make_random_images()
    expected = tokenizer.encode(images, budget=50)
    with torch.inference_mode():
        assert_same_tokens(tokenizer.encode(images.clone(), budget=50), expected)
        frozen_tokens = tokenizer.requires_grad_(False).encode(images.clone(), budget=50)
    torch.testing.assert_close(frozen_tokens.geometry, expected.geometry)


def test_psnr_target_selects_the_minimum_count(pretrained_tokenizer):
    images = load_real_crops()
    psnr_curves = torch.stack(
        [
            measure_psnr(pretrained_tokenizer, pretrained_tokenizer.encode(images, budget=budget), images)
            for budget in range(16, 129)
        ],
        dim=1,
    )
    with warnings.catch_warnings(action="ignore", category=QualityWarning):
        tokens = pretrained_tokenizer.encode(images, psnr=28)
    reaches_target = psnr_curves >= 28
    min_counts = torch.where(reaches_target.any(dim=1), 16 + reaches_target.int().argmax(dim=1), 128)
    assert len(set(min_counts.tolist())) > 4 and (tokens.counts - min_counts).abs().float().mean() < 0.5
    assert ((measure_psnr(pretrained_tokenizer, tokens, images) >= 28) | (tokens.counts == 128)).all()


def test_unreachable_psnr_target_warns_and_uses_the_maximum_count(pretrained_tokenizer):
    images = torch.cat([torch.zeros(1, 3, 32, 32), make_random_images(1)])
    with pytest.warns(QualityWarning, match=r"1 of 2 images \(first index 1\) cannot reach 30 dB") as recorded_warnings:
        assert pretrained_tokenizer.encode(images, psnr=30).counts.tolist() == [16, 128]
    assert recorded_warnings[0].filename == __file__


def test_psnr_increases_with_each_round(pretrained_tokenizer):
    images = load_real_crops()
    mean_psnrs = [
        measure_psnr(pretrained_tokenizer, pretrained_tokenizer.encode(images, budget=budget), images).mean()
        for budget in (16, 32, 64, 128)
    ]
    assert all(higher > lower + 1 for lower, higher in pairwise(mean_psnrs))


def test_policy_adds_gaussians_in_textured_regions(pretrained_tokenizer):
    images = load_real_crops()
    images[..., :16] = 0
    tokens = pretrained_tokenizer.encode(images, budget=40)
    assert (tokens.means[..., 0] > tokens.map_size[1] * 3 / 8).float().mean() > 0.75


def test_bounded_aspect_ratio_grows_at_most_linearly():
    anisotropy = torch.linspace(-1000, 1000, 4001)
    ratios = compute_aspect_ratio(anisotropy, is_bounded=True)
    assert (ratios.maximum(1 / ratios) <= 1.0001 * (1 + 2 * anisotropy.abs())).all() and (ratios.diff() > 0).all()


def make_cell_gains():
    """Return the added counts and error decreases [1, 6, 6] of two regions, whose total decreases are 9 and 27."""
    added_counts, gains = torch.zeros(1, 6, 6), torch.zeros(1, 6, 6)
    added_counts[0, 1, 1], added_counts[0, 4, 4] = 1, 2
    gains[0, :3, :3], gains[0, 3:, 3:] = 1.0, 3.0
    return added_counts, gains


def test_assign_credit_attributes_all_nearby_gain_to_additions():
    added_counts, gains = make_cell_gains()
    credited_gains = assign_credit(gains, added_counts)
    assert credited_gains[added_counts > 0].tolist() == pytest.approx([9, 27], rel=1e-3)
    assert not credited_gains[added_counts == 0].any()


def test_policy_loss_is_zero_only_for_the_credited_gains():
    added_counts, gains = make_cell_gains()
    added_slots, errors = (torch.arange(4) < added_counts[..., None]).float(), torch.full((1, 6, 6), 30.0)
    exact_gains = added_slots * (assign_credit(gains, added_counts) / added_counts.clamp(min=1))[..., None]
    assert compute_policy_loss(exact_gains, added_slots, errors, errors - gains) < 1e-8
    assert compute_policy_loss(2 * exact_gains, added_slots, errors, errors - gains) > 1e-8


def test_make_tokens_requires_counts_for_padded_tokens():
    tokenizer = make_tiny_tokenizer("elastic")
    tokens = tokenizer.encode(make_random_images(), budget=[20, 90])
    assert_same_tokens(tokenizer.make_tokens(tokens.indices, *tokens.geometry, counts=tokens.counts), tokens)
    with pytest.raises(InputError, match="pass counts="):
        tokenizer.make_tokens(tokens.indices, *tokens.geometry)


def test_decode_ignores_the_padding_of_a_training_pass():
    tokenizer = make_tiny_tokenizer("elastic")
    output = copy.deepcopy(tokenizer).train()(make_random_images(8))
    decoded = tokenizer.decode(tokenizer.make_tokens(output.indices, *output.geometry, counts=output.counts))
    assert output.counts.min() < 128
    torch.testing.assert_close(decoded, output.reconstruction.clamp(-1, 1), atol=1e-4, rtol=0)


def test_forward_runs_in_inference_mode():
    with torch.inference_mode():
        tokenizer, images = make_tiny_tokenizer("elastic").double().float(), make_random_images()
        assert not tokenizer(images.contiguous(memory_format=torch.channels_last)).reconstruction.requires_grad
        assert tokenizer(images[:0]).reconstruction.shape == (0, 3, 32, 32)


def test_atlas_under_autocast_in_inference_mode_has_the_float32_psnr():
    with torch.inference_mode():
        tokenizer, images = GaussianTokenizer.from_pretrained("small-elastic").double().float(), load_real_crops()[:2]
        expected = measure_psnr(tokenizer, tokenizer.encode_atlas(images)[1].at(50), images[1:])
        with torch.autocast("cpu", torch.bfloat16):
            actual = measure_psnr(tokenizer, tokenizer.encode_atlas(images)[1].at(50), images[1:])
    torch.testing.assert_close(actual, expected, atol=0.5, rtol=0)


@pytest.mark.parametrize(
    ("font_size", "foreground", "background"), [(9, "white", "black"), (15, "white", "black"), (11, "black", "white")]
)
def test_psnr_on_sharp_text_increases_with_the_budget(pretrained_tokenizer, font_size, foreground, background):
    image = Image.new("RGB", (64, 64), background)
    for y in range(0, 64, font_size):
        ImageDraw.Draw(image).text(
            (1, y), "Hw 14 0mnE8", foreground, ImageFont.load_default(font_size), stroke_width=font_size // 14
        )
    images = torch.tensor(np.asarray(image)).permute(2, 0, 1)[None] / 127.5 - 1
    psnr_curve = torch.cat(
        [
            measure_psnr(pretrained_tokenizer, pretrained_tokenizer.encode(images, budget=budget), images)
            for budget in (128, 256, 384, 512)
        ]
    )
    assert (psnr_curve.diff() > 0).all()
