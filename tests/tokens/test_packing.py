"""Geometry at 16 bits per value."""

from dataclasses import replace

import pytest

from gaussiantoken import EntropyCoder, InputError, Tokens
from tests.helpers import assert_same_tokens, make_random_images, make_random_tokens, make_tiny_tokenizer


@pytest.mark.parametrize(("map_side", "max_error"), [(16, 5e-4), (2000, 0.016)])
def test_compact_bounds_the_error_of_unordered_means(map_side, max_error):
    tokens = make_random_tokens(map_side=map_side)
    assert (tokens.compact().means - tokens.means).abs().max() <= max_error


@pytest.mark.parametrize("map_side", [16, 2000])
def test_compact_is_idempotent(map_side):
    compact = make_random_tokens(map_side=map_side).compact()
    assert_same_tokens(compact.compact(), compact)


@pytest.mark.parametrize("variant", ["dense", "query"])
def test_compact_means_keep_their_precision_on_a_wide_image(variant, tmp_path):
    tokenizer = make_tiny_tokenizer(variant)
    tokens = tokenizer.encode(make_random_images(1, (40, 2000)))
    tokens.save(tmp_path / "tokens")
    compact = Tokens.load(tmp_path / "tokens").compact()
    assert (compact.means - tokens.means).abs().max() <= 5e-4
    compact.save(tmp_path / "tokens")
    assert_same_tokens(Tokens.load(tmp_path / "tokens"), compact)
    coder = EntropyCoder(tokenizer)
    assert_same_tokens(coder.decompress(coder.compress(tokens)), compact)


def test_compact_rejects_means_far_outside_the_map():
    tokens = make_random_tokens()
    with pytest.raises(InputError, match="within 8 cells"):
        replace(tokens, means=tokens.means + 1000).compact()


def test_compact_rejects_scales_that_overflow_float16():
    tokens = make_random_tokens()
    with pytest.raises(InputError, match="float16"):
        replace(tokens, scales=tokens.scales * 1e6).compact()
