from dataclasses import fields

import pytest
import torch
from torch.utils import _pytree as pytree

from gaussiantoken import Tokens
from gaussiantoken.tokens.batch import BATCHED_FIELDS
from gaussiantoken.tokens.pytree import METADATA_FIELDS
from tests.helpers import assert_same_tokens, make_random_images, make_random_tokens, make_tiny_tokenizer


def test_every_field_is_flattened():
    assert {field.name for field in fields(Tokens)} == {*BATCHED_FIELDS, *METADATA_FIELDS, "model_id", "shape_table"}


@pytest.mark.parametrize("variant", ["dense", "discrete", "grid", "elastic-discrete", "pursuit"])
def test_leaves_are_tensors_and_the_spec_survives_serialization(variant):
    tokenizer = make_tiny_tokenizer(variant)
    tokens = tokenizer.encode(make_random_images())
    leaves, spec = pytree.tree_flatten(tokens)
    assert {type(leaf) for leaf in leaves} == {torch.Tensor}
    loaded_spec = pytree.treespec_loads(pytree.treespec_dumps(spec))
    assert loaded_spec == spec
    rebuilt = pytree.tree_unflatten([leaf.clone() for leaf in leaves], loaded_spec)
    assert_same_tokens(rebuilt, tokens)
    assert torch.equal(tokenizer.decode(rebuilt), tokenizer.decode(tokens))


def test_tree_map_accepts_leaves_of_any_type():
    shapes = pytree.tree_map(lambda leaf: leaf.ndim, make_random_tokens())
    assert (shapes.indices, shapes.means, shapes.counts, shapes.model_id) == (2, 3, None, "model")
    paths = [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(shapes)]
    assert paths == [".indices", ".means", ".scales", ".rotations"]
