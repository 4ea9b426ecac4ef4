"""File primitives: atomic writes, checks on paths, bounded reads and format headers. `outputs` builds on them."""

import json
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from gaussiantoken.errors import InputError

PARTIAL_SUFFIX = ".partial"
MAX_JSON_BYTES = 1 << 24
# A scheduler or a file server may put these in an output directory before the job starts.
LOG_SUFFIXES = (".log", ".out", ".err")
SYSTEM_NAMES = ("lost+found", "__MACOSX", "@eaDir")


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading ~. Unlike pathlib's expansion, this accepts a file named ~a.png."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a path must be a string or a Path, not {path!r:.80}")
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def open_atomic(
    path: str | os.PathLike[str], *, partial_stem: str | None = None, sync: bool = True
) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is complete. After an error `path` is unchanged.

    Args:
        path: A cache file, or a file of an output that the caller has acquired.
        partial_stem: A fixed name for the temporary file. The caller must hold a lock on it.
        sync: Flush to the disk before the rename, so that the file is also complete after a power failure.
    """
    path = expand_path(path)
    check_writable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f"{partial_stem or '.' + uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial_path.open("wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        partial_path.replace(path)
    except BaseException as error:
        partial_path.unlink(missing_ok=True)
        if isinstance(error, OSError) and error.errno and not error.filename:
            error.filename = str(path)
        raise


def write_bytes(path: str | os.PathLike[str], content: bytes) -> None:
    with open_atomic(path) as file:
        file.write(content)


def remove_partial_files(directory: Path) -> None:
    """Remove the randomly named temporary files that a killed `open_atomic` left."""
    for path in directory.glob(f".{'[0-9a-f]' * 32}{PARTIAL_SUFFIX}"):
        path.unlink()


def check_writable(path: Path) -> int:
    """Reject `path` unless it is absent or a writable regular file. Return its size in bytes, 0 if it is absent."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return 0
    if stat.S_ISLNK(status.st_mode):
        raise InputError(f"{path} is a symbolic link, and would be replaced: choose another path, or remove the link")
    if not stat.S_ISREG(status.st_mode):
        file_type = "a directory" if stat.S_ISDIR(status.st_mode) else "a device, pipe or socket"
        raise InputError(f"{path} is {file_type}, and this output needs a file: choose another path")
    if not (status.st_mode & 0o222 and os.access(path, os.W_OK)):  # `access` alone is always true for root
        raise InputError(f"{path} is read-only, and would be replaced: choose another path, or make it writable")
    return status.st_size


def check_empty_directory(directory: Path, description: str) -> None:
    """Reject a directory with any entry other than hidden files and logs. `description` names the valid content."""
    names = [path.name for path in directory.glob("[!.]*") if path.name not in SYSTEM_NAMES]
    if names := [name for name in names if not name.endswith(LOG_SUFFIXES)]:
        raise InputError(f"{directory} is not empty (it has {min(names)}) and is not {description}: choose another")


def read_prefix(path: Path, byte_count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(byte_count)


def read_json(path: Path, max_bytes: int = MAX_JSON_BYTES) -> Any:
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path} is damaged: it is over the limit of {max_bytes:,} bytes")
    return parse_json(path.read_bytes(), path)


def parse_json(content: str | bytes, path: Path) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def check_file(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is a directory: pass its files" if path.is_dir() else f"no file at {path}")


def check_not_same_file(target: Path, source: Path) -> None:
    if target.exists() and target.samefile(source):
        raise InputError(f"{target} is the input file and will not be overwritten: choose another --out")


def get_cache_directory() -> Path:
    return Path(os.environ.get("GAUSSIANTOKEN_CACHE") or Path.home() / ".cache" / "gaussiantoken")


def check_format(header: object, name: str, version: int, path: str | os.PathLike[str]) -> None:
    """Reject a `header` whose format is not `name`, or whose format version is above `version`."""
    stored_version = header.get("format_version") if isinstance(header, dict) and header.get("format") == name else None
    if not isinstance(stored_version, int):
        raise InputError(f"{path} is not in the {name} format")
    if stored_version > version:
        raise InputError(
            f"{path} has format version {stored_version}, and this release reads up to {version}: upgrade gaussiantoken"
        )
