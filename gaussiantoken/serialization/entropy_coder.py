"""The .gtok format: one image's tokens, range coded."""

import hashlib
import struct
import zlib
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from constriction import stream

from gaussiantoken.errors import InputError
from gaussiantoken.models.token_converter import get_table_indices
from gaussiantoken.models.tokenizer import GaussianTokenizer
from gaussiantoken.serialization.entropy_model import ContextModel, PayloadReader
from gaussiantoken.serialization.multiset_coder import MAX_TOKEN_COUNT
from gaussiantoken.serialization.set_model import SetModel
from gaussiantoken.tokens.batch import Tokens
from gaussiantoken.tokens.geometry import GEOMETRY_DIM
from gaussiantoken.tokens.layouts.base import ScanOrder
from gaussiantoken.utils.filesystem import check_format
from gaussiantoken.utils.validation import describe_value

FORMAT = "gaussiantoken.image"
# Version 2 added a variable count. In version 3 the second half of the fingerprint is a checksum of the symbols.
# Version 4 holds a pursuit model's tokens as a multiset. Other models write version 3.
SEQUENCE_VERSION, FORMAT_VERSION = 3, 4
MAGIC = b"GT"
HEADER = struct.Struct("<2sB4s?")  # magic, version, the model's fingerprint, and whether a size follows
SIZE_FIELD = struct.Struct("<II")
COUNT_FIELD = struct.Struct("<I")
CHECKSUM = struct.Struct("<I")

# A flat image codes to almost no bytes. From version 3 a payload is padded to this ratio, so that a file's length
# bounds the time that its declared size can take to decode.
MAX_SYMBOLS_PER_WORD, UNPADDED_SYMBOL_COUNT = 4096, 1 << 16


