"""The interface of an image source: images by index, with names and optional labels."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from PIL import Image

from gaussiantoken.images.image_io import APPLY_METADATA, DecodeOptions, ImageDecodeError, decode_image

type Labels = Sequence[int] | Sequence[str] | np.ndarray | None

IGNORE_METADATA = DecodeOptions(exif_orientation=False, color_profile=False)


class ImageSource(ABC):
    """A source is listed once and then pickled to ranks and workers, so it holds arrays and no open files."""

    kind = "images"
    is_decoded = False  # True if there are no files, so that `read` returns `read_pixels`
    is_thread_safe = True  # whether several threads may call `load_image`, once `get_sizes` has run
    is_named_by_index = False  # True if a name does not identify its image once the data changes

    def __init__(self, names: Sequence[str], labels: Labels, label_origin: str = "") -> None:
        # One Arrow buffer. Reference counting would copy Python strings into every forked worker.
        encoded_names = (name.encode(errors="surrogateescape") for name in names)
        self._names = pa.array(encoded_names, pa.large_binary(), size=len(names))
        self.set_labels(labels, label_origin)
        self.description = ""  # the image count, location and format, for logs
        self.split: str | None = None

    def set_labels(self, labels: Labels, origin: str = "") -> None:
        """Set `labels`, mapping text to indices into the sorted `class_names`. `origin` describes their source."""
        self.class_names: list[str] | None = None
        if labels is not None and len(labels) and isinstance(labels[0], str):
            self.class_names = sorted(map(str, set(labels)))
            class_indices: dict[object, int] = {name: index for index, name in enumerate(self.class_names)}
            labels = [class_indices[name] for name in labels]
        self.labels = None if labels is None else np.asarray(labels, dtype=np.int64)
        self.label_origin = None if labels is None else origin
        self.is_class_tentative = False  # True if the only class may be just the directory that contains the images

    def __len__(self) -> int:
        return len(self._names)

    def get_name(self, index: int) -> str:
        """Return the image's name within the data set, which does not change when the data set is moved."""
        return self._names[index].as_py().decode(errors="surrogateescape")

    def get_location(self, index: int) -> str:
        """Return the image's location, for messages."""
        return self.get_name(index)

    def get_path(self, index: int) -> str:
        """Return the POSIX path against whose suffix the rows of a label file are matched."""
        return self.get_name(index)

    def get_signature(self) -> object:
        """Return a value that differs between ranks that opened different data. None if rank 0 opens it for all."""
        return None

    def prepare(self) -> None:  # noqa: B027
        """Run the setup that each machine needs before the first `read`."""

    @abstractmethod
    def _read_bytes(self, index: int) -> bytes: ...

    def read(self, index: int) -> bytes:
        """Return the encoded image."""
        try:
            return self._read_bytes(index)
        except OSError as error:
            raise ImageDecodeError(f"{self.get_location(index)} cannot be read: {error.strerror or error}") from error

    def read_pixels(self, index: int) -> bytes:
        """Return the decoded image in a form that does not depend on its file format or its metadata."""
        return serialize_pixels(self.load_image(index, IGNORE_METADATA))

    def iterate_contents(self, indices: np.ndarray) -> Iterator[bytes | None]:
        """Yield each encoded image, or None if it cannot be read."""
        return iterate_readable(self.read, indices)

    def get_sizes(self, indices: np.ndarray) -> np.ndarray:
        """Return int64 [len(indices)], the size in bytes of each encoded image."""
        return np.array([len(content or b"") for content in self.iterate_contents(indices)], dtype=np.int64)

    def load_image(self, index: int, options: DecodeOptions = APPLY_METADATA) -> Image.Image:
        return decode_image(self.read(index), self.get_location(index), options)

    def hash_names(self, directories: bool = True) -> np.ndarray:
        """Return uint64 [count], the hashes of the full names or of their last components."""
        digests = bytearray()
        for start in range(0, len(self), 4096):
            names = self._names[start : start + 4096].to_pylist()
            digests += b"".join(map(hash_name, names if directories else (name.rpartition(b"/")[2] for name in names)))
        return np.frombuffer(digests, dtype="<u8")

    def hash_content(self, index: int) -> str:
        return hashlib.sha256(self.read(index)).hexdigest()[:32]


def iterate_readable(read: Callable[[int], bytes], indices: np.ndarray) -> Iterator[bytes | None]:
    """Yield `read(index)` for each index, or None if the image cannot be read."""
    for index in indices.tolist():
        try:
            yield read(index)
        except ImageDecodeError:
            yield None


def serialize_pixels(image: Image.Image) -> bytes:
    """Return an RGB image as a PPM file. Models store hashes of these bytes, so they must never change."""
    return b"P6\n%d %d\n255\n" % image.size + image.tobytes()


def hash_name(name: bytes) -> bytes:
    return hashlib.blake2b(name, digest_size=8).digest()
