import json
import shutil
import sys
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import torch
from PIL import Image

from gaussiantoken import InputError, TokenShards
from gaussiantoken.errors import TrainingError
from gaussiantoken.generation import training
from gaussiantoken.generation.directory import GeneratorDirectory
from gaussiantoken.generation.model import load_generator
from gaussiantoken.generation.sampling import sample_tokens
from gaussiantoken.pipelines import encode_dataset
from gaussiantoken.pipelines.encode_dataset import write_token_shards
from tests.helpers import make_test_image, make_tiny_tokenizer, run_cli, start_ranks, wait_for_processes
from tests.output_helpers import limit_file_size, read_tree

HYPERPARAMETERS = {"steps": 150, "batch_size": 4, "width": 32, "layers": 1, "learning_rate": 1e-2}


def write_two_class_shards(variant, directory):
    """Return a tokenizer of 8-pixel images, and write its shards of two classes, each with copies of one image."""
    tokenizer = make_tiny_tokenizer(variant, "model.image_size=8", "loss.lpips=0", "loss.gan=0").train()
    tokenizer(torch.rand(64, 3, 8, 8) * 2 - 1)  # initializes the codebooks
    tokenizer.eval().save_pretrained(directory / "model")
    for index in range(20):
        (directory / "data" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        make_test_image(index % 2, (8, 8)).save(directory / "data" / str(index % 2) / f"{index:02d}.png")
    write_token_shards(tokenizer, directory / "data", directory / "shards")
    return tokenizer


@pytest.fixture(scope="module", params=["discrete", "residual"])
def trained_generator(request, tmp_path_factory):
    """A tokenizer, the directory with its shards and generator, and the generator's held-out bits."""
    directory = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAUSSIANTOKEN_CACHE", str(directory / "cache"))
        torch.manual_seed(0)
        tokenizer = write_two_class_shards(request.param, directory)
    bits = training.train_generator(tokenizer, directory / "shards", directory / "generator", **HYPERPARAMETERS)
    return tokenizer, directory, bits


def test_greedy_sampling_reproduces_each_class(trained_generator):
    tokenizer, directory, bits = trained_generator
    generator, shards = load_generator(directory / "generator", tokenizer), TokenShards(directory / "shards")
    expected = torch.stack([shards[1]["ids"], shards[0]["ids"]])
    assert bits < 4 and not torch.equal(*expected)
    assert torch.equal(tokenizer.to_ids(sample_tokens(generator, tokenizer, [1, 0], temperature=1e-40)), expected)


def test_high_temperature_samples_decode(trained_generator):
    tokenizer, directory, _ = trained_generator
    tokens = sample_tokens(load_generator(directory / "generator", tokenizer), tokenizer, [0] * 50, temperature=100.0)
    assert tokenizer.decode(tokens).shape == (50, 3, 8, 8)


def test_sample_rejects_an_out_of_range_label(trained_generator):
    tokenizer, directory, _ = trained_generator
    with pytest.raises(InputError, match="from 0 to 1 for this generator, not 2"):
        sample_tokens(load_generator(directory / "generator", tokenizer), tokenizer, [2])


def test_generator_rejects_another_tokenizer(trained_generator):
    with pytest.raises(InputError, match="another model"):
        load_generator(trained_generator[1] / "generator", make_tiny_tokenizer("discrete"))


@pytest.fixture
def missing_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    for name in [name for name in sys.modules if name.startswith("gaussiantoken.generation")]:
        monkeypatch.delitem(sys.modules, name)


def test_missing_transformers_raises_import_error(missing_transformers):
    with pytest.raises(ImportError, match="`generate` extra"):
        import_module("gaussiantoken.generation")


def test_missing_transformers_exits_the_command_with_one_message(missing_transformers):
    with pytest.raises(SystemExit, match=r"^error: the generator needs transformers"):
        run_cli("sample", "--model", "small-discrete", "--generator", "generator", "--out", "samples")


def test_training_resumes_from_the_last_complete_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_INTERVAL", 5)
    tokenizer, hyperparameters = write_two_class_shards("discrete", tmp_path), HYPERPARAMETERS | {"steps": 10}
    expected_bits = training.train_generator(tokenizer, tmp_path / "shards", tmp_path / "a", **hyperparameters)
    interrupted = shutil.copytree(tmp_path / "a", tmp_path / "b")
    for name in ("config.json", "model.safetensors", "checkpoint-10/trainer_state.json"):
        (interrupted / name).unlink()
    modification_time = (interrupted / "checkpoint-5" / "model.safetensors").stat().st_mtime_ns
    for _ in range(2):  # the second call finds a finished run
        assert training.train_generator(
            tokenizer, tmp_path / "shards", interrupted, **hyperparameters
        ) == pytest.approx(expected_bits)
    assert (interrupted / "checkpoint-5" / "model.safetensors").stat().st_mtime_ns == modification_time


def test_resume_rejects_changed_hyperparameters(trained_generator):
    tokenizer, directory, _ = trained_generator
    with pytest.raises(InputError, match="layers: 1 -> 2"):
        training.train_generator(
            tokenizer, directory / "shards", directory / "generator", **HYPERPARAMETERS | {"layers": 2}
        )


def test_generator_trained_on_two_ranks_can_be_sampled(tmp_path):
    write_two_class_shards("discrete", tmp_path)
    model, generator = ["--model", tmp_path / "model"], tmp_path / "generator"
    arguments = [*model, "--shards", tmp_path / "shards", "--out", generator, "--steps=4", "--batch-size=4"]
    assert "bits" in wait_for_processes(*start_ranks(["-m", "gaussiantoken", "train-generator", *arguments], 2))
    assert json.loads((generator / "checkpoint-4" / "trainer_state.json").read_text())["train_batch_size"] == 2
    run_cli("sample", *model, "--generator", generator, "--out", tmp_path / "out", "--count", 3)
    images = {path.name: Image.open(path).size for path in (tmp_path / "out").iterdir()}
    assert images == dict.fromkeys(["0-class0.png", "1-class1.png", "2-class0.png"], (8, 8))


def test_rerun_restores_truncated_files(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_INTERVAL", 5)
    tokenizer, output_directory = write_two_class_shards("discrete", tmp_path), tmp_path / "generator"
    run_training = partial(
        training.train_generator, tokenizer, tmp_path / "shards", output_directory, **HYPERPARAMETERS | {"steps": 7}
    )
    run_training()
    weights = (output_directory / "model.safetensors").read_bytes()
    for name in ("model.safetensors", "checkpoint-7/optimizer.pt", "checkpoint-7/trainer_state.json"):
        (output_directory / name).write_bytes((output_directory / name).read_bytes()[:100])
        if "/" not in name:
            with pytest.raises(InputError, match="damaged"):
                load_generator(output_directory, tokenizer)
        run_training()
        assert (output_directory / "model.safetensors").read_bytes() == weights and not (
            output_directory / "checkpoint-8"
        ).exists()


def test_resume_rejects_changed_shards(tmp_path):
    tokenizer, output_directory = write_two_class_shards("discrete", tmp_path), tmp_path / "generator"
    run_training = partial(
        training.train_generator, tokenizer, tmp_path / "shards", output_directory, **HYPERPARAMETERS | {"steps": 1}
    )
    run_training()
    make_test_image(9, (8, 8)).save(tmp_path / "data" / "0" / "00.png")
    write_token_shards(tokenizer, tmp_path / "data", tmp_path / "shards")
    with pytest.raises(InputError, match="shards: "):
        run_training()


def test_diverged_generator_is_not_saved(tmp_path):
    tokenizer, hyperparameters = (
        write_two_class_shards("discrete", tmp_path),
        HYPERPARAMETERS | {"steps": 20, "learning_rate": 1e9},
    )
    with pytest.raises(InputError, match="diverged"):
        training.train_generator(tokenizer, tmp_path / "shards", tmp_path / "generator", **hyperparameters)
    assert not (tmp_path / "generator" / "model.safetensors").exists()


def encode_with_labels(values, directory, monkeypatch):
    """Replace the shards of `write_two_class_shards` with ones whose labels are `values`."""
    tokenizer, source = (
        write_two_class_shards("discrete", directory),
        encode_dataset.open_source(directory / "data", encode_dataset.TRAINING_SPLITS),
    )
    source.labels, source.class_names = np.array(values)[source.labels], None
    monkeypatch.setattr(encode_dataset, "open_source", lambda *arguments: source)
    shutil.rmtree(directory / "shards")
    write_token_shards(tokenizer, directory / "data", directory / "shards")
    return tokenizer


@pytest.mark.parametrize("values", [(-1, 1), (0, 10**12)])
def test_invalid_label_range_is_rejected_before_training(values, tmp_path, monkeypatch):
    tokenizer = encode_with_labels(values, tmp_path, monkeypatch)
    with pytest.raises(InputError, match=f"range from {values[0]} to {values[1]}"):
        training.train_generator(tokenizer, tmp_path / "shards", tmp_path / "generator", **HYPERPARAMETERS)
    assert not (tmp_path / "generator").exists()


def test_sample_resumes_only_the_same_job(tmp_path, monkeypatch):
    tokenizer, output_directory = encode_with_labels((3, 10), tmp_path, monkeypatch), tmp_path / "out"
    training.train_generator(tokenizer, tmp_path / "shards", tmp_path / "generator", **HYPERPARAMETERS | {"steps": 1})
    arguments = [
        "sample",
        "--model",
        tmp_path / "model",
        "--generator",
        tmp_path / "generator",
        "--out",
        output_directory,
    ]
    run_cli(*arguments, "--count", 3)
    expected = read_tree(output_directory)
    assert expected.keys() == {"0-class3.png", "1-class10.png", "2-class3.png"}
    (output_directory / "2-class3.png").unlink()
    for options, message in (
        (["--seed", 1], "not an output of the same command"),
        (["--labels", 4], "has the label 4"),
    ):
        with pytest.raises(SystemExit, match=message):
            run_cli(*arguments, "--count", 3, *options)
    run_cli(*arguments, "--count", 3)
    assert read_tree(output_directory) == expected


def test_training_rejects_a_locked_directory(tmp_path):
    tokenizer, output_directory = write_two_class_shards("discrete", tmp_path), tmp_path / "generator"
    run_training = partial(
        training.train_generator, tokenizer, tmp_path / "shards", output_directory, **HYPERPARAMETERS
    )
    with GeneratorDirectory(output_directory).acquire({}), pytest.raises(InputError, match="another job is training"):
        run_training()


def test_training_rejects_a_foreign_settings_file(tmp_path):
    tokenizer, output_directory = write_two_class_shards("discrete", tmp_path), tmp_path / "generator"
    run_training = partial(
        training.train_generator, tokenizer, tmp_path / "shards", output_directory, **HYPERPARAMETERS
    )
    output_directory.mkdir()
    (output_directory / "recipe.json").write_text('["foreign"]')
    with pytest.raises(InputError, match="is not a generator"):
        run_training()
    assert read_tree(output_directory) == {"recipe.json": b'["foreign"]'}


@pytest.mark.parametrize("byte_count", [10_000, 100_000], ids=["weights", "optimizer"])
def test_training_resumes_after_a_full_disk(byte_count, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_INTERVAL", 1)
    tokenizer, output_directory = write_two_class_shards("discrete", tmp_path), tmp_path / "generator"
    run_training = partial(
        training.train_generator, tokenizer, tmp_path / "shards", output_directory, **HYPERPARAMETERS | {"steps": 3}
    )
    with limit_file_size(byte_count), pytest.raises(TrainingError, match="rerun to resume"):
        run_training()
    run_training()
    assert (output_directory / "model.safetensors").read_bytes() == (
        output_directory / "checkpoint-3" / "model.safetensors"
    ).read_bytes()


def test_pruning_keeps_user_copies_of_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_INTERVAL", 1)
    tokenizer, output_directory = write_two_class_shards("discrete", tmp_path), tmp_path / "generator"
    run_training = partial(
        training.train_generator, tokenizer, tmp_path / "shards", output_directory, **HYPERPARAMETERS | {"steps": 3}
    )
    with limit_file_size(10_000), pytest.raises(TrainingError):
        run_training()
    (output_directory / "checkpoint-1-best").mkdir()
    run_training()
    assert {path.name for path in output_directory.glob("checkpoint*")} == {
        "checkpoint-1-best",
        "checkpoint-2",
        "checkpoint-3",
    }
