"""The README.md of a model directory."""

import pytest
from huggingface_hub import ModelCard

from gaussiantoken.models.sources import list_bundled_models
from gaussiantoken.training import train
from tests.helpers import make_quick_config, make_tiny_tokenizer


@pytest.mark.parametrize("name", list_bundled_models())
def test_bundled_model_has_a_card(name):
    assert ModelCard.load(list_bundled_models()[name] / "README.md").data.library_name == "gaussiantoken"


def test_card_lists_each_run_without_local_paths(image_directory, tmp_path):
    train(make_quick_config(), image_directory, tmp_path / "first")
    train(
        make_quick_config(f"train.init_from={tmp_path / 'first'}", "train.steps=2"),
        image_directory,
        tmp_path / "second",
    )
    card = ModelCard.load(tmp_path / "second" / "model" / "README.md")
    assert card.data.library_name == "gaussiantoken" and "64 Gaussians" in card.text
    assert "6 of 6 steps on 93 images" in card.text and "Then 2 of 2 steps" in card.text
    assert str(tmp_path.parent) not in card.text + (tmp_path / "second" / "model" / "config.json").read_text()


def test_save_overwrites_an_unedited_card(tmp_path):
    make_tiny_tokenizer().save_pretrained(tmp_path)
    make_tiny_tokenizer("grid").save_pretrained(tmp_path)
    assert "a grid of 64 codes" in (tmp_path / "README.md").read_text()


def test_save_preserves_an_edited_card(tmp_path):
    make_tiny_tokenizer("grid").save_pretrained(tmp_path)
    card_path = tmp_path / "README.md"
    card_path.write_text(expected := card_path.read_text().replace("Limits", "Grenzen"))
    make_tiny_tokenizer().save_pretrained(tmp_path)
    assert card_path.read_text() == expected
