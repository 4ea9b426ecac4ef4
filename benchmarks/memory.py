"""Measure the memory of function calls, and of commands in a new process. Linux only."""

import ctypes
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.timing import Workload

COMMAND = [sys.executable, "-m", "gaussiantoken"]


def measure_peak_increase(workload: Workload) -> float:
    """Return the peak increase of resident memory during `workload`, in megabytes."""

    def read_megabytes(field: str) -> float:
        return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024

    ctypes.CDLL(None).malloc_trim(0)  # otherwise the workload could reuse freed memory without raising the peak
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = read_megabytes("VmRSS")
    workload()
    return round(read_megabytes("VmHWM") - before, 2)


def _measure_command_peak(*arguments: object) -> int:
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"gaussiantoken {arguments[0]} failed")
    return usage.ru_maxrss // 1024


def _write_noise_images(directory: Path, count: int) -> Path:
    directory.mkdir()
    rng = np.random.default_rng(count)
    for index in range(count):
        Image.fromarray(rng.integers(0, 256, (32, 32, 3), dtype=np.uint8)).save(directory / f"{index}.bmp")
    return directory


def measure_evaluation_memory(model: str, network: str) -> dict[str, Any]:
    """Measure the peak memory of `eval --npz --fd-network NETWORK` on 5,000 and 50,000 image files."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["GAUSSIANTOKEN_CACHE"] = directory
        options = ["--metrics", "psnr,ssim,utilization", "--fd-network", network, "--npz", directory, "--model", model]
        return {
            f"megabytes at {count}": _measure_command_peak(
                "eval", *options, "--data", _write_noise_images(Path(directory) / str(count), count)
            )
            for count in (5_000, 50_000)
        }


def measure_training_memory(data: str) -> dict[str, Any]:
    """Measure resident memory over 5,000 steps of `small` with the GAN, validation, TensorBoard and checkpoints."""
    overrides = ["train.steps=5000", "loss.gan=0.1", "loss.discriminator_width=8"]
    overrides += ["train.validate_every=250", "train.checkpoint_every=250"]
    samples: dict[int, list[int]] = {}
    with tempfile.TemporaryDirectory() as directory:
        process = subprocess.Popen(
            [*COMMAND, "train", "--config", "small", "--data", data, "--out", directory, *overrides]
        )
        metrics_path = Path(directory) / "metrics.jsonl"
        while process.poll() is None:
            lines = metrics_path.read_text().split("\n")[:-1] if metrics_path.exists() else []
            if lines and (step := json.loads(lines[-1])["step"]) < 5000:
                page_count = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
                samples.setdefault(step // 500 * 500, []).append(page_count * os.sysconf("SC_PAGE_SIZE") >> 20)
            time.sleep(0.2)
    return {f"median megabytes from step {step}": int(np.median(values)) for step, values in samples.items()}
