"""The tensors and the header of a token file."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gaussiantoken.config.schema import MAX_CODEBOOK_SIZE
from gaussiantoken.errors import InputError
from gaussiantoken.tokens.geometry import GEOMETRY_DIM, Geometry
from gaussiantoken.tokens.layouts.block import BlockLayout
from gaussiantoken.tokens.packing import GeometryPacker, select_packer
from gaussiantoken.tokens.shapes import ShapeTable
from gaussiantoken.utils.tensor_files import read_tensors
from gaussiantoken.utils.validation import (
    MAX_PADDED_PIXELS,
    check_index_range,
    check_size,
    describe_value,
    get_header_integer,
    get_index_byte_count,
    is_integer_tensor,
)

if TYPE_CHECKING:
    from gaussiantoken.tokens.batch import Tokens

FORMAT = "gaussiantoken.tokens"
# Version 2 adds counts and gates, and version 3 the atoms of a pursuit model. A file has the lowest version that fits.
FORMAT_VERSION = 3
GEOMETRY_KEYS = ("means", "scales", "rotations")
GATE_BITS = 4
GATE_STEPS = (1 << GATE_BITS) - 1
INDEX_DTYPES = {
    1: torch.uint8,
    2: torch.uint16,
    3: torch.int32,
    4: torch.int64,
    5: torch.int64,
}  # by the byte count of an index
MAX_EMPTY_DIMENSION = 1 << 20  # an empty tensor takes no bytes, so the size of its file does not bound its shape


def serialize_tokens(tokens: "Tokens") -> tuple[dict[str, Tensor], dict[str, Any]]:
    tokens.check_values()
    header: dict[str, Any] = {"size": tokens.size, "map_size": tokens.map_size, "codebook_size": tokens.codebook_size}
    header |= {"model_id": tokens.model_id, "block": tokens.packing_block_size, "format": FORMAT, "format_version": 1}
    tensors = {"indices": to_smallest_dtype(tokens.indices, tokens.codebook_size)}
    if tokens.counts is not None:
        header["format_version"], tensors["counts"] = 2, tokens.counts.int()
    if tokens.gates is not None:
        header["format_version"], tensors["gates"] = 2, (tokens.gates * GATE_STEPS).round().byte()
    table, table_indices = tokens.shape_table, tokens.table_indices
    if table_indices is not None and table is not None and table.map_size is not None:
        header |= {"format_version": 3, "ordered": tokens.is_ordered}
        tensors |= {"atoms": to_smallest_dtype(table_indices, table.index_count), "shapes": table.rows}
    elif table_indices is not None and table is not None:
        rows, origins, header["openers"], _ = table
        header["shape_codebook_size"] = len(rows)
        tensors["shape_indices"] = to_smallest_dtype(table_indices, len(rows))
        tensors |= {"used_shapes": rows[table_indices.unique()], "origins": origins}
    elif (geometry := tokens.geometry) is not None:
        if tokens.geometry_bits == 16 and (packer := select_packer(geometry.means, tokens.map_size, header["block"])):
            packed = packer.pack_geometry(geometry)
            # Geometry that was edited after `compact` keeps its 32 bits.
            if all(map(torch.equal, geometry, packer.unpack_geometry(packed))):
                geometry, header["block"] = packed, packer.block_size
        tensors |= zip(GEOMETRY_KEYS, geometry, strict=True)
    return tensors, header


def parse_token_fields(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> dict[str, Any]:
    """Invert `serialize_tokens`, as arguments of `Tokens`. Every size in `header` is validated before it is used."""
    fields: dict[str, Any] = _parse_header(header) | dict.fromkeys(Geometry._fields)
    fields["indices"] = _read_indices(tensors, "indices")
    if "counts" in tensors:
        fields["counts"] = _read_indices(tensors, "counts")
    if "gates" in tensors:
        fields["gates"] = _read_indices(tensors, "gates").float() / GATE_STEPS
    if "atoms" in tensors:
        fields |= _read_atoms(tensors, fields["map_size"]) | {"is_ordered": header["ordered"] is True}
    elif "shape_indices" in tensors:
        fields |= _read_discrete_geometry(tensors, header)
    elif "means" in tensors:
        fields |= _read_geometry(tensors, GeometryPacker(fields["map_size"], fields["packing_block_size"]))
    return fields


def to_smallest_dtype(indices: Tensor, codebook_size: int) -> Tensor:
    return indices.cpu().to(INDEX_DTYPES[get_index_byte_count(codebook_size)])


@contextmanager
def read_token_file(
    path: str | os.PathLike[str], format_name: str, version: int, kind: str
) -> Iterator[tuple[dict[str, Tensor], dict[str, Any]]]:
    """`read_tensors`, which also names the file if the caller rejects a value in it."""
    is_open = False
    try:
        with read_tensors(path, format_name, version, kind) as content:
            is_open = True
            yield content
    except ValueError as error:
        if isinstance(error, InputError) and (error.__cause__ or not is_open):  # it names the file already
            raise
        raise InputError(f"{path} is damaged or is not a {kind}: {error}") from error


def _parse_header(header: Mapping[str, Any]) -> dict[str, Any]:
    check_size(header["size"])
    map_size = header["map_size"]
    is_pair = isinstance(map_size, list | tuple) and [type(side) for side in map_size] == [int, int]
    if not is_pair or min(map_size) < 1 or math.prod(map_size) > MAX_PADDED_PIXELS:
        raise InputError(f"map_size must be (h, w) with 1 to {MAX_PADDED_PIXELS:,} cells, not {map_size!r:.40}")
    if not isinstance(header["model_id"], str):
        raise InputError(f"model_id must be a string, not {describe_value(header['model_id'])}")
    return {
        "size": tuple(header["size"]),
        "map_size": tuple(map_size),
        "codebook_size": get_header_integer(header, "codebook_size", 2, MAX_CODEBOOK_SIZE),
        "model_id": header["model_id"],
        "packing_block_size": get_header_integer(header, "block", 0, MAX_PADDED_PIXELS),
    }


def _read_indices(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    if not is_integer_tensor(tensor := tensors[name]):
        raise InputError(f"{name} must be an integer tensor, not {describe_value(tensor)}")
    if not tensor.numel() and max(tensor.shape) > MAX_EMPTY_DIMENSION:
        raise InputError(f"{name} is empty, with a dimension above the limit of {MAX_EMPTY_DIMENSION:,}")
    return tensor.long()


def _read_discrete_geometry(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> dict[str, Any]:
    """A file stores only the rows of the shape table that it uses. The others are zero."""
    max_row_count = BlockLayout.position_code_count * MAX_CODEBOOK_SIZE
    row_count = get_header_integer(header, "shape_codebook_size", 2, max_row_count)
    block_start_count = get_header_integer({"openers": 0, **header}, "openers", 0, row_count)
    indices, origins = _read_indices(tensors, "shape_indices"), tensors["origins"]
    check_index_range("shape_indices", indices, row_count)
    if origins.shape[1:] != (2,) or origins.dtype != torch.float32 or indices.shape != tensors["indices"].shape:
        raise InputError(
            f"origins, {describe_value(origins)}, or shape_indices, {describe_value(indices)}, do not fit the indices"
        )
    rows = origins.new_zeros(row_count, GEOMETRY_DIM)
    rows[indices.unique()] = tensors["used_shapes"]
    return ShapeTable(rows, origins, block_start_count).make_token_fields(indices)


def _read_atoms(tensors: Mapping[str, Tensor], map_size: tuple[int, int]) -> dict[str, Any]:
    rows, atoms = tensors["shapes"], _read_indices(tensors, "atoms")
    if rows.shape[1:] != (GEOMETRY_DIM,) or rows.dtype != torch.float32 or not len(rows) or "counts" not in tensors:
        raise InputError(f"atoms need counts and shapes, float32 [S, {GEOMETRY_DIM}], not {describe_value(rows)}")
    table = ShapeTable(rows, rows.new_zeros(0, 2), map_size=map_size)
    check_index_range("atoms", atoms, table.index_count)
    return table.make_token_fields(atoms)


def _read_geometry(tensors: Mapping[str, Tensor], packer: GeometryPacker) -> dict[str, Any]:
    geometry, shape = Geometry(*(tensors[key] for key in GEOMETRY_KEYS)), tensors["indices"].shape
    if geometry.means.dtype != torch.int16:
        return geometry._asdict()
    if len(shape) != 2 or geometry.means.shape != (*shape, 2) or shape[1] % packer.block_count:
        raise InputError(f"means, {describe_value(geometry.means)}, do not fit the indices and map_size")
    return packer.unpack_geometry(geometry)._asdict() | {"geometry_bits": 16}
