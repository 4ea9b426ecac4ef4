"""Detect the splits and classes inside tar files."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import PurePosixPath

from gaussiantoken.data.discovery.labels import DIRECTORY_ORIGIN, derive_directory_labels
from gaussiantoken.data.discovery.layouts import check_no_evaluation_inside, check_single_variant, find_splits
from gaussiantoken.data.discovery.listing import Listing, MetadataFile
from gaussiantoken.data.discovery.split_names import parse_split_name
from gaussiantoken.data.discovery.tree import Node, build_tree, get_class_paths, skip_wrappers
from gaussiantoken.data.file_types import LIST_SUFFIXES
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.data.sources.webdataset import Member, TarShards, index_tars
from gaussiantoken.errors import InputError

type Openers = dict[str | None, Callable[[], ImageSource]]

SYNSET = re.compile(r"n\d+")  # ImageNet has one tar for each class, named by its WordNet id
SHARD_NAME = re.compile(r"(.*(shard|part|batch|chunk|train|val|test)[-_]?\d+|\d{4,})", re.IGNORECASE)


class TarContents:
    """The indexed members of tar shards. Member paths define splits and classes as file paths do."""

    def __init__(self, listing: Listing, shards: Sequence[str]) -> None:
        self._listing, self._shards, self._first_shard = listing, shards, listing.root / shards[0]
        self._members, metadata, _ = index_tars(listing.root, shards, listing.omissions)
        self._list_paths = [file.name for file in metadata if file.name.lower().endswith(LIST_SUFFIXES)]
        paths = [listing.root / shard for shard in shards]
        listing.metadata += [MetadataFile(file.name, paths[file.shard], file.offset, file.size) for file in metadata]

    def open_all(self, split: str | None) -> ImageSource:
        """Open all images, which the names of the shards assign to `split`."""
        if split == "train":
            check_no_evaluation_inside(self._first_shard, [self._build_tree()], [], has_evaluation_split=True)
        return self._open_members(self._members, [member.directory for member in self._members], is_below_split=False)

    def find_splits(self) -> Openers:
        """Return the splits inside shards whose own names define none. Without splits, the only key is None."""
        tree = self._build_tree()
        splits = find_splits(self._first_shard, tree, self._listing.omissions)
        # A tar such as val.tar may store its images in a directory of the same name.
        shard_name = parse_split_name(self._first_shard.stem)
        if splits.keys() in ({"train"}, {shard_name and shard_name.split}):
            ((split, nodes),) = splits.items()
            return {None: partial(self._open_nodes, nodes, split)}
        for path in self._list_paths:
            name = parse_split_name(PurePosixPath(path).stem)
            if name and not name.qualifiers and name.split not in ("train", *splits):
                raise InputError(
                    f"{self._first_shard} contains split lists such as {path}, which are not read inside a tar: "
                    "unpack it with `tar xf`, or pass it as --train-data or --val-data to use all of its images"
                )
        openers: Openers = {split: partial(self._open_nodes, nodes, split) for split, nodes in splits.items()}
        return openers or {None: partial(self._open_nodes, [tree], None)}

    def _build_tree(self) -> Node:
        return build_tree((member.path, "images") for member in self._members)

    def _open_nodes(self, nodes: list[Node], split: str | None) -> ImageSource:
        if split:
            check_single_variant(self._first_shard, split, nodes)
        by_node = get_class_paths(nodes, "" if split else skip_wrappers(nodes[0]).prefix, are_splits=bool(split))
        class_paths = {node.prefix + name: class_path for node, class_path in by_node.items() for name in node.images}
        members = [member for member in self._members if member.path in class_paths]
        return self._open_members(members, [class_paths[member.path] for member in members], is_below_split=bool(split))

    def _open_members(self, members: list[Member], directories: list[str], is_below_split: bool) -> ImageSource:
        """Open `members` with the labels of their .cls members, or else of `directories`, their class paths."""
        labels = [member.label for member in members if member.label is not None]
        make_source, omissions = partial(TarShards, self._listing.root, self._shards, members), self._listing.omissions
        if labels:
            if missing_count := len(members) - len(labels):
                omissions.add_note(f"no labels, since {missing_count:,} images have no .cls member; --labels sets them")
            return make_source(None if missing_count else labels, ".cls members")
        stems = [PurePosixPath(shard).stem for shard in self._shards]
        member_keys = [(member.shard, directory) for member, directory in zip(members, directories, strict=True)]
        class_paths = {}
        for shard, directory in set(member_keys):
            parts = [part for part in directory.split("/") if part and not SHARD_NAME.fullmatch(part)]
            class_paths[shard, directory] = stems[shard] if SYNSET.fullmatch(stems[shard]) else "/".join(parts)
        # A single directory that contains all members is a wrapper, unless it is below a split or is a WordNet id.
        distinct_paths = set(class_paths.values())
        has_classes = is_below_split or len(distinct_paths) > 1 or any(map(SYNSET.fullmatch, distinct_paths))
        if len(distinct_paths) == len(class_paths) == len(stems):  # a numbered directory per shard is not a class
            has_classes &= all(SYNSET.fullmatch(path) or not re.search(r"\d", path) for path in distinct_paths)
        classes = derive_directory_labels([class_paths[key] for key in member_keys], omissions) if has_classes else None
        return make_source(classes, DIRECTORY_ORIGIN)
