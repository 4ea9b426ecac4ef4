"""Resolve the `data` argument of a job to splits: list the files once, apply the layouts, and report unused files."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from gaussiantoken.data.discovery.containers import (
    check_no_compressed_shards,
    check_unpacked,
    choose_container,
    open_nodes,
)
from gaussiantoken.data.discovery.explicit import is_list_file, resolve_location, select_files
from gaussiantoken.data.discovery.labels import (
    apply_label_file,
    assign_class_indices,
    find_imagenet_labels,
    has_integer_labels,
)
from gaussiantoken.data.discovery.layouts import check_single_variant, find_splits
from gaussiantoken.data.discovery.list_files import read_list
from gaussiantoken.data.discovery.listing import FilesByDirectory, Listing, list_paths
from gaussiantoken.data.discovery.split_lists import (
    apply_evaluation_lists,
    check_no_lists_beside_shards,
    find_list_splits,
    has_lists_beside_images,
)
from gaussiantoken.data.discovery.split_metadata import check_split_metadata
from gaussiantoken.data.discovery.split_names import find_mixed_splits, parse_split_name
from gaussiantoken.data.discovery.splits import EVALUATION_SPLITS, SPLIT_ORDER, DataSplits
from gaussiantoken.data.discovery.tar_contents import Openers, TarContents
from gaussiantoken.data.discovery.tree import Node, list_images, list_shards, walk_nodes
from gaussiantoken.data.file_types import HEIC_REASON
from gaussiantoken.data.fingerprints import MAX_SCAN_COUNT
from gaussiantoken.data.omissions import Omissions, format_names
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.data.sources.cifar import BATCH_NAMES, DOWNLOADS, Cifar, download_cifar, find_cifar
from gaussiantoken.data.sources.directory import ImageFiles
from gaussiantoken.data.spec import DataLocation, DataSpec
from gaussiantoken.errors import InputError
from gaussiantoken.utils.filesystem import expand_path

log = logging.getLogger(__name__)

MAX_ARCHIVE_COUNT = 4  # more tar files beside the splits are shards, not the archives of the splits


class DiscoveredData(DataSplits):
    """The splits of a data set. Each is opened lazily, so a job indexes only the shards that it reads."""

    def __init__(self, data: DataLocation) -> None:
        self.spec = spec = data if isinstance(data, DataSpec) else DataSpec(data)
        self.name, self.omissions = str(spec), Omissions()
        self._sources: dict[str | None, ImageSource] = {}
        self._labelled_splits: set[str | None] = set()
        self._imagenet_labels: Path | None = None
        self._listing: Listing | None = None  # None unless the splits were discovered
        path = None if spec.root is None else _resolve_root(spec.root)
        root = path if path and path.is_dir() else None
        self._label_file = None if spec.labels is None else _locate_label_file(spec.labels, root)

        self._openers: Openers = {}
        excluded: FilesByDirectory = {}
        if spec.validation is not None:
            validation = select_files(resolve_location(spec.validation, root, "--val-data"), root, self.omissions, {})
            self._openers["val"], excluded = validation.open, validation.group_by_directory()
            if not excluded:  # otherwise the intended validation images would be in the train split
                raise InputError(f"--val-data {spec.validation} selects no images{self.omissions.format_suffix()}")
        if spec.train is not None:
            paths = resolve_location(spec.train, root, "--train-data")
            self._openers["train"] = select_files(paths, root, self.omissions, excluded).open
        elif path is not None:
            discovered = self._discover_splits(path, excluded)
            if self._openers:  # with an explicit val split, the remaining images are the train split
                discovered = {split or "train": opener for split, opener in discovered.items()}
            if "val" in discovered and "val" in self._openers:
                self.omissions.add_note("--val-data replaces the discovered val split, whose other images are not used")
            self._openers = discovered | self._openers

    @property
    def splits(self) -> list[str | None]:
        return [split for split in (None, *SPLIT_ORDER) if split in self._openers]

    def open_split(self, split: str | None, *, with_labels: bool = True) -> ImageSource:
        """Open one of `splits`. If `with_labels` is True, assigning class indices may open earlier splits."""
        source = self._open_cached(split)
        if not with_labels:
            source.set_labels(None)
        elif split not in self._labelled_splits:
            self._apply_label_files(source)
            # Integers in shards are final, and indexing another split's shards can take minutes.
            is_final = has_integer_labels(source) and not isinstance(source, ImageFiles)
            assign_class_indices(source, () if is_final else self._open_earlier_splits(split), self.omissions)
            self._labelled_splits.add(split)
        details = [source.kind, f"{split} split" if split else "no splits"]
        details += ["no labels" if source.labels is None else "labelled"] * with_labels
        location = {"train": self.spec.train, "val": self.spec.validation}.get(split or "") or self.spec
        source.description = f"{len(source):,} images in {location} ({', '.join(details)})"
        return source

    def open_evaluation_files(self) -> list[ImageSource]:
        """Return the evaluation splits if the train split is at most MAX_SCAN_COUNT image files, or else none."""
        train = self._open_cached("train") if "train" in self._openers else None
        if not isinstance(train, ImageFiles) or len(train) > MAX_SCAN_COUNT:
            return []
        return self._open_evaluation_splits()

    def _open_evaluation_splits(self) -> list[ImageSource]:
        sources = []
        for split in EVALUATION_SPLITS:
            with suppress(InputError):  # reported when the split is evaluated
                sources += [self._open_cached(split)] if split in self._openers else []
        return sources

    def log_omissions(self) -> None:
        for omission in self.omissions.by_reason.values():
            log.log(logging.INFO if omission.is_expected else logging.WARNING, "Skipped %s", omission)
        for note in self.omissions.notes:
            log.warning("In %s: %s", self.spec, note)

    def _get_split_hint(self) -> str:
        return f"--train-data and --val-data select images regardless of names{self.omissions.format_suffix()}"

    def _open_cached(self, split: str | None) -> ImageSource:
        if split not in self._sources:
            source = self._openers[split]()
            if not len(source):
                suffix = f" (split {split})" if split else ""
                raise InputError(f"no images found in {self.spec}{suffix}{self.omissions.format_suffix()}")
            source.split = split
            if self._listing and split not in EVALUATION_SPLITS:
                has_evaluation = not self._openers.keys().isdisjoint(EVALUATION_SPLITS)
                check_split_metadata(self._listing, source, self._open_evaluation_splits if has_evaluation else None)
            self._sources[split] = source
        return self._sources[split]

    def _open_earlier_splits(self, split: str | None) -> Iterator[ImageSource]:
        for earlier_split in self.splits[: self.splits.index(split)]:
            try:
                yield self.open_split(earlier_split)
            except InputError as error:
                self.omissions.add_note(f"class indices are assigned without the {earlier_split} split, since {error}")

    def _apply_label_files(self, source: ImageSource) -> None:
        if self._label_file and not apply_label_file(source, self._label_file):
            if len(self.splits) == 1:
                raise InputError(f"--labels {self._label_file} names none of the images, such as {source.get_name(0)}")
            self.omissions.add_note(f"{self._label_file} names no image of the {source.split} split")
        is_unlabelled = source.labels is None or source.is_class_tentative
        if self._imagenet_labels and is_unlabelled and source.split in ("val", None):
            apply_label_file(source, self._imagenet_labels)

    def _discover_splits(self, path: Path, excluded: FilesByDirectory) -> Openers:
        if path.is_file() and find_cifar(path):
            return {split: partial(Cifar, path, split) for split in BATCH_NAMES}
        if is_list_file(path):
            if splits := find_mixed_splits(read_list(path).splits or ()):
                raise InputError(
                    f"{path} assigns its rows to the splits {', '.join(splits)}: pass its directory as --data to "
                    "separate them, or pass the file as --train-data or --val-data to use every row"
                )
            return {None: select_files([path], None, self.omissions, excluded).open}
        listing = list_paths([path], self.omissions, excluded)
        if cifar_path := _choose_cifar(listing):
            return {split: partial(Cifar, cifar_path, split) for split in BATCH_NAMES}
        if listing.tree.is_empty and excluded:
            return {}
        if (omission := self.omissions.by_reason.get(HEIC_REASON)) and omission.count > listing.tree.count_files():
            suffix = self.omissions.format_suffix()
            raise InputError(f"most images in {path} are HEIC; --train-data or --val-data selects the rest{suffix}")
        self._listing, self._imagenet_labels = listing, find_imagenet_labels(listing)
        return _apply_layouts(listing, is_single_file=path.is_file())


def open_source(data: DataLocation, requested_splits: Sequence[str]) -> ImageSource:
    """Open the first of `requested_splits` that `data` has, or all images if it has no splits."""
    discovered = DiscoveredData(data)
    source = discovered.open_split(discovered.choose_split(requested_splits))
    discovered.log_omissions()
    return source


def open_split(data: DataLocation, split: str) -> ImageSource:
    """Open `split` of `data`, where "all" selects data without splits."""
    discovered = DiscoveredData(data)
    source = discovered.open_split(discovered.resolve_split(split))
    discovered.log_omissions()
    return source


def _locate_label_file(location: DataLocation, root: Path | None) -> Path:
    paths = resolve_location(location, root, "--labels")
    if len(paths) > 1 or not paths[0].is_file():
        raise InputError(f"--labels {location} must name one list file, with a row for each image")
    return paths[0]


def _resolve_root(root: DataLocation) -> Path:
    path = expand_path(root)
    if path.exists():
        return path
    name = str(root).lower().replace("-", "")
    if name not in DOWNLOADS:
        raise FileNotFoundError(f"no data at {root}")
    return download_cifar(name)


def _choose_cifar(listing: Listing) -> Path | None:
    """Return the CIFAR directory or archive that is directly in the root or is the only data below it."""
    if not listing.cifar_directories:
        return None
    if cifar_path := find_cifar(listing.root):
        listing.omissions.add_paths("not part of the CIFAR data set", listing.tree.iterate_files())
        return cifar_path
    directories = sorted(listing.cifar_directories)
    if not listing.tree.is_empty:
        listing.omissions.add_paths("CIFAR, beside other images", directories)
        return None
    if not all(f"{directory}/".startswith(f"{directories[0]}/") for directory in directories):
        raise InputError(f"{listing.root} has several CIFAR data sets: pass one of {format_names(directories)}")
    return find_cifar(listing.root / directories[0])


def _apply_layouts(listing: Listing, is_single_file: bool) -> Openers:
    """Detect splits from path names, or else from list files, or else from the members of tar files."""
    tree = listing.tree
    if has_lists_beside_images(listing):
        choose_container(listing, [tree])
        if list_openers := find_list_splits(listing):
            return list_openers
    archives = [child.path for child in tree.children if child.kind == "tar" and not parse_split_name(child.name)]
    images = list_images([tree]) if 0 < len(archives) <= MAX_ARCHIVE_COUNT else []
    splits = {} if is_single_file else find_splits(listing.root, tree, listing.omissions)
    if splits and images:
        check_unpacked(listing.root, archives, images)
    nodes = splits.get("train", []) if splits else [tree]
    openers: Openers = {split: partial(_open_named_split, listing, splits[split], split) for split in splits}
    if not nodes:
        return openers
    if any(node.images for node in walk_nodes(nodes)) and splits:
        return openers | apply_evaluation_lists(listing, splits)
    if splits.keys() - {"train"}:
        check_no_lists_beside_shards(listing, splits)
        return openers

    container = choose_container(listing, nodes)
    if container == "images":
        return (not tree.is_empty and find_list_splits(listing)) or {None: partial(open_nodes, listing, nodes, None)}
    check_no_lists_beside_shards(listing, splits)
    if container == "parquet":
        return openers or {None: partial(open_nodes, listing, nodes, None)}
    check_single_variant(listing.root, "train", nodes)
    check_no_compressed_shards(listing, list_shards(nodes, "tar"))
    member_openers = TarContents(listing, list_shards(nodes, "tar")).find_splits()
    return {split or ("train" if splits else None): opener for split, opener in member_openers.items()}


def _open_named_split(listing: Listing, nodes: list[Node], split: str) -> ImageSource:
    check_single_variant(listing.root, split, nodes)
    return open_nodes(listing, nodes, split)
