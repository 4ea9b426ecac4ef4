"""The single pass over a data set's directories. It classifies each file as data, metadata or an omission."""

import os
import re
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import NamedTuple

from gaussiantoken.data.discovery.split_names import SPLIT_WORDS, strip_accents
from gaussiantoken.data.discovery.tree import Node, build_tree, list_images, walk_nodes
from gaussiantoken.data.file_types import (
    IMAGE_SUFFIXES,
    LIST_SUFFIXES,
    UNSUPPORTED_LIST_SUFFIXES,
    get_unsupported_reason,
    is_hidden,
    is_metadata,
)
from gaussiantoken.data.omissions import Omissions
from gaussiantoken.data.png import SOFTWARE
from gaussiantoken.data.sources.cifar import ARCHIVE_NAME, is_cifar_directory
from gaussiantoken.data.sources.directory import RUN_MARKER, read_file
from gaussiantoken.data.sources.parquet import has_image_bytes

type FilesByDirectory = Mapping[str, Set[str]]  # file names, by the real path of their directory

OUTPUT_SIGNATURE = b"tEXtSoftware\0" + SOFTWARE.encode()
OUTPUT_SIGNATURE_BYTES = 512  # the signature is within this many bytes of the start
MAX_FULL_SCAN_PNG_COUNT = 20_000  # in a larger data set, a sample selects the directories to scan in full
SPLIT_HINT = re.compile("|".join([*SPLIT_WORDS, "hold", "held", "split", "partition"]))
# File systems and network drives keep deleted files and thumbnails in these.
SYSTEM_DIRECTORIES = ("lost+found", "$recycle.bin", "system volume information", "#recycle", "@eadir")
MAX_METADATA_FILES_PER_DIRECTORY = 64  # more are annotations of single images


class MetadataFile(NamedTuple):
    name: str  # relative to the root, or within a tar
    path: Path
    offset: int = 0
    size: int | None = None  # of a tar member


