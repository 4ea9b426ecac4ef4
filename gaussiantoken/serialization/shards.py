"""A data set's tokens on disk: a manifest, and for each shard some .npy arrays and metadata that is written last."""

import hashlib
import io
import json
import operator
import os
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import ConfigDict, Field, StrictInt, StrictStr
from torch import Tensor
from torch.utils.data import Dataset

from gaussiantoken.config.section import Section, validate_settings
from gaussiantoken.errors import InputError
from gaussiantoken.models.tokenizer import GaussianTokenizer
from gaussiantoken.tokens.batch import Tokens
from gaussiantoken.tokens.packing import GeometryPacker
from gaussiantoken.utils.filesystem import check_format, check_writable, expand_path, read_json, write_bytes
from gaussiantoken.utils.validation import get_index_byte_count

FORMAT = "gaussiantoken.shards"
FORMAT_VERSION = 2
VERSION_1_DEFAULTS = {"augment": None, "view_count": 1}  # its shards also have no names
MANIFEST_FILE = "manifest.json"
MAX_SIDE = 1 << 13  # of a square image or its map; 50 million pixels need less

Side = Annotated[StrictInt, Field(ge=1, le=MAX_SIDE)]


def describe_tokens(tokenizer: GaussianTokenizer, size: int) -> dict[str, Any]:
    """Return the manifest entries that a reader needs to unpack tokens of `size` x `size` pixels."""
    packer = tokenizer.converter.get_packer((size, size))
    vocab_size = tokenizer.get_vocab_size((size, size)) if tokenizer.is_discrete else None
    return {
        "model_id": tokenizer.token_id,
        "vocab_size": vocab_size,
        "map_size": list(packer.map_size),
        "block": packer.block_size,
    }


def to_arrays(tokenizer: GaussianTokenizer, tokens: Tokens) -> dict[str, np.ndarray]:
    """Return the arrays that a shard stores of `tokens`, with a row for each image."""
    if tokenizer.is_discrete:
        return {"ids": _cast_to_smallest_dtype(tokenizer.to_ids(tokens), tokenizer.get_vocab_size(tokens.size))}
    assert tokens.geometry is not None
    words = tokenizer.converter.get_packer(tokens.size).to_words(tokens.geometry).cpu().numpy()
    return {"indices": _cast_to_smallest_dtype(tokens.indices, tokens.codebook_size), "geometry": words}


def to_name_array(names: Iterable[str]) -> np.ndarray:
    """Return `names` as fixed-width UTF-8, which can be memory-mapped. A file name's invalid bytes are preserved."""
    return np.array([name.encode(errors="surrogateescape") for name in names], np.bytes_)


def _cast_to_smallest_dtype(ids: Tensor, size: int) -> np.ndarray:
    stored = ids.cpu().numpy().astype(np.min_scalar_type(size - 1).newbyteorder("<"))
    # No integer type has three bytes, so such ids get an axis of bytes, little-endian.
    return stored[..., None].view(np.uint8)[..., :3] if get_index_byte_count(size) == 3 else stored


def _cast_to_int64(stored: np.ndarray) -> Tensor:
    """Invert `_cast_to_smallest_dtype` for one image."""
    ids = stored.astype(np.int64)
    return torch.from_numpy(ids if ids.ndim == 1 else ids @ (1, 1 << 8, 1 << 16))


class _Manifest(Section):
    """The types and limits of the entries that `TokenShards` reads."""

    model_config = ConfigDict(extra="ignore", protected_namespaces=())

    model_id: StrictStr
    size: Side
    map_size: tuple[Side, Side]
    block: Annotated[StrictInt, Field(ge=0, le=MAX_SIDE)]
    budget: Annotated[StrictInt, Field(ge=1)] | None = None
    vocab_size: StrictInt | None
    classes: Annotated[StrictInt, Field(ge=0)]
    class_names: list[str] | None
    shards: Annotated[StrictInt, Field(ge=0)]
    augment: StrictStr | None
    view_count: Annotated[StrictInt, Field(ge=1)]


