"""A data set as a tree of directories and shards. The members of tar files form the same kind of tree."""

import posixpath
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

# An "images" node is a subset of the files directly inside the directory at `path`.
type NodeKind = Literal["directory", "images", "tar", "parquet"]

MAX_WRAPPER_DIRECTORIES = 8  # more are classes, even if only one of them contains images


@dataclass(eq=False)
class Node:
    path: str  # POSIX, relative to the root, which is ""
    kind: NodeKind = "directory"
    images: list[str] = field(default_factory=list)  # file names
    children: list["Node"] = field(default_factory=list)
    directory_count: int = 0  # on disk, including the subdirectories without data

    @property
    def name(self) -> str:
        """The last component of the path, without a shard's extension."""
        name = self.path.rpartition("/")[2]
        return name.rpartition(".")[0] if self.is_shard else name

    @property
    def prefix(self) -> str:
        return f"{self.path}/" if self.path else ""

    @property
    def is_shard(self) -> bool:
        return self.kind in ("tar", "parquet")

    @property
    def is_empty(self) -> bool:
        return not (self.is_shard or self.images or self.children)

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def count_files(self) -> int:
        return sum(len(node.images) + node.is_shard for node in self.walk())

    def iterate_files(self) -> Iterator[str]:
        yield from (node.path for node in self.walk() if node.is_shard)
        yield from list_images([self])

    def remove_files(self, paths: Container[str]) -> None:
        """Remove the images and shards at `paths`, and the directories that become empty."""
        self.images = [name for name in self.images if self.prefix + name not in paths]
        for child in self.children:
            child.remove_files(paths)
        self.children = [child for child in self.children if not child.is_empty and child.path not in paths]


def walk_nodes(roots: Iterable[Node]) -> Iterator[Node]:
    return (node for root in roots for node in root.walk())


def list_images(nodes: Iterable[Node]) -> list[str]:
    directories = [(node.prefix, node.images) for node in walk_nodes(nodes)]
    return [prefix + name for prefix, names in directories for name in names]


def list_shards(nodes: Iterable[Node], kind: NodeKind) -> list[str]:
    return sorted(node.path for node in walk_nodes(nodes) if node.kind == kind)


def build_tree(files: Iterable[tuple[str, NodeKind]]) -> Node:
    """Return the tree of `files`: pairs of a relative path and "images", "tar" or "parquet"."""
    directories = {"": Node("")}

    def get_directory(path: str) -> Node:
        if path not in directories:
            directories[path] = Node(path)
            get_directory(path.rpartition("/")[0]).children.append(directories[path])
        return directories[path]

    for path, kind in files:
        directory, _, name = path.rpartition("/")
        if kind == "images":
            get_directory(directory).images.append(name)
        else:
            get_directory(directory).children.append(Node(path, kind))
    return directories[""]


def skip_wrappers(node: Node) -> Node:
    """Descend through directories that contain only one directory, such as the root of an unpacked archive."""
    while not node.images and len(node.children) == 1 and not node.children[0].is_shard:
        if node.directory_count > MAX_WRAPPER_DIRECTORIES:
            break
        node = node.children[0]
    return node


def get_common_directory(nodes: Sequence[Node], are_splits: bool) -> str:
    """Return the prefix that image names are relative to: a split's directory, or the tree below its wrappers."""
    if len(nodes) == 1:
        return (nodes[0] if are_splits else skip_wrappers(nodes[0])).prefix
    common_path = posixpath.commonpath([node.path for node in nodes]) if nodes else ""
    return f"{common_path}/" if common_path else ""


def get_class_paths(nodes: Sequence[Node], base: str, are_splits: bool) -> dict[Node, str]:
    """Return the path below `base` of each directory of images, without the split name: cats/train gives cats."""
    class_paths = {}
    for root in nodes:
        is_split_directory = are_splits and root.kind == "directory"
        class_prefix = root.path[: root.path.rfind("/") + 1] if is_split_directory else root.prefix
        for node in root.walk():
            if node.images:
                is_base = len(root.prefix) <= len(base)
                path = node.prefix if is_base else class_prefix + node.prefix.removeprefix(root.prefix)
                class_paths[node] = path.removeprefix(base).rstrip("/")
    return class_paths
