"""Writing and reading token shards."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from gaussiantoken import InputError, TokenShards
from gaussiantoken.images.image_io import stack_pixels, to_pillow
from gaussiantoken.pipelines import encode_dataset
from gaussiantoken.pipelines.encode_dataset import write_token_shards
from gaussiantoken.utils.pixels import to_float, to_pixels
from tests.helpers import (
    assert_same_tokens,
    make_test_image,
    make_tiny_tokenizer,
    run_cli,
    start_ranks,
    wait_for_processes,
    write_test_images,
)


@pytest.fixture(autouse=True)
def use_small_shards(monkeypatch):
    monkeypatch.setattr(encode_dataset, "MIN_SHARD_SIZE", 4)


@pytest.fixture
def data_directory(tmp_path):
    """Write images 0 to 5 with label 0, and 6 to 10 with label 1."""
    write_test_images(tmp_path / "data" / "cat", 6)
    return write_test_images(tmp_path / "data" / "dog", 5, first=6).parent


def encode_test_images(tokenizer, seeds):
    return tokenizer.encode(to_float(stack_pixels([make_test_image(seed) for seed in seeds]))).compact()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("variant", ["dense", "discrete", "residual"])
def test_shards_store_the_tokens_and_label_of_each_image(variant, data_directory, tmp_path):
    tokenizer = make_tiny_tokenizer(variant)
    write_token_shards(tokenizer, data_directory, tmp_path / "shards", batch_size=1)
    shards = TokenShards(tmp_path / "shards", tokenizer)
    batch = next(iter(DataLoader(shards, batch_size=99, num_workers=1)))
    assert (shards.classes, batch.pop("label").tolist()) == (2, [0] * 6 + [1] * 5)
    assert shards.class_names == ["cat", "dog"]
    tokens = (tokenizer.from_ids if "ids" in batch else tokenizer.make_tokens)(**batch).compact()
    for seed in range(11):
        assert_same_tokens(tokens[seed], encode_test_images(tokenizer, [seed]))
    assert len(list(shards)) == 11 and shards[-1]["label"] == 1
    assert (shards.get_name(5), shards.get_name(-1)) == ("cat/0005.png", "dog/0010.png")


def test_names_keep_non_ascii_characters_and_invalid_bytes(tmp_path):
    data, names = write_test_images(tmp_path / "data", 2), ["caf\udce9.png", "猫.png"]
    for path, name in zip(sorted(data.iterdir()), names, strict=True):
        path.rename(data / name)
    write_token_shards(make_tiny_tokenizer("discrete"), data, tmp_path / "shards")
    assert [TokenShards(tmp_path / "shards").get_name(index) for index in range(2)] == names


def test_pickled_shards_exclude_the_mapped_arrays(data_directory, tmp_path):
    write_token_shards(make_tiny_tokenizer(), data_directory, tmp_path / "shards")
    shards = TokenShards(tmp_path / "shards")
    assert len(list(shards)) == 11 and len(pickle.dumps(shards)) < 2000


@pytest.mark.parametrize(("codebook_size", "byte_count"), [(224, 1), (225, 2), (65_504, 2), (70_000, 3)])
def test_ids_are_stored_in_the_minimum_byte_count(codebook_size, byte_count, data_directory, tmp_path):
    tokenizer = make_tiny_tokenizer("discrete", f"model.codebook_size={codebook_size}")
    write_token_shards(tokenizer, data_directory / "cat", tmp_path / "shards")
    assert np.load(tmp_path / "shards" / "000-ids.npy", mmap_mode="r").nbytes == 4 * 128 * byte_count
    item = TokenShards(tmp_path / "shards")[0]
    assert item.keys() == {"ids"} and torch.equal(
        item["ids"], tokenizer.to_ids(encode_test_images(tokenizer, range(4)))[0]
    )


def test_rerun_rewrites_only_missing_corrupted_or_stale_shards(data_directory, tmp_path):
    tokenizer, output_directory = make_tiny_tokenizer("discrete"), tmp_path / "shards"
    write_token_shards(tokenizer, data_directory, output_directory)
    expected_files, first_inode = read_files(output_directory), (output_directory / "000-ids.npy").stat().st_ino
    (output_directory / "001.json").unlink()
    (output_directory / "002-ids.npy").write_bytes(bytes(len(expected_files["002-ids.npy"])))
    with pytest.raises(InputError, match=r"shard 1 .* is missing or damaged"):
        TokenShards(output_directory)
    write_token_shards(tokenizer, data_directory, output_directory)
    assert (
        read_files(output_directory) == expected_files
        and (output_directory / "000-ids.npy").stat().st_ino == first_inode
    )
    make_test_image(99).save(data_directory / "cat" / "0000.png")
    write_token_shards(tokenizer, data_directory, output_directory)
    assert torch.equal(
        TokenShards(output_directory)[0]["ids"], tokenizer.to_ids(encode_test_images(tokenizer, [99, 1, 2, 3]))[0]
    )


def test_shards_reject_another_model_or_dataset(data_directory, tmp_path):
    tokenizer, other_tokenizer, output_directory = (
        make_tiny_tokenizer("discrete"),
        make_tiny_tokenizer("discrete"),
        tmp_path / "shards",
    )
    write_token_shards(tokenizer, data_directory, output_directory)
    expected_files = read_files(output_directory)
    with pytest.raises(InputError, match="another model"):
        TokenShards(output_directory, other_tokenizer)
    with pytest.raises(InputError, match="differ in model_id"):
        write_token_shards(other_tokenizer, data_directory, output_directory)
    shutil.move(data_directory / "cat" / "0000.png", data_directory / "dog")
    with pytest.raises(InputError, match="differ in images"):
        write_token_shards(tokenizer, data_directory, output_directory)
    assert read_files(output_directory) == expected_files


def test_unreadable_images_are_skipped_with_a_warning(data_directory, tmp_path, caplog):
    for name in (
        "cat/0004",
        "cat/0005",
        "dog/0006",
        "dog/0007",
        "dog/0009",
    ):  # all of shard 1, and one image of shard 2
        (data_directory / f"{name}.png").write_bytes(b"")
    write_token_shards(make_tiny_tokenizer("discrete"), data_directory, tmp_path / "shards")
    assert [int(item["label"]) for item in TokenShards(tmp_path / "shards")] == [0, 0, 0, 0, 1, 1]
    assert "0009.png is empty" in caplog.text


def test_two_ranks_write_the_same_shards_as_one(data_directory, tmp_path):
    tokenizer = make_tiny_tokenizer("discrete")
    tokenizer.save_pretrained(tmp_path / "model")
    write_token_shards(tokenizer, data_directory, tmp_path / "one")
    script = """