def read_manifest(directory: Path) -> dict[str, Any]:
    """Return the manifest, with the entries of the current format version."""
    if not (directory / MANIFEST_FILE).is_file():
        raise FileNotFoundError(f"no token shards in {directory}: `gaussiantoken encode --data` makes them")
    manifest = read_json(directory / MANIFEST_FILE)
    check_format(manifest, FORMAT, FORMAT_VERSION, directory / MANIFEST_FILE)
    if manifest["format_version"] == 1:
        manifest |= VERSION_1_DEFAULTS
    validate_settings(_Manifest, manifest, f"{directory / MANIFEST_FILE} is damaged")
    return manifest


def write_manifest(directory: Path, manifest: Mapping[str, Any]) -> None:
    header = {"format": FORMAT, "format_version": FORMAT_VERSION}
    write_bytes(directory / MANIFEST_FILE, (json.dumps({**header, **manifest}, indent=2) + "\n").encode())


def check_shard_writable(directory: Path, index: int) -> None:
    for suffix in (".json", "-ids.npy", "-indices.npy", "-geometry.npy", "-labels.npy", "-names.npy"):
        check_writable(directory / f"{index:03d}{suffix}")


def write_shard(directory: Path, index: int, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, Any]) -> None:
    (directory / f"{index:03d}.json").unlink(missing_ok=True)
    add_shard_arrays(directory, index, arrays, {**metadata, "crc32": {}})


def add_shard_arrays(
    directory: Path, index: int, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, Any]
) -> None:
    """Write `arrays`, and then `metadata` with their checksums beside those that it has."""
    for name, array in arrays.items():
        content = io.BytesIO()  # on a real file, numpy reports a full disk without its errno
        np.save(content, np.ascontiguousarray(array))
        write_bytes(directory / f"{index:03d}-{name}.npy", content.getvalue())
    metadata = {**metadata, "crc32": metadata["crc32"] | _compute_checksums(directory, index, arrays)}
    write_bytes(directory / f"{index:03d}.json", json.dumps(metadata).encode())


def _compute_checksums(directory: Path, index: int, names: Iterable[str]) -> dict[str, int]:
    return {name: zlib.crc32((directory / f"{index:03d}-{name}.npy").read_bytes()) for name in names}


def read_shard_metadata(directory: Path, index: int) -> dict[str, Any] | None:
    """Return the shard's metadata, or None if a file is missing or damaged."""
    try:
        metadata = read_json(directory / f"{index:03d}.json")
        return metadata if _compute_checksums(directory, index, metadata["crc32"]) == metadata["crc32"] else None
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return None


