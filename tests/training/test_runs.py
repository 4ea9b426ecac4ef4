"""Complete training runs, in the test process."""

import errno
import logging
import re
import shutil
import signal

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gaussiantoken import GaussianTokenizer, InputError
from gaussiantoken.config.loader import load_config
from gaussiantoken.data.discovery import TRAINING_SPLITS, open_source
from gaussiantoken.data.holdout import select_holdout
from gaussiantoken.errors import TrainingError
from gaussiantoken.evaluation import evaluate
from gaussiantoken.evaluation.selection import select_images
from gaussiantoken.training import train
from gaussiantoken.training.run_directory import RunDirectory
from gaussiantoken.training.trainer import Trainer
from tests.helpers import (
    GAN_OVERRIDES,
    QUICK_OVERRIDES,
    assert_same_state,
    flatten_tensors,
    load_last_checkpoint,
    make_quick_config,
    make_random_images,
    make_test_image,
    read_logged_metric,
    write_test_images,
)


@pytest.fixture(autouse=True)
def enable_info_logging(caplog):
    caplog.set_level(logging.INFO, "gaussiantoken")


def train_until_step(last_step, config, data, output_directory):
    """Train, and raise SIGINT during step `last_step`."""
    step = Trainer.step

    def step_with_sigint(self, step_index, pixels):
        if step_index + 1 == last_step:
            signal.raise_signal(signal.SIGINT)
        return step(self, step_index, pixels)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Trainer, "step", step_with_sigint)
        train(config, data, output_directory)


