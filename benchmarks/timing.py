"""Interleaved timing of functions, and a description of the machine."""

import os
import platform
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

MIN_ROUNDS = 5
SECONDS_PER_SAMPLE = 0.02

Workload = Callable[[], Any]


class BenchmarkContext(NamedTuple):
    """The device and the command-line options that each benchmark receives."""

    device: torch.device
    is_smoke_test: bool  # use minimal sizes and two rounds
    data: str | None = None
    vgg_weights: str | None = None
    checkpoint: str | None = None

    def time_workloads(self, workloads: dict[str, Workload], min_seconds: float = 2.0) -> dict[str, Any]:
        """Return each workload's median and quartiles in milliseconds, and its median's ratio to the first one's.

        The workloads are interleaved, so that drift in the machine's speed affects all equally.
        """
        call_counts = {}
        for name, workload in workloads.items():
            self._measure_seconds(workload)  # warm-up: compiles and fills caches
            call_counts[name] = max(1, round(SECONDS_PER_SAMPLE / self._measure_seconds(workload)))
        samples: dict[str, list[float]] = {name: [] for name in workloads}
        deadline, round_count = time.perf_counter() + (0 if self.is_smoke_test else min_seconds), 0
        while round_count < (2 if self.is_smoke_test else MIN_ROUNDS) or time.perf_counter() < deadline:
            for name, workload in workloads.items():
                samples[name].append(1000 * self._measure_seconds(workload, call_counts[name]))
            round_count += 1
        baseline = statistics.median(next(iter(samples.values())))
        return {name: _summarize_times(times, baseline) for name, times in samples.items()}

    def _measure_seconds(self, workload: Workload, call_count: int = 1) -> float:
        """Return the mean time of one call, synchronizing the device before and after."""
        torch.get_device_module(self.device).synchronize()
        start = time.perf_counter()
        for _ in range(call_count):
            workload()
        torch.get_device_module(self.device).synchronize()
        return (time.perf_counter() - start) / call_count


class TimeoutInterrupt(BaseException):
    """Like `KeyboardInterrupt`, it passes through the exception handlers of the measured libraries."""


@contextmanager
def limit_duration(seconds: float) -> Iterator[None]:
    """Raise `TimeoutInterrupt` in the main thread after `seconds`. Zero sets no limit."""

    def raise_timeout(*_: object) -> None:
        raise TimeoutInterrupt

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def _summarize_times(times: list[float], baseline: float) -> dict[str, Any]:
    lower, median, upper = (float(f"{value:.4g}") for value in statistics.quantiles(times, n=4, method="inclusive"))
    return {"ms": median, "quartiles": [lower, upper], "ratio": round(median / baseline, 2)}


def describe_machine(device: torch.device) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.processor())
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return {
        "gpu": gpu,
        "cpu": cpu,
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
