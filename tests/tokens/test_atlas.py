"""Nested token sets for every budget."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from gaussiantoken import Atlas, EntropyCoder, GaussianTokenizer, InputError, Tokens
from gaussiantoken.models.heads.dense import fix_feature_mean
from tests.helpers import (
    FIXTURES,
    assert_same_tokens,
    load_real_crops,
    make_random_images,
    make_tiny_tokenizer,
    measure_psnr,
)

parametrize_elastic_variants = pytest.mark.parametrize("variant", ["elastic", "elastic-discrete"])


def make_tokenizer_with_centered_codes(variant):
    """Give the codes the fixed feature mean, as training does. Otherwise a later round can reassign an index."""
    tokenizer = make_tiny_tokenizer(variant)
    codes = tokenizer.quantizer.levels[0].codes
    codes.copy_(fix_feature_mean(codes))
    return tokenizer


@pytest.fixture
def atlas():
    return make_tiny_tokenizer("elastic").encode_atlas(make_random_images())


@parametrize_elastic_variants
def test_every_budget_gives_a_superset_of_the_previous_codes(variant):
    tokenizer = make_tiny_tokenizer(variant)
    atlas, previous_counts = tokenizer.encode_atlas(make_random_images(2, (15, 20))), torch.zeros(2, 64)
    assert atlas.anchors == (6, 12, 24, 36, 48)
    for budget in range(6, 49):
        tokens = atlas.at(budget)
        assert tokens.indices.shape == (2, budget) and (tokens.gates is None) == (budget in atlas.anchors)
        decoded, code_counts = tokenizer.decode(tokens), F.one_hot(tokens.indices, 64).sum(dim=1)
        assert decoded.shape == (2, 3, 15, 20) and decoded.isfinite().all()
        assert (code_counts >= previous_counts).all()
        previous_counts = code_counts


@parametrize_elastic_variants
def test_loaded_atlas_gives_the_same_tokens_at_every_budget(variant, tmp_path):
    atlas = make_tiny_tokenizer(variant).encode_atlas(make_random_images(2, (15, 20)))
    atlas.save(tmp_path / "atlas")
    loaded = Atlas.load(tmp_path / "atlas")
    for budget in range(6, 49):
        assert_same_tokens(loaded.at(budget), atlas.at(budget))


def test_anchor_tokens_equal_encode_within_half_a_quantization_step():
    tokenizer, images = make_tokenizer_with_centered_codes("elastic"), make_random_images(2, (15, 20))
    atlas = tokenizer.encode_atlas(images)
    assert_same_tokens(atlas.at(48), tokenizer.encode(images).compact())
    for index, anchor in enumerate(atlas.anchors[:-1]):
        actual, expected = atlas.at(anchor), tokenizer.encode(images, budget=anchor)
        assert torch.equal(actual.indices, expected.indices)
        differences = [actual.means - expected.means, (actual.scales / expected.scales).log()]
        errors = torch.cat([*differences, (actual.rotations - expected.rotations)[..., None]], dim=-1).abs()
        assert (errors.amax(dim=1) <= atlas.step_sizes[..., index].float() / 2 + 2e-3).all()  # plus 16-bit rounding


def test_bits_per_image_includes_the_gates(atlas):
    tokens = atlas.at(40)
    assert tokens.bits_per_image == 16 + 40 * (6 + 80 + 4) and 0 < tokens.gates.min() < tokens.gates.max() == 1


def test_gates_round_trip_through_a_token_file(atlas, tmp_path):
    atlas.at(40).save(tmp_path / "tokens")
    assert_same_tokens(Tokens.load(tmp_path / "tokens"), atlas.at(40))


def test_compress_rejects_gated_tokens():
    tokenizer = make_tiny_tokenizer("elastic")
    tokens = tokenizer.encode_atlas(make_random_images(1)).at(40)
    with pytest.raises(InputError, match="gated tokens"):
        EntropyCoder(tokenizer).compress(tokens)


def test_discrete_atlas_has_ids_only_at_anchors():
    tokenizer, images = make_tokenizer_with_centered_codes("elastic-discrete"), make_random_images()
    atlas = tokenizer.encode_atlas(images)
    assert torch.equal(tokenizer.to_ids(atlas.at(128)), tokenizer.to_ids(tokenizer.encode(images)))
    assert torch.equal(tokenizer.to_ids(atlas.at(32)), tokenizer.to_ids(tokenizer.encode(images, budget=32)))
    with pytest.raises(InputError, match="gated tokens"):
        tokenizer.to_ids(atlas.at(33))


class TestBundledModelPsnr:
    @pytest.fixture(scope="class")
    @staticmethod
    def encoding():
        tokenizer, images = GaussianTokenizer.from_pretrained("small-elastic"), load_real_crops()
        atlas = tokenizer.encode_atlas(images)
        psnr = {budget: measure_psnr(tokenizer, atlas.at(budget), images).mean() for budget in range(16, 129, 4)}
        return SimpleNamespace(tokenizer=tokenizer, images=images, atlas=atlas, psnr=psnr)

    def test_psnr_increases_with_the_budget(self, encoding):
        assert all(lower < higher for lower, higher in pairwise(encoding.psnr.values()))

    def test_adapted_geometry_has_higher_psnr_than_a_prefix(self, encoding):
        prefix = replace(encoding.atlas, differences=torch.zeros_like(encoding.atlas.differences)).at(64)
        assert encoding.psnr[64] > measure_psnr(encoding.tokenizer, prefix, encoding.images).mean() + 0.1

    def test_psnr_is_within_half_a_decibel_of_encode(self, encoding):
        tokenizer, images = encoding.tokenizer, encoding.images
        for budget in range(16, 129, 8):
            expected = measure_psnr(tokenizer, tokenizer.encode(images, budget=budget), images).mean()
            assert encoding.psnr[budget] > expected - 0.5


def test_at_rejects_an_out_of_range_budget(atlas):
    with pytest.raises(InputError, match="from 16 to 128 Gaussians, not 129"):
        atlas.at(129)


def test_encode_atlas_rejects_a_fixed_count_model():
    with pytest.raises(InputError, match=r"needs an elastic model.*not the dense head"):
        make_tiny_tokenizer().encode_atlas(make_random_images())


def test_decode_rejects_the_atlas_of_another_model(atlas):
    with pytest.raises(InputError, match="another model"):
        make_tiny_tokenizer("elastic").decode(atlas.at(20))


def test_load_rejects_a_token_file(atlas, tmp_path):
    atlas.full.save(tmp_path / "tokens")
    with pytest.raises(InputError, match=r"not in the gaussiantoken\.atlas format"):
        Atlas.load(tmp_path / "tokens")


def test_load_rejects_a_truncated_file(atlas, tmp_path):
    atlas.save(tmp_path / "atlas")
    (tmp_path / "atlas").write_bytes((tmp_path / "atlas").read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        Atlas.load(tmp_path / "atlas")


def test_discrete_anchors_have_the_shapes_of_encode(tmp_path):
    tokenizer, images = make_tiny_tokenizer("elastic-discrete", "model.shape_codebook_size=1024"), make_random_images(3)
    tokenizer.encode_atlas(images)[1:].save(tmp_path / "atlas")
    atlas = Atlas.load(tmp_path / "atlas").to("cpu")
    for anchor in atlas.anchors:
        tokens, expected = atlas.at(anchor), tokenizer.encode(images, budget=anchor)[1:]
        assert tokens.bits_per_image == expected.bits_per_image == 16 + anchor * (6 + 13)
        assert torch.equal(tokens.table_indices, expected.table_indices)
        assert torch.equal(tokenizer.decode(tokenizer.from_ids(tokenizer.to_ids(tokens))), tokenizer.decode(tokens))


def test_to_ids_rejects_the_continuous_anchors_of_a_version_1_atlas():
    directory = FIXTURES / "v2" / "elastic-discrete"
    tokenizer, atlas = GaussianTokenizer.from_pretrained(directory), Atlas.load(directory / "atlas.safetensors")
    tokens = atlas.at(atlas.anchors[1])
    with pytest.raises(InputError, match="`make_tokens` quantizes"):
        tokenizer.to_ids(tokens)
    quantized = tokenizer.make_tokens(tokens.indices, *tokens.geometry, size=tokens.size, counts=tokens.counts)
    assert torch.equal(tokenizer.to_ids(quantized)[:, ::2], tokens.indices)


def test_token_sets_of_a_wide_image_have_16_bit_geometry():
    atlas = GaussianTokenizer.from_pretrained("small-elastic").encode_atlas(make_random_images(1, (64, 256)))
    assert {atlas.at(budget).geometry_bits for budget in range(256, 2049, 128)} == {16}
