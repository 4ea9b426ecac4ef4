"""Data worker processes. They ignore stop signals, and exit with the rank that started them."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from gaussiantoken.errors import InputError
from gaussiantoken.utils.compat import kill_loader_workers

# Terminals and schedulers send these to every process of a job. Workers must outlive the checkpoint that follows.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Python's default, a fork server, terminates on such a signal, and its workers are then reported dead. Forked workers
# also start faster, share the rank's file listing, and do not import the caller's script again.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
MAX_DEFAULT_WORKERS = 12


def get_default_worker_count(device: torch.device) -> int:
    """Return 0 on the CPU, where the networks use every core. With a GPU, divide the cores among the local ranks."""
    if device.type != "cuda":
        return 0
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(MAX_DEFAULT_WORKERS, core_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1))


def resolve_worker_count(worker_count: int | None, device: torch.device) -> int:
    return get_default_worker_count(device) if worker_count is None else worker_count


def prefetch_batches(
    load_batch: Callable[[Any], Any], keys: Sequence[Any], worker_count: int | None, device: torch.device
) -> Generator[Any, None, None]:
    """Yield `load_batch(key)` for each key in order, from worker processes. Close the generator to stop them."""
    worker_count = min(len(keys), resolve_worker_count(worker_count, device))
    loader = DataLoader(
        _CallableDataset(load_batch),
        batch_size=None,
        sampler=keys,
        num_workers=worker_count,
        pin_memory=device.type == "cuda",
        worker_init_fn=_initialize_worker,
        multiprocessing_context=START_METHOD if worker_count else None,
        generator=torch.Generator(),  # otherwise the loader advances the global generator
    )
    with _block_stop_signals():
        batches = iter(loader)
    try:
        for batch in batches:
            if isinstance(batch, InputError):
                raise batch
            yield batch
    finally:
        if worker_count:  # workers ignore the SIGTERM from torch and Python, so the interpreter would hang at exit
            kill_loader_workers(batches)


class _CallableDataset(Dataset):
    def __init__(self, load_batch: Callable[[Any], Any]) -> None:
        self.load_batch = load_batch

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.load_batch(key)
        except InputError as error:  # raised in a worker, its message would be wrapped in a traceback
            return error


@contextmanager
def _block_stop_signals() -> Iterator[None]:
    """Workers inherit the signal mask, which protects them until `_initialize_worker` has run."""
    if sys.platform == "win32":
        yield
        return
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _initialize_worker(worker_index: int) -> None:
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """torch checks the parent only between batches. A worker holds the rank's sockets and run lock until it exits."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
