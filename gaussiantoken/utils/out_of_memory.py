"""Recognize a failed allocation, which most dependencies report as a plain RuntimeError."""

import errno
import re

OUT_OF_MEMORY_PATTERN = re.compile(
    r"out of memory|can't allocate memory|cannot allocate memory|not enough memory|bad_alloc|_STATUS_ALLOC_FAILED"
    r"|^could not create a primitive$"  # oneDNN, when it cannot map memory for a convolution's code
    r"|DataLoader worker .* is killed by signal: Killed",  # by the kernel's OOM killer
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error`, or an error that it was raised from, reports a failed CPU or GPU allocation."""
    return (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and OUT_OF_MEMORY_PATTERN.search(str(error)) is not None)
        or (error.__cause__ is not None and is_out_of_memory(error.__cause__))
    )
