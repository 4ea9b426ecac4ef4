"""Tokens for every budget from one encoding, after ParetoGS (Deng et al., 2026, arXiv 2610.34235)."""

import math
import os
import zlib
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from gaussiantoken.config.schema import MAX_ROUNDS
from gaussiantoken.errors import InputError
from gaussiantoken.tokens.batch import Tokens, quantize_gates
from gaussiantoken.tokens.file_format import GATE_STEPS, read_token_file, serialize_tokens, to_smallest_dtype
from gaussiantoken.tokens.geometry import GEOMETRY_DIM, Geometry
from gaussiantoken.tokens.layouts.block import BlockLayout, blur_cells
from gaussiantoken.tokens.packing import DELTA_STEP
from gaussiantoken.utils.tensor_files import write_tensors
from gaussiantoken.utils.validation import check_budget, describe_value, get_header_integer, is_integer_tensor

FORMAT = "gaussiantoken.atlas"
FORMAT_VERSION = 2  # it adds a discrete model's shapes at each anchor; a file without them has version 1

GROUP_COUNT = 4  # insertion groups between two anchors; the order within a group is not stored
RELATIVE_STEP_SIZE = 1.8  # the quantization step of an image's differences in one parameter, over their RMS
GATE_EXPONENT = 0.25  # a gate is this power of the fraction of a Gaussian's neighbors that are inserted
HASH_MULTIPLIER = 0x9E3779B9  # 2^32 over the golden ratio: its multiples form a low-discrepancy sequence
BATCHED_FIELDS = ("full", "insertion_groups", "differences", "step_sizes", "anchor_shapes")


