"""The training loop: step, log, validate, save."""

import logging
import math
import re
import signal
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from gaussiantoken.config.loader import load_config
from gaussiantoken.config.schema import Config
from gaussiantoken.data.spec import DataLocation, ImageData
from gaussiantoken.data.workers import prefetch_batches
from gaussiantoken.errors import InputError
from gaussiantoken.training.run import Run
from gaussiantoken.training.signals import StopSignalHandler
from gaussiantoken.utils.contention import adapt_spinning
from gaussiantoken.utils.filesystem import expand_path
from gaussiantoken.utils.validation import parse_strings

log = logging.getLogger(__name__)


def train(
    config: Config | DataLocation, data: ImageData, output_directory: DataLocation, overrides: Sequence[str] = ()
) -> None:
    """Train a tokenizer, or resume the run in `output_directory`. Under a launcher, call it on every rank.

    Args:
        config: A preset's name, the path of a YAML file, or a `Config` from `load_config`. With `train.init_from`,
            that model's architecture replaces the `model` section, apart from `model.shape_codebook_size`.
        data: A path, as in `gaussiantoken train --data`; a map-style dataset without random transforms; or a mapping
            from split names to such datasets, such as a `DatasetDict`. docs/data.md lists the accepted items.
        output_directory: A new or empty directory, or that of a run to resume.
        overrides: Settings such as "train.steps=500", for a preset or a YAML file.

    Returns:
        None. `GaussianTokenizer.from_pretrained(output_directory)` loads the trained model.

    Raises:
        InputError: The settings or the data are invalid, or `output_directory` is locked, holds other files or holds
            an incompatible run. Also if `overrides` accompany a `Config`, or set `model.*` with `train.init_from`.
        FileNotFoundError: `config`, `data` or `train.init_from` does not exist.
        TrainingError: A write failed, or `train.max_bad_steps` consecutive steps gave NaN or infinity.
        SystemExit: SIGTERM or SIGINT arrived, and a checkpoint was saved. The code is 128 plus the signal's number.
    """
    config = _resolve_config(config, parse_strings("overrides", overrides))
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as cleanup:
        run = Run(config, data, expand_path(output_directory), cleanup)
        if run.step == run.schedule.steps:
            log.info("The run in %s has already finished its %d steps", output_directory, run.step)
            return
        _log_run_summary(run)
        stop_signal = _run_steps(run, cleanup)
    if run.decode_errors:
        log.warning("%d training images could not be read and were skipped", len(run.decode_errors))
    if stop_signal:
        signal_name = signal.Signals(stop_signal).name
        log.info("Stopped by %s and saved at step %d. The same command resumes", signal_name, run.step)
        raise SystemExit(128 + stop_signal)
    log.info("Finished %d steps. The model is in %s", run.step, output_directory)


def _resolve_config(config: Config | DataLocation, overrides: list[str]) -> Config:
    if isinstance(config, Config) and overrides:
        raise InputError("overrides apply to a preset or a YAML file, not to a Config: pass them to load_config")
    config = config if isinstance(config, Config) else load_config(config, overrides)
    conflicts = [override for override in overrides if re.match(r"\s*model\.(?!shape_codebook_size)", override)]
    if config.train.init_from and conflicts:
        raise InputError(f"train.init_from brings its own architecture, so {conflicts[0]} cannot apply")
    return config


def _run_steps(run: Run, cleanup: ExitStack) -> int:
    """Train until the last step and return 0, or until a stop signal and return its number."""
    settings, distributed, steps = run.config.train, run.distributed, run.schedule.steps
    signal_handler = cleanup.enter_context(StopSignalHandler(distributed))
    batches = prefetch_batches(run.make_batches(), range(run.step, steps), run.config.data.workers, distributed.device)
    cleanup.callback(batches.close)
    if distributed.device.type == "cpu":
        cleanup.enter_context(adapt_spinning())
    cleanup.enter_context(logging_redirect_tqdm([logging.getLogger("gaussiantoken")]))
    is_hidden = not distributed.is_main
    progress_bar = tqdm(desc="training", total=steps, initial=run.step, unit="step", mininterval=1, disable=is_hidden)
    cleanup.enter_context(progress_bar)
    postfix: dict[str, str] = {}
    decode_errors: set[str] = set()
    for batch in batches:
        run.accumulator.add_step(*run.trainer.step(run.step, batch.pixels))
        run.step += 1
        decode_errors.update(batch.decode_errors)

        is_last_step, stop_signal = run.step == steps, signal_handler.synchronize_signal()
        should_save = is_last_step or stop_signal or run.step % settings.checkpoint_every == 0
        # The set of metrics changes at `perceptual_start`, so a log entry ends there.
        if should_save or run.step % settings.log_every == 0 or run.step == run.schedule.perceptual_start:
            postfix["loss"] = f"{run.log_metrics(decode_errors).get('total', math.nan):.4f}"
            decode_errors.clear()
        if is_last_step or run.step % settings.validate_every == 0:
            postfix["psnr"] = f"{run.validate_ema().get('psnr', math.nan):.2f}"
        if should_save:
            run.save_checkpoint()
        progress_bar.set_postfix(postfix, refresh=False)
        progress_bar.update()
        if stop_signal and not is_last_step:
            return stop_signal
    return 0


def _log_run_summary(run: Run) -> None:
    parameter_count = sum(parameter.numel() for parameter in run.trainer.tokenizer.parameters())
    log.info("Found %s; %d are held out for validation", run.source.description, len(run.holdout.validation))
    if len(excluded := run.holdout.excluded):
        reason = "copies of held-out or evaluation images, or held out by the initial model"
        log.warning("Left out %d more, such as %s: %s", len(excluded), run.source.get_location(excluded[0]), reason)
    log.info(
        "Training %.2fM parameters for %d steps of %d images, on %d x %s in %s",
        *(parameter_count / 1e6, run.schedule.steps, run.config.train.batch_size),
        *(run.distributed.world_size, run.distributed.device.type, run.trainer.precision),
    )
    if run.trainer.compiled:
        log.info("The first step compiles the networks, which can take minutes; train.compile=false skips that")
    if run.step:
        log.info("Resuming from step %d", run.step)
