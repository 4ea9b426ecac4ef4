"""Training run state, with its logging, validation and checkpointing."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from gaussiantoken.config.schema import Config
from gaussiantoken.data.loaders import TrainingBatches
from gaussiantoken.data.spec import ImageData
from gaussiantoken.errors import InputError, TrainingError
from gaussiantoken.models.model_card import make_training_record
from gaussiantoken.training.initialization import check_settings, initialize_state, load_inputs
from gaussiantoken.training.logger import MetricsLogger
from gaussiantoken.training.meters import MetricAccumulator
from gaussiantoken.training.run_directory import Checkpoint, RunDirectory
from gaussiantoken.training.trainer import Trainer
from gaussiantoken.training.validation import validate_model
from gaussiantoken.utils.distributed import DistributedContext

log = logging.getLogger(__name__)


class Run:
    """A new or resumed run. Call every public method on all ranks."""

    def __init__(self, config: Config, data: ImageData, output_directory: Path, cleanup: ExitStack) -> None:
        """Open the run in `output_directory`. Closing `cleanup` releases the directory's lock and the trackers."""
        self.distributed, self.directory = DistributedContext(), RunDirectory(output_directory)
        check_settings(config, self.distributed.world_size)
        self.distributed.run_on_main_rank(self.directory.check_usable)
        inputs = load_inputs(config, data, self.distributed)
        state = initialize_state(config, inputs, self.directory, self.distributed, cleanup)
        self.source, self.lpips = inputs.source, inputs.lpips
        self.config, self.holdout, self.schedule = state.config, state.holdout, state.schedule
        self.trainer = Trainer(self.config, self.schedule, state.tokenizer, self.lpips, self.distributed)
        self.accumulator = MetricAccumulator(self.distributed.device)
        self.step, self.best_loss = 0, math.inf  # `step` counts the completed steps
        self.decode_errors: set[str] = set()  # one message for each unreadable training image
        if state.checkpoint is not None:
            self._restore_checkpoint(state.checkpoint)
        if state.discriminator_state is not None:
            self.trainer.load_discriminator(state.discriminator_state)
        self._write_outputs(lambda: self._initialize_outputs(cleanup))

    def make_batches(self) -> TrainingBatches:
        config, seed, batch_size = self.config, self.config.train.seed, self.config.train.batch_size
        rows = range(batch_size)[self.distributed.get_rank_slice(batch_size)]
        indices = self.holdout.training
        return TrainingBatches(self.source, indices, config.data, config.model.image_size, seed, batch_size, rows)

    def log_metrics(self, decode_errors: set[str]) -> dict[str, float]:
        """Log and return the metrics since the last call. `decode_errors` holds this rank's messages since then."""
        metrics = self.accumulator.pop_metrics()
        if count := metrics.pop("discriminator_only_skips"):
            log.warning("Skipped %d discriminator updates with NaN or infinity by step %d", count, self.step)
        for message in sorted(set().union(*self.distributed.gather_objects(decode_errors)) - self.decode_errors):
            log.warning("Skipping an image: %s", message)
            self.decode_errors.add(message)
        metrics["learning_rate"] = self.schedule.get_learning_rate(self.step - 1, self.config.train)
        metrics["images_per_second"] = metrics.pop("steps_per_second") * self.config.train.batch_size
        metrics["unreadable_images"] = len(self.decode_errors)
        self._write_outputs(lambda: self.logger.log_metrics(self.step, "train", metrics))
        nonfinite_count = int(self.accumulator.max_consecutive_nonfinite_steps)
        if nonfinite_count >= min(self.config.train.max_bad_steps, self.schedule.steps):
            raise TrainingError(
                f"{nonfinite_count} steps in a row gave NaN or infinity, by step {self.step}. The weights and "
                "checkpoints are finite. Try train.precision=fp32, or a new run with a lower train.learning_rate"
            )
        if metrics["skipped_steps"]:
            log.warning("Skipped %d steps with NaN or infinity by step %d", metrics["skipped_steps"], self.step)
        return metrics

    def validate_ema(self) -> dict[str, float]:
        """Log and return the EMA model's validation metrics, and save it as the best model if its loss is lowest."""
        model, indices = self.trainer.ema.model, self.holdout.validation
        try:
            metrics, previews = validate_model(model, self.source, indices, self.lpips, self.distributed)
        except InputError as error:  # raising would lose the steps since the last checkpoint
            log.warning("Skipped the validation at step %d: %s", self.step, error)
            return {}
        self._write_outputs(lambda: self.logger.log_metrics(self.step, "validation", metrics))
        self._write_outputs(lambda: self.logger.log_images(self.step, previews))
        if metrics["loss"] < self.best_loss:
            self.best_loss = metrics["loss"]
            self._write_outputs(lambda: self._save_model(self.directory.best_model_path))
        return metrics

    def save_checkpoint(self) -> None:
        keep_count = self.config.train.keep_checkpoints
        self._write_outputs(lambda: self.directory.save_checkpoint(self._build_checkpoint(), keep_count))
        self._write_outputs(lambda: self._save_model(self.directory.model_path))

    def _build_checkpoint(self) -> Checkpoint:
        return {
            "step": self.step,
            "config": self.config.model_dump(mode="json"),
            "schedule": self.schedule.state_dict(),
            "data": self.holdout.state_dict(),
            "provenance": self.trainer.tokenizer.provenance,
            "ranks": self.distributed.world_size,
            "best_loss": self.best_loss,
            "bad_streak": int(self.accumulator.consecutive_nonfinite_steps),
            "unreadable": sorted(self.decode_errors),
            "trainer": self.trainer.state_dict(),
        }

    def _restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.trainer.load_state_dict(checkpoint["trainer"])
        self.step, self.best_loss = checkpoint["step"], checkpoint["best_loss"]
        self.decode_errors = set(checkpoint["unreadable"])
        self.accumulator.consecutive_nonfinite_steps.fill_(checkpoint["bad_streak"])

    def _initialize_outputs(self, cleanup: ExitStack) -> None:
        self.directory.save_config(self.config)
        self.logger = MetricsLogger(self.directory.path, self.config, self.step)
        cleanup.callback(self.logger.close)
        if self.step:  # the previous job may have been killed between saving its checkpoint and its model
            self._save_model(self.directory.model_path)

    def _save_model(self, path: Path) -> None:
        model, provenance = self.trainer.ema.model, self.trainer.tokenizer.provenance
        record = make_training_record(self.config, len(self.holdout.training), self.step, self.schedule.steps)
        model.provenance = provenance | {"runs": [*provenance.get("runs", []), record]}
        model.save_pretrained(path)

    def _write_outputs(self, write: Callable[[], None]) -> None:
        """Call `write` on the main rank. If it raises OSError, raise TrainingError on every rank."""
        try:
            self.distributed.run_on_main_rank(write)
        except OSError as error:
            saved_step = self.distributed.run_on_main_rank(self.directory.get_latest_step)
            raise TrainingError(
                f"cannot write to {self.directory.path} at step {self.step}: {error.strerror or error}. The steps "
                f"after {saved_step} are lost. Once the error is fixed, the same command resumes from step {saved_step}"
            ) from error
