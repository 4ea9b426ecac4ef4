"""Parse list files (text, CSV and Parquet) of image paths, labels and splits, and look up their entries."""

import csv
import io
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gaussiantoken.data.discovery.split_names import has_only_words
from gaussiantoken.data.file_types import ANNOTATION_WORDS, IMAGE_SUFFIXES, IMAGE_WORDS
from gaussiantoken.data.omissions import format_names
from gaussiantoken.data.sources.parquet import read_text_columns
from gaussiantoken.errors import InputError

FILE_COLUMNS = (
    *("filename", "file_name", "file", "image", "path", "filepath", "filepaths", "file_path", "image_path"),
    *("image_name", "img", "img_path", "fname", "image_id", "imageid", "id", "name"),
)
LABEL_COLUMNS = (
    *("label", "fine_label", "class", "class_id", "classid", "class_name", "category", "target"),
    "predictionstring",  # Kaggle's ImageNet
)
SPLIT_COLUMNS = ("split", "subset", "partition", "set", "data set", "dataset")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")

_SUFFIX_PATTERN = "|".join(map(re.escape, (*IMAGE_SUFFIXES, ".tar", ".parquet")))
_LINE_PATTERN = re.compile(rf"""["']?(.*?(?:{_SUFFIX_PATTERN})|[^\s,;"']+)["']?(?:[\s,;]+(.*))?""", re.IGNORECASE)
_LABEL_WITH_SUFFIX = re.compile(r"(n\d+|-?\d+)(\s+n?-?\d+)+")  # a class, then bounding boxes or coarser classes


class ImageList(NamedTuple):
    entries: list[str]
    labels: list[str] | None = None
    splits: list[str] | None = None  # the values of a `split` column

    def select_rows(self, rows: Sequence[int]) -> "ImageList":
        """Return the entries of `rows`, with their labels if each has one."""
        labels = [self.labels[row] for row in rows] if self.labels else [""]
        return ImageList([self.entries[row] for row in rows], labels if all(labels) else None)


def read_list(path: Path, *, allow_empty_labels: bool = False) -> ImageList:
    if path.suffix.lower() == ".parquet":
        columns = read_text_columns(path, FILE_COLUMNS + LABEL_COLUMNS + SPLIT_COLUMNS)
        rows = list(enumerate(map(list, zip(*columns.values(), strict=True)), start=1))
        return _read_rows(path, list(columns), rows, allow_empty_labels)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it in UTF-8") from None
    is_table = path.suffix.lower() in TABLE_SUFFIXES
    return _parse_table(path, text, allow_empty_labels) if is_table else _parse_lines(path, text)


def has_split_column(path: Path) -> bool:
    if path.suffix.lower() == ".parquet":
        return bool(read_text_columns(path, SPLIT_COLUMNS))
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        cells = {cell.strip("\"' ").lower() for cell in re.split("[,;\t|\n]", file.read(4096))}
    return not cells.isdisjoint(SPLIT_COLUMNS) and not cells.isdisjoint(FILE_COLUMNS)


def _parse_table(path: Path, text: str, allow_empty_labels: bool) -> ImageList:
    # Spreadsheets put titles above the header, and choose the delimiter by locale.
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}") from None
        for index, (_, row) in enumerate(rows[:100]):
            header = [cell.lower() for cell in row]
            if any(name in header for name in FILE_COLUMNS):
                body = [(line, cells) for line, cells in rows[index + 1 :] if cells != row]
                return _read_rows(path, header, body, allow_empty_labels)
    raise InputError(f"{path} has no header with a `filename` column; its first line should be: filename,label")


def _read_rows(path: Path, header: list[str], rows: list[tuple[int, list[str]]], allow_empty_labels: bool) -> ImageList:
    def read_column(names: Sequence[str], is_complete: bool = True) -> list[str] | None:
        index = next((header.index(name) for name in names if name in header), None)
        if index is None:
            return None
        values = [cells[index] if index < len(cells) else "" for _, cells in rows]
        if is_complete and "" in values and any(values):
            raise InputError(f"{path}, line {rows[values.index('')][0]}: the {header[index]} is missing")
        return values if any(values) or not rows else None

    entries = read_column(FILE_COLUMNS)
    if entries is None:
        raise InputError(f"{path} has no image bytes, and no `filename` or `path` column with values")
    labels = read_column(LABEL_COLUMNS, is_complete=not allow_empty_labels)
    labels = list(map(_strip_label_suffix, labels)) if labels else None
    splits = read_column(SPLIT_COLUMNS, is_complete=False)
    return ImageList([entry.replace("\\", "/") for entry in entries], labels, splits)


