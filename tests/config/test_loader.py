"""Presets, YAML files and overrides."""

import re

import pytest

from gaussiantoken import InputError
from gaussiantoken.config.loader import list_presets, load_config
from gaussiantoken.config.yaml_files import write_yaml

YAML_TEXT = "model:\n  head: dense\n  multipliers: [1, 2]\ntrain:\n  learning_rate: 0.0003\n"


def save_config(config, path):
    with path.open("wb") as file:
        write_yaml(config, file)
    return path


@pytest.mark.parametrize("name", list_presets())
def test_presets_round_trip_through_yaml(name, tmp_path):
    assert load_config(save_config(load_config(name), tmp_path / "config.yaml")) == load_config(name)


@pytest.mark.parametrize(("name", "token_count"), [("cifar100", 64), ("mini-imagenet", 256), ("imagenet", 256)])
def test_grid_baseline_matches_the_paper_preset(name, token_count):
    paper_config, grid_config = load_config(name), load_config(f"{name}-grid")
    assert paper_config.model.num_gaussians == grid_config.model.map_size**2 == token_count
    assert (paper_config.loss, paper_config.data, paper_config.train) == (
        grid_config.loss,
        grid_config.data,
        grid_config.train,
    )


@pytest.mark.parametrize(
    "content",
    [
        YAML_TEXT.replace("\n", "\r\n").encode(),
        YAML_TEXT.encode("utf-8-sig"),
        YAML_TEXT.encode("utf-16"),
        YAML_TEXT.replace("0.0003", "3e-4  # café").encode(),
        YAML_TEXT.replace("0.0003", "'0.0003'").encode(),
        f"---\n{YAML_TEXT}loss:\n".encode(),
    ],
)
def test_yaml_encoding_or_formatting_does_not_change_the_config(content, tmp_path):
    (tmp_path / "expected.yaml").write_text(YAML_TEXT)
    (tmp_path / "saved.yaml").write_bytes(content)
    assert load_config(tmp_path / "saved.yaml") == load_config(tmp_path / "expected.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (YAML_TEXT + "  learning_rate: 0.1\n", "duplicate key"),
        (YAML_TEXT.replace("  ", "\t"), "line 2"),
        (YAML_TEXT.replace("train", "trian"), "unknown setting trian (did you mean train?)"),
        ("", "must hold YAML sections"),
        ("train:\n  steps: 1\n", "model is missing"),
    ],
)
def test_malformed_yaml_error_names_the_cause(text, message, tmp_path):
    (tmp_path / "invalid.yaml").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(tmp_path / "invalid.yaml")


def test_override_values_are_parsed_by_setting_type():
    config = load_config("cifar100", ["train.steps=1e3", "model.multipliers=1,2,2", "train.init_from=runs/a #1: [b]"])
    assert (config.train.steps, config.model.multipliers, config.train.init_from) == (1000, (1, 2, 2), "runs/a #1: [b]")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=5", "unknown setting train.stpes (did you mean train.steps?)"),
        ("steps=5", "did you mean train.steps?"),
        ("model.batch_size=5", "did you mean train.batch_size?"),
        ("train.steps", "section.key=value"),
        ("train.steps=-1", "train.steps=-1: it should be greater than 0"),
        ("train.steps=many", "train.steps='many'"),
        ("train.steps=", "train.steps= has no value"),
        ("train.learning_rate=.nan", "finite"),
        ("model.width=48", "multiple of 32"),
        ("model.image_size=33", "multiple of the trunk's stride"),
        ("model.image_size=16", "loss.gan needs a model.image_size of at least 24"),
        ("model.gaussians_per_cell=2", "gaussians_per_cell has no effect with head=query"),
        ("train.decoder_only=true", "train.init_from"),
    ],
)
def test_invalid_override_error_names_the_cause(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_config("cifar100", [override])


def test_unknown_preset_error_lists_the_presets():
    with pytest.raises(FileNotFoundError, match="cifar100, cifar100-"):
        load_config("cifar")


def test_epochs_override_replaces_the_steps_of_a_preset():
    assert load_config("small", ["train.epochs=2"]).train.steps is None
    assert load_config("small", ["train.steps=5", "train.epochs=2"]).train.steps == 5


@pytest.mark.parametrize("overrides", [[], ["model.budgets=null"]])
def test_head_override_drops_the_elastic_settings(overrides):
    model = load_config("small-elastic", ["model.head=dense", *overrides]).model
    assert (model.head, model.budgets, model.largest_error, model.map_scale) == ("dense", None, None, 4)


def test_head_override_drops_the_query_settings():
    model = load_config("cifar100", ["model.head=dense"]).model
    assert (model.head, model.num_gaussians) == ("dense", None)


def test_quantizer_override_drops_the_vq_settings():
    assert not load_config("small-discrete").model.rotation_trick
    model = load_config("small-discrete", ["model.quantizer=fsq"]).model
    assert (model.quantizer, model.rotation_trick, model.shape_codebook_size) == ("fsq", True, 1024)
