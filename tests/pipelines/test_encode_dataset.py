import pytest
import torch

from gaussiantoken import InputError, TokenShards
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.images.image_io import ImageDecodeError, stack_pixels
from gaussiantoken.pipelines.encode_dataset import write_token_shards
from gaussiantoken.utils.pixels import to_float
from tests.helpers import make_test_image, make_tiny_tokenizer, run_cli, write_test_images


@pytest.mark.parametrize("batch_size", [1, 3])
def test_unreadable_image_does_not_affect_its_batch(batch_size, tmp_path):
    tokenizer, data = make_tiny_tokenizer("discrete"), write_test_images(tmp_path / "data", 4)
    (data / "0001.png").write_bytes(b"")
    write_token_shards(tokenizer, data, tmp_path / "shards", batch_size=batch_size)
    images = to_float(stack_pixels([make_test_image(seed) for seed in (0, 2, 3)]))
    ids = torch.stack([item["ids"] for item in TokenShards(tmp_path / "shards")])
    assert torch.equal(ids, tokenizer.to_ids(tokenizer.encode(images)))


def test_resume_error_names_only_the_changed_settings(tmp_path):
    tokenizer, data = make_tiny_tokenizer("discrete"), write_test_images(tmp_path / "data", 2)
    write_token_shards(tokenizer, data, tmp_path / "shards")
    with pytest.raises(InputError, match=r"differ in crop \(adm -> authors\): choose"):
        write_token_shards(tokenizer, data, tmp_path / "shards", crop="authors")


def test_a_repeated_command_encodes_an_image_after_a_transient_error(tmp_path, monkeypatch):
    arguments = [
        "encode",
        "--model",
        "small",
        "--data",
        write_test_images(tmp_path / "data", 3),
        "--out",
        tmp_path / "out",
    ]
    load_image = ImageSource.load_image

    def fail_on_one_image(source, index, *options):
        if index == 1:
            raise ImageDecodeError("input/output error")
        return load_image(source, index, *options)

    with monkeypatch.context() as patch:
        patch.setattr(ImageSource, "load_image", fail_on_one_image)
        run_cli(*arguments)
    assert len(TokenShards(tmp_path / "out")) == 2
    run_cli(*arguments)
    assert len(TokenShards(tmp_path / "out")) == 3
