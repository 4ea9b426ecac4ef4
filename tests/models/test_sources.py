"""Resolution of the `source` argument of `from_pretrained`: bundled names and local paths."""

import pytest

from gaussiantoken import GaussianTokenizer, InputError
from gaussiantoken.models.sources import list_bundled_models
from tests.helpers import load_real_crops, make_tiny_tokenizer, measure_psnr

MIN_BUNDLED_PSNR = {"photo": 19, "small": 28, "small-discrete": 26, "small-elastic": 30}


def test_list_bundled_models_returns_the_released_names():
    assert list_bundled_models().keys() == MIN_BUNDLED_PSNR.keys()


@pytest.mark.parametrize(("name", "min_psnr"), MIN_BUNDLED_PSNR.items())
def test_bundled_model_reaches_its_minimum_psnr(name, min_psnr):
    tokenizer, images = GaussianTokenizer.from_pretrained(name), load_real_crops()
    assert measure_psnr(tokenizer, tokenizer.encode(images).compact(), images).mean() > min_psnr


@pytest.mark.parametrize("name", MIN_BUNDLED_PSNR)
def test_bundled_model_is_small(name):
    assert sum(path.stat().st_size for path in list_bundled_models()[name].iterdir()) < (
        12e6 if name == "photo" else 5e6
    )


def test_local_model_shadows_a_bundled_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (local_tokenizer := make_tiny_tokenizer()).save_pretrained("small")
    assert GaussianTokenizer.from_pretrained("small").token_id == local_tokenizer.token_id


def test_directory_without_a_model_does_not_shadow_a_bundled_name(tmp_path, monkeypatch):
    expected = GaussianTokenizer.from_pretrained(list_bundled_models()["small"]).token_id
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small").mkdir()
    assert GaussianTokenizer.from_pretrained("small").token_id == expected


def test_unknown_name_error_lists_the_bundled_models():
    with pytest.raises(FileNotFoundError, match="bundled models are photo, small, small-discrete, small-elastic"):
        GaussianTokenizer.from_pretrained("smal")


def test_missing_directory_raises_file_not_found(tmp_path):
    with pytest.raises(FileNotFoundError, match="no model directory"):
        GaussianTokenizer.from_pretrained(tmp_path / "absent")


def test_revision_is_rejected_without_a_hub_id():
    with pytest.raises(InputError, match="requires a Hub id"):
        GaussianTokenizer.from_pretrained("small", revision="main")


def test_model_paths_expand_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tokenizer := make_tiny_tokenizer()).save_pretrained("~/model")
    assert GaussianTokenizer.from_pretrained("~/model").token_id == tokenizer.token_id
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
