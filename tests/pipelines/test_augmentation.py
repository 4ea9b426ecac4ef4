"""`encode --augment`: the stored views, their names and labels, and resuming."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from gaussiantoken import InputError, TokenShards
from gaussiantoken.images.crops import crop_adm
from gaussiantoken.images.image_io import stack_pixels, to_pillow
from gaussiantoken.pipelines import encode_dataset
from gaussiantoken.pipelines.encode_dataset import write_token_shards
from gaussiantoken.utils.pixels import to_float, to_pixels
from tests.helpers import make_test_image, make_tiny_tokenizer, run_cli, write_test_images
from tests.output_helpers import read_tree

SOURCE_SIZE = (60, 45)


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    """Write images 0 to 2 with label 0, and 3 and 4 with label 1. A shard has 2 images."""
    monkeypatch.setattr(encode_dataset, "MIN_SHARD_SIZE", 2)
    write_test_images(tmp_path / "data" / "cat", 3, size=SOURCE_SIZE)
    return write_test_images(tmp_path / "data" / "dog", 2, first=3, size=SOURCE_SIZE).parent


def list_flip_views(image):
    return [crop_adm(image, 32), ImageOps.mirror(crop_adm(image, 32))]


def list_ten_crop_views(image):
    crop, corners = crop_adm(image, 35), [(0, 0), (3, 0), (0, 3), (3, 3), (2, 2)]
    return [side.crop((x, y, x + 32, y + 32)) for side in (crop, ImageOps.mirror(crop)) for x, y in corners]


@pytest.mark.parametrize("batch_size", [3, 20])
@pytest.mark.parametrize(("augment", "list_views"), [("flip", list_flip_views), ("ten-crop", list_ten_crop_views)])
def test_shards_store_the_views_of_each_readable_image(augment, list_views, batch_size, data_directory, tmp_path):
    tokenizer, names = make_tiny_tokenizer("discrete"), {0: "cat/0000.png", 2: "cat/0002.png", 3: "dog/0003.png"}
    for name in ("cat/0001.png", "dog/0004.png"):  # half of shard 0, and all of shard 2
        (data_directory / name).write_bytes(b"")
    batches, encode = [], tokenizer.encode
    tokenizer.encode = lambda images, budget: batches.append(images) or encode(images, budget)
    write_token_shards(tokenizer, data_directory, tmp_path / "shards", augment=augment, batch_size=batch_size)

    views = [(seed, view) for seed in names for view in list_views(make_test_image(seed, SOURCE_SIZE))]
    shards = TokenShards(tmp_path / "shards")
    assert torch.equal(torch.cat(batches), to_float(stack_pixels([view for _, view in views])))
    assert max(map(len, batches)) <= batch_size
    expected_ids = torch.cat([tokenizer.to_ids(encode(batch)) for batch in batches])
    assert torch.equal(torch.stack([item["ids"] for item in shards]), expected_ids)
    assert [int(item["label"]) for item in shards] == [seed // 3 for seed, _ in views]
    assert [shards.get_name(index) for index in range(len(shards))] == [names[seed] for seed, _ in views]
    assert (shards.augment, shards.view_count, shards.size) == (augment, len(views) // 3, (32, 32))


def test_resume_is_exact_and_rejects_another_augmentation(data_directory, tmp_path):
    tokenizer, directory = make_tiny_tokenizer("discrete"), tmp_path / "shards"
    write_token_shards(tokenizer, data_directory, directory, augment="ten-crop")
    expected_files, first_inode = read_tree(directory), (directory / "000-ids.npy").stat().st_ino
    (directory / "001.json").unlink()
    (directory / "002-names.npy").write_bytes(b"")
    for augment in ("flip", None):
        with pytest.raises(InputError, match=rf"differ in augment \(ten-crop -> {augment}\)"):
            write_token_shards(tokenizer, data_directory, directory, augment=augment)
    write_token_shards(tokenizer, data_directory, directory, augment="ten-crop")
    assert read_tree(directory) == expected_files and (directory / "000-ids.npy").stat().st_ino == first_inode


@pytest.mark.parametrize("variant", ["dense", "discrete"])
def test_decode_writes_every_view(variant, data_directory, tmp_path):
    tokenizer, model = make_tiny_tokenizer(variant), ["--model", tmp_path / "model"]
    tokenizer.save_pretrained(tmp_path / "model")
    run_cli("encode", *model, "--data", data_directory, "--out", tmp_path / "shards", "--augment", "flip")
    run_cli("decode", *model, "--out", tmp_path / "images", tmp_path / "shards")
    assert read_tree(tmp_path / "images").keys() == {f"{index:02d}-view{index % 2}.png" for index in range(10)}
    mirrored = to_float(stack_pixels(list_flip_views(make_test_image(1, SOURCE_SIZE))[1:]))
    expected = np.asarray(to_pillow(to_pixels(tokenizer.decode(tokenizer.encode(mirrored).compact())[0])), int)
    assert np.abs(np.asarray(Image.open(tmp_path / "images" / "03-view1.png")) - expected).max() <= 1


def test_unknown_augmentation_is_rejected_before_writing(data_directory, tmp_path):
    with pytest.raises(InputError, match="augment must be one of None, 'flip', 'ten-crop', not 'rotate'"):
        write_token_shards(make_tiny_tokenizer(), data_directory, tmp_path / "shards", augment="rotate")
    assert not (tmp_path / "shards").exists()


def test_augment_is_rejected_for_image_files(tmp_path):
    with pytest.raises(SystemExit, match="--augment applies only to --data"):
        run_cli("encode", "--model", "small", "--out", tmp_path, "--augment", "flip", "cat.png")
