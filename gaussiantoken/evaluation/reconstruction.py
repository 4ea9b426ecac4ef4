"""Encode and decode a batch of pixels under an evaluation protocol."""

from typing import NamedTuple

from torch import Tensor

from gaussiantoken.evaluation.protocols import DEFAULT_PROTOCOL, Protocol
from gaussiantoken.models.tokenizer import GaussianTokenizer
from gaussiantoken.tokens.batch import Tokens
from gaussiantoken.utils.pixels import to_float, to_pixel_range, to_pixels


class ReconstructedBatch[T](NamedTuple):
    pixels: Tensor  # uint8 [B, 3, H, W]
    tokens: T  # `Tokens`, the encoded files of an image codec, or None
    reconstructed: Tensor  # [B, 3, H, W] in [0, 255]: uint8, or float32 if the protocol does not round


def reconstruct_batch(
    tokenizer: GaussianTokenizer, pixels: Tensor, protocol: Protocol = DEFAULT_PROTOCOL, budget: int | None = None
) -> ReconstructedBatch[Tokens]:
    pixels = pixels.to(tokenizer.device, non_blocking=True)
    tokens = tokenizer.encode(to_float(pixels), budget)
    tokens = tokens.compact() if protocol.compact else tokens
    return ReconstructedBatch(pixels, tokens, convert_reconstructions(tokenizer.decode(tokens), protocol))


def convert_reconstructions(images: Tensor, protocol: Protocol) -> Tensor:
    """Clamp floats in [-1, 1], and convert them to the form of `ReconstructedBatch.reconstructed`."""
    return to_pixels(images) if protocol.round_pixels else to_pixel_range(images)
