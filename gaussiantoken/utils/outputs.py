"""Outputs that are atomic, never overwrite unrelated files, are locked by one job, and can be resumed after a failure.

A job enters an output's `acquire()` before it starts computing, and writes inside that context. See docs/outputs.md.
"""

import filecmp
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from gaussiantoken.errors import InputError
from gaussiantoken.utils.filesystem import (
    PARTIAL_SUFFIX,
    check_empty_directory,
    check_writable,
    expand_path,
    open_atomic,
    remove_partial_files,
)
from gaussiantoken.utils.locks import hold_lock

HIDDEN_PREFIX = ".gaussiantoken"
# In seconds. A `save` method holds its lock only while it writes, and every rank of a job may call it with one path.
SAVE_TIMEOUT = 60.0


class OutputKind(NamedTuple):
    """How to recognize an earlier output, which may be replaced or continued."""

    description: str  # completes "it is not ..."
    matches: Callable[[Path], bool]  # may raise InputError for a file that it cannot parse


def check_output_file(path: Path, kind: OutputKind) -> None:
    """Reject `path` unless it is absent, an empty file such as `mktemp` creates, or a writable file of `kind`."""
    if check_writable(path) and not _is_of_kind(path, kind):
        raise InputError(
            f"{path} will not be overwritten, because it is not {kind.description}. "
            "Choose another path, or remove the file"
        )


class OutputFile:
    """One file. Other jobs may write other files in its directory."""

    def __init__(self, path: str | os.PathLike[str], kind: OutputKind) -> None:
        self.path, self.kind = expand_path(path), kind
        # A hash, because the name may already have the maximum length.
        self._hidden_stem = f"{HIDDEN_PREFIX}-{hashlib.sha256(os.fsencode(self.path.name)).hexdigest()[:16]}"

    @contextmanager
    def acquire(self, timeout: float = 0) -> Iterator[None]:
        check_output_file(self.path, self.kind)
        with self.lock(timeout):
            yield

    def lock(self, timeout: float) -> AbstractContextManager[None]:
        return hold_lock(self.path.with_name(f"{self._hidden_stem}.lock"), self.path, timeout)

    def write(self, content: bytes) -> None:
        check_output_file(self.path, self.kind)  # a file may have appeared since `acquire`
        # With a fixed temporary name, the next job removes a killed job's temporary file without listing the directory.
        with open_atomic(self.path, partial_stem=self._hidden_stem) as file:
            file.write(content)


class OutputGroup:
    """Files in one directory that are replaced as a unit. Other files in the directory are not touched.

    The job writes them into `staging_directory`. Renaming that to the pending directory commits them, and they then
    move to their final paths. If the job is killed during the move, `locate_committed_file` still finds all files, and
    the next job completes the move. The final paths never have files of two versions, and the first file in `kinds`
    is replaced atomically, so it is present whenever another one is.
    """

    def __init__(self, directory: str | os.PathLike[str], kinds: Mapping[str, OutputKind]) -> None:
        self.directory = expand_path(directory)
        self._files = [OutputFile(self.directory / name, kind) for name, kind in kinds.items()]
        self._pending_directory = _get_pending_directory(self.directory, next(iter(kinds)))
        self.staging_directory = self._pending_directory.with_suffix(PARTIAL_SUFFIX)

    def check(self) -> None:
        for file in reversed(self._files):  # an error about a model's config is clearer than one about its weights
            check_output_file(file.path, file.kind)

    @contextmanager
    def acquire(self, timeout: float = 0) -> Iterator[None]:
        with ExitStack() as cleanup:
            for file in self._files:
                cleanup.enter_context(file.lock(timeout))
            self.check()  # under the locks, so that it sees no other job's move
            self._move_pending_files()
            shutil.rmtree(self.staging_directory, ignore_errors=True)
            self.staging_directory.mkdir()
            cleanup.callback(shutil.rmtree, self.staging_directory, ignore_errors=True)
            yield

    def write(self, contents: Mapping[str, bytes]) -> None:
        """Stage and commit the content of each file, by name."""
        for name, content in contents.items():
            (self.staging_directory / name).write_bytes(content)
        self.commit()

    def commit(self) -> None:
        self.check()  # a file may have appeared since `acquire`
        for file in self._files:
            staged = self.staging_directory / file.path.name
            if file.path.exists() and filecmp.cmp(staged, file.path, shallow=False):
                staged.unlink()
            else:
                with staged.open("r+b") as content:
                    os.fsync(content.fileno())
        filecmp.clear_cache()  # its keys are paths, sizes and times, which a quick second commit can repeat
        self.staging_directory.rename(self._pending_directory)
        self._move_pending_files()

    def _move_pending_files(self) -> None:
        if not self._pending_directory.exists():
            return
        targets = [file.path for file in self._files if (self._pending_directory / file.path.name).exists()]
        for target in targets[1:]:
            target.unlink(missing_ok=True)
        for target in targets:
            (self._pending_directory / target.name).replace(target)
        shutil.rmtree(self._pending_directory)


def locate_committed_file(directory: Path, first_name: str, name: str) -> Path:
    """Return the path of the newest committed version of `name`, in the group whose first file is `first_name`."""
    pending = _get_pending_directory(directory, first_name) / name
    return pending if pending.exists() else directory / name


class OutputDirectory:
    """A directory that one job fills over time. It must be new, empty, or an earlier output of `kind`."""

    def __init__(self, path: str | os.PathLike[str], kind: OutputKind, activity: str = "writing to") -> None:
        self.path, self._kind, self._activity = expand_path(path), kind, activity

    def check(self) -> None:
        """Raise what `acquire` would raise now, for a job that lists its data before it acquires the directory."""
        with self.acquire():
            pass

    @contextmanager
    def acquire(self) -> Iterator[None]:
        with hold_lock(self.path / f"{HIDDEN_PREFIX}.lock", self.path, activity=self._activity):
            if not _is_of_kind(self.path, self._kind):
                check_empty_directory(self.path, self._kind.description)
            remove_partial_files(self.path)
            yield


def _is_of_kind(path: Path, kind: OutputKind) -> bool:
    try:
        return kind.matches(path)
    except (InputError, FileNotFoundError, IsADirectoryError):
        return False


def _get_pending_directory(directory: Path, first_name: str) -> Path:
    return directory / f"{HIDDEN_PREFIX}-{first_name}.pending"
