"""The .gtok format, through `EntropyCoder` and the commands that use it."""

import random
import struct
import zlib

import pytest
import torch

from gaussiantoken import EntropyCoder, InputError
from gaussiantoken.serialization.entropy_model import ContextModel
from tests.helpers import (
    MODEL_VARIANTS,
    assert_same_tokens,
    make_random_images,
    make_test_image,
    make_tiny_tokenizer,
    run_cli,
)


# A pursuit model's file does not keep the order.
@pytest.mark.parametrize("variant", [variant for variant in MODEL_VARIANTS if "pursuit" not in variant])
def test_tokens_round_trip_at_any_image_size(variant):
    tokenizer, rng = make_tiny_tokenizer(variant), random.Random(0)
    coder = EntropyCoder(tokenizer)
    for size in [(32, 32), (1, 1), *((rng.randint(1, 90), rng.randint(1, 90)) for _ in range(4))]:
        tokens = tokenizer.encode(make_random_images(1, size))
        assert_same_tokens(coder.decompress(coder.compress(tokens)), tokens.compact())


@pytest.mark.parametrize("codebook_size", [2, 257, 70_000])
def test_ids_with_zero_training_usage_round_trip(codebook_size):
    tokenizer = make_tiny_tokenizer("discrete", f"model.codebook_size={codebook_size}")
    tokenizer.quantizer.levels[0].usage[0] = codebook_size
    ids = tokenizer.allowed_ids(torch.arange(128)).float().multinomial(1).T
    coder = EntropyCoder(tokenizer)
    assert torch.equal(tokenizer.to_ids(coder.decompress(coder.compress(tokenizer.from_ids(ids)))), ids)


def test_constant_image_compresses_below_a_fifth_of_its_token_bits():
    tokenizer = make_tiny_tokenizer("discrete")
    tokens = tokenizer.encode(torch.zeros(1, 3, 128, 128))
    assert 8 * len(EntropyCoder(tokenizer).compress(tokens)) < tokens.bits_per_image / 5


@pytest.fixture
def tokenizer():
    return make_tiny_tokenizer("discrete")


@pytest.fixture
def content(tokenizer):
    return EntropyCoder(tokenizer).compress(tokenizer.encode(make_random_images(1, (20, 28))))


def test_decompress_rejects_every_truncation(tokenizer, content):
    coder = EntropyCoder(tokenizer)
    for length in range(len(content)):
        with pytest.raises(InputError, match="truncated"):
            coder.decompress(content[:length])


def test_decompress_rejects_a_bit_flip_in_every_byte(tokenizer, content):
    coder = EntropyCoder(tokenizer)
    for index in range(len(content)):
        with pytest.raises(InputError, match="damaged" if index > 1 else "not in the"):
            coder.decompress(content[:index] + bytes([content[index] ^ 1 << index % 8]) + content[index + 1 :])


def test_decompress_rejects_the_file_of_another_model(content):
    with pytest.raises(InputError, match="another model"):
        EntropyCoder(make_tiny_tokenizer("discrete")).decompress(content)


def test_decompress_rejects_a_newer_format_version(tokenizer, content):
    body = b"GT\x63" + content[3:-4]
    with pytest.raises(InputError, match="upgrade gaussiantoken"):
        EntropyCoder(tokenizer).decompress(body + struct.pack("<I", zlib.crc32(body)))


def test_compress_rejects_a_batch(tokenizer):
    with pytest.raises(InputError, match="holds one image"):
        EntropyCoder(tokenizer).compress(tokenizer.encode(make_random_images()))


def test_repeated_last_gaussian_round_trips():
    tokenizer = make_tiny_tokenizer("elastic")
    tokens = tokenizer.encode(make_random_images(1), budget=20).select_gaussians(torch.arange(20).clamp(max=18)[None])
    coder = EntropyCoder(tokenizer)
    assert_same_tokens(coder.decompress(coder.compress(tokens)), tokens.compact())