@pytest.fixture(scope="module")
def finished_run(image_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    overrides = ["train.steps=150", "train.validate_every=50", "train.trackers=tensorboard"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAUSSIANTOKEN_CACHE", str(tmp_path_factory.mktemp("cache")))
        train("small", image_directory, directory, overrides=[*QUICK_OVERRIDES, *overrides])
    return directory


def test_validation_psnr_increases(finished_run):
    psnr = read_logged_metric(finished_run, "validation/psnr")
    assert list(psnr) == [50, 100, 150] and psnr[150] > psnr[50] + 1


def test_tensorboard_receives_scalars_and_images(finished_run):
    events = EventAccumulator(str(finished_run / "tensorboard")).Reload()
    assert set(events.Tags()["images"]) == {"reconstructions", "gaussians", "code_usage"}
    assert [event.step for event in events.Scalars("train/l1")] == [50, 100, 150]


def test_saved_model_has_the_ema_weights(finished_run):
    model = GaussianTokenizer.from_pretrained(finished_run)
    assert_same_state(model.state_dict(), load_last_checkpoint(finished_run)["trainer"]["average"])


def test_evaluation_of_the_training_data_defaults_to_the_held_out_images(finished_run, image_directory, tmp_path):
    model = GaussianTokenizer.from_pretrained(finished_run)
    metrics, expected_psnr = (
        evaluate(model, image_directory, ["psnr"]),
        read_logged_metric(finished_run, "validation/psnr")[150],
    )
    assert metrics["count"] == 8 and metrics["psnr"] == pytest.approx(expected_psnr, abs=1e-3)
    assert evaluate(model, image_directory, ["psnr"], split="all")["count"] == 101
    assert evaluate(model, write_test_images(tmp_path / "other", 9, first=200), ["psnr"])["count"] == 9


def test_overrides_apply_to_a_yaml_path(finished_run, image_directory, tmp_path):
    train(finished_run / "config.yaml", image_directory, tmp_path, ["train.steps=2", "train.trackers=[]"])
    checkpoint = load_last_checkpoint(tmp_path)
    assert (checkpoint["step"], checkpoint["config"]["model"]["width"]) == (2, 8)


def test_overrides_of_a_config_object_are_refused(image_directory, tmp_path):
    with pytest.raises(InputError, match="pass them to load_config"):
        train(make_quick_config(), image_directory, tmp_path, ["train.steps=2"])


def test_architecture_override_with_init_from_is_refused(image_directory, tmp_path):
    overrides = ["train.init_from=small", "model.shape_codebook_size=32", "model.width=8"]
    with pytest.raises(InputError, match=r"its own architecture, so model\.width=8 cannot apply"):
        train("small", image_directory, tmp_path, overrides)


def test_copies_of_held_out_images_are_never_trained_on(tmp_path, monkeypatch):
    data, step, trained_images = tmp_path / "photos", Trainer.step, set()
    write_test_images(data / "2026", 20)
    (data / "latest").symlink_to("2026")

    def record_step(self, step_index, pixels):
        trained_images.update(image.permute(1, 2, 0).numpy().tobytes() for image in pixels)
        return step(self, step_index, pixels)

    monkeypatch.setattr(Trainer, "step", record_step)
    config = make_quick_config("train.steps=12", "data.flip=false")
    train_until_step(3, config, data, tmp_path / "base")
    train(config, data, tmp_path / "base")
    write_test_images(data / "2027", 10, first=20)
    fine_tuning_config = make_quick_config("train.steps=12", "data.flip=false", f"train.init_from={tmp_path / 'base'}")
    train(fine_tuning_config, data, tmp_path / "tuned")
    source, indices, _ = select_images(GaussianTokenizer.from_pretrained(tmp_path / "tuned"), data, None)
    evaluated = {source.load_image(index).tobytes() for index in indices}
    assert evaluated and evaluated == {make_test_image(seed).tobytes() for seed in range(30)} - trained_images


def test_best_model_has_the_lowest_validation_loss(image_directory, tmp_path, monkeypatch):
    step = Trainer.step

    def step_with_corrupted_ema(self, step_index, pixels):
        self.ema.model.decoder.conv_out.bias.add_(10.0 * (step_index >= 4))
        return step(self, step_index, pixels)

    monkeypatch.setattr(Trainer, "step", step_with_corrupted_ema)
    train(make_quick_config("train.validate_every=2"), image_directory, tmp_path)
    psnr = read_logged_metric(tmp_path, "validation/psnr")
    best = evaluate(GaussianTokenizer.from_pretrained(tmp_path / "best"), image_directory, ["psnr"])["psnr"]
    assert best == pytest.approx(psnr[4], abs=1e-3) and best > psnr[6] + 1


@pytest.mark.parametrize(
    ("preset", "overrides", "stop_step"),
    [
        # An epoch is 93 images, or 23.25 steps, so this stops in the middle of the second.
        ("small", ["train.steps=40", "train.precision=fp16"], 33),
        ("small-elastic", ["train.steps=8"], 5),
        ("small-elastic", ["train.steps=8", "model.shape_codebook_size=32"], 5),
    ],
    ids=["dense", "elastic", "elastic-discrete"],
)
def test_resumed_run_is_bit_identical_to_an_uninterrupted_run(image_directory, tmp_path, preset, overrides, stop_step):
    config = load_config(
        preset, [*QUICK_OVERRIDES, *GAN_OVERRIDES, "data.crop=random_resized", "train.log_every=1", *overrides]
    )
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    train(config, image_directory, uninterrupted)
    train_until_step(stop_step, config, image_directory, resumed)
    assert load_last_checkpoint(resumed)["step"] == stop_step
    train(config, image_directory, resumed)
    assert_same_state(load_last_checkpoint(resumed), load_last_checkpoint(uninterrupted))
    assert read_logged_metric(resumed, "train/total") == read_logged_metric(uninterrupted, "train/total")


def test_only_the_last_3_checkpoints_are_kept(image_directory, tmp_path):
    train(make_quick_config("train.steps=12", "train.checkpoint_every=1"), image_directory, tmp_path)
    assert sorted(int(path.stem[5:]) for path in (tmp_path / "checkpoints").iterdir()) == [10, 11, 12]


@pytest.fixture
def stopped_run(image_directory, tmp_path):
    """The directory of a run that stopped after 3 of its 6 steps."""
    train_until_step(3, make_quick_config(), image_directory, tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("override", "message"), [("train.seed=1", "train.seed: 0 -> 1"), ("train.steps=4", "train.steps: 6 -> 4")]
)
def test_refused_resume_leaves_the_run_unchanged(image_directory, stopped_run, override, message):
    expected = {path: path.read_bytes() for path in stopped_run.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=message):
        train(make_quick_config(override), image_directory, stopped_run)
    assert {path: path.read_bytes() for path in expected} == expected


def test_resume_on_other_images_is_refused(stopped_run, tmp_path):
    expected = {path: path.read_bytes() for path in stopped_run.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match="images are not the same"):
        train(make_quick_config(), write_test_images(tmp_path / "other", 20), stopped_run)
    assert {path: path.read_bytes() for path in expected} == expected


def test_resume_accepts_a_mutable_setting_and_moved_data(image_directory, stopped_run, tmp_path, caplog):
    train(make_quick_config("train.log_every=7"), shutil.copytree(image_directory, tmp_path / "moved"), stopped_run)
    assert "train.log_every: 50 -> 7" in caplog.text and "Resuming from step 3" in caplog.text


def test_finished_run_continues_only_with_more_steps(image_directory, tmp_path, caplog):
    train(make_quick_config(), image_directory, tmp_path)
    train(make_quick_config(), image_directory, tmp_path)
    assert "already finished" in caplog.text
    train(make_quick_config("train.steps=8"), image_directory, tmp_path)
    assert "increases from 6 to 8" in caplog.text and load_last_checkpoint(tmp_path)["step"] == 8


def test_directory_with_other_files_is_refused(image_directory):
    with pytest.raises(InputError, match="is not a run"):
        train(make_quick_config(), image_directory, image_directory)


def test_run_with_a_model_but_no_checkpoints_is_refused(image_directory, stopped_run):
    shutil.rmtree(stopped_run / "checkpoints")
    with pytest.raises(InputError, match="would replace its model"):
        train(make_quick_config(), image_directory, stopped_run)


@pytest.mark.parametrize("remaining_model", ["model", "best"])
def test_restart_without_a_checkpoint_needs_the_same_command(image_directory, tmp_path, remaining_model):
    run = tmp_path / "run"
    train(make_quick_config(), image_directory, run)
    (run / "checkpoints" / "step-00000006.pt").write_bytes(b"")
    shutil.rmtree(run / ("best" if remaining_model == "model" else "model"))
    with pytest.raises(InputError, match=r"train\.seed: 0 -> 1"):
        train(make_quick_config("train.seed=1"), image_directory, run)
    with pytest.raises(InputError, match="other images"):
        train(make_quick_config(), write_test_images(tmp_path / "other", 20, first=200), run)
    train(make_quick_config(), image_directory, run)
    assert load_last_checkpoint(run)["step"] == 6


def test_resume_accepts_the_deletion_of_an_unreadable_image(tmp_path, caplog):
    data, run, config = write_test_images(tmp_path / "data", 20), tmp_path / "run", make_quick_config("train.steps=12")
    (data / "empty.jpg").touch()
    train_until_step(6, config, data, run)
    (data / "empty.jpg").unlink()
    train_until_step(9, config, data, run)
    assert "images: 21 -> 20" in caplog.text


def test_resume_on_changed_image_content_is_refused(tmp_path):
    data = write_test_images(tmp_path / "data", 20)
    train_until_step(3, make_quick_config(), data, tmp_path / "run")
    for path in data.iterdir():
        make_test_image(1000 + int(path.stem)).save(path)
    with pytest.raises(InputError, match="content has changed"):
        train(make_quick_config(), data, tmp_path / "run")


def test_training_continues_after_a_failed_validation(image_directory, tmp_path, monkeypatch, caplog):
    data, step = shutil.copytree(image_directory, tmp_path / "data"), Trainer.step
    source = open_source(data, TRAINING_SPLITS)
    held_out_path = data / source.get_name(select_holdout(source).validation[0])
    monkeypatch.setattr(Trainer, "step", lambda *arguments: (held_out_path.write_bytes(b""), step(*arguments))[1])
    train(make_quick_config(), data, tmp_path / "run")
    assert f"{held_out_path.name} is empty" in caplog.text and load_last_checkpoint(tmp_path / "run")["step"] == 6


def test_bit_flip_in_the_zip_directory_never_loads_wrong_weights(tmp_path):
    directory, path = RunDirectory(tmp_path), tmp_path / "checkpoints" / "step-00000001.pt"
    state = {"step": 1, "weights": torch.rand(64)}
    directory.save_checkpoint(state, keep_count=2)
    content = path.read_bytes()
    for offset in range(content.index(b"PK\1\2"), len(content)):
        for bit in (1, 16, 128):
            path.write_bytes(content[:offset] + bytes([content[offset] ^ bit]) + content[offset + 1 :])
            loaded = directory.load_checkpoint(checkpoint_interval=1)
            assert loaded is None or torch.equal(loaded["weights"], state["weights"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("loss.lpips=1", "loss.vgg_weights=FILE"),
        ("train.accumulation=3", "must be a multiple"),
        ("train.trackers=tensorbored", "unknown tracker"),
        ("train.init_from=absent", "no model directory at absent"),
    ],
)
def test_invalid_setting_is_refused_before_the_directory_is_created(
    image_directory, tmp_path, monkeypatch, override, message
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises((InputError, FileNotFoundError), match=re.escape(message)):
        train(make_quick_config(override), image_directory, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("damage", ["truncated", "flipped", "emptied"])
def test_resume_falls_back_from_a_damaged_checkpoint(image_directory, tmp_path, caplog, damage):
    config = make_quick_config(*GAN_OVERRIDES, "train.checkpoint_every=2")
    train(config, image_directory, tmp_path)
    expected, newest = load_last_checkpoint(tmp_path), tmp_path / "checkpoints" / "step-00000006.pt"
    content = newest.read_bytes()
    weights = expected["trainer"]["tokenizer"]["decoder.conv_out.bias"].numpy().tobytes()
    newest.write_bytes(
        {"truncated": content[:-100], "flipped": content.replace(weights, weights[::-1]), "emptied": b""}[damage]
    )
    train(config, image_directory, tmp_path)
    assert "step-00000006.pt is damaged" in caplog.text and "Resuming from step 4" in caplog.text
    assert_same_state(load_last_checkpoint(tmp_path), expected)


def test_full_disk_keeps_the_earlier_checkpoints(image_directory, tmp_path, monkeypatch):
    config, save = make_quick_config("train.checkpoint_every=2", "train.keep_checkpoints=2"), torch.save

    def save_until_disk_is_full(state, file):
        save(state, file)
        if state["step"] == 6:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", save_until_disk_is_full)
    with pytest.raises(TrainingError, match=r"No space left.*resumes from step 4"):
        train(config, image_directory, tmp_path)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "step-00000002.pt",
        "step-00000004.pt",
    ]


def test_consecutive_nan_steps_stop_the_run_with_a_finite_checkpoint(image_directory, tmp_path, monkeypatch):
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda self, i, pixels: step(self, i, pixels * (torch.nan if i >= 5 else 1)))
    with pytest.raises(TrainingError, match="5 steps in a row gave NaN"):
        train(
            make_quick_config(*GAN_OVERRIDES, "train.steps=50", "train.max_bad_steps=4", "train.checkpoint_every=2"),
            image_directory,
            tmp_path,
        )
    assert load_last_checkpoint(tmp_path)["step"] == 8
    assert all(tensor.isfinite().all() for tensor in flatten_tensors(load_last_checkpoint(tmp_path)).values())


def inject_infinite_gradient(monkeypatch, network_name, step_indices):
    """Make the gradient of the trainer's "tokenizer" or "discriminator" infinite at `step_indices`."""
    step = Trainer.step

    def step_with_infinite_gradient(self, step_index, pixels):
        parameter = next(getattr(self, network_name).parameters())
        with parameter.register_hook(lambda gradient: gradient + (torch.inf if step_index in step_indices else 0)):
            return step(self, step_index, pixels)

    monkeypatch.setattr(Trainer, "step", step_with_infinite_gradient)


@pytest.mark.parametrize(
    ("network_name", "skipped_count", "message"),
    [("tokenizer", 2, "Skipped 2 steps"), ("discriminator", 0, "Skipped 2 discriminator updates")],
)
def test_skipped_steps_counts_only_the_tokenizer_updates(
    image_directory, tmp_path, monkeypatch, caplog, network_name, skipped_count, message
):
    inject_infinite_gradient(monkeypatch, network_name, [1, 2])
    train(make_quick_config(*GAN_OVERRIDES, "train.log_every=3"), image_directory, tmp_path)
    assert read_logged_metric(tmp_path, "train/skipped_steps") == {3: skipped_count, 6: 0}
    assert load_last_checkpoint(tmp_path)["trainer"]["optimizer"]["adam"]["state"][0]["step"] == 6 - skipped_count
    assert message in caplog.text and caplog.text.count("with NaN or infinity") == 1


def test_discriminator_failures_count_toward_max_bad_steps_across_a_resume(image_directory, tmp_path, monkeypatch):
    config = make_quick_config(*GAN_OVERRIDES, "train.max_bad_steps=4", "train.log_every=1")
    inject_infinite_gradient(monkeypatch, "discriminator", range(6))
    train_until_step(2, config, image_directory, tmp_path)
    with pytest.raises(TrainingError, match="4 steps in a row gave NaN or infinity, by step 4"):
        train(config, image_directory, tmp_path)


@pytest.mark.parametrize("workers", [0, 1])
def test_unreadable_images_are_reported_once(tmp_path, caplog, workers):
    data = write_test_images(tmp_path / "data", 20)
    (data / "empty.jpg").touch()
    (data / "truncated.png").write_bytes((data / "0000.png").read_bytes()[:200])
    train(make_quick_config("train.steps=12", f"data.workers={workers}"), data, tmp_path / "run")
    assert caplog.text.count("empty.jpg is empty") == caplog.text.count("truncated.png cannot be read") == 1
    assert read_logged_metric(tmp_path / "run", "train/unreadable_images") == {12: 2}


@pytest.mark.parametrize("decoder_only", [True, False])
def test_fine_tuning_keeps_the_tokens_only_with_decoder_only(image_directory, tmp_path, decoder_only):
    train(make_quick_config("model.feature_dim=5"), image_directory, tmp_path / "base")
    base, images = GaussianTokenizer.from_pretrained(tmp_path / "base"), make_random_images()
    tokens = base.encode(images)
    config = make_quick_config(
        *GAN_OVERRIDES, f"train.init_from={tmp_path / 'base'}", f"train.decoder_only={decoder_only}"
    )
    other = write_test_images(tmp_path / "other", 20, first=200)
    train_until_step(3, config, other, tmp_path / "tuned")
    shutil.rmtree(tmp_path / "base")
    train(config, other, tmp_path / "tuned")
    tuned = GaussianTokenizer.from_pretrained(tmp_path / "tuned")
    assert tuned.config == base.config
    assert [evaluate(tuned, data, ["psnr"])["count"] for data in (image_directory, other)] == [
        8,
        4,
    ]  # held-out only
    assert 0 < (tuned.decoder.conv_in.weight - base.decoder.conv_in.weight).abs().max() < 0.03
    if decoder_only:
        assert torch.equal(tuned.encode(images).means, tokens.means)
        assert not torch.equal(tuned.decode(tokens), base.decode(tokens))
    else:
        with pytest.raises(InputError, match="another model"):
            tuned.decode(tokens)
