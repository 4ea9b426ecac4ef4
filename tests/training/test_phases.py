"""Training in phases, and runs whose preset has changed since their checkpoint."""

import json

import pytest
import torch

from gaussiantoken import InputError, load_config, train
from gaussiantoken.training.schedule import Schedule
from tests.helpers import GAN_OVERRIDES, QUICK_OVERRIDES, assert_same_state, load_last_checkpoint, make_quick_config
from tests.training.test_runs import train_until_step
from tests.training.test_trainer import PIXELS, make_trainer


class RecordingDistance(torch.nn.Module):
    call_count = 0

    def forward(self, images, targets):
        self.call_count += 1
        return (images - targets).abs().mean(dim=(1, 2, 3))


def test_lpips_and_the_discriminator_start_at_perceptual_start():
    distance = RecordingDistance()
    trainer = make_trainer(make_quick_config(*GAN_OVERRIDES, "loss.lpips=1", "loss.perceptual_start=0.5"), distance)
    pixel_trainer, initial_weight = make_trainer(make_quick_config()), trainer.discriminator[0].weight.clone()
    for step in range(5):
        for each in (trainer, pixel_trainer):
            each.step(step, PIXELS)
        weights = (each.tokenizer.decoder.conv_out.weight for each in (trainer, pixel_trainer))
        assert torch.equal(*weights) == torch.equal(trainer.discriminator[0].weight, initial_weight) == (step < 3)
    assert distance.call_count == 2


@pytest.mark.parametrize("last_step", [2, 3, 4])
def test_a_run_resumes_exactly_around_perceptual_start(last_step, image_directory, tmp_path):
    config = make_quick_config(*GAN_OVERRIDES, "loss.perceptual_start=0.5")
    train(config, image_directory, tmp_path / "whole")
    train_until_step(last_step, config, image_directory, tmp_path / "resumed")
    train(config, image_directory, tmp_path / "resumed")
    assert_same_state(*(load_last_checkpoint(tmp_path / name)["trainer"] for name in ("whole", "resumed")))
    rows = map(json.loads, (tmp_path / "whole" / "metrics.jsonl").read_text().splitlines())
    assert [(row["step"], "train/hinge" in row) for row in rows if "train/total" in row] == [(3, False), (6, True)]


def test_the_first_phase_needs_a_loss():
    with pytest.raises(InputError, match="before perceptual_start"):
        load_config("cifar100", ["loss.l1=0", "loss.perceptual_start=0.5"])


def test_a_stored_schedule_without_perceptual_start_has_one_phase():
    assert Schedule.from_state_dict({"steps": 9, "warmup_steps": 1, "gan_start": 2}).get_phase(0).is_perceptual


def test_a_run_keeps_its_optimizer_when_its_preset_changes(image_directory, tmp_path, caplog):
    earlier = [*GAN_OVERRIDES, "train.optimizer=adamw", "train.steps=8", "train.learning_rate=1e-3"]
    train(make_quick_config(*earlier), image_directory, tmp_path / "whole")
    train_until_step(4, make_quick_config(*earlier), image_directory, tmp_path / "resumed")
    current = [*QUICK_OVERRIDES, "loss.gan=0.1", "loss.perceptual_start=0.5"]
    train("small", image_directory, tmp_path / "resumed", current)
    assert "started with train.optimizer=adamw and keeps it" in caplog.text
    assert_same_state(*(load_last_checkpoint(tmp_path / name)["trainer"] for name in ("whole", "resumed")))

    train("small", image_directory, tmp_path / "resumed", [*current, "train.steps=10"])
    assert load_last_checkpoint(tmp_path / "resumed")["step"] == 10
