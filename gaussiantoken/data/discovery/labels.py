"""Class labels from directory names and label files, with class indices that agree across splits."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from gaussiantoken.data.discovery.list_files import PathIndex, read_list
from gaussiantoken.data.discovery.listing import Listing
from gaussiantoken.data.discovery.split_names import GENERIC_WORDS, SPLIT_WORDS
from gaussiantoken.data.omissions import Omissions, format_names
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.errors import InputError

DIRECTORY_ORIGIN = "directory names"
INTEGER = re.compile(r"[-+]?\d{1,18}(\.0*)?", re.ASCII)  # spreadsheets write 3 as 3.0
FIRST_YEAR = 1800  # directories whose numbers are all at least this are years
IMAGENET_LABEL_FILES = ("loc_val_solution.csv", "imagenet_val_label.txt")
KAGGLE_DIRECTORIES = ("ILSVRC", "Data", "CLS-LOC")  # Kaggle's label file is in the parent of these


def _find_classes(directories: Collection[str], omissions: Omissions) -> dict[str, str] | None:
    """Return the class of each of the relative `directories` of a split, or None if they are not classes."""
    if "" in directories:
        return None
    components = {directory: directory.split("/") for directory in directories}
    if len(components) == 1:
        ((directory, parts),) = components.items()
        names = [part for part in parts if part.lower() not in GENERIC_WORDS and part.lower() not in SPLIT_WORDS]
        return {directory: names[0]} if names else None
    while len({parts[0] for parts in components.values()}) == 1:  # as in train/train/cat
        if any(len(parts) == 1 for parts in components.values()):
            return {directory: parts[0] for directory, parts in components.items()}
        components = {directory: parts[1:] for directory, parts in components.items()}
    if all(len(parts) > 1 for parts in components.values()):
        pairs = {(parts[0], parts[1]) for parts in components.values()}
        if all(parent.lower() == child[0].lower() for parent, child in pairs):  # Places and SUN: a/arch
            return {directory: "/".join(parts[1:]) for directory, parts in components.items()}
        named_pairs = {(parent, child) for parent, child in pairs if not re.fullmatch(r"(batch|part)?[-_ \d]+", child)}
        if len(named_pairs) > len({parent for parent, _ in named_pairs}):
            parent, child = min(named_pairs)
            omissions.add_note(f"no labels, since the class of {parent}/{child} may be either name; --labels sets them")
            return None
    return {directory: parts[0] for directory, parts in components.items()}


def derive_directory_labels(directories: Collection[str], omissions: Omissions) -> list[str] | None:
    """Return the class of each image, given the directory of each."""
    classes = _find_classes(set(directories), omissions) if directories else None
    return None if classes is None else [classes[directory] for directory in directories]


def has_integer_labels(source: ImageSource) -> bool:
    names = source.class_names
    if names is None:
        return source.labels is not None
    if not all(map(INTEGER.fullmatch, names)):
        return False
    values = set(map(_parse_integer, names))
    return source.label_origin != DIRECTORY_ORIGIN or (len(values) == len(names) and min(values) < FIRST_YEAR)


def assign_class_indices(source: ImageSource, earlier_sources: Iterable[ImageSource], omissions: Omissions) -> None:
    """Assign the final class indices to the labels of `source`.

    Integer labels keep their values. Class names extend the indices of `earlier_sources`, the preceding splits, so the
    indices of the train split depend on no other split. A split that shares no class with them, as in Mini-ImageNet,
    starts at 0. A tentative class is kept only if an earlier split has it.
    """
    if source.is_class_tentative:
        earlier_sources = list(earlier_sources)
        if not any(_shares_class(source, earlier) for earlier in earlier_sources):
            source.set_labels(None)
    if source.labels is None:
        return
    if (source_names := source.class_names) is not None:
        known_names: list[str] = []
        for earlier in earlier_sources:
            if earlier.class_names is None and earlier.labels is not None and not has_integer_labels(source):
                omissions.add_note(f"no labels for the {source.split} split: they are names, and others are integers")
                source.set_labels(None)
                return
            if earlier.class_names and _shares_class(source, earlier):
                known_names = earlier.class_names
        if not known_names and has_integer_labels(source):
            class_indices, source.class_names = list(map(_parse_integer, source_names)), None
        else:
            source.class_names = known_names + sorted(set(source_names) - set(known_names))
            indices = {name: index for index, name in enumerate(source.class_names)}
            class_indices = [indices[name] for name in source_names]
        source.labels = np.array(class_indices, dtype=np.int64)[source.labels]
    _discard_negative_labels(source, omissions)


def _shares_class(source: ImageSource, earlier: ImageSource) -> bool:
    if earlier.class_names is None:
        return earlier.labels is not None and has_integer_labels(source)
    return not set(source.class_names or ()).isdisjoint(earlier.class_names)


def _discard_negative_labels(source: ImageSource, omissions: Omissions) -> None:
    if source.labels is not None and (negative_count := int((source.labels < 0).sum())):
        if negative_count < len(source):  # -1 throughout conventionally marks an unlabelled split
            omissions.add_note(f"no labels, since {negative_count:,} of {len(source):,} are negative; use --labels")
        source.set_labels(None)


def _parse_integer(text: str) -> int:
    return int(text.partition(".")[0])


def find_imagenet_labels(listing: Listing) -> Path | None:
    for path in listing.lists:
        if path.rpartition("/")[2].lower() in IMAGENET_LABEL_FILES:
            return listing.root / path
    directory = listing.root
    while directory.name in KAGGLE_DIRECTORIES:
        directory = directory.parent
    label_path = directory / "LOC_val_solution.csv"
    return label_path if label_path.is_file() else None


def apply_label_file(source: ImageSource, path: Path) -> bool:
    """Replace the labels of `source` with those in the file `path`. Return False if no row matches an image."""
    table = read_list(path)
    if table.labels is None:
        raise InputError(f"{path} has no labels: it needs `filename,label` rows, or in a .txt file `filename label`")
    paths = PathIndex([source.get_path(index) for index in range(len(source))])
    labels: dict[int, str] = {}
    for entry, label in zip(table.entries, table.labels, strict=True):
        index = paths.find_image(entry, (), path)
        if index is not None and labels.setdefault(index, label) != label:
            raise InputError(f"{path} gives {source.get_location(index)} two labels: {labels[index]} and {label}")
    if not labels:
        return False
    if unlabelled_names := [source.get_name(index) for index in range(len(source)) if index not in labels]:
        raise InputError(f"{path} has no label for {format_names(unlabelled_names)}: add a row for each")
    source.set_labels([labels[index] for index in range(len(source))], path.name)
    return True
