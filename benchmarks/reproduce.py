"""Train `cifar100` by the paper's schedule, evaluate it by both protocols, and compare with the published results."""

import argparse
import io
import json
import os
import signal
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from matplotlib.figure import Figure
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.timing import describe_machine
from gaussiantoken import GaussianTokenizer
from gaussiantoken.config.loader import load_config
from gaussiantoken.config.schema import Config
from gaussiantoken.data.png import SOFTWARE, make_png_output
from gaussiantoken.evaluation import evaluate
from gaussiantoken.evaluation.feature_extractors import load_fid_inception
from gaussiantoken.evaluation.protocols import PROTOCOLS
from gaussiantoken.training import train
from gaussiantoken.training.run_directory import RunDirectory
from gaussiantoken.utils.distributed import DistributedContext
from gaussiantoken.utils.outputs import OutputFile, OutputKind

PRESET = "cifar100"
PAPER_STEPS = 3900  # 30 epochs of 130 batches
PUBLISHED = {"training_images": 50_000, "count": 10_000, "rfid": 12.94, "psnr": 25.84, "ssim": 0.90}
RESULTS_FILE, CURVES_FILE, JOBS_FILE = "results.json", "curves.png", "jobs.jsonl"
RESULTS_KIND = OutputKind("a result of reproduce", lambda path: b'"authors_protocol"' in path.read_bytes())
# Each panel's title, and its keys in metrics.jsonl.
CURVES = {
    "L1": ["train/l1", "validation/l1"],
    "LPIPS": ["train/lpips", "validation/lpips"],
    "Adversarial losses": ["train/gan", "train/hinge"],
    "PSNR (dB), default protocol": ["validation/psnr"],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", required=True, help="CIFAR-100 in any layout, or cifar100 to download it")
    parser.add_argument("--out", type=Path, default=Path("runs/reproduce"), help="(default: %(default)s)")
    parser.add_argument("--seconds", type=_parse_seconds, help="stop training after this long; the command resumes")
    parser.add_argument("--vgg-weights", metavar="FILE", help="a local VGG16 for LPIPS")
    parser.add_argument("--inception-weights", metavar="FILE", help="a local copy of the standard weights for rFID")
    parser.add_argument("--fd-network", action="append", default=[], metavar="NAME", help="as in `gaussiantoken eval`")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="overrides of the paper's settings")


def reproduce_paper(options: argparse.Namespace) -> dict[str, Any]:
    """Train or resume, then write the results to the run directory. Under a launcher, call it on every rank."""
    overrides = [f"train.steps={PAPER_STEPS}", f"train.validate_every={PAPER_STEPS // 10}"]
    config = load_config(PRESET, [*overrides, f"loss.vgg_weights={options.vgg_weights or 'null'}", *options.overrides])
    directory, distributed = RunDirectory(options.out.expanduser()), DistributedContext()
    if options.inception_weights is not None:  # refuse an invalid file before training starts
        distributed.run_on_all_ranks(lambda: load_fid_inception(options.inception_weights, torch.device("cpu")))
    _train_and_record(config, options.data, directory, options.seconds, distributed)
    if not distributed.run_on_main_rank(directory.get_latest_step):
        sys.exit(f"error: --seconds {options.seconds:g} ended before the first step")

    tokenizer = GaussianTokenizer.from_pretrained(directory.model_path)
    weight_files = {"vgg_weights": options.vgg_weights, "inception_weights": options.inception_weights}
    evaluations = {
        name: evaluate(tokenizer, options.data, protocol=name, fd_networks=options.fd_network, **weight_files)
        for name in PROTOCOLS
    }

    def write_results() -> dict[str, Any]:
        record, rows = tokenizer.provenance["runs"][-1], _read_json_lines(directory.path / "metrics.jsonl")
        results = {
            "finished": record["step"] == record["steps"],
            "step": record["step"],
            "steps": record["steps"],
            "overrides": options.overrides,
            "training_images": record["images"],
            "published": PUBLISHED,
            **{f"{name}_protocol": evaluation for name, evaluation in evaluations.items()},
            "median_images_per_second": statistics.median(_select_series(rows, "train/images_per_second").values()),
            "skipped_steps": sum(_select_series(rows, "train/skipped_steps").values()),
            "jobs": _read_json_lines(directory.path / JOBS_FILE),
        }
        results_file, curves_file = (
            OutputFile(directory.path / RESULTS_FILE, RESULTS_KIND),
            make_png_output(directory.path / CURVES_FILE),
        )
        with results_file.acquire(), curves_file.acquire():
            results_file.write((json.dumps(results, indent=2) + "\n").encode())
            curves_file.write(plot_curves(rows, round(config.loss.gan_start * record["steps"])))
        print(format_summary(results), f"\nThe results and curves are in {directory.path}", sep="\n")
        return results

    return distributed.run_on_main_rank(write_results)


