"""Exclusive locks on outputs. The operating system releases them when a process terminates."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from gaussiantoken.errors import InputError


class UnwritableOutputError(InputError, OSError):
    """No file can be created in the directory of an output."""


@contextmanager
def hold_lock(lock_path: Path, output: Path, timeout: float = 0, activity: str = "writing to") -> Iterator[None]:
    """Lock `output`, waiting up to `timeout` seconds. Creating `lock_path` also checks for write permission.

    On exit, remove the lock file, and any directory that was created for it and is still empty.
    """
    from filelock import FileLock, Timeout  # slow to import, and not needed to read a file

    lock = FileLock(lock_path)
    with ExitStack() as cleanup:
        try:
            missing_directories = list(takewhile(lambda directory: not directory.is_dir(), lock_path.parents))
            for directory in reversed(missing_directories):
                if os.path.lexists(directory) and not directory.is_dir():
                    raise NotADirectoryError(errno.ENOTDIR, f"{directory} is a file or a dangling link")
                directory.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, directory)
            lock.acquire(timeout=timeout)
        except Timeout:
            raise InputError(f"another job is {activity} {output}: wait for it, or choose another path") from None
        except OSError as error:
            raise UnwritableOutputError(f"cannot write to {output}: {error.strerror}. Choose another path") from error
        cleanup.callback(lock.release)
        try:
            yield
        finally:
            # Before the release: filelock rejects a lock on an unlinked file, so a waiting process creates a new one.
            with suppress(OSError):
                lock_path.unlink()


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
