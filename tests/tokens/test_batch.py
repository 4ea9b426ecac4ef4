"""Bit counts and indexing of `Tokens`."""

from dataclasses import replace

import torch

from tests.helpers import assert_same_tokens, make_random_tokens


def test_bits_per_image_counts_indices_and_geometry():
    tokens = make_random_tokens()
    assert (tokens.bits_per_image, tokens.compact().bits_per_image) == (64 * 170, 5760)


def test_bits_per_image_of_a_grid_counts_only_indices():
    assert replace(make_random_tokens(), means=None, scales=None, rotations=None).compact().bits_per_image == 640


def test_bits_per_image_rounds_index_bits_up():
    assert make_random_tokens(codebook_size=1025).compact().bits_per_image == 64 * 91


def test_indexing_keeps_the_batch_axis():
    tokens = make_random_tokens()
    assert [len(part) for part in (tokens[-1], tokens[1:], tokens[[0, 2]])] == [1, 2, 2]
    assert torch.equal(tokens[1].means[0], tokens.means[1])


def test_scalar_tensor_index_selects_one_image():
    tokens = make_random_tokens()
    assert_same_tokens(tokens[torch.tensor(1)], tokens[1])