from gaussiantoken import cli
from gaussiantoken.pipelines import encode_dataset
encode_dataset.MIN_SHARD_SIZE = 4
cli.main()
"""
    arguments = ["encode", "--model", tmp_path / "model", "--data", data_directory, "--out", tmp_path / "two"]
    wait_for_processes(*start_ranks(["-c", script, *arguments], 2))
    assert read_files(tmp_path / "two") == read_files(tmp_path / "one")


@pytest.mark.parametrize("variant", ["dense", "discrete"])
def test_decode_writes_numbered_images_from_shards_and_token_files(variant, data_directory, tmp_path):
    tokenizer, model = make_tiny_tokenizer(variant), tmp_path / "model"
    tokenizer.save_pretrained(model)
    run_cli("encode", "--model", model, "--data", data_directory, "--out", tmp_path / "shards")
    tokens = encode_test_images(tokenizer, range(11))
    tokens.save(tmp_path / "tokens.safetensors")
    expected = np.asarray(to_pillow(to_pixels(tokenizer.decode(tokens)[7])), int)
    for input_name in ("shards", "tokens.safetensors"):
        run_cli("decode", "--model", model, "--out", tmp_path / "images" / input_name, tmp_path / input_name)
        assert np.abs(np.asarray(Image.open(tmp_path / "images" / input_name / "07.png")) - expected).max() <= 1


@pytest.mark.parametrize("labels", [(-1, -3), (-200, 5), (0, 128), (7, 1 << 40)])
def test_labels_keep_any_integer_value(labels, data_directory, tmp_path, monkeypatch):
    source = encode_dataset.open_source(data_directory, encode_dataset.TRAINING_SPLITS)
    source.labels, source.class_names = np.array(labels)[source.labels], None
    monkeypatch.setattr(encode_dataset, "open_source", lambda *arguments: source)
    write_token_shards(make_tiny_tokenizer("discrete"), data_directory, tmp_path / "shards")
    shards = TokenShards(tmp_path / "shards")
    assert [int(item["label"]) for item in shards] == [labels[0]] * 6 + [labels[1]] * 5
    assert shards.list_labels() == sorted(labels)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("manifest.json", {"size": 10**6}),
        ("manifest.json", {"shards": "3"}),
        ("manifest.json", {"view_count": 0}),
        ("manifest.json", {"view_count": 3}),
        ("000.json", {"count": 10**12}),
    ],
)
def test_invalid_metadata_size_or_type_is_rejected(name, changes, data_directory, tmp_path):
    write_token_shards(make_tiny_tokenizer("discrete"), data_directory, tmp_path / "shards")
    path = tmp_path / "shards" / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=f"{name} is damaged.*{next(iter(changes))}"):
        TokenShards(tmp_path / "shards")
