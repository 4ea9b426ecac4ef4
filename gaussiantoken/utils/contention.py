"""Keep OpenMP's threads from spinning while other processes compete for the cores.

After each operator, the threads of torch and numba spin for milliseconds. On a busy machine that consumes the time
slice of the thread they wait for. GOMP_SPINCOUNT is read only when torch loads, and a low value slows an idle machine.
But libgomp spins only 100 times while it has more threads than cores, so an idle extra team disables spinning at run
time. The work is divided as before, so no result changes.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

POLL_SECONDS = 0.25
# Spinning stops above the first fraction of time that the caller waits for a core, and resumes below the second.
BUSY_FRACTION, IDLE_FRACTION = 0.15, 0.05


@contextmanager
def adapt_spinning() -> Iterator[None]:
    """Monitor the calling thread until the block exits. Without Linux and GNU OpenMP, this does nothing."""
    stats_path, thread_count = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat"), torch.get_num_threads()
    if thread_count == 1 or not stats_path.exists() or not hasattr(ctypes.CDLL(None), "GOMP_parallel"):
        yield
        return
    stop_event = threading.Event()
    monitor = threading.Thread(target=_monitor_contention, args=(stats_path, thread_count, stop_event), daemon=True)
    monitor.start()
    try:
        yield
    finally:
        stop_event.set()
        monitor.join()


def _monitor_contention(stats_path: Path, thread_count: int, stop_event: threading.Event) -> None:
    wait_fractions = _sample_wait_fractions(stats_path, stop_event)

    def run_idle_team() -> None:
        process, team_size = ctypes.CDLL(None), max(0, len(os.sched_getaffinity(0)) - thread_count) + 2
        process.GOMP_parallel(process.getpid, None, team_size, 0)  # the team lasts until this thread exits
        any(fraction < IDLE_FRACTION for fraction in wait_fractions)

    while any(fraction > BUSY_FRACTION for fraction in wait_fractions):
        team_thread = threading.Thread(target=run_idle_team, daemon=True)
        team_thread.start()
        team_thread.join()


def _sample_wait_fractions(stats_path: Path, stop_event: threading.Event) -> Iterator[float]:
    """Yield the fraction of each interval in which a thread was runnable but had no core, until `stop_event` is set."""

    def read_nanoseconds() -> tuple[int, int]:
        return int(stats_path.read_text().split()[1]), time.monotonic_ns()

    waited, now = read_nanoseconds()
    while not stop_event.wait(POLL_SECONDS):
        previous_waited, previous_now = waited, now
        waited, now = read_nanoseconds()
        yield (waited - previous_waited) / (now - previous_now)
