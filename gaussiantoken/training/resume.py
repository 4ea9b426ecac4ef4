"""Check that a config may resume or restart an existing run, and log the differences."""

import logging
import math
from dataclasses import replace
from operator import attrgetter

from gaussiantoken.config.loader import load_config
from gaussiantoken.config.schema import Config
from gaussiantoken.config.section import validate_settings
from gaussiantoken.data.history import HoldoutRecord
from gaussiantoken.data.holdout import Holdout
from gaussiantoken.errors import InputError
from gaussiantoken.models.storage import CONFIG_FILE, read_model
from gaussiantoken.training.run_directory import Checkpoint, RunDirectory
from gaussiantoken.training.schedule import Schedule
from gaussiantoken.utils.mappings import describe_changes, flatten_sections

log = logging.getLogger(__name__)

# These control execution and monitoring. They change neither the data nor the objective.
MUTABLE_ON_RESUME = {
    "data.workers",
    "loss.vgg_weights",
    "train.accumulation",
    "train.activation_checkpointing",
    "train.checkpoint_every",
    "train.compile",
    "train.keep_checkpoints",
    "train.log_every",
    "train.max_bad_steps",
    "train.precision",
    "train.trackers",
    "train.validate_every",
}
OPTIMIZER_KEYS = ["train.optimizer", "train.learning_rate", "loss.perceptual_start", "loss.gan_start"]
DURATION_KEYS = {"train.steps", "train.epochs"}


def restore_optimizer_settings(config: Config, checkpoint: Checkpoint) -> Config:
    """Return `config` with the checkpoint's schedule and optimizer, since a preset's can change between releases.

    Presets that moved from AdamW to Muon also changed their learning rate, loss phases and duration, so an AdamW run
    keeps those too. Only a longer duration applies.
    """
    saved = validate_settings(Config, checkpoint["config"], "the checkpoint")
    keys = ["train.schedule"]
    if (saved.train.optimizer, config.train.optimizer) == ("adamw", "muon"):
        keys += OPTIMIZER_KEYS + ["train.steps"] * ((config.train.steps or math.inf) < (saved.train.steps or 0))
    for key in keys:
        if (value := attrgetter(key)(saved)) != attrgetter(key)(config):
            log.warning("The run started with %s=%s and keeps it", key, value)
            section, name = key.split(".")
            config = config.model_copy(update={section: getattr(config, section).model_copy(update={name: value})})
    return config


def resume_schedule(checkpoint: Checkpoint, config: Config, holdout: Holdout, rank_count: int) -> Schedule:
    """Return the checkpoint's schedule, extended if `config` has more steps. Refuse an incompatible `config`."""
    changes = _diff_configs(validate_settings(Config, checkpoint["config"], "the checkpoint"), config)
    schedule = Schedule.from_state_dict(checkpoint["schedule"])
    is_duration_changed = DURATION_KEYS & changes.keys()
    steps = Schedule.from_config(config, len(holdout.training)).steps if is_duration_changed else schedule.steps
    _check_changes(changes, MUTABLE_ON_RESUME | DURATION_KEYS if steps >= schedule.steps else MUTABLE_ON_RESUME)
    if rank_count != checkpoint["ranks"]:
        changes["ranks"] = f"ranks: {checkpoint['ranks']} -> {rank_count}, with the same global batch"
    if len(holdout.name_hashes) != len(checkpoint["data"]["names"]):
        changes["images"] = f"images: {len(checkpoint['data']['names'])} -> {len(holdout.name_hashes)}, in a new order"
    for change in changes.values():
        log.info("Changed since the checkpoint: %s", change)
    if steps > schedule.steps:
        log.info(
            "train.steps increases from %d to %d steps, which extends the learning rate decay", schedule.steps, steps
        )
    return replace(schedule, steps=steps)  # the warm-up and the starts of the losses keep their steps


def check_restart(directory: RunDirectory, config: Config, holdout_record: HoldoutRecord) -> None:
    """Allow a restart from step 0 to replace saved models only if it has the same config and images."""
    for model_path in (directory.model_path, directory.best_model_path):
        if (model_path / CONFIG_FILE).exists():
            changes = _diff_configs(load_config(directory.config_path), config)
            _check_changes(changes, MUTABLE_ON_RESUME | {"train.schedule"})
            if read_model(model_path).provenance.get("kept_out", [])[:1] != [holdout_record]:
                raise InputError(f"{model_path} was trained on other images: choose another --out")


def _diff_configs(saved: Config, current: Config) -> dict[str, str]:
    return describe_changes(flatten_sections(saved.model_dump()), flatten_sections(current.model_dump()))


def _check_changes(changes: dict[str, str], mutable_keys: set[str]) -> None:
    if incompatible := [change for key, change in changes.items() if key not in mutable_keys]:
        raise InputError(
            "cannot resume: the config differs from that of the run in the output directory "
            f"({'; '.join(incompatible)}). Restore these values, or choose another --out"
        )
