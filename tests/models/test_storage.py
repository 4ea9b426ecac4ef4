"""A model directory is replaced atomically, and its declared sizes are validated before allocation."""

import json
import os
import shutil
from functools import partial
from itertools import count

import pytest
import torch
from safetensors.torch import load_file, save, save_file

from gaussiantoken import GaussianTokenizer, InputError
from gaussiantoken.models.storage import StoredModel, read_model
from tests.helpers import FIXTURES, MODEL_VARIANTS, assert_same_state, make_tiny_tokenizer
from tests.output_helpers import limit_file_size, read_tree, run_until_killed, start_fork, wait_for_exit_code


@pytest.fixture
def versions():
    """Return two models with equal shapes, so that a mix of their files would load without an error."""
    tokenizers = [make_tiny_tokenizer(), make_tiny_tokenizer()]
    for index, tokenizer in enumerate(tokenizers):
        tokenizer.provenance = {"runs": [{"images": 1, "step": index, "steps": 1, "settings": {}}]}
    return tokenizers


def load_version_index(directory, versions):
    stored = read_model(directory)
    index = stored.provenance["runs"][0]["step"]
    assert_same_state(stored.weights, versions[index].state_dict())
    return index


@pytest.mark.parametrize("has_old_model", [True, False])
def test_sigkill_at_any_step_leaves_one_complete_version(versions, tmp_path, has_old_model):
    (tmp_path / "start" / "notes").mkdir(parents=True)
    (tmp_path / "start" / "notes" / "a.txt").write_text("user file")
    expected_trees = []
    for index, tokenizer in enumerate(versions):
        tokenizer.save_pretrained(shutil.copytree(tmp_path / "start", tmp_path / f"version{index}"))
        expected_trees.append(read_tree(tmp_path / f"version{index}"))
    loaded_indices = []
    for step in count():
        directory = shutil.copytree(tmp_path / ("version0" if has_old_model else "start"), tmp_path / str(step))
        was_killed = run_until_killed(partial(versions[1].save_pretrained, directory), step)
        visible_files = {name: content for name, content in read_tree(directory).items() if not name.startswith(".")}
        assert (
            any(visible_files.items() <= tree.items() for tree in expected_trees)
            and visible_files["notes/a.txt"] == b"user file"
        )
        if has_old_model or "config.json" in visible_files:
            loaded_indices.append(load_version_index(directory, versions))
        versions[1].save_pretrained(directory)
        assert read_tree(directory) == expected_trees[1]
        if not was_killed:
            break
    assert (
        step > 15
        and loaded_indices == sorted(loaded_indices)
        and set(loaded_indices) == ({0, 1} if has_old_model else {1})
    )


def test_reader_loads_complete_versions_during_concurrent_saves(versions, tmp_path):
    versions[0].save_pretrained(tmp_path)
    writers = [
        start_fork(lambda tokenizer=tokenizer: [tokenizer.save_pretrained(tmp_path) for _ in range(15)])
        for tokenizer in versions
    ]
    for _ in range(100):
        load_version_index(tmp_path, versions)
    assert list(map(wait_for_exit_code, writers)) == [0, 0]
    assert read_tree(tmp_path).keys() == {"README.md", "config.json", "model.safetensors"}


def test_save_between_config_and_weights_reads_loads_the_new_model(versions, tmp_path, monkeypatch):
    versions[0].save_pretrained(tmp_path)

    def save_then_load(path):
        monkeypatch.undo()
        versions[1].save_pretrained(tmp_path)
        return versions[1].state_dict()

    monkeypatch.setattr("gaussiantoken.models.storage.load_file", save_then_load)
    assert load_version_index(tmp_path, versions) == 1


def test_write_error_preserves_the_old_model(versions, tmp_path):
    versions[0].save_pretrained(tmp_path)
    expected = read_tree(tmp_path)
    with limit_file_size(5000), pytest.raises(OSError, match="File too large"):
        versions[1].save_pretrained(tmp_path)
    assert read_tree(tmp_path) == expected


@pytest.mark.parametrize("has_model", [True, False])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", b'{"model_type": "llama", "tokenizer": {"format": "gaussiantoken.model"}}'),
        ("model.safetensors", save({"weight": torch.ones(2)})),
        ("model.safetensors", b"notes"),
    ],
    ids=["config", "weights", "text"],
)
def test_save_rejects_an_unrecognized_config_or_weights_file(versions, tmp_path, name, content, has_model):
    if has_model:
        versions[0].save_pretrained(tmp_path)
    (tmp_path / name).write_bytes(content)
    expected = read_tree(tmp_path)
    with pytest.raises(InputError, match=f"{name} will not be overwritten"):
        versions[1].save_pretrained(tmp_path)
    assert read_tree(tmp_path) == expected


def test_save_rejects_a_user_saved_state_dict(versions, tmp_path):
    save_file(
        {name: tensor.contiguous() for name, tensor in versions[0].state_dict().items()}, tmp_path / "model.safetensors"
    )
    with pytest.raises(InputError, match="not the weights of a gaussiantoken model"):
        versions[1].save_pretrained(tmp_path)


def test_save_replaces_a_version_1_model_in_the_working_directory(versions, tmp_path, monkeypatch):
    directory = shutil.copytree(FIXTURES / "v1" / "dense", tmp_path / "model")
    (directory / "README.md").symlink_to("absent")
    initial_tree = read_tree(directory)
    monkeypatch.chdir(directory)
    versions[1].save_pretrained(".")
    assert load_version_index(directory, versions) == 1 and directory.samefile(os.curdir)
    changed_names = {name for name, content in read_tree(directory).items() if initial_tree.get(name) != content}
    assert changed_names == {"config.json", "model.safetensors"}


