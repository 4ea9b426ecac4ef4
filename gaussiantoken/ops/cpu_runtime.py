"""Compile numba kernels, and run them on torch's thread count."""

import threading
from collections.abc import Callable
from typing import Any

import numba
import torch
from torch import Tensor

EMPTY_CHUNK_COUNT = 1 << 40  # a kernel must do nothing for the first of this many chunks

# numba's fallback thread pool aborts the process if two threads enter it at once.
_pool_lock = threading.Lock()


def compile_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    # These fast-math flags allow vector sums but keep NaN and infinity.
    options = {"fastmath": {"contract", "reassoc", "nsz"}, "nogil": True, "error_model": "numpy", **options}

    def compile_lazily(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # neither the package directory nor the user's cache is writable
            return numba.njit(**options)(function)

    return compile_lazily


def run_kernel(chunk_kernel: Any, parallel_kernel: Any, tensors: list[Tensor], chunks_per_thread: int = 1) -> None:
    arrays = [tensor.detach().numpy() for tensor in tensors]
    thread_count = torch.get_num_threads()
    if thread_count == 1:  # as in a forked DataLoader worker, where the parent's thread pool must not be used
        for chunk in range(chunks_per_thread):
            chunk_kernel(chunk, chunks_per_thread, *arrays)
        return
    # Run an empty chunk to load `chunk_kernel` first. `parallel_kernel` then links to it instead of its own cached
    # copy, which was optimized a second time and sums in a different order.
    chunk_kernel(0, EMPTY_CHUNK_COUNT, *arrays)
    with _pool_lock:
        numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
        parallel_kernel(thread_count * chunks_per_thread, *arrays)
        torch.set_num_threads(thread_count)  # numba resets the thread count of the shared OpenMP runtime at start-up
