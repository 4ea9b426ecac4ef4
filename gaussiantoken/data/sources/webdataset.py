"""Uncompressed tar files: WebDataset shards, img2dataset's output, and ImageNet's tar of tars."""

import math
import posixpath
import re
import tarfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from tqdm import tqdm

from gaussiantoken.data.file_types import (
    ANNOTATION_WORDS,
    COMPRESSED_TAR_REASON,
    IMAGE_SUFFIXES,
    IMAGE_WORDS,
    get_unsupported_reason,
    is_hidden,
    is_metadata,
)
from gaussiantoken.data.omissions import Omissions
from gaussiantoken.data.sources.base import ImageSource, Labels
from gaussiantoken.errors import InputError

MAX_NESTING_DEPTH = 3
MAX_LABEL_BYTES = 1024
AUXILIARY_IMAGE_REASON = "an auxiliary image of a WebDataset sample, such as its mask"


class Member(NamedTuple):
    shard: int
    name: str  # a nested tar's members are named as if it were a directory
    offset: int  # of the content, in the file on disk
    size: int
    label: str | None = None

    @property
    def directory(self) -> str:
        """The directory of `name`, in which a nested tar has no extension."""
        return re.sub(r"\.tar(?=/|$)", "", posixpath.dirname(self.name), flags=re.IGNORECASE).lstrip("/")

    @property
    def path(self) -> str:
        return posixpath.join(self.directory, posixpath.basename(self.name))


class TarIndex(NamedTuple):
    members: list[Member]  # the images
    metadata: list[Member]  # lists, tables and serialized objects that belong to no image
    omitted: list[tuple[str, str]]  # each with a reason and a location


class TarShards(ImageSource):
    """Each shard is indexed once, after which reading an image needs one seek."""

    kind = "tar shards"

    def __init__(
        self, root: Path, shards: Sequence[str], members: Sequence[Member], labels: Labels, label_origin: str
    ) -> None:
        self.paths = [root.absolute() / shard for shard in shards]
        shard_names = [path.name for path in self.paths]
        super().__init__([f"{shard_names[member.shard]}, {member.name}" for member in members], labels, label_origin)
        self.extents = np.array([(member.shard, member.offset, member.size) for member in members], dtype=np.int64)

    def get_path(self, index: int) -> str:
        shard_name = self.paths[self.extents[index, 0]].name
        return f"{shard_name}/{self.get_name(index)[len(shard_name) + 2 :]}"

    def get_sizes(self, indices: np.ndarray) -> np.ndarray:
        return self.extents[indices, 2]

    def _read_bytes(self, index: int) -> bytes:
        shard, offset, size = self.extents[index]
        with self.paths[shard].open("rb") as file:
            file.seek(offset)
            return file.read(size)


def index_tars(root: Path, shards: Sequence[str], omissions: Omissions) -> TarIndex:
    merged = TarIndex([], [], [])
    with ThreadPoolExecutor(8) as pool:  # indexing is I/O-bound
        indexes = pool.map(_index_tar, [root / shard for shard in shards], range(len(shards)))
        for shard, index in zip(shards, tqdm(indexes, "indexing", len(shards), unit="shard", delay=2), strict=True):
            merged.members.extend(index.members)
            merged.metadata.extend(index.metadata)
            for reason, name in index.omitted:
                omissions.add(reason, f"{shard}, {name}", is_expected=reason == "a hidden file")
            if not index.members:
                omissions.add("a tar without images that can be read", shard)
    # Unpacking a tar of tars leaves each inner tar twice.
    directories = {(member.shard, posixpath.basename(posixpath.dirname(member.name))) for member in merged.members}
    inner_tars = {(shard, name) for shard, name in directories if name.lower().endswith(".tar")}
    outer_shards, inner_names = {shard for shard, _ in inner_tars}, {name for _, name in inner_tars}
    duplicate_shards = {index for index, shard in enumerate(shards) if posixpath.basename(shard) in inner_names}
    duplicate_shards -= outer_shards
    for duplicate in duplicate_shards:
        omissions.add("a tar that is also inside another tar", shards[duplicate], is_expected=True)
    return merged._replace(members=[member for member in merged.members if member.shard not in duplicate_shards])


def read_image_signatures(path: Path, count: int) -> list[tuple[str, int]]:
    """Return the file name and size of the first `count` images of a tar, or an empty list if it is damaged."""
    try:
        with path.open("rb") as file:
            images = (item for item in _iterate_entries(file, path) if item[1].isfile() and _is_image(item[0]))
            return [(posixpath.basename(name), entry.size) for name, entry in islice(images, count)]
    except InputError:
        return []