@dataclass(frozen=True, eq=False)
class Atlas:
    """Nested sets of Gaussians for B images. It comes from `encode_atlas` or `Atlas.load`, and needs no model.

    Attributes:
        full: The largest set, compact.
        anchors: The counts at which the encoder adapted the Gaussians, ending with that of `full`.
        map_scale: Cells of the feature map on the side of an encoder cell.
        insertion_groups: uint8 [B, K], the group in which each Gaussian is inserted.
        differences: int8 [B, 5, sum(anchors[:-1])], the geometry of each smaller set minus that of `full`.
        step_sizes: float16 [B, 5, len(anchors) - 1], the units of `differences`.
        anchor_shapes: For discrete geometry, int64 [B, sum(anchors[:-1])], each smaller set's rows of the shape
            table. `differences` and `step_sizes` are then empty.
    """

    full: Tokens
    anchors: tuple[int, ...]
    map_scale: int
    insertion_groups: Tensor
    differences: Tensor
    step_sizes: Tensor
    anchor_shapes: Tensor | None = None

    @classmethod
    def from_token_sets(cls, token_sets: Sequence[Tokens], insertion_order: Tensor, map_scale: int) -> Self:
        """Join each anchor's tokens. `insertion_order` [B, K] belongs to the last set."""
        full, anchors = token_sets[-1].compact(), tuple(tokens.indices.shape[1] for tokens in token_sets)
        groups = torch.zeros_like(insertion_order)
        for lower, upper in pairwise(anchors):
            groups += ((insertion_order - lower) * GROUP_COUNT // (upper - lower) + 1).clamp(0, GROUP_COUNT)
        differences = [groups.new_zeros(len(full), GEOMETRY_DIM, 0, dtype=torch.int8)]
        step_sizes = [differences[0].half()]
        if full.table_indices is not None:
            rows = [tokens.table_indices for tokens in token_sets if tokens.table_indices is not None]
            shapes = torch.cat(rows, dim=1)[:, : sum(anchors[:-1])]
            return cls(full, anchors, map_scale, groups.byte(), differences[0], step_sizes[0], shapes)
        for anchor, tokens in zip(anchors[:-1], token_sets, strict=False):
            base = _select_masked(_to_parameters(full.geometry), insertion_order < anchor, anchor)
            exact = (_to_parameters(tokens.geometry) - base).mT
            step_size = RELATIVE_STEP_SIZE * exact.square().mean(dim=2, keepdim=True).sqrt()
            step_sizes.append(step_size.maximum(exact.abs().amax(2, True) / 126).clamp(min=1e-4).half())
            differences.append((exact / step_sizes[-1]).round().to(torch.int8))
        return cls(full, anchors, map_scale, groups.byte(), torch.cat(differences, dim=2), torch.cat(step_sizes, dim=2))

    def at(self, budget: int) -> Tokens:
        """Extract the tokens of one budget.

        Args:
            budget: The number of Gaussians in each image, from `anchors[0]` to `anchors[-1]`.

        Returns:
            Compact tokens. Between two anchors they have gates and continuous geometry.

        Raises:
            InputError: If `budget` is not an integer in that range.
        """
        budget = int(check_budget(budget, range(self.anchors[0], self.anchors[-1] + 1), self.full.size))
        if budget == self.anchors[-1]:
            return self.full
        upper = bisect_left(self.anchors, budget)
        is_present = self._insertion_order < budget
        indices = _select_masked(self.full.indices, is_present, budget)
        cleared: dict[str, Any] = dict.fromkeys((*Geometry._fields, "shape_indices", "shape_table", "position_codes"))
        counts = indices.new_full((len(self),), budget)
        tokens = replace(self.full, **cleared, indices=indices, counts=counts, geometry_bits=32)
        if budget == self.anchors[upper] and self.anchor_shapes is not None:
            assert self.full.shape_table is not None
            return replace(tokens, **self.full.shape_table.make_token_fields(self._get_anchor_shapes(upper)))
        parameters, gates = self._get_anchor_parameters(upper), None
        if budget < self.anchors[upper]:
            is_earlier = self._insertion_order < self.anchors[upper - 1]
            fraction = self._compute_inserted_fraction(
                is_present & ~is_earlier, (self._insertion_order < self.anchors[upper]) & ~is_earlier
            )
            parameters = self._get_anchor_parameters(upper - 1).lerp(
                parameters, fraction.masked_fill(~is_earlier, 1)[..., None]
            )
            gates = quantize_gates((fraction**GATE_EXPONENT).masked_fill(is_earlier, 1).clamp(min=1 / GATE_STEPS))
            gates = _select_masked(gates, is_present, budget)
        means, scales, rotations = _select_masked(parameters, is_present, budget).split([2, 2, 1], dim=-1)
        # Rounded differences can push a mean off the map, where delta-coded means would wrap around.
        x, y = means[..., 0].clamp(0, self.full.map_size[1] - DELTA_STEP), means[..., 1]
        geometry = Geometry(torch.stack([x, y], dim=-1), scales.exp(), rotations[..., 0].contiguous())
        return replace(tokens, **geometry._asdict(), gates=gates).compact()

    @property
    def extra_bits_per_image(self) -> float:
        """The bits per image that the file holds in addition to the full set."""
        return 8 * sum(part.nbytes for part in self._serialize_extras().values()) / len(self)

    def __len__(self) -> int:
        return len(self.full)

    def __getitem__(self, images: int | slice | list[int] | Tensor) -> Self:
        """Select images. The result is a batch."""
        rows = torch.arange(len(self), device=self.insertion_groups.device)[images].reshape(-1)
        return replace(self, **{name: part[rows] for name, part in self._get_batched_fields().items()})

    def to(self, device: torch.device | str) -> Self:
        """Return this atlas with every tensor on `device`."""
        return replace(self, **{name: part.to(device) for name, part in self._get_batched_fields().items()})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an atlas file atomically.

        Args:
            path: A new path, or an earlier token file or atlas.

        Raises:
            InputError: If `path` holds a different kind of file.
        """
        tensors, tokens_header = serialize_tokens(self.full)
        version = 1 if self.anchor_shapes is None else 2
        header: dict[str, Any] = {"format": FORMAT, "format_version": version, "tokens": tokens_header}
        header |= {"anchors": self.anchors, "map_scale": self.map_scale}
        write_tensors(path, tensors | self._serialize_extras(), header)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read an atlas file.

        Args:
            path: A file that `save` wrote, in this or an earlier release.

        Returns:
            The atlas, on the CPU.

        Raises:
            FileNotFoundError: If there is no such file.
            InputError: If the file is damaged or has a newer format.
        """
        with read_token_file(path, FORMAT, FORMAT_VERSION, "saved atlas") as (tensors, header):
            full = Tokens.from_stored(tensors, header["tokens"])
            map_scale = get_header_integer(header, "map_scale", 1, 4)
            anchors = _read_anchors(header["anchors"], full, map_scale)
            anchor_shapes = _read_anchor_shapes(tensors, full, anchors) if "anchor_shapes" in tensors else None
            coded_anchors, step_sizes = anchors[:-1] if anchor_shapes is None else (), tensors["steps"]
            if step_sizes.shape != (len(full), GEOMETRY_DIM, len(coded_anchors)) or not step_sizes.isfinite().all():
                raise InputError(
                    f"steps must be finite and fit {len(anchors)} anchors, but are {describe_value(step_sizes)}"
                )
            groups = _inflate_bytes(tensors["waves"], full.indices.shape)
            differences = _inflate_bytes(tensors["differences"], (len(full), GEOMETRY_DIM, sum(coded_anchors)))
            return cls(full, anchors, map_scale, groups, differences.view(torch.int8), step_sizes, anchor_shapes)

    def _get_batched_fields(self) -> dict[str, Any]:
        return {name: part for name in BATCHED_FIELDS if (part := getattr(self, name)) is not None}

    def _get_anchor_shapes(self, anchor: int) -> Tensor:
        assert self.anchor_shapes is not None
        return self.anchor_shapes.split(list(self.anchors[:-1]), dim=1)[anchor]

    def _serialize_extras(self) -> dict[str, Tensor]:
        extras = {
            "waves": _deflate_bytes(self.insertion_groups),
            "differences": _deflate_bytes(self.differences),
            "steps": self.step_sizes,
        }
        if self.anchor_shapes is not None and (table := self.full.shape_table) is not None:
            extras["anchor_shapes"] = to_smallest_dtype(self.anchor_shapes, len(table.rows))
            extras["anchor_rows"] = table.rows[_find_extra_rows(self.anchor_shapes, self.full)]
        return extras

    @cached_property
    def _layout_and_cells(self) -> tuple[BlockLayout, Tensor]:
        layout = BlockLayout(self.full.map_size, self.map_scale)
        return layout, layout.find_cells(_to_parameters(self.full.geometry)[..., :2])

    @cached_property
    def _insertion_order(self) -> Tensor:
        """[B, K]. Within a group, a block's Gaussians are consecutive, and the blocks are ordered by a hash."""
        layout, cells = self._layout_and_cells
        blocks = layout.compute_cell_order(cells.device).argsort()[cells] // 4
        hashes = blocks * HASH_MULTIPLIER % (1 << 32)
        return ((self.insertion_groups.long() << 32) + hashes).argsort(dim=1, stable=True).argsort(dim=1)

    def _get_anchor_parameters(self, anchor: int) -> Tensor:
        """Return the parameters [B, K, 5] of the full set, with this anchor's values for the Gaussians that it has."""
        parameters = _to_parameters(self.full.geometry)
        if anchor < len(self.anchors) - 1 and self.anchor_shapes is not None:
            assert self.full.shape_table is not None
            geometry = self.full.shape_table.lookup_geometry(self._get_anchor_shapes(anchor))
            parameters[self._insertion_order < self.anchors[anchor]] = _to_parameters(geometry).flatten(0, 1)
        elif anchor < len(self.anchors) - 1:
            differences = self.differences.split(list(self.anchors[:-1]), dim=2)[anchor]
            differences = differences * self.step_sizes[..., anchor, None].float()
            parameters[self._insertion_order < self.anchors[anchor]] += differences.mT.flatten(0, 1)
        return parameters

    def _compute_inserted_fraction(self, inserted_mask: Tensor, candidate_mask: Tensor) -> Tensor:
        """Return the inserted fraction [B, K] of the candidates near each Gaussian, its interpolation weight."""
        layout, cells = self._layout_and_cells
        counts = torch.zeros(2, len(self), math.prod(layout.grid_size), device=cells.device, dtype=torch.float32)
        counts.scatter_add_(2, cells.expand(2, -1, -1), torch.stack([inserted_mask, candidate_mask]).float())
        local_counts = blur_cells(counts.view(-1, *layout.grid_size)).view(counts.shape)
        # Without candidates nearby, the fraction of the whole image applies.
        inserted, candidates = local_counts + 1e-3 * counts.mean(dim=2, keepdim=True)
        return (inserted / candidates).gather(1, cells)


def _to_parameters(geometry: Geometry | None) -> Tensor:
    """Return geometry in the form that is stored and interpolated, [B, K, 5]."""
    assert geometry is not None
    return torch.cat([geometry.means, geometry.scales.log(), geometry.rotations[..., None]], dim=-1)


def _select_masked(values: Tensor, mask: Tensor, count: int) -> Tensor:
    """Select from `values` [B, K, ...] the `count` entries of each row where `mask` is true."""
    return values[mask].unflatten(0, (-1, count))


def _deflate_bytes(values: Tensor) -> Tensor:
    compressor = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)  # the values have no repeated sequences
    packed = compressor.compress(values.cpu().numpy().tobytes()) + compressor.flush()
    return torch.frombuffer(bytearray(packed), dtype=torch.uint8)


