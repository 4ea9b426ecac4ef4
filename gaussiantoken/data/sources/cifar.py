"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009) in their Python and binary versions, unpacked or as the archive."""

import hashlib
import io
import pickle
import re
import tarfile
import zlib
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from PIL import Image

from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.errors import InputError
from gaussiantoken.images.image_io import APPLY_METADATA, DecodeOptions
from gaussiantoken.utils.filesystem import get_cache_directory

IMAGE_SIZE = 32
IMAGE_BYTES = 3 * IMAGE_SIZE * IMAGE_SIZE
BATCH_NAMES = {"train": re.compile(r"(data_batch_\d|train)(\.bin)?"), "test": re.compile(r"(test_batch|test)(\.bin)?")}
TEST_NAMES = ("test", "test.bin", "test_batch", "test_batch.bin")
METADATA_NAMES = ("batches.meta", "batches.meta.txt", "meta", "fine_label_names.txt")
DIRECTORY_NAME = re.compile(r"cifar-10-batches-(py|bin)|cifar-100-(python|binary)")
ARCHIVE_NAME = re.compile(r"cifar-100?-(python|binary).*\.(tar\.gz|tgz|tar)")
DOWNLOADS = {
    "cifar10": ("https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"),
    "cifar100": ("https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),
}


class Cifar(ImageSource):
    kind = "CIFAR"

    def __init__(self, path: Path, split: str) -> None:
        files = _read_batch_files(path, BATCH_NAMES[split])
        if not files:
            raise InputError(f"{path} has no CIFAR {split} batches")
        numbered_batches = [name for name in files if name.startswith("data_batch")]
        if numbered_batches and len(numbered_batches) != 5:
            raise InputError(f"{path} has only {', '.join(sorted(numbered_batches))} of CIFAR-10's 5 training batches")
        pixels, labels = zip(*(_parse_batch(path, name, files[name]) for name in sorted(files)), strict=True)
        planar_pixels = np.concatenate(pixels).reshape(-1, 3, IMAGE_SIZE, IMAGE_SIZE)
        self.pixels = np.ascontiguousarray(planar_pixels.transpose(0, 2, 3, 1))
        names = [f"{split} image {index}" for index in range(len(self.pixels))]
        super().__init__(names, np.concatenate(labels), "the batches")

    def _read_bytes(self, index: int) -> bytes:
        return self.pixels[index].tobytes()

    def load_image(self, index: int, options: DecodeOptions = APPLY_METADATA) -> Image.Image:
        return Image.fromarray(self.pixels[index])


def is_cifar_directory(file_names: Collection[str]) -> bool:
    return any(name in file_names for name in TEST_NAMES) and any(name in file_names for name in METADATA_NAMES)


def find_cifar(path: Path) -> Path | None:
    """Return the CIFAR archive or batch directory that `path` is or directly contains."""
    if path.is_file():
        return path if ARCHIVE_NAME.fullmatch(path.name) else None
    if is_cifar_directory([name for name in TEST_NAMES + METADATA_NAMES if (path / name).is_file()]):
        return path
    entries = list(path.glob("cifar-10*"))
    directories = [entry for entry in entries if entry.is_dir() and DIRECTORY_NAME.fullmatch(entry.name)]
    candidates = sorted(directories or [entry for entry in entries if ARCHIVE_NAME.fullmatch(entry.name)])
    if len({entry.name.split("-")[1] for entry in candidates}) > 1:
        raise InputError(f"{path} has both CIFAR-10 and CIFAR-100: pass one of {', '.join(map(str, candidates))}")
    return candidates[0] if candidates else None


def download_cifar(name: str) -> Path:
    url, md5 = DOWNLOADS[name]
    archive = get_cache_directory() / "cifar" / url.rpartition("/")[2]
    if not archive.exists():
        archive.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(archive))
        except OSError as error:
            raise InputError(f"cannot download {url} ({error}): download it manually and pass its path") from error
    if hashlib.md5(archive.read_bytes(), usedforsecurity=False).hexdigest() != md5:
        archive.unlink()
        raise InputError(f"the download of {url} was damaged, and has been removed: try again")
    return archive


def _read_batch_files(path: Path, pattern: re.Pattern[str]) -> dict[str, bytes]:
    if path.is_dir():
        return {file.name: file.read_bytes() for file in path.iterdir() if pattern.fullmatch(file.name)}
    files = {}
    try:
        with tarfile.open(path) as archive:
            for entry in archive:
                name = PurePosixPath(entry.name).name
                if entry.isfile() and pattern.fullmatch(name) and (file := archive.extractfile(entry)):
                    files[name] = file.read()
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged or truncated: {error}") from error
    return files


def _parse_batch(path: Path, name: str, content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return pixels [count, 3072] in planar RGB order, and labels [count]."""
    try:
        if name.endswith(".bin"):
            label_bytes = 1 if "batch" in name else 2  # CIFAR-100 has a coarse label before the fine one
            records = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + IMAGE_BYTES)
            return records[:, label_bytes:], records[:, label_bytes - 1]
        batch = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
        batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
        labels = np.asarray(batch["fine_labels" if "fine_labels" in batch else "labels"])
        return np.asarray(batch["data"], np.uint8).reshape(len(labels), IMAGE_BYTES), labels
    except (pickle.UnpicklingError, EOFError, ValueError, KeyError, AttributeError) as error:
        raise InputError(f"{name} in {path} is damaged or is not a CIFAR batch: {error}") from error


class _ArrayUnpickler(pickle.Unpickler):
    """An unpickler that allows only plain values and numpy arrays."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        allowed = ("numpy._core.multiarray._reconstruct", "numpy._core.numeric._frombuffer", "_codecs.encode")
        if f"{module}.{name}" not in (*allowed, "numpy.ndarray", "numpy.dtype"):
            raise pickle.UnpicklingError(f"the global {module}.{name} is not allowed")
        return super().find_class(module, name)
