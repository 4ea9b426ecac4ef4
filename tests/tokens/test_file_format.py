"""Saving and loading token files."""

import random
from dataclasses import replace

import pytest
import torch

from gaussiantoken import InputError, Tokens
from tests.helpers import FIXTURES, assert_same_tokens, make_random_tokens


@pytest.mark.parametrize("seed", range(20))
def test_token_file_round_trips_exactly(seed, tmp_path):
    choose_value = random.Random(seed).choice
    tokens = make_random_tokens(
        choose_value([0, 1, 4]),
        choose_value([0, 7]),
        choose_value([2, 256, 257, 65536, 65537]),
        choose_value([1, 47, 3000]),
    )
    tokens.indices[:, :1] = tokens.codebook_size - 1
    tokens = choose_value([tokens, tokens.compact(), replace(tokens, means=None, scales=None, rotations=None)])
    tokens.save(tmp_path / "tokens.safetensors")
    for name, value in vars(Tokens.load(tmp_path / "tokens.safetensors")).items():
        expected = getattr(tokens, name)
        assert torch.equal(value, expected) if isinstance(value, torch.Tensor) else value == expected


def test_compact_file_stores_16_bits_per_value(tmp_path):
    make_random_tokens(batch_size=100).compact().save(tmp_path / "tokens")
    assert 0 < (tmp_path / "tokens").stat().st_size - 100 * 64 * 6 * 2 < 1000


def test_save_keeps_32_bits_for_edited_compact_tokens(tmp_path):
    tokens = make_random_tokens().compact()
    edited = replace(tokens, scales=tokens.scales * 1.001)
    edited.save(tmp_path / "tokens")
    loaded = Tokens.load(tmp_path / "tokens")
    assert torch.equal(loaded.scales, edited.scales) and loaded.bits_per_image == 64 * 170


def test_load_rejects_a_truncated_file(tmp_path):
    make_random_tokens().save(tmp_path / "tokens")
    (tmp_path / "tokens").write_bytes((tmp_path / "tokens").read_bytes()[:-5])
    with pytest.raises(InputError, match="damaged"):
        Tokens.load(tmp_path / "tokens")


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.safetensors", r"not in the gaussiantoken\.tokens format"), ("config.json", "not a token file")],
)
def test_load_rejects_a_file_of_another_format(name, message):
    with pytest.raises(InputError, match=message):
        Tokens.load(FIXTURES / "v1" / "dense" / name)


def test_load_raises_file_not_found_for_a_missing_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        Tokens.load(tmp_path / "absent")


def test_token_paths_expand_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tokens = make_random_tokens()
    tokens.save("~/tokens")
    assert_same_tokens(Tokens.load("~/tokens"), tokens)
    assert [path.name for path in tmp_path.iterdir()] == ["tokens"]
