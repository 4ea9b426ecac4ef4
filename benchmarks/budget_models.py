"""Train the elastic model, its ablations and its fixed-count baselines for equal wall-clock time."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gaussiantoken import GaussianTokenizer
from gaussiantoken.config.loader import load_config
from gaussiantoken.config.schema import TrainConfig
from gaussiantoken.data.discovery import TRAINING_SPLITS, open_source
from gaussiantoken.data.holdout import select_holdout
from gaussiantoken.data.loaders import TrainingBatches
from gaussiantoken.models.model_card import make_training_record
from gaussiantoken.training.schedule import Schedule
from gaussiantoken.training.trainer import Trainer
from gaussiantoken.utils.distributed import DistributedContext

BATCH_SIZE = 128 if torch.cuda.is_available() else 16
SCHEDULE_STEPS = 10_000  # elapsed time is mapped onto this many steps
DENSE_ARGUMENTS = "small model.feature_dim=16 model.map_scale=4 train.learning_rate=3e-3 model.head_width=64"
DENSE_ARGUMENTS += " train.optimizer=adamw"  # as the elastic models
FIXED_COUNT_ARGUMENTS = "small-elastic model.partial_rounds=0 loss.rounds=0"
MODEL_ARGUMENTS = {
    "elastic": "small-elastic",
    "dense-16": f"{DENSE_ARGUMENTS} model.width=128 model.patch=8",
    "dense-32": f"{DENSE_ARGUMENTS} model.width=128 model.patch=8 model.gaussians_per_cell=2",
    "dense-64": f"{DENSE_ARGUMENTS} model.width=64",
    "dense-128": f"{DENSE_ARGUMENTS} model.width=64 model.gaussians_per_cell=2",
    "fixed-16": f"{FIXED_COUNT_ARGUMENTS} model.budgets=[16,16]",
    "fixed-32": f"{FIXED_COUNT_ARGUMENTS} model.budgets=[16,32]",
    "fixed-64": f"{FIXED_COUNT_ARGUMENTS} model.budgets=[16,32,64]",
    "fixed-128": f"{FIXED_COUNT_ARGUMENTS} model.budgets=[16,32,64,128]",
    **{rule: f"small-elastic model.additions={rule}" for rule in ("error", "uniform", "random")},
    "no-update": "small-elastic model.update_network=false",
    "unbounded": "small-elastic model.bounded_anisotropy=false",
}


@dataclass(frozen=True, kw_only=True)
class WallClockSchedule(Schedule):
    start_time: float
    seconds: float

    @property
    def progress(self) -> float:
        return (time.monotonic() - self.start_time) / self.seconds

    def get_learning_rate(self, step: int, config: TrainConfig) -> float:
        return super().get_learning_rate(int(self.steps * min(1.0, self.progress)), config)


def train_budget_model(name: str, data: str, output_directory: str, seconds: str) -> dict[str, Any]:
    """Train one model for `budget-rivals` on one thread, and save it in a subdirectory NAME of --out."""
    torch.set_num_threads(1)
    preset, *overrides = MODEL_ARGUMENTS[name].split()
    config, distributed = load_config(preset, [*overrides, f"train.batch_size={BATCH_SIZE}"]), DistributedContext()
    source = open_source(data, TRAINING_SPLITS)
    source.prepare()
    holdout = select_holdout(source)
    batches = TrainingBatches(
        source, holdout.training, config.data, config.model.image_size, 0, BATCH_SIZE, range(BATCH_SIZE)
    )
    torch.manual_seed(config.train.seed)
    warmup_steps = round(config.train.warmup * SCHEDULE_STEPS)
    trainer = Trainer(
        config, Schedule(SCHEDULE_STEPS, warmup_steps, 0), GaussianTokenizer(config.model), None, distributed
    )
    trainer.step(0, batches(0).pixels)  # compiles the kernels
    schedule = trainer.schedule = WallClockSchedule(
        SCHEDULE_STEPS, warmup_steps, 0, start_time=time.monotonic(), seconds=float(seconds)
    )
    steps = 1
    while schedule.progress < 1:
        trainer.step(steps, batches(steps).pixels)
        steps += 1
    model = trainer.ema.model
    record = make_training_record(config, len(holdout.training), steps, steps)
    record["settings"]["train.steps"] = steps
    model.provenance = {"kept_out": [holdout.record], "runs": [record]}
    model.save_pretrained(Path(output_directory, name))
    return {"settings": MODEL_ARGUMENTS[name], "steps": steps}
