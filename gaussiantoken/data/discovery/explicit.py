"""Splits that the user selects explicitly: a directory, a glob, a list file, a shard or an image."""

import glob
import os
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from gaussiantoken.data.discovery.containers import open_nodes
from gaussiantoken.data.discovery.list_files import ImageList, PathIndex, read_list
from gaussiantoken.data.discovery.listing import FilesByDirectory, list_paths
from gaussiantoken.data.discovery.split_lists import open_listed_images
from gaussiantoken.data.discovery.split_names import find_mixed_splits
from gaussiantoken.data.discovery.tree import list_images
from gaussiantoken.data.file_types import IMAGE_SUFFIXES, LIST_SUFFIXES
from gaussiantoken.data.omissions import Omissions, format_names
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.data.sources.parquet import has_image_bytes
from gaussiantoken.data.spec import DataLocation
from gaussiantoken.errors import InputError


class Selection(NamedTuple):
    root: Path
    files: Iterable[str]  # relative to `root`
    open: Callable[[], ImageSource]

    def group_by_directory(self) -> FilesByDirectory:
        """Return the selected files, and the targets of those that are symbolic links."""
        files: dict[str, set[str]] = {}
        resolve_directory = cache(os.path.realpath)
        for path in self.files:
            directory, name = os.path.split(f"{self.root}/{path}")
            files.setdefault(resolve_directory(directory), set()).add(name)
            if (link := Path(directory, name)).is_symlink():
                files.setdefault(str(link.resolve().parent), set()).add(link.resolve().name)
        return files


def resolve_location(location: DataLocation, root: Path | None, option: str) -> list[Path]:
    """Return the matches of the path or glob `location`, relative to `root` or else to the working directory."""
    pattern = os.path.expanduser(location)  # noqa: PTH111
    is_root = root is not None and Path(pattern).resolve() == root.resolve()
    for base in filter(None, (Path(), root) if is_root else (root, Path())):
        if (base / pattern).exists():
            return [base / pattern]
        if matches := glob.glob(pattern, root_dir=base, recursive=True):  # noqa: PTH207
            return sorted(base / match for match in matches)
    raise InputError(f"{option} {location} matches no file or directory" + (f", also not in {root}" if root else ""))


def is_list_file(path: Path) -> bool:
    suffix = path.suffix.lower()
    return path.is_file() and (suffix in LIST_SUFFIXES or (suffix == ".parquet" and not has_image_bytes(path)))


def select_files(paths: list[Path], root: Path | None, omissions: Omissions, excluded: FilesByDirectory) -> Selection:
    """Select every image or shard at or below `paths`, or in the list files `paths`, except those in `excluded`."""
    if all(map(is_list_file, paths)):
        return _select_listed_files([path.absolute() for path in paths], root, omissions, excluded)
    listing = list_paths(paths, omissions, excluded)
    opener = partial(open_nodes, listing, [listing.tree], None, is_explicit=True)
    return Selection(listing.root, listing.tree.iterate_files(), opener)


def _resolve_list(list_path: Path, root: Path | None) -> tuple[Path, ImageList]:
    """Return the base directory of the list at `list_path`, and the list with complete paths relative to it."""
    table = read_list(list_path)
    bases = [list_path.parent / "images", list_path.parent, *([root.absolute()] if root else []), Path.cwd()]
    counts = [sum((base / entry).is_file() for entry in table.entries[:100]) for base in bases]
    base, paths = bases[counts.index(max(counts))], table.entries
    if not all((base / entry).is_file() for entry in paths):
        # Entries may also lack their extension or leading directories.
        base = root or (bases[0] if bases[0].is_dir() else bases[1])
        index = PathIndex(list_images([list_paths([base], Omissions(), {}).tree]))
        paths = [index.paths[image] for image in index.resolve_entries(paths, (), list_path, base)]
    return base, table._replace(entries=paths)


def _select_listed_files(
    list_files: list[Path], root: Path | None, omissions: Omissions, excluded: FilesByDirectory
) -> Selection:
    lists = [_resolve_list(path, root) for path in list_files]
    base, paths = lists[0][0], [path for _, table in lists for path in table.entries]
    if splits := find_mixed_splits(value for _, table in lists for value in table.splits or ()):
        omissions.add_note(f"every row of {list_files[0].name} is used, although it has the splits {', '.join(splits)}")
    all_labels = [label for _, table in lists for label in table.labels or ()]
    if any(list_base != base for list_base, _ in lists) or any(map(os.path.isabs, paths)):
        paths = [str(directory.absolute() / path) for directory, table in lists for path in table.entries]
        base = Path(os.path.commonpath([os.path.split(path)[0] for path in paths] or [str(base)]))
        paths = [Path(path).relative_to(base).as_posix() for path in paths]
    if paths and all(path.lower().endswith((".tar", ".parquet")) for path in paths):
        return select_files([base / path for path in paths], root, omissions, excluded)
    if unsupported_paths := [path for path in paths if not path.lower().endswith(IMAGE_SUFFIXES)]:
        raise InputError(f"{format_names(list_files)} names unsupported files: {format_names(unsupported_paths)}")

    labels = all_labels if len(all_labels) == len(paths) else None
    if excluded:
        get_excluded = cache(lambda directory: excluded.get(os.path.realpath(base / directory), ()))
        parts = enumerate(map(os.path.split, paths))
        rows = [row for row, (directory, name) in parts if name not in get_excluded(directory)]
        paths, labels, _ = ImageList(paths, labels).select_rows(rows)
    name = format_names(path.name for path in list_files)
    return Selection(base, paths, partial(open_listed_images, base, paths, labels, name, omissions))
