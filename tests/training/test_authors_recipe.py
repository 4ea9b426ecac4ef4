"""The paper's presets match the authors' initialization and schedules."""

import math

import pytest
import torch
from timm.scheduler import create_scheduler_v2

from gaussiantoken import GaussianTokenizer
from gaussiantoken.config.loader import list_presets, load_config
from gaussiantoken.training import train
from gaussiantoken.training.schedule import Schedule
from tests.helpers import (
    MODEL_VARIANTS,
    assert_same_state,
    load_last_checkpoint,
    make_tiny_tokenizer,
    read_logged_metric,
)

SHORT_RUN_OVERRIDES = [
    *MODEL_VARIANTS["query"][1],
    "loss.lpips=0",
    "loss.gan=0",
    "train.batch_size=2",
    "train.log_every=1",
]


def test_only_presets_of_the_paper_use_its_schedule():
    own_presets = ("small", "photo", "imagenet-pursuit")
    assert all(
        (load_config(name).train.schedule == "authors") != name.startswith(own_presets) for name in list_presets()
    )


def test_learning_rate_equals_the_timm_cosine_schedule():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2e-4)
    settings = {"warmup_epochs": 1, "warmup_lr": 1e-6, "min_lr": 0, "step_on_epochs": False, "updates_per_epoch": 130}
    scheduler, _ = create_scheduler_v2(optimizer, "cosine", num_epochs=30, **settings)
    config = load_config("cifar100", ["train.steps=3900"])
    schedule = Schedule.from_config(config, image_count=50_000)
    assert schedule == Schedule(steps=3900, warmup_steps=130, gan_start=650)
    for step in range(3900):
        scheduler.step_update(step)
        assert schedule.get_learning_rate(step, config.train) == pytest.approx(optimizer.param_groups[0]["lr"])


def test_layers_and_rounds_are_initialized_as_independent_copies():
    head = make_tiny_tokenizer("query").head
    for first, *others in (head.memory_layers, head.rounds, head.rounds[0].layers):
        for other in others:
            assert_same_state(other.state_dict(), first.state_dict())
            assert not set(map(id, other.parameters())) & set(map(id, first.parameters()))


def test_attention_matrices_are_initialized_xavier_uniform():
    head = GaussianTokenizer.from_config("cifar100", ["model.width=32"]).head
    modules = {"projection": head.projection, "memory": head.memory_layers[0], "query": head.rounds[0].layers[0]}
    for name, weight in torch.nn.ModuleDict(modules).named_parameters():
        if weight.ndim > 1:
            bound = 0 if "to_offsets" in name or "to_logits" in name else math.sqrt(6 / sum(weight.shape[:2]))
            assert weight.abs().max().item() == pytest.approx(bound, rel=0.01), name
    assert not head.projection[0].bias.any() and not head.anchors[:, 4].any() and head.anchors[:, :4].all()


@pytest.mark.parametrize(
    ("initial_max_scale", "mean_scale", "accept", "expected"),
    [(4, 1, True, 4 - 1e-5), (4, 3.05, True, 4 - 1e-3), (4, math.nan, False, 4), (3.0001, 3, True, 3), (2, 2, True, 2)],
)
def test_adapt_max_scale_decays_with_the_mean_scale(initial_max_scale, mean_scale, accept, expected):
    head = make_tiny_tokenizer("query").head
    head.max_scale.fill_(initial_max_scale)
    head.adapt_max_scale(torch.tensor(float(mean_scale)), torch.tensor(accept))
    assert head.max_scale.item() == pytest.approx(expected, abs=1e-6)


def test_training_applies_the_authors_scale_schedule(image_directory, tmp_path):
    train(load_config("cifar100", [*SHORT_RUN_OVERRIDES, "train.steps=3"]), image_directory, tmp_path)
    expected = 4.0
    for mean_scale in read_logged_metric(tmp_path, "train/mean_scale").values():
        expected -= 1e-3 * max(mean_scale - (0.1 + expected) / 2, 0.01)
    assert load_last_checkpoint(tmp_path)["trainer"]["tokenizer"]["head.max_scale"].item() == pytest.approx(
        expected, abs=1e-6
    )


def test_checkpoint_without_a_schedule_key_resumes_with_the_default_schedule(image_directory, tmp_path):
    train(
        load_config("cifar100", [*SHORT_RUN_OVERRIDES, "train.steps=2", "train.schedule=default"]),
        image_directory,
        tmp_path,
    )
    state = load_last_checkpoint(tmp_path)
    del state["config"]["train"]["schedule"]
    torch.save(state, tmp_path / "checkpoints" / "step-00000002.pt")
    for steps in (3, 4):
        train(load_config("cifar100", [*SHORT_RUN_OVERRIDES, f"train.steps={steps}"]), image_directory, tmp_path)
    assert load_last_checkpoint(tmp_path)["trainer"]["tokenizer"]["head.max_scale"] == 4 - 3 / 4
    assert load_config(tmp_path / "config.yaml").train.schedule == "default"