class TokenShards(Dataset):
    """The memory-mapped tokens that `gaussiantoken encode --data` wrote. It needs no model.

    An item is a dict with `ids` [L], or from a continuous model the first four arguments of `make_tokens`, and with
    `label` if the data had labels. Item i is view `i % view_count` of image `i // view_count`.

    Args:
        directory: The output directory of that command.
        tokenizer: If given, the shards must belong to this model.

    Attributes:
        model_id: The `token_id` of the model that wrote the shards.
        size: (H, W) of the images.
        classes: The largest label plus 1, or 0 without labels.
        class_names: The name of each label, if the data's labels were text.
        vocab_size: The number of distinct ids, or None for a continuous model.
        budget: Each image's count, from a variable-count model.
        augment: "flip" or "ten-crop", or None without augmentation.
        view_count: The number of consecutive items that each source image has.
        content_id: A hash of all tokens and labels.

    Raises:
        FileNotFoundError: If the directory holds no shards.
        InputError: If a shard is missing or damaged, or belongs to another model.
    """

    def __init__(self, directory: str | os.PathLike[str], tokenizer: GaussianTokenizer | None = None) -> None:
        self.directory = expand_path(directory).absolute()
        manifest = read_manifest(self.directory)
        self.model_id: str = manifest["model_id"]
        self.size: tuple[int, int] = (manifest["size"], manifest["size"])
        self.classes: int = manifest["classes"]
        self.class_names: list[str] | None = manifest["class_names"]
        self.vocab_size: int | None = manifest["vocab_size"]
        self.budget: int | None = manifest.get("budget")
        self.augment: str | None = manifest["augment"]
        self.view_count: int = manifest["view_count"]
        self._packer = GeometryPacker(manifest["map_size"], manifest["block"])
        if tokenizer is not None and tokenizer.token_id != self.model_id:
            raise InputError(
                f"{directory} comes from another model ({self.model_id}), not this one ({tokenizer.token_id})"
            )
        self._metadata = []
        self._mapped_arrays: dict[int, dict[str, np.ndarray]] = {}
        for index in range(manifest["shards"]):
            if (metadata := read_shard_metadata(self.directory, index)) is None:
                raise InputError(f"shard {index} in {directory} is missing or damaged: repeat its `encode` command")
            self._metadata.append(metadata)
            if any(len(array) != metadata.get("count") for array in self._load_arrays(index).values()):
                raise InputError(
                    f"{self.directory / f'{index:03d}.json'} is damaged: its count is not its arrays' length"
                )
            if metadata["count"] % self.view_count:
                raise InputError(
                    f"{self.directory / MANIFEST_FILE} is damaged: its view_count {self.view_count} must divide the "
                    f"{metadata['count']} items of shard {index}"
                )
        # Names are excluded, so that a generator still resumes after `encode` has added them to version 1 shards.
        checksums = [{key: crc for key, crc in shard["crc32"].items() if key != "names"} for shard in self._metadata]
        self.content_id = hashlib.sha256(json.dumps(checksums).encode()).hexdigest()[:16]
        self._starts = [0, *accumulate(metadata["count"] for metadata in self._metadata)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        row = self._read_row(index)
        item: dict[str, Tensor] = {name: _cast_to_int64(row[name]) for name in ("ids", "indices") if name in row}
        if "geometry" in row:
            item |= self._packer.from_words(torch.tensor(row["geometry"]))._asdict()
        if "labels" in row:
            item["label"] = torch.tensor(int(row["labels"]))
        return item

    def get_name(self, index: int) -> str:
        """Return the name of an item's source image: its path within the data set, or its container and position.

        Args:
            index: The item's index. All views of an image have the same name.

        Raises:
            IndexError: If `index` is out of range.
            InputError: If the shards have format version 1, which stores no names.
        """
        if (name := self._read_row(index).get("names")) is None:
            raise InputError(
                f"the shards in {self.directory} were written without names: repeat their `encode` command to add them"
            )
        return name.decode(errors="surrogateescape")

    def list_labels(self) -> list[int]:
        """Return the distinct labels in ascending order. They keep the data's values, so they may have gaps."""
        shards = map(self._load_arrays, range(len(self._metadata)))
        return sorted(
            {label for arrays in shards if "labels" in arrays for label in np.unique(arrays["labels"]).tolist()}
        )

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_mapped_arrays": {}}  # pickling a memory map would copy all of it to each worker

    def _read_row(self, index: int) -> dict[str, Any]:
        index = range(len(self))[operator.index(index)]
        shard_index = bisect_right(self._starts, index) - 1
        return {key: array[index - self._starts[shard_index]] for key, array in self._load_arrays(shard_index).items()}

    def _load_arrays(self, index: int) -> dict[str, np.ndarray]:
        if index not in self._mapped_arrays:
            paths = {name: self.directory / f"{index:03d}-{name}.npy" for name in self._metadata[index]["crc32"]}
            # As plain arrays, which index several times faster than numpy's memmap class.
            self._mapped_arrays[index] = {
                name: np.asarray(np.load(path, mmap_mode="r")) for name, path in paths.items()
            }
        return self._mapped_arrays[index]
