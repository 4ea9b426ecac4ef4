"""Everything that changes over a run, as functions of the step. Steps count from 0."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gaussiantoken.config.schema import Config, TrainConfig

INITIAL_LEARNING_RATE = 1e-6


class Phase(NamedTuple):
    is_perceptual: bool  # whether LPIPS and the discriminator run
    is_adversarial: bool  # whether the discriminator's logits then reach the tokenizer's loss


@dataclass(frozen=True)
class Schedule:
    steps: int
    warmup_steps: int
    gan_start: int
    perceptual_start: int = 0

    @classmethod
    def from_config(cls, config: Config, image_count: int) -> "Schedule":
        steps = config.train.steps or math.ceil(config.train.epochs * image_count / config.train.batch_size)
        fractions = config.train.warmup, config.loss.gan_start, config.loss.perceptual_start
        return cls(steps, *(round(fraction * steps) for fraction in fractions))

    @classmethod
    def from_state_dict(cls, state: dict[str, int]) -> "Schedule":
        return cls(state["steps"], state["warmup_steps"], state["gan_start"], state.get("perceptual_start", 0))

    def state_dict(self) -> dict[str, int]:
        state = {"steps": self.steps, "warmup_steps": self.warmup_steps, "gan_start": self.gan_start}
        return state | {"perceptual_start": self.perceptual_start}

    def get_phase(self, step: int) -> Phase:
        return Phase(step >= self.perceptual_start, step >= self.gan_start)

    def get_learning_rate(self, step: int, config: TrainConfig) -> float:
        """Return the value of a linear warm-up to the peak, then a cosine decay to zero."""
        peak = config.learning_rate
        if step < self.warmup_steps:
            initial = min(INITIAL_LEARNING_RATE, peak)
            return initial + (peak - initial) * step / self.warmup_steps
        start = 0 if config.schedule == "authors" else self.warmup_steps  # their cosine spans the warm-up too
        return peak * (1 + math.cos(math.pi * (step - start) / max(1, self.steps - start))) / 2


def get_ema_decay(step: int, max_decay: float) -> float:
    """The EMA spans about the last tenth of the steps so far, so that the initial weights vanish in a short run."""
    return min(max_decay, (1 + step) / (10 + step))


def get_step_seed(seed: int, step: int, rank: int) -> int:
    """Return the seed of dropout and code restarts. Seeding every step leaves no RNG state to save."""
    return int(np.random.SeedSequence([seed, 2, step, rank]).generate_state(1)[0])
