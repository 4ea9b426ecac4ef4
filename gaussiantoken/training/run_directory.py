"""A run's directory: its lock, checkpoints and saved models. Accessed by the main rank only."""

import errno
import logging
import re
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from gaussiantoken.config.schema import Config
from gaussiantoken.config.yaml_files import write_yaml
from gaussiantoken.data.sources.directory import RUN_MARKER
from gaussiantoken.errors import InputError
from gaussiantoken.models.storage import RUN_CONFIG_FILE, RUN_MODEL_DIRECTORY, make_model_output
from gaussiantoken.utils.filesystem import check_format, open_atomic, read_prefix, remove_partial_files
from gaussiantoken.utils.out_of_memory import is_out_of_memory
from gaussiantoken.utils.outputs import SAVE_TIMEOUT, OutputDirectory, OutputKind

log = logging.getLogger(__name__)

FORMAT = "gaussiantoken.checkpoint"
FORMAT_VERSION = 1
CHECKPOINT_NAME_PATTERN = re.compile(r"step-(\d{8,})\.(pt|damaged)")
SIGNATURE_BYTES = 1024  # a checkpoint is an uncompressed zip file, and FORMAT is its first value

type Checkpoint = dict[str, Any]


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_path = path / RUN_MODEL_DIRECTORY
        self.best_model_path = path / "best"
        self.config_path = path / RUN_CONFIG_FILE
        self._checkpoints_path = path / "checkpoints"
        self._output = OutputDirectory(path, OutputKind("a run", lambda _: self._contains_run()), "training in")

    def check_usable(self) -> None:
        """Refuse a directory that is locked, is not writable, or contains something other than a run and logs."""
        self._output.check()

    def acquire_lock(self, cleanup: ExitStack) -> None:
        """Create the directory, lock it until `cleanup` closes, and remove a killed job's partial files."""
        cleanup.enter_context(self._output.acquire())
        for directory in (self.model_path, self.best_model_path):
            # This refuses an unrelated file before the first step, and completes an interrupted save.
            with make_model_output(directory).acquire(SAVE_TIMEOUT):
                remove_partial_files(directory)
        remove_partial_files(self._checkpoints_path)
        (self.path / RUN_MARKER).touch()

    def save_config(self, config: Config) -> None:
        with open_atomic(self.config_path) as file:
            write_yaml(config, file)

    def save_checkpoint(self, checkpoint: Checkpoint, keep_count: int) -> None:
        with open_atomic(self._checkpoints_path / f"step-{checkpoint['step']:08d}.pt") as file:
            try:
                torch.save({"format": FORMAT, "format_version": FORMAT_VERSION, **checkpoint}, file)
            except RuntimeError as error:  # torch raises this while handling a failed write's OSError
                raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
        for _, path in self._list_checkpoints("pt")[:-keep_count]:
            path.unlink()

    def get_latest_step(self) -> int:
        return max((step for step, _ in self._list_checkpoints("pt")), default=0)

    def load_checkpoint(self, checkpoint_interval: int) -> Checkpoint | None:
        """Return the newest valid checkpoint, or None if the run may start from step 0."""
        for _, path in reversed(self._list_checkpoints("pt")):
            if (checkpoint := _read_checkpoint(path, "it is renamed to .damaged, and its steps are lost")) is not None:
                return checkpoint
            path.replace(path.with_suffix(".damaged"))
        damaged_step = max((step for step, _ in self._list_checkpoints("damaged")), default=None)
        if self.model_path.exists() if damaged_step is None else damaged_step > checkpoint_interval:
            raise InputError(
                f"{self.path} has no valid checkpoint to resume from, and restarting would replace its model. "
                f"Choose another --out; train.init_from={self.path} initializes a new run from its weights"
            )
        return None

    def read_latest_checkpoint(self) -> Checkpoint | None:
        """Return the newest valid checkpoint, if any. This modifies nothing, so it needs no lock."""
        checkpoints = (_read_checkpoint(path, "it is skipped") for _, path in reversed(self._list_checkpoints("pt")))
        return next(filter(None, checkpoints), None)

    def _contains_run(self) -> bool:
        """Also check the checkpoints, because a copy of a run may lack the marker, which is a hidden file."""
        return (self.path / RUN_MARKER).exists() or any(
            FORMAT.encode() in read_prefix(path, SIGNATURE_BYTES) for _, path in self._list_checkpoints("pt")
        )

    def _list_checkpoints(self, suffix: str) -> list[tuple[int, Path]]:
        """Return the step and path of each checkpoint with `suffix`, in ascending order."""
        matches = {path: CHECKPOINT_NAME_PATTERN.fullmatch(path.name) for path in self._checkpoints_path.glob("*")}
        return sorted((int(match[1]), path) for path, match in matches.items() if match and match[2] == suffix)


def _read_checkpoint(path: Path, consequence: str) -> Checkpoint | None:
    """Return None for a damaged file, after a warning that ends with `consequence`."""
    try:
        with zipfile.ZipFile(path) as archive:
            # `torch.load` ignores the checksums, and reads no bytes for an entry marked as a directory.
            if archive.testzip() is not None or any(entry.external_attr for entry in archive.infolist()):
                raise zipfile.BadZipFile("an entry has a wrong checksum or attribute")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a corrupt file raises many exception types
        if is_out_of_memory(error) or getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise  # a memory or I/O error does not mean that the file is corrupt
        log.warning("%s is damaged (%.80s): %s", path, error, consequence)
        return None
    check_format(checkpoint, FORMAT, FORMAT_VERSION, path)
    return checkpoint
