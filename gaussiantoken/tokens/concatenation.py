"""Join batches of tokens that may differ in their counts, gates and precision."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gaussiantoken.errors import InputError
from gaussiantoken.tokens.shapes import ShapeTable

if TYPE_CHECKING:
    from gaussiantoken.tokens.batch import Tokens

PER_TOKEN_FIELDS = ("indices", "means", "scales", "rotations", "shape_indices", "position_codes", "gates")


def concatenate_tokens[T: "Tokens"](batches: Sequence[T]) -> T:
    _check_compatible(batches)
    first, length = batches[0], max(batch.indices.shape[1] for batch in batches)
    if any(batch.gates is not None for batch in batches):
        batches = [replace(b, gates=torch.ones_like(b.indices).float()) if b.gates is None else b for b in batches]
    fields: dict[str, Any] = {
        name: torch.cat([_pad_to_length(getattr(batch, name), length) for batch in batches])
        for name in PER_TOKEN_FIELDS
        if getattr(batches[0], name) is not None
    }
    fields["counts"] = None if first.counts is None else torch.cat([b.counts for b in batches if b.counts is not None])
    fields["shape_table"] = None if first.shape_table is None else _merge_shape_tables(batches)
    if len({(batch.geometry_bits, batch.packing_block_size) for batch in batches}) > 1:
        fields["geometry_bits"] = 32
    tokens = replace(first, **fields, is_ordered=all(batch.is_ordered for batch in batches)).pad_with_last_token()
    if tokens.shape_table is None or not tokens.shape_table.block_start_count or tokens.position_codes is None:
        return tokens
    # Padding must not start a block. Position code 1 is the same cell as code 0, without the start.
    return replace(tokens, position_codes=tokens.position_codes.maximum((~tokens.live).long()))


def _describe_batch(batch: "Tokens") -> dict[str, object]:
    """Return what all batches must have in common."""
    names = [name for name in (*PER_TOKEN_FIELDS, "counts") if name != "gates" and getattr(batch, name) is not None]
    return {
        "model_id": batch.model_id,
        "size": tuple(batch.size),
        "device": batch.indices.device,
        "tensors": names,
        "token count": batch.indices.shape[1] if batch.counts is None else None,
    }


def _check_compatible(batches: Sequence["Tokens"]) -> None:
    expected = _describe_batch(batches[0])
    for index, batch in enumerate(batches):
        for name, actual in _describe_batch(batch).items():
            if actual != expected[name]:
                raise InputError(f"batches[{index}] must have the {name} of batches[0], {expected[name]}, not {actual}")


def _pad_to_length(tensor: Tensor, length: int) -> Tensor:
    return F.pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, length - tensor.shape[1]))


def _merge_shape_tables(batches: Sequence["Tokens"]) -> ShapeTable:
    """Return a table with the rows that any batch uses. The table of a token file holds only its own rows."""
    first = batches[0].shape_table
    assert first is not None
    rows, is_used = first.rows.clone(), torch.zeros_like(first.rows[:, 0], dtype=torch.bool)
    for index, batch in enumerate(batches):
        table, table_indices = batch.shape_table, batch.table_indices
        assert table is not None and table_indices is not None
        used = table_indices.flatten() % len(rows)
        shared = used[is_used[used]]
        if not (torch.equal(table.origins, first.origins) and torch.equal(table.rows[shared], rows[shared])):
            raise InputError(
                f"batches[{index}] must have the shape_table of the earlier batches, but its values differ: rebuild "
                "each batch with `make_tokens` of one tokenizer"
            )
        rows[used], is_used[used] = table.rows[used], True
    if start_count := first.block_start_count:  # the rows of position code 1, for the padding after a block's start
        starts = is_used[:start_count].nonzero()[:, 0]
        rows[start_count + starts] = rows[starts]
    return first._replace(rows=rows)
