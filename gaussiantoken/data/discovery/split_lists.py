"""Splits from list files: train.txt beside test.txt, Mini-ImageNet's CSV files, and tables with a `split` column."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path, PurePosixPath

from gaussiantoken.data.discovery.containers import open_nodes
from gaussiantoken.data.discovery.labels import DIRECTORY_ORIGIN, IMAGENET_LABEL_FILES, derive_directory_labels
from gaussiantoken.data.discovery.layouts import EXPLICIT_OPTIONS, AmbiguousLayoutError, Splits, contains_only_splits
from gaussiantoken.data.discovery.list_files import TABLE_SUFFIXES, ImageList, PathIndex, has_split_column, read_list
from gaussiantoken.data.discovery.listing import Listing
from gaussiantoken.data.discovery.split_names import (
    PARTITION_NAME,
    STANDARD_NAMES,
    has_train_and_evaluation,
    parse_sibling_names,
    parse_split_name,
)
from gaussiantoken.data.discovery.tar_contents import Openers
from gaussiantoken.data.discovery.tree import list_images
from gaussiantoken.data.file_types import IMAGE_SUFFIXES, LIST_SUFFIXES, UNSUPPORTED_LIST_SUFFIXES
from gaussiantoken.data.omissions import Omissions, format_names
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.data.sources.directory import ImageFiles
from gaussiantoken.errors import InputError
from gaussiantoken.utils.filesystem import read_prefix


@dataclass
class SplitList:
    """The rows of one list file that belong to one split."""

    path: str  # relative to the listing's root
    split: str
    is_definite: bool  # True for train.txt; test_notes.txt is a split list only if it names images
    images: ImageList
    error: InputError | None = None  # raised when the list is opened
    matches: set[int] = field(default_factory=set)  # indices into the `PathIndex` passed to `match_entries`

    def __str__(self) -> str:
        return self.path

    @property
    def bases(self) -> list[str]:
        """The directory prefixes that entries may be relative to."""
        prefix = self.path[: self.path.rfind("/") + 1]
        return [f"{prefix}images/", prefix]

    def match_entries(self, index: PathIndex, entries: list[str]) -> None:
        bases = self.bases
        self.matches = {image for entry in entries for image in index.find_all(entry, bases)}


def has_lists_beside_images(listing: Listing) -> bool:
    """Return True for a train list beside images/, as in Mini-ImageNet. Names below images/ then define no splits."""
    lists = [PurePosixPath(path) for path in listing.lists if path.lower().endswith(LIST_SUFFIXES)]
    lists = [path for path in lists if (name := parse_split_name(path.stem)) and name.split == "train"]
    for node in listing.tree.walk() if lists else ():
        images = next((child for child in node.children if child.name == "images"), None)
        if images and not any(parse_split_name(child.name) for child in node.children):
            suffixes = {path.suffix.lower() for path in lists if path.is_relative_to(node.path)}
            if ".csv" in suffixes or (suffixes and not contains_only_splits(images)):
                return not any(descendant.is_shard for descendant in images.walk())
    return False


def find_list_splits(listing: Listing) -> Openers:
    """Return the splits that list files define, for a data set whose directories define none."""
    lists = _read_split_lists(listing, ("train", "val", "test"))
    paths = listing.excluded_paths + list_images([listing.tree]) if lists else []
    index, unmatched = PathIndex(paths), []
    by_split: dict[str, list[SplitList]] = {}
    for split_list in lists:
        split_list.match_entries(index, split_list.images.entries)
        has_image_names = any(entry.lower().endswith(IMAGE_SUFFIXES) for entry in split_list.images.entries)
        if split_list.matches or split_list.error or (split_list.is_definite and has_image_names):
            by_split.setdefault(split_list.split, []).append(split_list)
        else:
            unmatched.append(split_list)
    if not by_split:
        _check_unsupported_lists(listing, unmatched)
    _report_unmatched_lists(unmatched, listing.omissions)
    if not by_split:
        return {}

    evaluation = set(range(len(listing.excluded_paths)))
    evaluation.update(*(split_list.matches for split_list in lists if split_list.split != "train"))
    openers: Openers = {split: partial(_open_lists, listing, index, by_split[split]) for split in by_split}
    if "train" in by_split:
        listed = evaluation.union(*(split_list.matches for split_list in by_split["train"]))
        unlisted = [path for image, path in enumerate(paths) if image not in listed]
        listing.omissions.add_paths("in none of the list files that define the splits", unlisted)
        return openers | {"train": partial(_open_lists, listing, index, by_split["train"], evaluation)}
    for split, split_lists in by_split.items():  # the train split is the remainder, so an invalid list must fail now
        if not all(split_list.matches for split_list in split_lists):
            openers[split]()
    listing.tree.remove_files({paths[image] for image in evaluation})
    return openers | {"train": partial(open_nodes, listing, [listing.tree], None)}


def apply_evaluation_lists(listing: Listing, splits: Splits) -> Openers:
    """Remove the images that an evaluation list names from the train split. Return the splits that this adds."""
    openers: Openers = {}
    get_index = cache(lambda split: PathIndex(list_images(splits.get(split, []))))
    unmatched = []
    for split_list in _read_split_lists(listing, ("val", "test")):
        if split_list.error and split_list.split not in splits:
            raise split_list.error
        bases, split_index = split_list.bases, get_index(split_list.split)
        entries = [entry for entry in split_list.images.entries if not split_index.find_all(entry, bases)]
        if not entries:
            continue
        split_list.match_entries(get_index("train"), entries)
        if not split_list.matches:
            unmatched += [split_list] * (split_list.split not in splits)
            continue
        paths = {get_index("train").paths[image] for image in split_list.matches}
        for node in splits["train"]:
            node.remove_files(paths)
        if split_list.split in splits or split_list.split in openers:
            listing.omissions.add_paths(f"in the train split's directory, but listed in {split_list.path}", paths)
        else:
            openers[split_list.split] = partial(_open_lists, listing, get_index("train"), [split_list])
    _report_unmatched_lists(unmatched, listing.omissions)
    return openers


def check_no_lists_beside_shards(listing: Listing, splits: Splits) -> None:
    """Reject a list for an evaluation split that the shards lack, since lists select only image files."""
    for split_list in _read_split_lists(listing, [split for split in ("val", "test") if split not in splits]):
        if split_list.is_definite and (split_list.error or split_list.images.entries):
            raise InputError(
                f"{listing.root / split_list.path} lists a {split_list.split} split, but a list cannot select "
                f"images inside shards. Unpack them, or select whole shards. {EXPLICIT_OPTIONS}"
            )


def open_listed_images(
    root: Path, paths: list[str], labels: list[str] | None, list_name: str, omissions: Omissions
) -> ImageSource:
    """Open the images at the relative `paths`, in the order of the list file `list_name`."""
    if len(set(paths)) < len(paths):  # a detection table has a row for each object
        omissions.add_note(f"{list_name} lists some images more than once; duplicate rows are ignored")
        labels_by_path = dict(zip(paths, labels, strict=True)) if labels else {}
        if labels and any(labels_by_path[path] != label for path, label in zip(paths, labels, strict=True)):
            omissions.add_note(f"no labels, since {list_name} has several for some images; --labels sets them")
            return ImageFiles(root, list(labels_by_path), None)
        paths, labels = list(dict.fromkeys(paths)), list(labels_by_path.values()) or None
    if labels is not None or list_name.lower().endswith(TABLE_SUFFIXES):
        return ImageFiles(root, paths, labels, list_name)
    labels = derive_directory_labels([path.rpartition("/")[0] for path in paths], omissions)
    source = ImageFiles(root, paths, labels, DIRECTORY_ORIGIN)
    source.is_class_tentative = len(source.class_names or ()) == 1
    return source


def _read_split_lists(listing: Listing, splits: Collection[str]) -> list[SplitList]:
    paths = [path for path in listing.lists if PurePosixPath(path).name.lower() not in IMAGENET_LABEL_FILES]
    stems = {path: PurePosixPath(path).stem for path in paths if not path.lower().endswith(UNSUPPORTED_LIST_SUFFIXES)}
    directory_names = {node.name for node in listing.tree.walk()} if stems else set()
    lists = []
    for (path, stem), parsed_name in zip(stems.items(), parse_sibling_names([*stems.values()]), strict=True):
        name = None if PARTITION_NAME.fullmatch(stem) else parsed_name
        is_table = path.lower().endswith(TABLE_SUFFIXES) and has_split_column(listing.root / path)
        if is_table and (column_lists := _read_by_split_column(listing.root, path)):
            lists += column_lists
        elif name and name.split in splits and (is_table or not (name.may_be_class and stem in directory_names)):
            split_list = SplitList(path, name.split, not name.qualifiers, ImageList([]))
            try:
                split_list.images = read_list(listing.root / path)
            except InputError as error:
                split_list.error = error if split_list.is_definite else None
            lists.append(split_list)
    return [split_list for split_list in lists if split_list.split in splits]


def _read_by_split_column(root: Path, path: str) -> list[SplitList]:
    try:
        table = read_list(root / path, allow_empty_labels=True)
    except InputError:
        return []
    names = {value: parse_split_name(value) for value in set(table.splits or ())}
    rows_by_split: dict[str, list[int]] = {}
    for row, value in enumerate(table.splits or ()):
        if name := names[value]:
            rows_by_split.setdefault(name.split, []).append(row)
    return [SplitList(path, split, True, table.select_rows(rows)) for split, rows in rows_by_split.items()]


def _report_unmatched_lists(lists: list[SplitList], omissions: Omissions) -> None:
    if lists:
        omissions.add_note(f"not used as lists, since they name no image: {format_names(lists)}")


def _check_unsupported_lists(listing: Listing, unmatched: list[SplitList]) -> None:
    """Reject files that define splits in an unsupported format."""
    splits_by_path = {file.path: file.split for file in unmatched if file.is_definite and file.images.entries}
    split_files = set()
    for path in listing.lists:
        stem = PurePosixPath(path).stem
        if PARTITION_NAME.fullmatch(stem):
            split_files.add(path)
        elif path.lower().endswith(UNSUPPORTED_LIST_SUFFIXES) and (name := parse_split_name(stem)):
            splits_by_path[path] = name.split
            prefix = read_prefix(listing.root / path, 1 << 20).lower()
            has_image_names = any(suffix.encode() in prefix for suffix in IMAGE_SUFFIXES)
            if name.split != "train" and not name.qualifiers and has_image_names:
                split_files.add(path)
    if has_train_and_evaluation(splits_by_path.values()):
        split_files.update(splits_by_path)
    if split_files:
        interpretation = f"{format_names(sorted(split_files))} define splits in an unsupported format"
        raise AmbiguousLayoutError(listing.root, interpretation, "all images are one set")
    if splits_by_path:
        listing.omissions.add_note(f"not used as lists: {format_names(sorted(splits_by_path))}")


def _choose_lists(listing: Listing, lists: list[SplitList]) -> list[SplitList]:
    """Return the lists to read among those of one split: all shards of a Parquet table, or one file."""
    if all(split_list.path.lower().endswith(".parquet") for split_list in lists):
        return lists
    lists = [list_file for list_file in lists if PurePosixPath(list_file.path).stem.lower() in STANDARD_NAMES] or lists
    if any(split_list.matches != lists[0].matches for split_list in lists):
        interpretation = f"{format_names(lists)} are parts of the {lists[0].split} split"
        raise AmbiguousLayoutError(listing.root, interpretation, "alternatives")
    labelled = [split_list for split_list in lists if split_list.images.labels]
    if len({frozenset(split_list.images.labels or ()) for split_list in labelled}) > 1:
        listing.omissions.add_note(f"{format_names(labelled)} give different labels; the first list is used")
    return (labelled or lists)[:1]


def _open_lists(
    listing: Listing, index: PathIndex, lists: list[SplitList], excluded: Collection[int] = ()
) -> ImageSource:
    lists, images, labels = _choose_lists(listing, lists), [], []
    for split_list in lists:
        if split_list.error:
            raise split_list.error
        table, bases = split_list.images, split_list.bases
        directory = listing.root / bases[0] if (listing.root / bases[0]).is_dir() else listing.root
        indices = index.resolve_entries(table.entries, bases, listing.root / split_list.path, directory)
        images += indices
        labels += table.select_rows([row for row, image in enumerate(indices) if image not in excluded]).labels or []
    overlap = [index.paths[image] for image in images if image in excluded]
    listing.omissions.add_paths("listed for training and for evaluation, so excluded from training", overlap)
    paths = [index.paths[image] for image in images if image not in excluded]
    base = next(base for base in (*bases, "") if all(path.startswith(base) for path in paths))
    names = [path.removeprefix(base) for path in paths]
    complete_labels = labels if len(labels) == len(names) else None
    return open_listed_images(listing.root / base, names, complete_labels, lists[0].path, listing.omissions)
