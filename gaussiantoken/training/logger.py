"""Write metrics and images to metrics.jsonl and accelerate's trackers. Used on the main rank only."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from PIL import Image

from gaussiantoken.config.schema import Config
from gaussiantoken.errors import InputError
from gaussiantoken.utils.filesystem import write_bytes


def check_trackers(names: Sequence[str]) -> None:
    """Raise InputError for a tracker that is unknown or not installed. accelerate would ignore the latter."""
    installed = [str(tracker_type) for tracker_type in get_available_trackers()]
    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            choices = ", ".join(LOGGER_TYPE_TO_CLASS)
            raise InputError(f"unknown tracker {name!r} in train.trackers: choose from {choices}")
        if name not in installed:
            raise InputError(f"train.trackers names {name}, whose package is not installed")


class MetricsLogger:
    def __init__(self, directory: Path, config: Config, step: int) -> None:
        """Continue the log after `step`, discarding entries that an interrupted job wrote for later steps."""
        self.path = directory / "metrics.jsonl"
        lines = self.path.read_bytes().splitlines(keepends=True) if self.path.exists() else []
        write_bytes(self.path, b"".join(line for line in lines if _should_keep_line(line, step)))
        self.trackers = [_start_tracker(name, directory, config, step) for name in config.train.trackers]

    def log_metrics(self, step: int, prefix: str, metrics: dict[str, float]) -> None:
        entries = {f"{prefix}/{name}": value for name, value in metrics.items()}
        with self.path.open("a") as file:
            file.write(json.dumps({"step": step, **entries}) + "\n")
        for tracker in self.trackers:
            tracker.log(entries, step=step)

    def log_images(self, step: int, images: dict[str, Image.Image]) -> None:
        for tracker in self.trackers:
            if tracker.name == "tensorboard":
                batches = {name: np.asarray(image)[None] for name, image in images.items()}
                tracker.log_images(batches, step, dataformats="NHWC")
            elif tracker.name == "wandb":
                tracker.log_images({name: [image] for name, image in images.items()}, step)

    def close(self) -> None:
        for tracker in self.trackers:
            with suppress(OSError):  # an earlier write has already reported a full disk
                tracker.finish()


def _start_tracker(name: str, directory: Path, config: Config, step: int) -> Any:
    tracker_class: Any = LOGGER_TYPE_TO_CLASS[name]
    options = {"logging_dir": directory} if tracker_class.requires_logging_directory else {}
    if name == "tensorboard":
        tracker = tracker_class("tensorboard", **options, purge_step=step + 1)
    else:
        tracker = tracker_class(directory.resolve().name, **options)
    tracker.start()
    if name != "tensorboard":  # TensorBoard would create a second, empty run for the config
        tracker.store_init_configuration(config.model_dump(mode="json"))
    return tracker


def _should_keep_line(line: bytes, last_step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= last_step
    except ValueError:  # truncated by SIGKILL or a full disk
        return False
