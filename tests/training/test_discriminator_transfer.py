"""The discriminator with which a fine-tuning run starts."""

import copy
import logging
import shutil

import pytest
import torch

from gaussiantoken import train
from gaussiantoken.training.trainer import Trainer
from tests.helpers import GAN_OVERRIDES, assert_same_state, load_last_checkpoint, make_quick_config
from tests.training.test_runs import train_until_step


@pytest.fixture(scope="module")
def base_run(image_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    train(make_quick_config(*GAN_OVERRIDES, "train.steps=4", "train.checkpoint_every=2"), image_directory, directory)
    return directory


@pytest.fixture
def fine_tune(image_directory, tmp_path, monkeypatch, caplog):
    """Return a function that fine-tunes for one step, and returns the trainer's state before that step."""
    caplog.set_level(logging.INFO, "gaussiantoken")
    step, states = Trainer.step, []

    def record_state(self, *arguments):
        states.append(copy.deepcopy(self.state_dict()))
        return step(self, *arguments)

    def run_one_step(origin, *overrides):
        monkeypatch.setattr(Trainer, "step", record_state)
        config = make_quick_config(*GAN_OVERRIDES, f"train.init_from={origin}", "train.steps=1", *overrides)
        train(config, image_directory, tmp_path / "tuned")
        return states[0]

    return run_one_step


def test_discriminator_and_lecam_continue_with_a_new_optimizer(base_run, fine_tune):
    state, expected = fine_tune(base_run), load_last_checkpoint(base_run)["trainer"]
    assert expected["lecam"]["running_means"].all()
    assert_same_state(state["discriminator"], expected["discriminator"])
    assert_same_state(state["lecam"], expected["lecam"])
    assert state["discriminator_optimizer"]["adam"]["state"] == {}


def test_damaged_checkpoint_is_skipped_and_not_renamed(base_run, fine_tune, tmp_path, caplog):
    previous, newest = sorted(shutil.copytree(base_run, tmp_path / "base").glob("checkpoints/*"))
    newest.write_bytes(b"")
    expected = torch.load(previous, weights_only=True)["trainer"]["discriminator"]
    assert_same_state(fine_tune(tmp_path / "base")["discriminator"], expected)
    assert newest.exists() and "is damaged" in caplog.text


@pytest.mark.parametrize(
    ("subdirectory", "width", "message"), [("model", 4, "has no checkpoint with one"), ("", 8, "set it to 4")]
)
def test_discriminator_is_new_for_a_model_or_another_width(base_run, fine_tune, caplog, subdirectory, width, message):
    state = fine_tune(base_run / subdirectory, f"loss.discriminator_width={width}")
    assert not state["lecam"]["running_means"].any() and message in caplog.text


def test_fine_tuning_resumes_exactly_without_the_initial_run(base_run, image_directory, tmp_path):
    origin = shutil.copytree(base_run, tmp_path / "base")
    config = make_quick_config(*GAN_OVERRIDES, f"train.init_from={origin}")
    train(config, image_directory, tmp_path / "uninterrupted")
    train_until_step(3, config, image_directory, tmp_path / "resumed")
    shutil.rmtree(origin)
    train(config, image_directory, tmp_path / "resumed")
    assert_same_state(load_last_checkpoint(tmp_path / "resumed"), load_last_checkpoint(tmp_path / "uninterrupted"))