def _parse_lines(path: Path, text: str) -> ImageList:
    """Parse lines of `name` or `name label`. A second image on a line is the mask of the first."""
    entries: list[str] = []
    labels, unlabelled_line = [], None
    for line_number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        match = _LINE_PATTERN.fullmatch(line)
        if not match or (line[0] == "#" and not match[1].lower().endswith(IMAGE_SUFFIXES)):
            continue
        if not entries and match[1].lower() in FILE_COLUMNS:
            continue
        entries.append(match[1].replace("\\", "/"))
        label = (match[2] or "").strip("\"' ,;")
        if label and not label.lower().endswith(IMAGE_SUFFIXES):
            labels.append(_strip_label_suffix(label))
        else:
            unlabelled_line = unlabelled_line or line_number
    if unlabelled_line and labels and all(entry.lower().endswith(IMAGE_SUFFIXES) for entry in entries):
        raise InputError(f"{path}, line {unlabelled_line}: the label is missing")
    return ImageList(entries, None if unlabelled_line else labels)


def _strip_label_suffix(label: str) -> str:
    match = _LABEL_WITH_SUFFIX.fullmatch(label)
    return match[1] if match else label


def _has_directory(path: str, vocabulary: frozenset[str], depth: int | None = None) -> bool:
    """Return whether one of the last `depth` directories of `path` (None: all) is named from `vocabulary`."""
    return any(has_only_words(name, vocabulary) for name in path.split("/")[-2::-1][:depth])


class PathIndex:
    """An index of `paths`. An entry may omit the extension and leading directories, or have extra leading ones."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self._by_suffix: dict[tuple[int | None, bool], dict[str, list[int]]] = {}

    def find_all(self, entry: str, bases: Sequence[str] = ()) -> list[int]:
        """Return the indices that match `entry`. `bases` are directory prefixes that it may be relative to."""
        matches = self._find_candidates(entry, bases)
        if len(matches) > 1:  # a mask has the name of its image
            images = [index for index in matches if not _has_directory(self.paths[index], ANNOTATION_WORDS)]
            if images and all(_has_directory(self.paths[index], IMAGE_WORDS, depth=1) for index in images):
                return images
        return matches

    def _find_candidates(self, entry: str, bases: Sequence[str]) -> list[int]:
        has_extension = entry.lower().endswith(IMAGE_SUFFIXES)
        by_full_path = self._get_table(None, has_extension)
        for base in (*bases, ""):
            if matches := by_full_path.get(posixpath.normpath(base + entry)):
                return matches
        parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
        if matches := self._get_table(len(parts), has_extension).get("/".join(parts)):
            return matches
        suffix_matches = (by_full_path.get("/".join(parts[start:])) for start in range(1, len(parts)))
        return next(filter(None, suffix_matches), [])

    def find_image(self, entry: str, bases: Sequence[str], list_path: Path) -> int | None:
        matches = self.find_all(entry, bases)
        if len(matches) > 1:
            first, second = sorted(self.paths[index] for index in matches)[:2]
            raise InputError(f"{entry} in {list_path} may be {first} or {second}: write the full path in that file")
        return matches[0] if matches else None

    def resolve_entries(self, entries: list[str], bases: Sequence[str], list_path: Path, directory: Path) -> list[int]:
        """Return the index of each entry. The error for missing entries names `list_path` and `directory`."""
        indices = [self.find_image(entry, bases, list_path) for entry in entries]
        if missing := [entry for entry, index in zip(entries, indices, strict=True) if index is None]:
            raise InputError(f"{list_path} names files that are not in {directory}: {format_names(missing)}")
        return [index for index in indices if index is not None]

    def _get_table(self, depth: int | None, has_extension: bool) -> dict[str, list[int]]:
        """Return the indices by the last `depth` components of their paths, or by full path if `depth` is None."""
        if (depth, has_extension) not in self._by_suffix:
            table = self._by_suffix[depth, has_extension] = {}
            for index, path in enumerate(self.paths):
                key = path if depth is None else "/".join(path.split("/")[-depth:])
                table.setdefault(key if has_extension else key.rpartition(".")[0], []).append(index)
        return self._by_suffix[depth, has_extension]
