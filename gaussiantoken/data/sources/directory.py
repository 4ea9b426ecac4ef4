"""An image source of individual files."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from gaussiantoken.data.sources.base import ImageSource, Labels

RUN_MARKER = ".gaussiantoken-run"  # the images in a run's directory are not data
FIRST_READ_BYTES = 1 << 16
READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


class ImageFiles(ImageSource):
    kind = "image files"

    def __init__(self, root: Path, names: Sequence[str], labels: Labels, label_origin: str = "") -> None:
        super().__init__(names, labels, label_origin)
        self.root = root.absolute()

    def get_location(self, index: int) -> str:
        return str(self.root / self.get_name(index))

    def get_path(self, index: int) -> str:
        return f"{self.root.as_posix()}/{self.get_name(index)}"

    def _read_bytes(self, index: int) -> bytes:
        return (self.root / self.get_name(index)).read_bytes()

    # These two methods may access every file at start-up, so they avoid the overhead of pathlib and file objects.

    def get_sizes(self, indices: np.ndarray) -> np.ndarray:
        sizes = (size or 0 for size in self._map_files(_get_file_size, indices))
        return np.fromiter(sizes, np.int64, len(indices))

    def iterate_contents(self, indices: np.ndarray) -> Iterator[bytes | None]:
        return self._map_files(read_file, indices)

    def _map_files[T](self, function: Callable[[bytes, int | None], T], indices: np.ndarray) -> Iterator[T | None]:
        """Yield `function(path, root_descriptor)` for each file, or None after an error."""
        descriptor = os.open(self.root, os.O_RDONLY) if os.open in os.supports_dir_fd else None
        try:
            for start in range(0, len(indices), 4096):
                names = self._names.take(indices[start : start + 4096]).to_pylist()
                for path in (
                    names if descriptor is not None else (os.fsencode(self.root) + b"/" + name for name in names)
                ):
                    try:
                        yield function(path, descriptor)
                    except OSError:
                        yield None
        finally:
            if descriptor is not None:
                os.close(descriptor)


def read_file(path: str | bytes, root_descriptor: int | None = None, limit: int | None = None) -> bytes:
    """Return the content of a file, or its first `limit` bytes."""
    descriptor = os.open(path, READ_FLAGS, dir_fd=root_descriptor)
    try:
        content = os.read(descriptor, limit or FIRST_READ_BYTES)
        if limit or len(content) < FIRST_READ_BYTES:
            return content
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            return content + file.readall()
    finally:
        os.close(descriptor)


def _get_file_size(path: bytes, root_descriptor: int | None) -> int:
    return os.stat(path, dir_fd=root_descriptor).st_size
