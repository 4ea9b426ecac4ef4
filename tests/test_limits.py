"""Sizes that a file declares are validated before memory is allocated for them."""

import json
import struct
import zlib

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from gaussiantoken import Atlas, EntropyCoder, GaussianTokenizer, InputError, Tokens
from gaussiantoken.config.loader import load_config
from gaussiantoken.serialization.entropy_model import PayloadReader
from gaussiantoken.utils.tensor_files import write_tensors
from tests.helpers import (
    FIXTURES,
    MODEL_VARIANTS,
    make_random_images,
    make_tiny_tokenizer,
    start_process,
    wait_for_processes,
)

INVALID_VALUES = ["x", None, -1, 1.5, True, 10**30, [], {}, [10**6, 10**6], [0, 4], ["a", "b"], [4, 4, 4]]
TOKEN_FILES = ["v1/dense/compact", "v1/query/full", "v1/discrete/full", "v1/residual/full", "v2/elastic/gated"]


def read_token_fixture(name):
    path = FIXTURES / f"{name}.safetensors"
    with safe_open(path, "pt") as file:
        return load_file(path), json.loads(file.metadata()["gaussiantoken"])


def append_checksum(body):
    return body + struct.pack("<I", zlib.crc32(body))


@pytest.mark.parametrize("name", [*TOKEN_FILES, "v2/elastic-discrete/ragged", "v2/elastic/atlas"])
def test_every_invalid_header_value_is_rejected(name, tmp_path):
    (tensors, header), path = read_token_fixture(name), tmp_path / "edited"
    for key in header.keys() - {"format", "format_version"}:
        for value in INVALID_VALUES:
            if (key, value) != ("model_id", "x"):
                write_tensors(path, tensors, header | {key: value})
                with pytest.raises(InputError, match="edited is damaged"):
                    (Atlas if name.endswith("atlas") else Tokens).load(path)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("v1/dense/compact", {"map_size": [9000, 9000], "block": 1}, "do not fit the indices and map_size"),
        ("v1/dense/compact", {"size": [8000, 8000]}, "limit of 50,000,000"),
        ("v1/discrete/full", {"shape_codebook_size": 10**9}, "from 2 to 5,242,880"),
        ("v1/residual/full", {"indices": torch.zeros(10**9, 0, dtype=torch.uint8)}, "limit of 1,048,576"),
        ("v1/residual/full", {"indices": torch.zeros(1, 4)}, "integer tensor"),
        ("v1/residual/full", {"indices": torch.full((1, 4), 10**6)}, "indices must lie in"),
        ("v2/elastic/gated", {"counts": torch.tensor([10**9, 1])}, "counts must lie in"),
        ("v2/elastic/atlas", {"anchors": [6, 10**9]}, "anchors must be"),
        ("v2/elastic/atlas", {"steps": torch.zeros(1)}, "steps must be"),
        ("v2/elastic/atlas", {"waves": torch.tensor(list(zlib.compress(bytes(10**7)))).byte()}, "does not have"),
    ],
)
def test_invalid_token_file_error_names_the_field(name, changes, message, tmp_path):
    tensors, header = read_token_fixture(name)
    (tensors if changes.keys() <= tensors.keys() else header).update(changes)
    write_tensors(tmp_path / "edited", tensors, header)
    with pytest.raises(InputError, match=message):
        (Atlas if name.endswith("atlas") else Tokens).load(tmp_path / "edited")


def test_pixel_limit_applies_to_the_padded_size():
    with pytest.raises(InputError, match="limit of 100,000,000"):
        make_tiny_tokenizer("query").encode(torch.zeros(()).expand(1, 3, 1, 4_000_000))


def make_oversized_header(content, has_count):
    """Return a header like that of `content` for 7000 x 7000 pixels, and the payload of `content`."""
    payload = content[8 + 8 * content[7] + 4 * has_count : -4]
    return content[:7] + b"\1" + struct.pack("<II", 7000, 7000) + struct.pack("<I", 10**6) * has_count, payload


@pytest.mark.parametrize("variant", MODEL_VARIANTS)
def test_short_gtok_file_with_an_oversized_header_is_rejected_before_decoding(variant, monkeypatch):
    tokenizer = make_tiny_tokenizer(variant)
    coder = EntropyCoder(tokenizer)
    header, payload = make_oversized_header(
        coder.compress(tokenizer.encode(make_random_images(1))), tokenizer.head.has_variable_count
    )
    monkeypatch.setattr(PayloadReader, "read_symbols", lambda *_: pytest.fail("decoding started"))
    for short_payload in (payload, b"", bytes(64)):
        with pytest.raises(InputError, match="7000 x 7000 pixels, which take at least"):
            coder.decompress(append_checksum(header + short_payload))


