"""Inputs and assertions for compiled and exported methods."""

import torch
from torch.utils._pytree import tree_flatten

from benchmarks.integration import convert_to_argument
from tests.helpers import make_random_images


def make_inputs(tokenizer, method, size=(32, 32)):
    """Return the argument of `method` at three batch sizes."""
    return [convert_to_argument(tokenizer, method, make_random_images(count, size)) for count in (2, 3, 5)]


def assert_close_trees(actual, expected):
    """Assert equal structure and metadata, equal integers, and floats within 1e-4."""
    (actual_leaves, actual_spec), (expected_leaves, expected_spec) = tree_flatten(actual), tree_flatten(expected)
    assert actual_spec == expected_spec
    torch.testing.assert_close(actual_leaves, expected_leaves, atol=1e-4, rtol=0)