class Listing:
    """The files below `root`, except those in `excluded`. Symbolic links are followed."""

    def __init__(self, root: Path, omissions: Omissions, excluded: FilesByDirectory) -> None:
        self.root, self.omissions, self._excluded = root.absolute(), omissions, excluded
        self.lists: list[str] = []  # files that may assign images to splits or labels
        self.metadata: list[MetadataFile] = []  # searched for splits in unsupported formats
        self.excluded_paths: list[str] = []
        self.unsupported: list[str] = []
        self.cifar_directories: set[str] = set()
        self.tree = Node("")

    def add_directory(self, path: str = "", ancestors: tuple[str, ...] = ()) -> Node:
        """List the directory at the relative `path`, and return its subtree."""
        node, real_path = Node(path), os.path.realpath(self.root / path)
        if real_path in ancestors:
            self.omissions.add("a link to a directory that contains it", path, is_expected=True)
            return node
        files, directories = [], []
        with os.scandir(self.root / path) as entries:
            for entry in entries:
                if entry.is_symlink() and not self._accept_link(entry, node.prefix):
                    continue
                if entry.is_file():
                    files.append(entry.name)
                elif entry.is_dir():
                    directories.append(entry.name)
        if RUN_MARKER in files:
            self.omissions.add("the directory of a training run, not searched", path or ".", is_expected=True)
            return node
        self.add_files(node, files)
        for name in sorted(directories):
            node.directory_count += not is_hidden(name)
            if is_hidden(name) or name.lower() in SYSTEM_DIRECTORIES:
                self.omissions.add("a hidden directory, not searched", node.prefix + name, is_expected=True)
            elif not (child := self.add_directory(node.prefix + name, (*ancestors, real_path))).is_empty:
                node.children.append(child)
        return node

    def _accept_link(self, link: os.DirEntry[str], prefix: str) -> bool:
        """Return whether to follow `link`. Record it if its target is missing or excluded."""
        try:
            link.stat()  # cached for `is_file` and `is_dir`
        except OSError:  # also raised for a cycle of links
            if not is_hidden(link.name):
                self.omissions.add("a dangling link; restore its target or delete it", prefix + link.name)
            return False
        if self._excluded:
            directory, name = os.path.split(os.path.realpath(link.path))
            if name in self._excluded.get(directory, ()):
                self.excluded_paths.append(prefix + link.name)
                return False
        return True

    def add_files(self, node: Node, names: Iterable[str]) -> None:
        """Classify the files `names` of the directory `node`."""
        excluded = self._excluded.get(os.path.realpath(self.root / node.path), ()) if self._excluded else ()
        other_names = []
        for name in names:
            if name in excluded:
                self.excluded_paths.append(node.prefix + name)
            elif name[0] == ".":
                if name.lower().endswith((*IMAGE_SUFFIXES, ".tar", ".parquet")):
                    self.omissions.add("a hidden file", node.prefix + name, is_expected=True)
            elif name.lower().endswith(IMAGE_SUFFIXES):
                node.images.append(name)
            else:
                other_names.append(name)
        if is_cifar_directory(other_names):
            self.cifar_directories.add(node.path)
        image_stems = {name.rpartition(".")[0] for name in node.images} if other_names else set()
        for name in sorted(other_names):
            self._add_other_file(node, name, is_sidecar=name.rpartition(".")[0] in image_stems)
        metadata = [name for name in other_names if is_metadata(name) and name.rpartition(".")[0] not in image_stems]
        if len(metadata) <= MAX_METADATA_FILES_PER_DIRECTORY:
            self.metadata += [MetadataFile(node.prefix + name, self.root / node.path / name) for name in metadata]

    def _add_other_file(self, node: Node, name: str, is_sidecar: bool) -> None:
        path, lowercase_name = node.prefix + name, name.lower()
        if ARCHIVE_NAME.fullmatch(name):
            self.cifar_directories.add(node.path)
        elif lowercase_name.endswith(".tar"):
            node.children.append(Node(path, "tar"))
        elif lowercase_name.endswith(".parquet"):
            if has_image_bytes(self.root / path):
                node.children.append(Node(path, "parquet"))
            else:
                self.lists.append(path)
                self.omissions.add("Parquet with only paths or metadata, and no image bytes", path, is_expected=True)
        elif reason := get_unsupported_reason(name):
            if is_sidecar:
                self.omissions.add("another format of an image that is read", path, is_expected=True)
            else:
                self.unsupported.append(path)
                self.omissions.add(reason, path)
        elif lowercase_name.endswith(LIST_SUFFIXES + UNSUPPORTED_LIST_SUFFIXES):
            # A caption has its image's stem. So does train.txt beside a preview named train.png.
            stem = strip_accents(lowercase_name).rpartition(".")[0]
            has_hint = SPLIT_HINT.fullmatch(stem) if is_sidecar else SPLIT_HINT.search(stem)
            if has_hint or (lowercase_name.endswith((".csv", ".tsv")) and not is_sidecar):
                self.lists.append(path)

    def remove_outputs(self) -> None:
        """Remove the PNG files that this package wrote, unless there are no other images."""
        png_names = {node: [name for name in node.images if name[-4:] == ".png"] for node in self.tree.walk()}
        is_sampled = sum(map(len, png_names.values())) > MAX_FULL_SCAN_PNG_COUNT
        outputs: set[str] = set()
        for node, names in png_names.items():
            # Outputs are in a separate directory, are beside originals of another format, or come from `show`.
            if is_sampled and len(names) == len(node.images):
                sample = names[:: max(16, len(names) // 16)] + [name for name in names if name.endswith("-tokens.png")]
                if not any(self._is_output(node.prefix + name) for name in sample):
                    continue
            outputs.update(filter(self._is_output, (node.prefix + name for name in names)))
        if 0 < len(outputs) < self.tree.count_files():
            self.omissions.add_paths("an output of gaussiantoken, not an original", outputs)
            self.tree.remove_files(outputs)

    def _is_output(self, path: str) -> bool:
        try:
            return OUTPUT_SIGNATURE in read_file(f"{self.root}/{path}", limit=OUTPUT_SIGNATURE_BYTES)
        except OSError:  # reported when the image is loaded
            return False


def list_paths(paths: list[Path], omissions: Omissions, excluded: FilesByDirectory) -> Listing:
    """List files and directories as one tree, below their common directory."""
    absolute_paths = sorted({os.path.abspath(path) for path in paths})  # noqa: PTH100
    directories = set(filter(os.path.isdir, absolute_paths))
    if len(absolute_paths) == 1 and directories:
        listing = Listing(paths[0], omissions, excluded)
        listing.tree = listing.add_directory()
        listing.remove_outputs()
        return listing
    root = os.path.commonpath([path if path in directories else os.path.split(path)[0] for path in absolute_paths])
    listing, nodes = Listing(Path(root), omissions, excluded), []
    names_by_directory: dict[str, list[str]] = {}
    for path in absolute_paths:
        if directories and not directories.isdisjoint(map(str, Path(path).parents)):
            continue  # a recursive glob also matches the contents of its directories
        relative_path = path.removeprefix(root).lstrip(os.sep).replace(os.sep, "/")
        if path in directories:
            nodes.append(listing.add_directory(relative_path))
        else:
            directory, _, name = relative_path.rpartition("/")
            names_by_directory.setdefault(directory, []).append(name)
    for directory, names in names_by_directory.items():
        nodes.append(Node(directory))
        listing.add_files(nodes[-1], names)
    shards = [(node.path, node.kind) for node in walk_nodes(nodes) if node.is_shard]
    listing.tree = build_tree([*shards, *((path, "images") for path in list_images(nodes))])
    listing.remove_outputs()
    return listing