def _is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES) and not any(map(is_hidden, name.split("/")))


def _iterate_entries(
    file: BinaryIO, path: Path, prefix: str = "", end: float = math.inf
) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Yield the entries of the tar from the position of `file` to `end`, and of the tars in it, with file offsets."""
    location = f"{prefix.rstrip('/')} in {path}" if prefix else path
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            while (entry := archive.next()) and archive.offset <= end:
                archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
                name = prefix + posixpath.normpath(entry.name)
                is_tar = entry.isfile() and name.lower().endswith(".tar") and not any(map(is_hidden, name.split("/")))
                if is_tar and prefix.lower().count(".tar/") < MAX_NESTING_DEPTH:
                    file.seek(entry.offset_data)
                    yield from _iterate_entries(file, path, f"{name}/", entry.offset_data + entry.size)
                elif not entry.isdir():
                    yield name, entry
            # `tarfile` treats truncation between two members as the end. A complete archive ends with zero blocks.
            file.seek(archive.offset)
            if archive.offset >= end or file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise InputError(f"{location} is damaged or truncated")
    except tarfile.TarError as error:
        raise InputError(f"{location} is damaged or compressed ({error}); {COMPRESSED_TAR_REASON}") from error


def _index_tar(path: Path, shard: int) -> TarIndex:
    index, labels = TarIndex([], [], []), {}
    with path.open("rb") as file:
        for name, entry in _iterate_entries(file, path):
            lowercase_name = name.lower()
            if _is_image(name) and entry.isfile():
                index.members.append(Member(shard, name, entry.offset_data, entry.size))
            elif any(map(is_hidden, name.split("/"))):
                index.omitted.extend([("a hidden file", name)] * lowercase_name.endswith(IMAGE_SUFFIXES))
            elif not entry.isfile():
                index.omitted.append(("a link inside a tar; unpack the tar to read it", name))
            elif lowercase_name.endswith(".cls"):
                file.seek(entry.offset_data)
                content = file.read(min(entry.size, MAX_LABEL_BYTES))
                labels[name[: -len(".cls")]] = content.decode("utf-8-sig", "replace").strip()
            elif is_metadata(posixpath.basename(name)):
                index.metadata.append(Member(shard, name, entry.offset_data, entry.size))
            elif lowercase_name.endswith((".tar", ".parquet")):
                index.omitted.append(("a shard inside a tar; unpack the tar to read it", name))
            elif reason := get_unsupported_reason(name):
                index.omitted.append((reason, name))
    stems = {member.name.rpartition(".")[0] for member in index.members}
    metadata = [member for member in index.metadata if member.name.rpartition(".")[0] not in stems]
    return TarIndex(_group_samples(index, labels), metadata, index.omitted)


def _group_samples(index: TarIndex, labels: dict[str, str]) -> list[Member]:
    """Return the main images of each sample, with their labels.

    In x.seg.png, x is the sample's key and seg is a field. In frame.1.jpg, or with a .cls of its own, the whole stem
    is the key.
    """
    keys = []
    best_priorities: dict[str, tuple[bool, ...]] = {}
    for member in index.members:
        stem = member.name.rpartition(".")[0]
        key, _, field = stem.rpartition(".")
        if not key or not field[:1].isalpha() or "/" in field or stem in labels:
            key, field = stem, ""
        # x.jpg comes before x.png, x.rgb.png, x.left.png and x.mask.png, in that order.
        is_png, field = member.name.lower().endswith(".png"), field.lower()
        priority = (bool(field), field in ANNOTATION_WORDS, field not in IMAGE_WORDS, is_png and not field)
        keys.append((key, priority))
        best_priorities[key] = min(best_priorities.get(key, priority), priority)
    members = []
    for member, (key, priority) in zip(index.members, keys, strict=True):
        if priority == best_priorities[key]:
            members.append(member._replace(label=_find_label(key, labels)) if labels else member)
        else:
            index.omitted.append((AUXILIARY_IMAGE_REASON, member.name))
    return members


def _find_label(key: str, labels: dict[str, str]) -> str | None:
    """Return the label of frame.1.jpg from frame.1.cls, or else from frame.cls."""
    directory, separator, name = key.rpartition("/")
    return labels.get(key) or labels.get(directory + separator + name.partition(".")[0])
