"""Configure malloc to retain freed memory.

By default glibc returns large freed blocks to the system, and the next batch page-faults on all of them again.
On the CPU that costs up to a quarter of a step.
"""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h
TRIM_THRESHOLD_BYTES = 1 << 30
MMAP_THRESHOLD_BYTES = 1 << 25  # glibc's documented maximum; larger blocks are still unmapped when freed


def configure_allocator() -> None:
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
        mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