@pytest.mark.parametrize("name", ["v1/dense", "v1/query", "v1/discrete", "v1/residual"])
def test_version_1_gtok_decoding_stops_at_the_end_of_the_payload(name, monkeypatch):
    coder, symbol_counts = EntropyCoder(GaussianTokenizer.from_pretrained(FIXTURES / name)), []
    header, payload = make_oversized_header((FIXTURES / name / "first.gtok").read_bytes(), has_count=False)
    read_symbols = PayloadReader.read_symbols

    def count_symbols(reader, weights):
        symbol_counts.append(len(weights))
        if sum(symbol_counts) > 20_000:
            pytest.fail("decoding did not stop")
        return read_symbols(reader, weights)

    monkeypatch.setattr(PayloadReader, "read_symbols", count_symbols)
    with pytest.raises(InputError, match="does not decode to the symbols"):
        coder.decompress(append_checksum(header + payload))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (b"\1" + struct.pack("<III", 2**32 - 1, 2**32 - 1, 16), "limit of 50,000,000"),
        (b"\1" + struct.pack("<III", 0, 32, 16), "positive integers"),
        (b"\0" + struct.pack("<I", 2**32 - 1), "from 16 to 128"),
        (b"\1" + bytes(4), "header and whole 32-bit words"),
        (b"\0" + bytes(7), "header and whole 32-bit words"),
    ],
)
def test_invalid_gtok_header_error_names_the_file(fields, message):
    coder = EntropyCoder(make_tiny_tokenizer("elastic"))
    with pytest.raises(InputError, match=rf"a\.gtok .*{message}"):
        coder.decompress(append_checksum(b"GT\3" + coder.model_fingerprint + fields), "a.gtok")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 48000}, "less than or equal to 16384"),
        ({"width": 16000}, "the limit is 4,294,967,296"),
        ({"blocks": 10**9}, "less than or equal to 64"),
        ({"image_size": 2**20}, "less than or equal to 4096"),
        ({"multipliers": [1] * 1000}, "at most 12 items"),
        ({"width": 4096}, "needs over twice as many"),
        ({"codebook_size": 2**20, "feature_dim": 2048}, "needs over twice as many"),
    ],
)
def test_config_json_with_oversized_dimensions_is_rejected(changes, message, tmp_path):
    make_tiny_tokenizer().save_pretrained(tmp_path)
    header = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(header | {"model": header["model"] | changes}))
    with pytest.raises(InputError, match=message):
        GaussianTokenizer.from_pretrained(tmp_path)


def test_from_pretrained_does_not_import_dynamo():
    script = "import sys, gaussiantoken as g; g.GaussianTokenizer.from_pretrained(sys.argv[1]); print(*sys.modules)"
    assert "torch._dynamo" not in wait_for_processes(start_process(["-c", script, FIXTURES / "v1" / "query"])).split()


def make_alias_chain(length, width):
    sequences = [f"&n{index} [{', '.join([f'*n{index - 1}'] * width)}]" for index in range(1, length)]
    return f"[&n0 [1], {', '.join(sequences)}]"


INVALID_YAML = {
    "deep": ("[" * 2000 + "]" * 2000, "more than 32 levels deep"),
    "deep aliases": (make_alias_chain(100, 1), "more than 32 levels deep"),
    "wide aliases": (make_alias_chain(12, 9), "more than 10,000 values"),
    "recursive alias": ("&a [*a]", "more than 10,000 values"),
    "huge": ("1" * (2**20 + 1), "too large for a config"),
    "long integer": ("1" * 5000, "not valid YAML"),
    "long hexadecimal": ("0x" + "f" * 5000, "less than or equal"),
    "bad date": ("2020-13-45", "not valid YAML"),
    "bad tag": ("!!bool maybe", "not valid YAML"),
}


@pytest.mark.parametrize("case", INVALID_YAML)
def test_invalid_yaml_is_rejected_in_files_and_overrides(case, tmp_path):
    value, message = INVALID_YAML[case]
    (tmp_path / "invalid.yaml").write_text(f"model:\n  width: {value}\n")
    for arguments in ([tmp_path / "invalid.yaml"], ["small", [f"model.width={value}"]]):
        with pytest.raises(InputError, match=message):
            load_config(*arguments)


def test_yaml_aliases_within_the_limits_are_expanded(tmp_path):
    (tmp_path / "config.yaml").write_text("model:\n  head: dense\n  width: &w 64\n  head_width: *w\n")
    assert load_config(tmp_path / "config.yaml").model.head_width == 64