def _inflate_bytes(packed: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `_deflate_bytes`, as uint8. It stops at the size of `shape`, whatever the stream expands to."""
    decompressor, byte_count = zlib.decompressobj(), math.prod(shape)
    content = bytearray(decompressor.decompress(packed.numpy().tobytes(), byte_count + 1))
    if len(content) != byte_count or not decompressor.eof:
        raise InputError(f"a compressed tensor does not have the shape {list(shape)} that the anchors imply")
    return torch.from_numpy(np.frombuffer(content, np.uint8).reshape(shape))


def _read_anchors(anchors: Any, full: Tokens, map_scale: int) -> tuple[int, ...]:
    """Check that `anchors` rise from the map's block count to the count of `full`, which the file's size bounds."""
    if full.geometry is None or full.counts is None or any(side % (2 * map_scale) for side in full.map_size):
        raise InputError(f"its tokens are not those of an elastic model with map_scale={map_scale}")
    limits = [BlockLayout(full.map_size, map_scale).block_count, full.indices.shape[1]]
    is_list = isinstance(anchors, list) and 0 < len(anchors) <= MAX_ROUNDS and all(type(a) is int for a in anchors)
    if not is_list or anchors != sorted(set(anchors)) or [anchors[0], anchors[-1]] != limits:
        raise InputError(f"anchors must be counts that rise from {limits[0]} to {limits[1]}, not {anchors!r:.80}")
    return tuple(anchors)


def _read_anchor_shapes(tensors: Mapping[str, Tensor], full: Tokens, anchors: tuple[int, ...]) -> Tensor:
    """Return `Atlas.anchor_shapes`, and write the rows that only they use into the shape table of `full`."""
    shapes, rows = tensors["anchor_shapes"], tensors["anchor_rows"]
    if full.shape_table is None or not is_integer_tensor(shapes) or shapes.shape != (len(full), sum(anchors[:-1])):
        raise InputError(f"anchor_shapes, {describe_value(shapes)}, do not fit the tokens and anchors")
    full.shape_table.rows[_find_extra_rows(shapes.long(), full)] = rows
    return shapes.long()


def _find_extra_rows(anchor_shapes: Tensor, full: Tokens) -> Tensor:
    """Return the sorted rows of the shape table that `anchor_shapes` use and `full` does not."""
    assert full.table_indices is not None
    rows = anchor_shapes.unique()
    return rows[~torch.isin(rows, full.table_indices)]
