"""A batch of tokenized images."""

import math
import os
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from gaussiantoken.errors import InputError
from gaussiantoken.tokens import file_format
from gaussiantoken.tokens.concatenation import PER_TOKEN_FIELDS, concatenate_tokens
from gaussiantoken.tokens.file_format import GATE_BITS, GATE_STEPS
from gaussiantoken.tokens.geometry import GEOMETRY_DIM, Geometry
from gaussiantoken.tokens.identity import ModelIdField
from gaussiantoken.tokens.packing import select_packer
from gaussiantoken.tokens.pytree import register_tokens
from gaussiantoken.tokens.shapes import ShapeTable, compute_amplitudes
from gaussiantoken.utils.compat import register_collate_function
from gaussiantoken.utils.tensor_files import write_tensors
from gaussiantoken.utils.validation import (
    check_has_data,
    check_index_range,
    describe_value,
    is_integer_tensor,
    parse_budget,
    parse_device,
)

BATCHED_FIELDS = (*PER_TOKEN_FIELDS, "counts")

UNORDERED_MESSAGE = (
    "these tokens are not in order of importance. Only a pursuit model's `encode` and `from_ids` give that order, and "
    "`decompress` and `make_tokens` do not. For another model, use `encode(budget=)` or `encode_atlas`"
)