class EntropyCoder:
    """Converts one image's tokens to the bytes of a `.gtok` file and back.

    Args:
        tokenizer: The model of the tokens. Its code usage in training is the prior.
    """

    def __init__(self, tokenizer: GaussianTokenizer) -> None:
        self.converter, quantizer = tokenizer.converter, tokenizer.quantizer
        self.is_discrete, self.has_variable_count = tokenizer.is_discrete, tokenizer.head.has_variable_count
        codebooks = [*zip(self.converter.get_codes(), quantizer.get_usage(), strict=True)]
        if quantizer.shapes is not None:
            repeat_count = self.converter.get_layout(None).position_code_count
            codebooks.append(
                (quantizer.shapes.codes.repeat(repeat_count, 1), quantizer.shapes.usage.repeat(repeat_count))
            )
        self.models = [ContextModel(codes.numpy(force=True), usage.numpy(force=True)) for codes, usage in codebooks]
        self.set_model = None
        if self.converter.get_layout(None).is_set:
            self.set_model = SetModel(
                codebooks[0][0].numpy(force=True), tokenizer.head.get_shape_usage().numpy(force=True)
            )
        models: list[Any] = self.models if self.set_model is None else [self.set_model]
        priors = b"".join(model.prior.astype("<u4").tobytes() for model in models)
        self.model_fingerprint = hashlib.sha256(tokenizer.token_id.encode() + priors).digest()[:4]
        if not self.is_discrete:  # each byte of the geometry is a symbol
            self.models += [ContextModel(np.arange(256)[:, None], np.ones(256))] * (2 * GEOMETRY_DIM)

    def compress(self, tokens: Tokens) -> bytes:
        """Encode tokens. Continuous geometry is rounded as by `Tokens.compact`.

        Args:
            tokens: The tokens of one image, without gates.

        Returns:
            The content of a `.gtok` file.

        Raises:
            InputError: If the tokens are invalid, belong to another model, or hold several images.
        """
        self.converter.check_sequence(tokens)
        if len(tokens) != 1:
            raise InputError(f"a file holds one image, and these tokens hold {len(tokens)}: pass tokens[i]")
        budget = tokens.indices.shape[1] if self.has_variable_count else None
        encoder, scan_order = stream.queue.RangeEncoder(), self._get_scan_order(tokens.size, budget)
        symbols = self._to_symbols(tokens)
        if self.set_model is not None:
            symbols = self.set_model.write_tokens(symbols, self.converter.get_layout(tokens.size).map_size, encoder)
        else:
            for model, column in zip(self.models, symbols.T, strict=True):
                model.write_symbols(column.astype(np.int32), scan_order, encoder)
        has_size = tokens.size != self.converter.resolve_size(None)
        content = HEADER.pack(
            MAGIC,
            SEQUENCE_VERSION if self.set_model is None else FORMAT_VERSION,
            self._compute_fingerprint(symbols),
            has_size,
        )
        content += SIZE_FIELD.pack(*tokens.size) * has_size + (b"" if budget is None else COUNT_FIELD.pack(budget))
        content += (
            encoder.get_compressed().astype("<u4").tobytes().ljust(self._get_min_payload_bytes(scan_order), b"\0")
        )
        return content + CHECKSUM.pack(zlib.crc32(content))

    def decompress(self, content: bytes, name: str = "the file") -> Tokens:
        """Invert `compress`.

        Args:
            content: The content of a `.gtok` file, from this or an earlier release.
            name: What error messages call the file.

        Returns:
            The tokens of one image, on the model's device. A pursuit model's are not in order of importance.

        Raises:
            InputError: If the content is damaged, has a newer format, or belongs to another model.
        """
        version, fingerprint, size, budget, payload = self._parse_file(content, name)
        try:
            scan_order = self._get_scan_order(size, budget)
        except InputError as error:
            raise InputError(f"{name} declares a size or count that this model cannot decode: {error}") from error
        if version >= 3 and len(payload) < (min_bytes := self._get_min_payload_bytes(scan_order)):
            raise InputError(
                f"{name} does not decode: it declares {scan_order.length:,} tokens in {size[1]} x {size[0]} pixels, "
                f"which take at least {min_bytes:,} bytes, but it holds {len(payload):,}"
            )
        reader = PayloadReader(payload, name)
        try:
            if self.set_model is not None:
                symbols = self.set_model.read_tokens(
                    scan_order.length, self.converter.get_layout(size).map_size, reader
                )
            else:
                symbols = np.stack([model.read_symbols(scan_order, reader) for model in self.models], axis=1)
        except AssertionError:  # constriction's error for data that its model cannot have produced
            symbols = None
        if symbols is None or (version >= 3 and fingerprint != self._compute_fingerprint(symbols)):
            raise InputError(
                f"{name} is intact, but does not decode to the symbols that were written: its writer had another "
                "model, or another version of constriction"
            )
        return self._from_symbols(symbols, size)

    def _get_min_payload_bytes(self, scan_order: ScanOrder) -> int:
        return 4 * max(0, (scan_order.length * len(self.models) - UNPADDED_SYMBOL_COUNT) // MAX_SYMBOLS_PER_WORD)

    def _compute_fingerprint(self, symbols: np.ndarray) -> bytes:
        """Return two bytes of the model's fingerprint, and two of a hash of all of it and the `symbols`."""
        return (
            self.model_fingerprint[:2]
            + hashlib.sha256(self.model_fingerprint + symbols.astype("<i4").tobytes()).digest()[:2]
        )

    def _get_scan_order(self, size: tuple[int, int], budget: int | None) -> ScanOrder:
        count = self.converter.resolve_count(size, budget)
        if self.set_model is not None and count > MAX_TOKEN_COUNT:
            raise InputError(f"a .gtok file holds at most {MAX_TOKEN_COUNT:,} Gaussians, not {count:,}")
        return self.converter.get_layout(size).get_scan_order(count)

    def _to_symbols(self, tokens: Tokens) -> np.ndarray:
        """Return a row for each token: its code indices, then its shape table index or the bytes of its geometry."""
        indices = tokens.indices[0].reshape(-1, self.converter.config.codes_per_cell).cpu().numpy()
        if tokens.geometry is None:
            return indices
        if self.is_discrete:
            return np.column_stack([indices, get_table_indices(tokens)[0].cpu().numpy()])
        words = self.converter.get_packer(tokens.size).to_words(tokens.geometry)[0].cpu().numpy().astype("<i2")
        return np.column_stack([indices, words.view(np.uint8)])

    def _from_symbols(self, symbols: np.ndarray, size: tuple[int, int]) -> Tokens:
        if self.is_discrete:
            ids = self.converter.get_vocabulary(size).to_ids(torch.from_numpy(symbols)[None])
            return replace(self.converter.from_ids(ids, size), is_ordered=False)
        words = torch.from_numpy(symbols[:, 1:].astype(np.uint8).ravel().view("<i2")).view(1, -1, GEOMETRY_DIM)
        geometry = self.converter.get_packer(size).from_words(words)
        tokens = self.converter.build_tokens(torch.from_numpy(symbols[None, :, 0]).long(), geometry, size)
        tokens = replace(tokens, geometry_bits=16).to(self.converter.device)
        self.converter.check_tokens(tokens)
        return tokens

    def _parse_file(self, content: bytes, name: str) -> tuple[int, bytes, tuple[int, int], int | None, bytes]:
        """Return the format version, the fingerprint, the image's size, a variable count, and the payload."""
        if not isinstance(content, bytes | bytearray):
            raise InputError(f"decompress takes a file's bytes, not {describe_value(content)}")
        if not content.startswith(MAGIC[: len(content)]):
            raise InputError(f"{name} is not in the {FORMAT} format")
        body, checksum = content[: -CHECKSUM.size], content[-CHECKSUM.size :]
        if len(body) < HEADER.size or CHECKSUM.pack(zlib.crc32(body)) != checksum:
            raise InputError(f"{name} is truncated or damaged: its checksum does not match")
        _, version, fingerprint, has_size = HEADER.unpack_from(body)
        check_format({"format": FORMAT, "format_version": version}, FORMAT, FORMAT_VERSION, name)
        actual, expected = (
            (fingerprint[:2], self.model_fingerprint[:2]) if version >= 3 else (fingerprint, self.model_fingerprint)
        )
        if actual != expected:
            raise InputError(f"{name} comes from another model ({actual.hex()}), not this one ({expected.hex()})")
        count_offset = HEADER.size + SIZE_FIELD.size * has_size
        payload_offset = count_offset + COUNT_FIELD.size * self.has_variable_count
        if len(body) < payload_offset or (len(body) - payload_offset) % 4:
            raise InputError(f"{name} is damaged: {len(content)} bytes do not make a header and whole 32-bit words")
        size = SIZE_FIELD.unpack_from(body, HEADER.size) if has_size else self.converter.resolve_size(None)
        budget = COUNT_FIELD.unpack_from(body, count_offset)[0] if self.has_variable_count else None
        return version, fingerprint, size, budget, body[payload_offset:]