def test_save_replaces_a_truncated_model(versions, tmp_path):
    versions[0].save_pretrained(tmp_path)
    for name in ("config.json", "model.safetensors"):
        os.truncate(tmp_path / name, (tmp_path / name).stat().st_size // 2)
    versions[1].save_pretrained(tmp_path)
    assert load_version_index(tmp_path, versions) == 1


@pytest.mark.parametrize(
    ("variant", "sizes"),
    [
        ("dense", {"width": 48_000}),
        ("dense", {"blocks": 10**9}),
        ("dense", {"codebook_size": 1 << 20, "feature_dim": 4096}),
        ("elastic", {"head_width": 10**6}),
        ("query", {"num_gaussians": 10**10}),
        ("residual", {"codes_per_cell": 10**8}),
    ],
)
def test_config_sizes_exceeding_the_weights_are_rejected(variant, sizes):
    tokenizer = make_tiny_tokenizer(variant)
    stored = StoredModel(tokenizer.config.model_copy(update=sizes), tokenizer.state_dict(), {})
    with pytest.raises(InputError, match="do not match its config"):
        GaussianTokenizer.from_stored(stored, "model")


@pytest.mark.parametrize("variant", MODEL_VARIANTS)
def test_every_variant_loads_within_the_allocation_limit(variant, tmp_path):
    (tokenizer := make_tiny_tokenizer(variant)).save_pretrained(tmp_path)
    assert_same_state(GaussianTokenizer.from_pretrained(tmp_path).state_dict(), tokenizer.state_dict())


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("model", "[" * 200_000 + "]" * 200_000, "damaged|JSON objects"),
        ("model", "9" * 5000, "damaged"),
        ("model", " " * (1 << 24) + "{}", "over the limit of 16,777,216 bytes"),
        ("model", "[]", "must be JSON objects"),
        ("provenance", "null", "must be JSON objects"),
        ("provenance", '{"runs": [{"step": "x"}]}', r"runs\.0\.step"),
        ("provenance", '{"kept_out": 3}', "kept_out"),
        ("format_version", '"1"', "not in the gaussiantoken.model format"),
    ],
    ids=["deep", "digits", "huge", "model", "provenance", "runs", "kept_out", "version"],
)
def test_malformed_config_raises_input_error(tmp_path, key, text, message):
    make_tiny_tokenizer().save_pretrained(tmp_path)
    header = json.loads((tmp_path / "config.json").read_text()) | {key: "PLACEHOLDER"}
    (tmp_path / "config.json").write_text(json.dumps(header).replace('"PLACEHOLDER"', text))
    with pytest.raises(InputError, match=message):
        GaussianTokenizer.from_pretrained(tmp_path)


TRUNK_KEYS = {"image_size", "width", "multipliers", "blocks", "patch", "norm"}
VQ_KEYS = {"feature_dim", "codebook_size", "rotation_trick", "codebook_decay", "restart_below"}
ELASTIC_KEYS = {"budgets", "partial_rounds", "largest_error", "additions", "update_network", "bounded_anisotropy"}


@pytest.mark.parametrize(
    ("variant", "variant_keys"),
    [
        ("dense", {"head_width", "map_scale", "gaussians_per_cell"}),
        ("discrete", {"head_width", "map_scale", "gaussians_per_cell", "shape_codebook_size"}),
        ("query", {"norm_groups", "head_width", "map_scale", "num_gaussians", "dropout"}),
        ("elastic", {"head_width", "map_scale", *ELASTIC_KEYS}),
        ("grid", {"norm_groups", "codes_per_cell"}),
    ],
)
def test_config_json_has_no_key_of_an_unused_feature(variant, variant_keys, tmp_path):
    make_tiny_tokenizer(variant).save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())["model"]
    assert settings.keys() == {"head", *TRUNK_KEYS, *VQ_KEYS, *variant_keys}


@pytest.fixture
def model_directory(tmp_path):
    make_tiny_tokenizer().save_pretrained(tmp_path)
    return tmp_path


def test_from_pretrained_returns_a_model_in_eval_mode(model_directory):
    assert not GaussianTokenizer.from_pretrained(model_directory).training


def test_from_pretrained_preserves_the_rng_state(model_directory):
    expected = torch.get_rng_state()
    GaussianTokenizer.from_pretrained(model_directory)
    assert torch.equal(torch.get_rng_state(), expected)


def test_from_pretrained_rejects_a_missing_weight(model_directory):
    weights = {name: tensor.clone() for name, tensor in load_file(model_directory / "model.safetensors").items()}
    del weights["decoder.conv_out.bias"]
    save_file(weights, model_directory / "model.safetensors")
    with pytest.raises(InputError, match=r"decoder\.conv_out\.bias is missing"):
        GaussianTokenizer.from_pretrained(model_directory)


def test_from_pretrained_rejects_corrupted_weights(model_directory):
    (model_directory / "model.safetensors").write_bytes(b"bad")
    with pytest.raises(InputError, match="damaged"):
        GaussianTokenizer.from_pretrained(model_directory)


def test_newer_format_version_is_reported_before_reading_the_weights(model_directory):
    (model_directory / "model.safetensors").write_bytes(b"bad")
    header = json.loads((model_directory / "config.json").read_text())
    (model_directory / "config.json").write_text(json.dumps(header | {"format_version": 99}))
    with pytest.raises(InputError, match="upgrade gaussiantoken"):
        GaussianTokenizer.from_pretrained(model_directory)