def format_summary(results: dict[str, Any]) -> str:
    columns = {name: results[name] for name in ("published", "authors_protocol", "default_protocol")}
    measured = columns["authors_protocol"]
    lines = [f"{'':24}" + "".join(f"{name.replace('_', ' '):>18}" for name in columns)]
    for metric in (name for name, value in measured.items() if not isinstance(value, dict)):
        values = (column.get(metric) for column in columns.values())
        lines.append(
            f"{metric:24}" + "".join(f"{'-' if value is None else format(value, '.5g'):>18}" for value in values)
        )
    lines += [f"{metric} was not measured: {reason}" for metric, reason in measured["unavailable"].items()]
    lines.append(
        f"{results['step']:,} of {results['steps']:,} steps on {results['training_images']:,} images "
        f"(the paper has {PUBLISHED['training_images']:,}), at {results['median_images_per_second']:,.1f} images/s"
    )
    lines += [f"The first step ended after {job['seconds_to_first_step']:.0f} s" for job in results["jobs"][:1]]
    return "\n".join([*lines, *["The run is unfinished: the same command resumes it"] * (not results["finished"])])


def plot_curves(rows: list[dict[str, Any]], gan_start: int) -> bytes:
    figure, file = Figure(figsize=(13, 3.2), layout="constrained"), io.BytesIO()
    for axes, (title, names) in zip(figure.subplots(1, len(CURVES)), CURVES.items(), strict=True):
        for name in names:
            series = _select_series(rows, name)
            axes.plot(list(series), list(series.values()), ".-" if name.startswith("validation") else "-", label=name)
        if gan_start < rows[-1]["step"]:
            axes.axvline(gan_start, color="gray", linestyle=":", label="GAN start")
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    figure.savefig(file, format="png", dpi=100, metadata={"Software": SOFTWARE})
    return file.getvalue()


def _train_and_record(
    config: Config, data: str, directory: RunDirectory, seconds: float | None, distributed: DistributedContext
) -> None:
    """Append this job's timings to `JOBS_FILE`, if it takes a step."""
    start_step, first_step_times = distributed.run_on_main_rank(directory.get_latest_step), []

    def record_first_step(*arguments: Any) -> None:
        if not first_step_times:
            torch.get_device_module(distributed.device).synchronize()
            first_step_times.append(time.time())

    try:
        with register_optimizer_step_post_hook(record_first_step), _stop_after(seconds):
            train(config, data, directory.path)
    finally:
        if distributed.is_main and (end_step := directory.get_latest_step()) > start_step and first_step_times:
            training_seconds = time.time() - first_step_times[0]  # with validations and checkpoints
            job = {
                "machine": describe_machine(distributed.device) | {"ranks": distributed.world_size},
                "steps": [start_step, end_step],
                "seconds_to_first_step": first_step_times[0] - psutil.Process().create_time(),
                "training_seconds": training_seconds,
                "images_per_second": (end_step - start_step - 1) * config.train.batch_size / training_seconds,
            }
            with (directory.path / JOBS_FILE).open("a") as file:
                file.write(json.dumps(job) + "\n")


@contextmanager
def _stop_after(seconds: float | None) -> Iterator[None]:
    """Send this process SIGTERM after `seconds`, at which `train` saves and exits, and suppress that exit."""
    expired = threading.Event()

    def send_signal() -> None:
        expired.set()
        os.kill(os.getpid(), signal.SIGTERM)

    timer = threading.Timer(seconds or 0, send_signal)
    previous_handler = signal.signal(signal.SIGTERM, lambda signum, frame: sys.exit(128 + signum))  # during set-up
    try:
        if seconds is not None:
            timer.start()
        yield
    except SystemExit:
        if not expired.is_set():
            raise
    finally:
        timer.cancel()
        signal.signal(signal.SIGTERM, previous_handler)


def _parse_seconds(text: str) -> float:
    if not 0 < float(text) < threading.TIMEOUT_MAX:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above zero")
    return float(text)


def _read_json_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _select_series(rows: list[dict[str, Any]], name: str) -> dict[int, float]:
    return {row["step"]: row[name] for row in rows if name in row}