@pytest.mark.parametrize("variant", ["dense", "discrete", "elastic", "residual"])
def test_decompress_detects_mismatched_symbols(variant, monkeypatch):
    tokenizer, read_symbols = make_tiny_tokenizer(variant), ContextModel.read_symbols
    coder = EntropyCoder(tokenizer)
    content = coder.compress(tokenizer.encode(make_random_images(1)))

    def read_with_corrupted_symbol(context_model, scan_order, reader):
        symbols = read_symbols(context_model, scan_order, reader)
        symbols[-1] ^= 1
        return symbols

    monkeypatch.setattr(ContextModel, "read_symbols", read_with_corrupted_symbol)
    with pytest.raises(InputError, match="another version of constriction"):
        coder.decompress(content)


@pytest.mark.parametrize(("codebook_size", "side"), [(4096, 48), (2, 400)])
def test_maximally_compressible_tokens_pass_the_payload_limits(codebook_size, side):
    tokenizer = make_tiny_tokenizer("grid", f"model.codebook_size={codebook_size}")
    tokens = tokenizer.make_tokens(torch.ones(1, side**2, dtype=torch.int64), size=(4 * side, 4 * side))
    coder = EntropyCoder(tokenizer)
    content = coder.compress(tokens)
    assert len(content) == 20 + 4 * 23 if side == 400 else len(content) < 100
    assert_same_tokens(coder.decompress(content), tokens)


@pytest.mark.parametrize("variant", ["dense", "discrete"])
def test_encode_then_decode_equals_reconstruct(variant, tmp_path):
    make_tiny_tokenizer(variant).save_pretrained(tmp_path / "model")
    make_test_image(0, (45, 71)).save(tmp_path / "a.b é.jpg")
    for command, output_name, input_name in [
        ("reconstruct", "direct", "a.b é.jpg"),
        ("encode", ".", "a.b é.jpg"),
        ("decode", "decoded", "a.b é.gtok"),
    ]:
        run_cli(command, "--model", tmp_path / "model", "--out", tmp_path / output_name, tmp_path / input_name)
    assert (tmp_path / "decoded" / "a.b é.png").read_bytes() == (tmp_path / "direct" / "a.b é.png").read_bytes()


def test_decode_overwrites_only_its_own_images(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    make_tiny_tokenizer("discrete").save_pretrained(tmp_path / "model")
    make_test_image(0).save(tmp_path / "a.png")
    model_arguments, original = ["--model", tmp_path / "model"], (tmp_path / "a.png").read_bytes()
    run_cli("encode", *model_arguments, "--out", tmp_path / "coded", tmp_path / "a.png")
    for _ in range(2):
        run_cli("decode", *model_arguments, "--out", tmp_path / "decoded", tmp_path / "coded")
    for output_directory in (tmp_path, "~"):
        with pytest.raises(SystemExit, match="will not be overwritten"):
            run_cli("decode", *model_arguments, f"--out={output_directory}", "~/coded/a.gtok")
    assert (tmp_path / "a.png").read_bytes() == original


def test_encode_does_not_overwrite_different_tokens(tmp_path):
    make_tiny_tokenizer("dense").save_pretrained(tmp_path / "model")
    make_test_image(0).save(tmp_path / "a.png")
    make_test_image(1).save(tmp_path / "a.jpg")
    encode_arguments = ["encode", "--model", tmp_path / "model", "--out", tmp_path]
    for _ in range(2):
        run_cli(*encode_arguments, tmp_path / "a.png")
    expected = (tmp_path / "a.gtok").read_bytes()
    with pytest.raises(SystemExit, match="contains tokens that differ"):
        run_cli(*encode_arguments, tmp_path / "a.jpg")
    assert (tmp_path / "a.gtok").read_bytes() == expected


@pytest.mark.parametrize("setting", ["MIN_KERNEL_WEIGHTS", "MAX_CACHED_SYMBOLS"])
def test_every_weight_function_writes_the_same_file(setting, monkeypatch):
    tokenizer = make_tiny_tokenizer("discrete")
    coder, tokens = EntropyCoder(tokenizer), tokenizer.encode(make_random_images(1, (90, 130)))
    expected = coder.compress(tokens)
    monkeypatch.setattr(f"gaussiantoken.serialization.entropy_model.{setting}", 0)
    assert coder.compress(tokens) == expected
    assert_same_tokens(coder.decompress(expected), tokens.compact())