@dataclass(frozen=True, eq=False)
class Tokens:
    """Everything that `decode` needs for B images. Create one with a `GaussianTokenizer` or with `Tokens.load`.

    It is a pytree whose leaves are its tensors, and a default `DataLoader` collates it with `concatenate`.

    Attributes:
        indices: int64 [B, K], the feature codes.
        means: float32 [B, K, 2], (x, y) in cells of the feature map. None for a grid, like the next two.
        scales: float32 [B, K, 2], standard deviations in cells.
        rotations: float32 [B, K], radians.
        size: (H, W) of the images.
        map_size: (h, w) of the feature map.
        codebook_size: The number of feature codes.
        model_id: The `token_id` of the tokenizers that can decode these tokens.
        packing_block_size: How `compact` stores the means.
        geometry_bits: Bits for each of a Gaussian's five values, if they are continuous.
        shape_indices: int64 [B, K], rows of the shape codebook, if geometry is discrete.
        shape_table: The geometry of each discrete shape.
        counts: int64 [B], from a variable-count model. Tokens past an image's count are padding.
        gates: float32 [B, K], a factor on each Gaussian's features, in multiples of 1/15.
        position_codes: int64 [B, K], each Gaussian's cell, from a discrete elastic or a pursuit model.
        is_ordered: Whether the tokens of a pursuit model are in order of importance, as `truncate` and ids require.
    """

    indices: Tensor
    means: Tensor | None
    scales: Tensor | None
    rotations: Tensor | None
    size: tuple[int, int]
    map_size: tuple[int, int]
    codebook_size: int
    model_id: str = ModelIdField()  # type: ignore[assignment]
    packing_block_size: int  # type: ignore[misc]  # the descriptor above is not a default
    geometry_bits: int = 32
    shape_indices: Tensor | None = None
    shape_table: ShapeTable | None = None
    counts: Tensor | None = None
    gates: Tensor | None = None
    position_codes: Tensor | None = None
    is_ordered: bool = False

    def __post_init__(self) -> None:
        indices = self.indices
        if not isinstance(indices, Tensor) or indices.ndim != 2 or indices.dtype != torch.int64:
            raise InputError(f"indices must be an integer tensor [B, K], not {describe_value(indices)}")
        if self.counts is not None and not (is_integer_tensor(self.counts) and self.counts.shape == indices.shape[:1]):
            raise InputError(f"counts must be an integer tensor [{len(indices)}], not {describe_value(self.counts)}")
        fields = {"means": self.means, "scales": self.scales, "rotations": self.rotations}
        if all(tensor is None for tensor in fields.values()):
            return
        for name, tensor in (fields if self.gates is None else fields | {"gates": self.gates}).items():
            shape = [*indices.shape, 2] if name in ("means", "scales") else [*indices.shape]
            if not isinstance(tensor, Tensor) or list(tensor.shape) != shape or not tensor.is_floating_point():
                raise InputError(
                    f"{name} must be a float tensor {shape} for these indices, not {describe_value(tensor)}"
                )

    @property
    def geometry(self) -> Geometry | None:
        """The means, scales and rotations as one tuple, or None for a grid."""
        if self.means is None or self.scales is None or self.rotations is None:
            return None
        return Geometry(self.means, self.scales, self.rotations)

    @property
    def table_indices(self) -> Tensor | None:
        """int64 [B, K]: the rows of `shape_table`, which ids and files store."""
        if self.position_codes is None or self.shape_table is None or self.shape_indices is None:
            return self.shape_indices
        return self.position_codes * self.shape_table.position_stride + self.shape_indices

    @property
    def live(self) -> Tensor:
        """bool [B, K]: false for padding."""
        if self.counts is None:
            return torch.ones_like(self.indices, dtype=torch.bool)
        return make_valid_mask(self.counts, self.indices.shape[1])

    @property
    def weights(self) -> Tensor | None:
        """[B, K]: the factor on each Gaussian's features, or None if all are 1."""
        weights = None if self.counts is None else self.live
        if self.scales is not None and self.shape_table is not None and self.shape_table.map_size is not None:
            weights = compute_amplitudes(self.scales) * self.live
        return weights if self.gates is None else self.gates * (self.live if weights is None else weights)

    @property
    def bits_per_image(self) -> float:
        """The mean bit count of indices (rounded up), geometry, counts and gates.

        The image size is not counted. Neither is the order of a pursuit model's Gaussians, which `decode` ignores.
        """
        geometry_bits = 0 if self.geometry is None else GEOMETRY_DIM * self.geometry_bits
        set_bits, table = 0.0, self.shape_table
        if table is not None and table.map_size is not None and self.counts is not None and len(self):
            geometry_bits = 0
            set_bits = statistics.mean(_compute_multiset_bits(table.index_count, k) for k in self.counts.tolist())
        elif table is not None:
            geometry_bits = (table.index_count - 1).bit_length()
        token_bits = (self.codebook_size - 1).bit_length() + geometry_bits + GATE_BITS * (self.gates is not None)
        if self.counts is None or not len(self):
            return float(self.indices.shape[1] * token_bits)
        counts = self.counts.cpu()
        return float((counts * token_bits + torch.where(counts < 1 << 16, 16, 32)).double().mean()) + set_bits

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, images: int | slice | list[int] | Tensor) -> Self:
        """Select images. The result is a batch, padded to its own largest count."""
        is_scalar = isinstance(images, int) or getattr(images, "ndim", None) == 0  # numpy's and torch's too
        selection = [int(images)] if is_scalar else images  # type: ignore[arg-type]
        tensors = {name: tensor[selection] for name, tensor in self._get_batched_fields().items()}
        if self.counts is not None and len(counts := tensors["counts"]):
            tensors = {name: t[:, : int(counts.max())] if t.ndim > 1 else t for name, t in tensors.items()}
        return self._replace_fields(tensors)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """Return these tokens with every tensor on `device`. `non_blocking` is as in `Tensor.to`."""
        device = device if isinstance(device, torch.device) else parse_device(device)
        tensors = {name: t.to(device, non_blocking=non_blocking) for name, t in self._get_batched_fields().items()}
        return self._replace_fields(tensors | {"shape_table": self.shape_table and self.shape_table.to(device)})

    def cpu(self) -> Self:
        """Return these tokens with every tensor on the CPU."""
        return self.to("cpu")

    def detach(self) -> Self:
        """Return these tokens without gradients."""
        return self._replace_fields({name: tensor.detach() for name, tensor in self._get_batched_fields().items()})

    def pin_memory(self) -> Self:
        """Return these tokens in page-locked memory. `DataLoader(pin_memory=True)` calls it."""
        return self._replace_fields({name: tensor.pin_memory() for name, tensor in self._get_batched_fields().items()})

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Join batches along the image axis. Gradients pass through.

        Args:
            batches: Tokens of one model, one image size and one device. A variable-count model's counts may differ.

        Returns:
            One batch, padded to the longest. It is compact or in order of importance if every batch is.

        Raises:
            InputError: If `batches` is empty, holds another type, or its elements do not match.
        """
        if not isinstance(batches, Sequence) or not batches:
            actual = "an empty sequence" if isinstance(batches, Sequence) else describe_value(batches)
            raise InputError(f"batches must be a non-empty list of Tokens, not {actual}")
        for index, batch in enumerate(batches):
            if not isinstance(batch, Tokens):
                raise InputError(f"batches[{index}] must be Tokens, not {describe_value(batch)}")
        return concatenate_tokens(batches)

    def truncate(self, budget: int | Sequence[int] | Tensor) -> Self:
        """Keep the most important Gaussians. The result equals that of `encode(images, budget=budget)`.

        Args:
            budget: The number to keep, for all images or for each. It may be below the model's `budget_range`.

        Returns:
            The first `budget` tokens of each image.

        Raises:
            InputError: If the tokens are not in order of importance, or `budget` is not from 1 to an image's count.
        """
        if not self.is_ordered or self.counts is None:
            raise InputError(UNORDERED_MESSAGE)
        counts = parse_budget(budget, len(self)).to(self.counts)
        if len(invalid_indices := ((counts < 1) | (counts > self.counts)).nonzero()):
            index = int(invalid_indices[0])
            raise InputError(
                f"budget must be from 1 to the {self.counts[index]} Gaussians of image {index}, not {counts[index]}"
            )
        return replace(self, counts=counts.clone())[:].pad_with_last_token()

    def compact(self) -> Self:
        """Round continuous geometry to 16 bits per value.

        Returns:
            Tokens whose tensors are still float32, and which `save` stores in 16 bits. Gaussians in a different order
            or count than `encode` gives keep 32 bits if the map is too large for 16.

        Raises:
            InputError: If a mean lies far outside the map, or a scale or rotation overflows float16.
        """
        if self.geometry is None or self.shape_table is not None:
            return self
        if (packer := select_packer(self.geometry.means, self.map_size, self.packing_block_size)) is None:
            return replace(self, geometry_bits=32)
        geometry = packer.unpack_geometry(packer.pack_geometry(self.geometry))
        return replace(self, **geometry._asdict(), geometry_bits=16, packing_block_size=packer.block_size)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a token file atomically.

        Args:
            path: A new path, or an earlier token file or atlas.

        Raises:
            InputError: If the tokens are invalid, or `path` holds a different kind of file.
        """
        write_tensors(path, *file_format.serialize_tokens(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a token file.

        Args:
            path: A file that `save` wrote, in this or an earlier release.

        Returns:
            The tokens, on the CPU.

        Raises:
            FileNotFoundError: If there is no such file.
            InputError: If the file is damaged or has a newer format.
        """
        with file_format.read_token_file(path, file_format.FORMAT, file_format.FORMAT_VERSION, "token file") as content:
            return cls.from_stored(*content)

    @classmethod
    def from_stored(cls, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> Self:
        tokens = cls(**file_format.parse_token_fields(tensors, header))
        tokens.check_values()
        return tokens

    def pad_with_last_token(self) -> Self:
        """Replace each image's padding by its last Gaussian, so that it passes the same validation."""
        if self.counts is None:
            return self
        positions = torch.arange(self.indices.shape[1], device=self.indices.device)
        padded = self.select_gaussians((self.counts[:, None] - 1).clamp(min=0).minimum(positions))
        return replace(padded, is_ordered=self.is_ordered)

    def select_gaussians(self, selection: Tensor) -> Self:
        """Gather the Gaussians at the indices `selection` [B, K']. `counts` stays, and `is_ordered` is cleared."""
        rows = torch.arange(self.indices.shape[0], device=selection.device)[:, None]
        fields = {name: t[rows, selection] for name, t in self._get_batched_fields().items() if t.ndim > 1}
        return self._replace_fields({**fields, "is_ordered": False})

    def has_repeated_token(self, include_first: bool) -> bool:
        """Whether an image repeats its last Gaussian, as `encode` pads, or its first, as elastic training does."""
        if self.indices.shape[1] < 2:
            return False
        parts = [part if part.ndim == 3 else part[..., None] for part in (self.indices, *(self.geometry or ()))]
        repeats_last = torch.cat([part[:, -1] == part[:, -2] for part in parts], dim=1).all(dim=1)
        repeats_first = torch.cat([part[:, 1:] == part[:, :1] for part in parts], dim=2).all(dim=2)
        return bool(repeats_last.any() or (include_first and repeats_first.any()))

    def check_values(self) -> None:
        """Reject indices outside their codebook and non-finite geometry. On a GPU this synchronizes with the host."""
        check_has_data("tokens", self.indices)
        check_index_range("indices", self.indices, self.codebook_size)
        for name, tensor in self._get_batched_fields().items():
            if tensor.is_floating_point() and not tensor.isfinite().all():
                raise InputError(f"{name} contains NaN or infinity")
        if self.counts is not None:
            check_index_range("counts", self.counts, self.indices.shape[1] + 1)
        if self.gates is not None and not torch.allclose(self.gates, quantize_gates(self.gates), rtol=0, atol=1e-6):
            raise InputError(f"gates must be multiples of 1/{GATE_STEPS} from 0 to 1")
        if (table_indices := self.table_indices) is not None and self.shape_table is not None:
            check_index_range("shape_indices", table_indices, self.shape_table.index_count)
            if not all(map(torch.equal, self.geometry or (), self.shape_table.lookup_geometry(table_indices))):
                raise InputError("the geometry does not match shape_indices: `make_tokens` finds the nearest shapes")

    def _get_batched_fields(self) -> dict[str, Tensor]:
        return {name: tensor for name in BATCHED_FIELDS if (tensor := getattr(self, name)) is not None}

    def _replace_fields(self, fields: Mapping[str, Any]) -> Self:
        return replace(self, **fields)


register_tokens(Tokens, BATCHED_FIELDS)
register_collate_function(Tokens, Tokens.concatenate)
torch.serialization.add_safe_globals([Tokens, ShapeTable])  # `torch.export.save` pickles its example inputs


def make_valid_mask(counts: Tensor, length: int) -> Tensor:
    """Return bool [B, length], false past each image's count."""
    return torch.arange(length, device=counts.device) < counts[:, None]


def _compute_multiset_bits(item_count: int, token_count: int) -> float:
    """Return log2 of the number of multisets of `token_count` out of `item_count` items."""
    return (math.lgamma(item_count + token_count) - math.lgamma(item_count) - math.lgamma(token_count + 1)) / math.log(
        2
    )


def quantize_gates(gates: Tensor) -> Tensor:
    return (gates.clamp(0, 1) * GATE_STEPS).round() / GATE_STEPS
