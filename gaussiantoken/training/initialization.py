"""Load a run's inputs and build its initial state: new, from a pretrained model, or from a checkpoint.

Call these functions on all ranks. Invalid input is refused before the run directory is modified.
"""

import logging
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from gaussiantoken.config.schema import Config, ModelConfig
from gaussiantoken.config.section import validate_settings
from gaussiantoken.data.discovery import TRAINING_SPLITS, DataSplits, open_on_all_ranks
from gaussiantoken.data.history import add_run
from gaussiantoken.data.holdout import Holdout, resume_holdout, select_holdout
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.data.spec import ImageData
from gaussiantoken.data.workers import resolve_worker_count
from gaussiantoken.errors import InputError
from gaussiantoken.evaluation.pretrained import load_lpips
from gaussiantoken.models.tokenizer import GaussianTokenizer
from gaussiantoken.training.logger import check_trackers
from gaussiantoken.training.resume import check_restart, restore_optimizer_settings, resume_schedule
from gaussiantoken.training.run_directory import Checkpoint, RunDirectory
from gaussiantoken.training.schedule import Schedule
from gaussiantoken.utils.distributed import DistributedContext
from gaussiantoken.utils.filesystem import expand_path
from vqgan_trunk.lpips import LPIPS

log = logging.getLogger(__name__)


class RunInputs(NamedTuple):
    source: ImageSource
    evaluation_sources: list[ImageSource]  # `source` may contain copies of their images
    lpips: LPIPS | None
    worker_count: int


class InitialState(NamedTuple):
    config: Config  # with the tokenizer's `model` section
    tokenizer: GaussianTokenizer
    holdout: Holdout
    schedule: Schedule
    checkpoint: Checkpoint | None
    discriminator_state: dict[str, Any] | None = None  # from the run that a new run fine-tunes


def check_settings(config: Config, rank_count: int) -> None:
    if config.train.batch_size % (rank_count * config.train.accumulation):
        raise InputError(
            f"train.batch_size={config.train.batch_size} is the global batch size, so it must be a multiple of "
            f"{rank_count} ranks times train.accumulation={config.train.accumulation}"
        )
    check_trackers(config.train.trackers)


def load_inputs(config: Config, data: ImageData, distributed: DistributedContext) -> RunInputs:
    source, *evaluation_sources = open_on_all_ranks(data, _open_sources, distributed)
    distributed.run_on_all_ranks(source.prepare)
    lpips = None
    if config.loss.lpips:
        lpips = distributed.run_on_all_ranks(lambda: load_lpips(config.loss.vgg_weights, "loss.vgg_weights=FILE"))
    return RunInputs(source, evaluation_sources, lpips, resolve_worker_count(config.data.workers, distributed.device))


def initialize_state(
    config: Config, inputs: RunInputs, directory: RunDirectory, distributed: DistributedContext, cleanup: ExitStack
) -> InitialState:
    """Lock `directory` until `cleanup` closes, and return the state from which the next step starts."""
    pretrained = holdout = None
    # A resumed run does not need `train.init_from` to exist. A new one is checked before its directory is created.
    if not distributed.run_on_main_rank(directory.get_latest_step):
        if config.train.init_from is not None:
            pretrained = distributed.run_on_all_ranks(lambda: _build_tokenizer(config, None))
        holdout = _select_run_holdout(inputs, pretrained, distributed)
    distributed.run_on_main_rank(lambda: directory.acquire_lock(cleanup))
    checkpoint = distributed.run_on_main_rank(lambda: directory.load_checkpoint(config.train.checkpoint_every))
    torch.manual_seed(config.train.seed)
    tokenizer = pretrained or distributed.run_on_all_ranks(lambda: _build_tokenizer(config, checkpoint))
    config = Config(**{**dict(config), "model": tokenizer.config})
    if checkpoint is not None:
        return _resume_state(config, tokenizer, checkpoint, inputs, distributed)
    holdout = holdout or _select_run_holdout(inputs, tokenizer, distributed)  # None if every checkpoint was damaged
    distributed.run_on_main_rank(lambda: check_restart(directory, config, holdout.record))
    tokenizer.provenance = add_run(tokenizer.provenance, holdout.record, holdout.provenance_entry)
    schedule = Schedule.from_config(config, len(holdout.training))
    discriminator_state = distributed.run_on_main_rank(lambda: _read_discriminator_state(config))
    return InitialState(config, tokenizer, holdout, schedule, None, discriminator_state)


