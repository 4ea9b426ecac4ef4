"""Time start-up and each command, each in a new process."""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.pipeline import write_images
from benchmarks.timing import BenchmarkContext, Workload
from gaussiantoken import GaussianTokenizer

BUSY_PROCESS_COUNTS = (0, 2, 0, 2, 7)
RATE_KEY = "train/images_per_second"


def _make_process_runner(*arguments: object) -> Workload:
    """Return a function that runs Python. {} in `arguments` becomes the call's index, for a new output directory."""
    call_indices = count()

    def run_process() -> None:
        call_index = str(next(call_indices))
        expanded = [str(argument).replace("{}", call_index) for argument in arguments]
        subprocess.run([sys.executable, *expanded], check=True, capture_output=True)

    return run_process


def time_startup(context: BenchmarkContext) -> dict[str, Any]:
    imports = [
        "import torch",
        "import torch, gaussiantoken",
        "from gaussiantoken import GaussianTokenizer, Tokens, splat",
    ]
    workloads = {line: _make_process_runner("-c", line) for line in imports}
    return context.time_workloads(
        workloads | {"gaussiantoken --help": _make_process_runner("-m", "gaussiantoken", "--help")}
    )


def time_busy_training(context: BenchmarkContext) -> dict[str, Any]:
    """Measure the throughput of `train --config small`, alone and beside processes that never sleep."""
    step_count, results = 4 if context.is_smoke_test else 300, {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        data = write_images(Path(temporary_directory, "data"), "png", (32, 32), 1000)
        for index, busy_count in enumerate((0, 1) if context.is_smoke_test else BUSY_PROCESS_COUNTS):
            run = Path(temporary_directory, f"run{index}")
            arguments = ["train", "--config=small", f"--data={data}", f"--out={run}", f"train.steps={step_count}"]
            with _start_busy_processes(busy_count):
                _make_process_runner("-m", "gaussiantoken", *arguments, f"train.log_every={max(1, step_count // 10)}")()
            rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
            rate = statistics.median(row[RATE_KEY] for row in rows if RATE_KEY in row)
            results.setdefault(f"images per second, {busy_count} busy processes", []).append(round(rate, 1))
    return results


@contextmanager
def _start_busy_processes(process_count: int) -> Iterator[None]:
    with ExitStack() as cleanup:
        for _ in range(process_count):
            cleanup.callback(cleanup.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        yield


def time_commands(context: BenchmarkContext) -> dict[str, Any]:
    """Use `small`, or `small-discrete` for `encode` and `decode`. `convert` is timed if a checkpoint is given."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        model, output, run = root / "model", root / "out", root / "run{}"
        GaussianTokenizer.from_config("small").save_pretrained(model)
        data = write_images(root / "data", "png", (32, 32), 1000)
        large_image = write_images(root / "large", "jpg", (2000, 1500), 1) / "class" / "0.jpg"
        discrete, encoded = root / "discrete", root / "encoded"
        GaussianTokenizer.from_config("small-discrete").save_pretrained(discrete)
        commands = {
            "train, 100 steps": ["train", "--config=small", f"--data={data}", f"--out={run}", "train.steps=100"],
            "eval, 1,000 images": ["eval", "--model", model, "--data", data, "--metrics=psnr,ssim,utilization"],
            "reconstruct, 32 x 32": ["reconstruct", "--model", model, "--out", output, data / "class" / "0.png"],
            "reconstruct, 2000 x 1500": ["reconstruct", "--model", model, "--out", output, large_image],
            "encode, 1,000 images": ["encode", "--model", discrete, "--data", data, "--out", output / "shards{}"],
            "encode, 2000 x 1500": ["encode", "--model", discrete, "--out", encoded, large_image],
            "decode, 2000 x 1500": ["decode", "--model", discrete, "--out", output, encoded / "0.gtok"],
            "show, 2000 x 1500": ["show", large_image, "--out", output / "show.png"],
        }
        if context.checkpoint:
            commands["convert"] = ["convert", context.checkpoint, "--out", output / "converted{}"]
        return context.time_workloads(
            {name: _make_process_runner("-m", "gaussiantoken", *arguments) for name, arguments in commands.items()}
        )
