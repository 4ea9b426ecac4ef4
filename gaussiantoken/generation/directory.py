"""A generator's directory: its training settings, the Trainer's checkpoints and the final model."""

import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel, TrainerCallback, TrainerState

from gaussiantoken.errors import InputError, TrainingError
from gaussiantoken.utils.filesystem import read_json, read_prefix, write_bytes
from gaussiantoken.utils.mappings import describe_changes
from gaussiantoken.utils.outputs import OutputDirectory, OutputGroup, OutputKind

SETTINGS_FILE = "recipe.json"
SETTINGS_DEFAULTS = {"label_dropout": 0.0}  # for the keys that earlier releases did not store
CHECKPOINT_NAME = re.compile(r"checkpoint-([1-9][0-9]*)")
MAX_CHECKPOINT_COUNT = 2
# safetensors and `torch.save` report a failed write with their own exception types, not OSError.
WRITE_ERROR = re.compile(r"I/O error|unexpected pos|PytorchStreamWriter|iostream")
# A substring of each file's first bytes, which also identifies a truncated file.
SIGNATURES = {
    "config.json": b'"gaussiantoken": {',
    "model.safetensors": b'"model.embed_tokens.weight"',
    "generation_config.json": b'"transformers_version"',
}
SIGNATURE_BYTES = 1 << 12


class GeneratorDirectory:
    """Use it on the main rank only."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._output = OutputDirectory(path, OutputKind("a generator", _has_settings), "training in")
        self.path = self._output.path
        self._model = OutputGroup(self.path, dict.fromkeys(SIGNATURES, OutputKind("a generator's", _has_signature)))

    @contextmanager
    def acquire(self, settings: dict[str, Any]) -> Iterator[None]:
        """Lock the directory and store `settings`. Raise if it already has a generator with other settings."""
        with self._output.acquire(), self._model.acquire():
            if not (self.path / SETTINGS_FILE).exists():
                write_bytes(self.path / SETTINGS_FILE, json.dumps(settings).encode())
            stored = self._read_settings()
            if changes := "; ".join(describe_changes(stored, stored | settings).values()):
                raise InputError(
                    f"cannot resume the generator in {self.path}: its settings differ ({changes}). "
                    "Restore them, or choose another --out"
                )
            yield

    def find_label_dropout(self) -> float | None:
        """Return the label dropout of the generator in this directory, or None if it has no generator yet."""
        self._output.check()
        return self._read_settings()["label_dropout"] if (self.path / SETTINGS_FILE).exists() else None

    @contextmanager
    def convert_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, RuntimeError) as error:
            if not WRITE_ERROR.search(str(error)):
                raise
            raise TrainingError(f"cannot write to {self.path}: {error}. Free disk space and rerun to resume") from error

    def find_newest_checkpoint(self) -> tuple[int, Path]:
        """Return the step and path of the newest complete checkpoint. The step is 0 if there is none."""
        return max((item for item in self._list_checkpoints() if _is_complete(item[1])), default=(0, self.path))

    def prune_checkpoints(self, step: int) -> None:
        for _, path in [item for item in self._list_checkpoints() if item[0] <= step][:-MAX_CHECKPOINT_COUNT]:
            shutil.rmtree(path, ignore_errors=True)

    def save_model(self, model: PreTrainedModel) -> None:
        model.save_pretrained(self._model.staging_directory)
        self._model.commit()

    def _read_settings(self) -> dict[str, Any]:
        return SETTINGS_DEFAULTS | read_json(self.path / SETTINGS_FILE)

    def _list_checkpoints(self) -> list[tuple[int, Path]]:
        matches = (CHECKPOINT_NAME.fullmatch(path.name) for path in self.path.iterdir())
        return sorted((int(match[1]), self.path / match[0]) for match in matches if match)


class CheckpointPruner(TrainerCallback):
    """The Trainer's `save_total_limit` would also delete a user's copy, such as checkpoint-500-best."""

    def __init__(self, directory: GeneratorDirectory) -> None:
        self._directory = directory

    def on_save(self, args: object, state: TrainerState, control: object, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            self._directory.prune_checkpoints(state.global_step)


def _has_settings(directory: Path) -> bool:
    match read_json(directory / SETTINGS_FILE):
        case {"model_id": str(), "shards": str()}:
            return True
    return False


def _has_signature(path: Path) -> bool:
    return SIGNATURES[path.name] in read_prefix(path, SIGNATURE_BYTES)


def _is_complete(checkpoint: Path) -> bool:
    """The Trainer does not write a checkpoint atomically."""
    try:
        read_json(checkpoint / "trainer_state.json")  # it is written last
        safe_open(checkpoint / "model.safetensors", "pt")
    except (OSError, InputError, SafetensorError):
        return False
    return all(map(zipfile.is_zipfile, checkpoint.glob("*.pt*")))
