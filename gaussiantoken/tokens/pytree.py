"""`Tokens` as a pytree. Its tensors are the leaves, and its other fields are the context."""

import json
from collections.abc import Iterable
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from gaussiantoken.tokens.identity import DeferredId, TokenHasher
from gaussiantoken.tokens.shapes import ShapeTable
from gaussiantoken.utils.compat import register_pytree

if TYPE_CHECKING:
    from gaussiantoken.tokens.batch import Tokens

# The fields of `Tokens` that hold no tensor. `torch.export.save` stores these names.
METADATA_FIELDS = ("size", "map_size", "codebook_size", "packing_block_size", "geometry_bits", "is_ordered")

type Context = tuple[tuple[str, ...], tuple[tuple[str, Any], ...]]  # the children's paths, and the metadata's items


def register_tokens(cls: type["Tokens"], tensor_fields: tuple[str, ...]) -> None:
    def flatten(tokens: "Tokens") -> tuple[list[Any], Context]:
        children = {name: child for name in tensor_fields if (child := getattr(tokens, name)) is not None}
        metadata = {name: getattr(tokens, name) for name in METADATA_FIELDS}
        if (table := tokens.shape_table) is not None:
            children |= {"shape_rows": table.rows, "shape_origins": table.origins}
            metadata["shape_table"] = table.block_start_count, table.map_size
        if isinstance(model_id := tokens.model_id, DeferredId):
            children["codebooks"], metadata["description"] = model_id.tensors, model_id.hasher.description
        else:
            metadata["model_id"] = model_id
        return list(children.values()), (tuple(children), _to_tuples(list(metadata.items())))

    def unflatten(children: Iterable[Any], context: Context) -> "Tokens":
        values = dict(zip(context[0], children, strict=True)) | dict(context[1])
        if "shape_table" in values:
            values["shape_table"] = ShapeTable(values["shape_rows"], values["shape_origins"], *values["shape_table"])
        if "codebooks" in values:
            values["model_id"] = DeferredId(TokenHasher(values["description"]), values["codebooks"])
        tokens = object.__new__(cls)  # without validation, because `tree_map` may return any leaves
        for name in field_names:
            object.__setattr__(tokens, name, values.get(name))
        return tokens

    field_names = [field.name for field in fields(cls)]
    register_pytree(cls, "gaussiantoken.Tokens", flatten, unflatten, lambda text: _to_tuples(json.loads(text)))


def _to_tuples(value: Any) -> Any:
    """Convert nested lists to tuples, so that a context is hashable and equal after a round trip through JSON."""
    return tuple(_to_tuples(item) for item in value) if isinstance(value, (list, tuple)) else value
