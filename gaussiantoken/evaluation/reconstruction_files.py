"""A directory of reconstructions that another program wrote, matched by name to the evaluated images."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gaussiantoken.data.file_types import IMAGE_SUFFIXES, is_hidden
from gaussiantoken.data.loaders import EvaluationBatches
from gaussiantoken.data.omissions import format_names
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.data.sources.directory import ImageFiles
from gaussiantoken.errors import InputError
from gaussiantoken.images.image_io import stack_pixels
from gaussiantoken.utils.filesystem import expand_path


class Reconstructions:
    """A directory with one reconstruction of each evaluated image, to pass to `evaluate` instead of a tokenizer.

    Args:
        directory: Searched recursively. A file has its image's name, with any image suffix, and may omit leading
            directories. Hidden files, and files that are not images, are ignored.

    Raises:
        FileNotFoundError: `directory` is not a directory.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = expand_path(directory)
        if not os.fspath(directory) or not self.directory.is_dir():
            raise FileNotFoundError(f"no directory of reconstructions at {os.fspath(directory)!r}")

    def list_files(self) -> ImageFiles:
        if not (names := sorted(_list_images(self.directory))):
            raise InputError(f"{self.directory} must contain reconstructions, but has no image file")
        return ImageFiles(self.directory, names, None)

    def read_size(self) -> int:
        """Return the width of the first file. Every file is checked against the size when it is loaded."""
        return self.list_files().load_image(0).width


class MatchedFiles(NamedTuple):
    files: ImageFiles
    file_indices: np.ndarray  # for each image of the data, the index of its reconstruction in `files`, or -1


def strip_image_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def match_files(reconstructions: Reconstructions, source: ImageSource, indices: np.ndarray) -> MatchedFiles:
    """Require one file for each image at `indices`, and an image in `source` for each file."""
    files, directory = reconstructions.list_files(), reconstructions.directory
    name_index, file_indices, extra_names = _index_names(source), np.full(len(source), -1), []
    for file_index, name in enumerate(map(files.get_name, range(len(files)))):
        stem = strip_image_suffix(name)
        if source.is_named_by_index and stem.isdecimal():  # with any number of leading zeros
            stem = stem.lstrip("0").zfill(len(source.get_name(0)))
        matches = name_index.get(stem)
        if not matches:
            extra_names.append(name)
        elif len(matches) > 1:
            first, second = map(source.get_name, matches[:2])
            raise InputError(
                f"{directory / name} may be the reconstruction of {first} or of {second}: name each file as "
                "`gaussiantoken crop` does"
            )
        elif (previous := file_indices[matches[0]]) >= 0:
            raise InputError(
                f"{directory} has two reconstructions of {source.get_name(matches[0])}, "
                f"{files.get_name(previous)} and {name}: remove one"
            )
        else:
            file_indices[matches[0]] = file_index
    missing_names = [source.get_name(index) for index in indices[file_indices[indices] < 0].tolist()]
    problems = [
        f"{len(names):,} {problem}: {format_names(names)}"
        for problem, names in (("missing", missing_names), ("extra", extra_names))
        if names
    ]
    if problems:
        raise InputError(
            f"{directory} must have one file named after each evaluated image of the {source.description}, but has "
            f"{'; and '.join(problems)}"
        )
    return MatchedFiles(files, file_indices)


def load_reconstructions(matched: MatchedFiles, batches: EvaluationBatches, indices: Sequence[int]) -> list[Tensor]:
    """Return the crops at `indices` and their reconstructions, both uint8 [B, 3, H, W]. Nothing is resized."""
    images, size = [], batches.size
    for file_index in matched.file_indices[list(indices)].tolist():
        images.append(image := matched.files.load_image(file_index, batches.options))
        if image.size != (size, size):
            raise InputError(
                f"{matched.files.get_location(file_index)} must be {size} x {size} pixels, not {image.width} x "
                f"{image.height}: reconstruct the square crops that `gaussiantoken crop` writes, and pass their --size"
            )
    return [batches(indices), stack_pixels(images)]


def _index_names(source: ImageSource) -> dict[str, list[int]]:
    """Return the images that each file name, without its suffix, may denote.

    An image's complete name takes precedence over a name without the suffix, and that over one without directories.
    """
    by_name, by_stem, by_tail = (defaultdict[str, list[int]](list) for _ in range(3))
    for index in range(len(source)):
        name = get_relative_name(source.get_name(index))
        by_name[name].append(index)
        by_stem[strip_image_suffix(name)].append(index)
        parts = name.split("/")
        for tail in ("/".join(parts[start:]) for start in range(1, len(parts))):
            for key in {tail, strip_image_suffix(tail)}:
                by_tail[key].append(index)
    return {**by_tail, **by_stem, **by_name}


def get_relative_name(name: str) -> str:
    """Return `name` without the components that would leave a directory or hide a file, as a tar member's may."""
    return "/".join(part.lstrip(".") for part in name.split("/") if part.strip("."))


def _list_images(directory: Path, ancestors: tuple[Path, ...] = ()) -> list[str]:
    """Return relative POSIX paths. Links are followed, except to a directory that contains them."""
    names, ancestors = [], (*ancestors, directory.resolve())
    for path in directory.iterdir():
        if is_hidden(path.name):
            continue
        if path.is_dir():
            is_cycle = path.resolve() in ancestors
            names += [] if is_cycle else [f"{path.name}/{name}" for name in _list_images(path, ancestors)]
        elif path.name.lower().endswith(IMAGE_SUFFIXES):
            names.append(path.name)
    return names
