"""The `token_id`: a hash of a model's description and codebooks, which tokens carry as their `model_id`."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class TokenHasher:
    """Hashes again only if the codebooks differ from a snapshot.

    A tensor's version counter cannot replace the comparison: it misses writes through `.data` and NumPy views.
    """

    def __init__(self, description: str) -> None:
        self.description = description
        self._cache: tuple[list[Tensor], str] | None = None  # one attribute, so that threads see a consistent pair

    def get_token_id(self, tensors: Sequence[Tensor]) -> str:
        # Bit patterns distinguish 0.0 from -0.0 as the hash does, and a NaN equals itself.
        state, cache = [tensor.detach().float().view(torch.int32) for tensor in tensors], self._cache
        if cache is None or len(state) != len(cache[0]) or not all(map(_is_equal, state, cache[0])):
            snapshot = [tensor.clone() for tensor in state]
            content = b"".join(tensor.cpu().numpy().astype("<i4").tobytes() for tensor in snapshot)
            cache = self._cache = snapshot, hashlib.sha256(self.description.encode() + content).hexdigest()[:16]
        return cache[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenHasher, (self.description,)  # a copy or pickle has no snapshot, which may be on another device


class DeferredId(NamedTuple):
    """A token id that a compiled or exported graph returns.

    A string would be a constant of the graph, and outlive a change of the codebooks. The graph returns copies of them.
    """

    hasher: TokenHasher
    tensors: list[Tensor]

    @property
    def is_traced(self) -> bool:
        """Whether the tensors are the placeholders of a tracer, which have no values."""
        return torch.compiler.is_dynamo_compiling() or any(type(tensor) is not Tensor for tensor in self.tensors)


class ModelIdField:
    """The descriptor of `Tokens.model_id`. It resolves a `DeferredId` when that is first read outside a graph."""

    def __get__(self, tokens: Any, owner: type | None = None) -> Any:
        if tokens is None:
            raise AttributeError("model_id has no default")
        if isinstance(model_id := tokens.__dict__["model_id"], DeferredId) and not model_id.is_traced:
            model_id = tokens.__dict__["model_id"] = model_id.hasher.get_token_id(model_id.tensors)
        return model_id

    def __set__(self, tokens: Any, model_id: str | DeferredId) -> None:
        tokens.__dict__["model_id"] = model_id


def _is_equal(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and torch.equal(first, second)