def _resume_state(
    config: Config, model: GaussianTokenizer, checkpoint: Checkpoint, inputs: RunInputs, context: DistributedContext
) -> InitialState:
    config, unreadable_count = restore_optimizer_settings(config, checkpoint), len(checkpoint["unreadable"])
    holdout = context.run_on_main_rank(
        lambda: resume_holdout(inputs.source, checkpoint["data"], unreadable_count, inputs.worker_count)
    )
    model.provenance = checkpoint["provenance"]
    return InitialState(
        config, model, holdout, resume_schedule(checkpoint, config, holdout, context.world_size), checkpoint
    )


def _open_sources(splits: DataSplits) -> list[ImageSource]:
    """Return the train split, followed by the evaluation splits."""
    source = splits.open_split(splits.choose_split(TRAINING_SPLITS))
    splits.log_omissions()
    return [source, *splits.open_evaluation_files()]


def _select_run_holdout(inputs: RunInputs, model: GaussianTokenizer | None, distributed: DistributedContext) -> Holdout:
    provenance = model.provenance if model else {}
    return distributed.run_on_main_rank(
        lambda: select_holdout(inputs.source, provenance, inputs.evaluation_sources, inputs.worker_count)
    )


def _build_tokenizer(config: Config, checkpoint: Checkpoint | None) -> GaussianTokenizer:
    if (origin := config.train.init_from) is None:
        return GaussianTokenizer(config.model)
    if checkpoint is not None:
        return GaussianTokenizer(ModelConfig(**checkpoint["config"]["model"]))
    tokenizer = GaussianTokenizer.from_pretrained(origin)
    log.info("Fine-tuning %s%s, with its own architecture", "the decoder of " * config.train.decoder_only, origin)
    if config.model.shape_codebook_size not in (None, tokenizer.config.shape_codebook_size):
        tokenizer = _replace_shape_codebook(tokenizer, config, origin)
    validate_settings(Config, {**dict(config), "model": tokenizer.config}, origin)
    return tokenizer


def _read_discriminator_state(config: Config) -> dict[str, Any] | None:
    """Return the discriminator's weights and LeCam's EMAs, if `train.init_from` is a run that has matching ones."""
    if (origin := config.train.init_from) is None or not config.loss.gan:
        return None
    checkpoint = RunDirectory(expand_path(origin)).read_latest_checkpoint()
    if checkpoint is None or "discriminator" not in checkpoint["trainer"]:
        log.info("Initializing a new discriminator, since %s has no checkpoint with one", origin)
        return None
    if (width := checkpoint["config"]["loss"]["discriminator_width"]) != config.loss.discriminator_width:
        log.warning(
            "Initializing a new discriminator with loss.discriminator_width=%d. To continue that of %s, set it to %d",
            *(config.loss.discriminator_width, origin, width),
        )
        return None
    log.info("Continuing the discriminator of %s from step %d", origin, checkpoint["step"])
    return {name: checkpoint["trainer"][name] for name in ("discriminator", "lecam")}


def _replace_shape_codebook(tokenizer: GaussianTokenizer, config: Config, origin: str) -> GaussianTokenizer:
    """Return a copy of `tokenizer` with an untrained codebook of `config.model.shape_codebook_size` shapes."""
    if config.train.decoder_only:
        raise InputError("model.shape_codebook_size would change this model's tokens, which train.decoder_only keeps")
    log.info("Initializing a new codebook of %d shapes", config.model.shape_codebook_size)
    settings = tokenizer.config.model_dump() | {"shape_codebook_size": config.model.shape_codebook_size}
    discrete = GaussianTokenizer(validate_settings(ModelConfig, settings, origin))
    weights = {key: value for key, value in tokenizer.state_dict().items() if not key.startswith("quantizer.shapes.")}
    discrete.load_state_dict(discrete.state_dict() | weights)
    discrete.provenance = tokenizer.provenance
    return discrete
