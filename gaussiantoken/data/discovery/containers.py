"""Open the nodes of one split as an image source: image files, tar shards or Parquet shards."""

import math
import posixpath
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from gaussiantoken.data.discovery.labels import DIRECTORY_ORIGIN, derive_directory_labels
from gaussiantoken.data.discovery.layouts import VARIANT_NAME, AmbiguousLayoutError
from gaussiantoken.data.discovery.list_files import SPLIT_COLUMNS
from gaussiantoken.data.discovery.listing import Listing
from gaussiantoken.data.discovery.split_names import find_mixed_splits, is_auxiliary
from gaussiantoken.data.discovery.tar_contents import TarContents
from gaussiantoken.data.discovery.tree import (
    Node,
    NodeKind,
    get_class_paths,
    get_common_directory,
    list_images,
    list_shards,
    walk_nodes,
)
from gaussiantoken.data.file_types import COMPRESSED_TAR_REASON, get_unsupported_reason
from gaussiantoken.data.omissions import format_names
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.data.sources.directory import ImageFiles
from gaussiantoken.data.sources.parquet import ParquetShards, read_first_image, read_text_columns
from gaussiantoken.data.sources.webdataset import read_image_signatures
from gaussiantoken.errors import InputError

MAX_CARD_IMAGES_PER_SHARD = 4  # up to this many image files belong to the data set card
MAX_MEMBERS_COMPARED = 20_000  # in all tar files together, to detect whether they are unpacked
MAX_DELETED_FRACTION = 0.02  # users delete damaged images after unpacking
MIN_RANGE_SIZE = 100  # directories whose numbers differ by less are classes
MAX_CONFIGURATIONS = 32  # more groups of Parquet files are partitions


class PartialExtractionError(AmbiguousLayoutError):
    def __init__(self, root: Path, tars: list[str], images: list[str]) -> None:
        first = f"the data is {len(images):,} image files such as {images[0]}"
        second = f"it is in {format_names(tars)}, whose images are not all unpacked"
        super().__init__(root, first, second, "Finish unpacking the tar files, or select them with the glob '*.tar'. ")


def open_nodes(listing: Listing, nodes: Sequence[Node], split: str | None, *, is_explicit: bool = False) -> ImageSource:
    """Open `nodes` as `split`, or as a whole tree if that is None. `is_explicit` disables the layout checks."""
    kind = choose_container(listing, nodes)
    if kind == "images":
        return _open_image_files(listing, nodes, split)
    shards = list_shards(nodes, kind)
    if kind == "tar":
        if not is_explicit:
            check_no_compressed_shards(listing, shards)
        return TarContents(listing, shards).open_all(None if is_explicit else split)
    if not is_explicit:
        _check_single_configuration(listing.root, shards)
        if split in (None, "train"):
            _check_split_column(listing.root, shards)
    return ParquetShards(listing.root, shards, listing.omissions)


def choose_container(listing: Listing, nodes: Sequence[Node]) -> NodeKind:
    """Return "images", "tar" or "parquet". Files of the other kinds are reported and removed from `nodes`."""
    image_count = sum(len(node.images) for node in walk_nodes(nodes))
    tars, parquet_shards = list_shards(nodes, "tar"), list_shards(nodes, "parquet")
    if not tars and not parquet_shards:
        return "images"
    if not image_count and not (tars and parquet_shards):
        return "tar" if tars else "parquet"
    images = list_images(nodes)
    packed_tars, is_partly_unpacked = _find_packed_tars(listing.root, tars, images)
    kind: NodeKind = "parquet" if len(parquet_shards) >= len(packed_tars) else "tar"
    shards = list_shards(nodes, kind)
    are_card_images = image_count <= MAX_CARD_IMAGES_PER_SHARD * len(shards) and not is_partly_unpacked
    if shards and are_card_images:
        unused_paths = {*images, *(tars if kind == "parquet" else parquet_shards)}
        reason = "outside the shards that contain the data"
    elif packed_tars:
        raise PartialExtractionError(listing.root, packed_tars, images)
    else:
        kind, unused_paths, reason = "images", {*tars, *parquet_shards}, "an archive beside the unpacked image files"
    listing.omissions.add_paths(reason, unused_paths)
    for node in nodes:
        node.remove_files(unused_paths)
    return kind


def check_unpacked(root: Path, tars: list[str], images: list[str]) -> None:
    """Reject a tar whose members are only partly among the files `images`."""
    for tar in tars:
        packed_tars, is_partly_unpacked = _find_packed_tars(root, [tar], images)
        if packed_tars and is_partly_unpacked:
            raise PartialExtractionError(root, packed_tars, images)


