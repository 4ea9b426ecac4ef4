from dataclasses import replace

import pytest
import torch
from torch.utils.data import DataLoader

from gaussiantoken import InputError, Tokens
from tests.helpers import (
    MODEL_VARIANTS,
    assert_same_tokens,
    make_random_images,
    make_random_tokens,
    make_tiny_tokenizer,
)


def encode_ragged(tokenizer):
    """Return the tokens of four images, with different counts if the model has a variable count."""
    budgets = None
    if tokenizer.head.has_variable_count:
        counts = tokenizer.budget_range()
        budgets = [counts[0], counts[20], counts[1], counts[-1]]
    return tokenizer.encode(make_random_images(4), budgets)


@pytest.mark.parametrize("variant", MODEL_VARIANTS)
def test_concatenate_inverts_indexing(variant, tmp_path):
    tokenizer = make_tiny_tokenizer(variant)
    tokens = encode_ragged(tokenizer)
    assert_same_tokens(joined := Tokens.concatenate([tokens[0], tokens[1:3], tokens[:0], tokens[3]]), tokens)
    assert joined.is_ordered == tokens.is_ordered
    for index in range(len(tokens)):  # each file holds only the shapes of its own image
        tokens[index].save(tmp_path / str(index))
    loaded = Tokens.concatenate([Tokens.load(tmp_path / str(index)) for index in range(len(tokens))])
    assert torch.equal(tokenizer.decode(loaded), tokenizer.decode(tokens))


@pytest.mark.parametrize(("variant", "worker_count"), [("grid", 0), ("elastic-discrete", 0), ("pursuit", 1)])
def test_default_data_loader_collates_tokens(variant, worker_count):
    tokens = encode_ragged(make_tiny_tokenizer(variant))
    dataset = [{"tokens": tokens[index], "label": index} for index in range(len(tokens))]
    first, second = DataLoader(dataset, batch_size=3, num_workers=worker_count)
    assert_same_tokens(first["tokens"], tokens[:3])
    assert_same_tokens(second["tokens"], tokens[3])
    assert first["label"].tolist() == [0, 1, 2]
    assert_same_tokens(next(iter(DataLoader(tokens, batch_size=4))).cpu(), tokens)


def test_batches_without_gates_get_gates_of_one():
    tokenizer = make_tiny_tokenizer("elastic")
    atlas = tokenizer.encode_atlas(make_random_images(1))
    batches = [atlas.at(atlas.anchors[1]), atlas.at(atlas.anchors[1] + 3)]
    assert [batch.gates is None for batch in batches] == [True, False]
    torch.testing.assert_close(
        tokenizer.decode(Tokens.concatenate(batches)), torch.cat([*map(tokenizer.decode, batches)]), atol=1e-5, rtol=0
    )


def test_result_is_compact_or_ordered_only_if_every_batch_is():
    tokens = replace(make_random_tokens(), is_ordered=True)
    joined = Tokens.concatenate([tokens.compact(), tokens.compact()])
    assert (joined.geometry_bits, joined.is_ordered) == (16, True)
    joined = Tokens.concatenate([tokens.compact(), replace(tokens, is_ordered=False)])
    assert (joined.geometry_bits, joined.is_ordered) == (32, False)


def test_gradients_pass_through():
    tokens = make_random_tokens()
    joined = Tokens.concatenate([replace(tokens, means=tokens.means.requires_grad_())] * 2)
    joined.means.sum().backward()
    assert (tokens.means.grad == 2).all() and not joined.detach().means.requires_grad


@pytest.mark.parametrize(
    ("make_batches", "message"),
    [
        (lambda tokens: [], "batches must be a non-empty list of Tokens, not an empty sequence"),
        (lambda tokens: tokens, "batches must be a non-empty list of Tokens, not Tokens"),
        (lambda tokens: [tokens, tokens.indices], r"batches\[1\] must be Tokens, not int64"),
        (lambda tokens: [tokens, replace(tokens, model_id="other")], r"model_id of batches\[0\], model, not other"),
        (lambda tokens: [tokens, replace(tokens, size=(30, 32))], r"size .* \(32, 32\), not \(30, 32\)"),
        (lambda tokens: [tokens, tokens.to("meta")], "device .* cpu, not meta"),
        (lambda tokens: [tokens, make_random_tokens(token_count=8)], "token count .* 64, not 8"),
        (lambda tokens: [tokens, replace(tokens, counts=torch.ones(3).long())], "tensors .* not .*'counts'"),
    ],
)
def test_concatenate_rejects_mismatches(make_batches, message):
    with pytest.raises(InputError, match=message):
        Tokens.concatenate(make_batches(make_random_tokens()))


def test_concatenate_rejects_different_shape_tables():
    tokens = make_tiny_tokenizer("discrete").encode(make_random_images())
    changed = replace(tokens, shape_table=tokens.shape_table._replace(rows=tokens.shape_table.rows + 1))
    with pytest.raises(InputError, match=r"batches\[1\] must have the shape_table"):
        Tokens.concatenate([tokens, changed])


@pytest.mark.cuda
def test_data_loader_pins_tokens():
    batch = next(iter(DataLoader(make_random_tokens(), batch_size=2, pin_memory=True)))
    assert batch.means.is_pinned() and not batch.to("cuda").cpu().means.is_cuda