def _find_packed_tars(root: Path, tars: list[str], images: list[str]) -> tuple[list[str], bool]:
    """Return the tars with members that are not among the files `images`, and whether any member is unpacked."""
    limit = max(8, MAX_MEMBERS_COMPARED // max(1, len(tars)))
    signatures = {tar: read_image_signatures(root / tar, limit) for tar in tars if not is_auxiliary(Path(tar).stem)}
    names = {name for pairs in signatures.values() for name, _ in pairs}
    files = {(name, (root / path).stat().st_size) for path in images if (name := posixpath.basename(path)) in names}
    is_unpacked = {tar: [signature in files for signature in signatures[tar]] for tar in signatures}
    packed_tars = [tar for tar, flags in is_unpacked.items() if flags.count(False) > MAX_DELETED_FRACTION * len(flags)]
    # n01.tar beside n02/: the tar of an unpacked class may have been deleted.
    directories = {re.sub(r"\d+", "0", posixpath.dirname(path)) for path in images} if packed_tars else set()
    has_unpacked_sibling = any(re.sub(r"\d+", "0", tar[: -len(".tar")]) in directories for tar in packed_tars)
    return packed_tars, has_unpacked_sibling or any(map(any, is_unpacked.values()))


def _open_image_files(listing: Listing, nodes: Sequence[Node], split: str | None) -> ImageFiles:
    nodes = [node for node in nodes if not node.is_shard]
    base = get_common_directory(nodes, are_splits=split is not None)
    class_paths = get_class_paths(nodes, base, are_splits=split is not None)
    # img2dataset's directories are shards, each beside a Parquet file of metadata.
    metadata = {path.removesuffix(".parquet") for path in listing.lists}
    are_shards = all(node.path in metadata and node.name.isdecimal() for node in class_paths)
    is_wrapper = split is not None and set(class_paths.values()) == {nodes[0].name}  # cars_train/cars_train
    has_classes = not (are_shards or is_wrapper or _are_index_ranges(class_paths))
    classes = derive_directory_labels(class_paths.values(), listing.omissions) if has_classes else None
    names, labels, sort_keys = [], [], []
    for node_index, node in enumerate(class_paths):
        prefix = node.prefix.removeprefix(base)
        names += [prefix + name for name in node.images]
        # Sort by file name first, so that flat and nested copies of a data set have the same order.
        sort_keys += [f"{name}\0{prefix}{name}" for name in node.images]
        labels += [classes[node_index]] * len(node.images) if classes else []
    order = sorted(range(len(names)), key=sort_keys.__getitem__)
    del sort_keys
    sorted_labels = [labels[index] for index in order] if classes else None
    return ImageFiles(listing.root / base, [names[index] for index in order], sorted_labels, DIRECTORY_ORIGIN)


def _are_index_ranges(directories: Collection[Node]) -> bool:
    """Return whether each directory is named for the first index of its files, as in FFHQ's 01000/01999.png."""
    if len(directories) < 2 or not all(node.name.isdecimal() for node in directories):
        return False
    starts = sorted({int(node.name) for node in directories})
    ends = dict(zip(starts, [*starts[1:], math.inf], strict=True))
    stems = ((int(node.name), name.rpartition(".")[0]) for node in directories for name in node.images)
    has_gaps = len(starts) > 1 and all(end - start >= MIN_RANGE_SIZE for start, end in ends.items())
    return has_gaps and all(stem.isdecimal() and start <= int(stem) < ends[start] for start, stem in stems)


def _get_series_name(path: str) -> str:
    """Return `path` without its extension and shard numbers."""
    return re.sub(r"(-of)?[-_]?\d*(-of-\d+)?(-[0-9a-f]{16})?\.(t[a-z2.]+\d?|parquet)$", "", path.lower())


def check_no_compressed_shards(listing: Listing, tars: list[str]) -> None:
    series, stems = set(map(_get_series_name, tars)), {tar[: -len(".tar")] for tar in tars}
    compressed = [path for path in listing.unsupported if get_unsupported_reason(path) == COMPRESSED_TAR_REASON]
    compressed = [path for path in compressed if re.sub(r"\.t[a-z2.]+\d?$", "", path) not in stems]
    if shards := [path for path in compressed if _get_series_name(path) in series]:
        raise InputError(f"shards in {listing.root} are compressed: {format_names(shards)}; {COMPRESSED_TAR_REASON}")


def _check_single_configuration(root: Path, shards: list[str]) -> None:
    """Reject several series of Parquet shards that contain the same images."""
    first_shards = sorted({_get_series_name(shard): shard for shard in reversed(shards)}.values())
    if not 1 < len(first_shards) <= MAX_CONFIGURATIONS:
        return
    variants = {tuple(filter(VARIANT_NAME.fullmatch, re.split(r"[-_/.]", shard))) for shard in first_shards}
    first_images = [value for shard in first_shards for value in read_first_image(root / shard) if value]
    if len(variants) > 1 or len(set(first_images)) < len(first_images):
        interpretation = f"{format_names(first_shards)} are parts of one data set"
        raise AmbiguousLayoutError(root, interpretation, "configurations of the same images")


def _check_split_column(root: Path, shards: list[str]) -> None:
    """Reject Parquet shards whose rows belong to the train split and to another."""
    columns = (column for shard in shards for column in read_text_columns(root / shard, SPLIT_COLUMNS).values())
    if splits := find_mixed_splits(value for column in columns for value in column):
        first = f"a column of {format_names(shards)} assigns rows to the splits {', '.join(splits)}"
        raise AmbiguousLayoutError(root, first, "all rows are for training", "Write each split to its own shards. ")
