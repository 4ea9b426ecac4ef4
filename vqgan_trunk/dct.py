"""A fixed block transform. It can be the encoder, or a shortcut beside a network that then learns a correction."""

import math
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# A model of the variance of DCT coefficients in photographs, which ranks them: for the luma and the two chroma
# components, the variance of the block's mean and the exponent of its decay with frequency.
SPECTRUM = ((1.0, 1.3), (0.06, 1.6), (0.012, 1.6))


class BlockDCT(nn.Module):
    """The `channel_count` highest-variance DCT coefficients of each RGB block of `block_size` pixels a side."""

    basis: Tensor  # [channel_count, 3, block_size, block_size]

    def __init__(self, block_size: int, channel_count: int) -> None:
        super().__init__()
        self.block_size, colors, cosines = block_size, _make_dct_matrix(3), _make_dct_matrix(block_size)

        def estimate_variance(index: tuple[int, ...]) -> float:
            (variance, exponent), squared_frequency = SPECTRUM[index[0]], index[1] ** 2 + index[2] ** 2
            return round(variance / (1 + 8 * squared_frequency) ** exponent, 12)

        indices = sorted(product(range(3), *[range(block_size)] * 2), key=estimate_variance, reverse=True)
        rows = [torch.kron(colors[c], torch.kron(cosines[v], cosines[u])) for c, v, u in indices[:channel_count]]
        self.register_buffer("basis", torch.stack(rows).view(-1, 3, block_size, block_size))

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):  # bf16 cannot resolve details beside the mean
            return F.conv2d(images.float(), self.basis.float(), stride=self.block_size)

    def invert_coefficients(self, coefficients: Tensor) -> Tensor:
        with torch.autocast(coefficients.device.type, enabled=False):
            blocks = F.conv2d(coefficients.to(self.basis.dtype), self.basis.flatten(1).T[..., None, None])
        return F.pixel_shuffle(blocks, self.block_size)


def make_shortcut(output_layer: nn.Module, block_size: int, channel_count: int) -> BlockDCT:
    """Return the transform, and zero the network's `output_layer`, so that training starts from the transform alone."""
    for parameter in output_layer.parameters():
        nn.init.zeros_(parameter)
    return BlockDCT(block_size, channel_count)


def _make_dct_matrix(size: int) -> Tensor:
    cosines = torch.cos(math.pi / size * torch.arange(size)[:, None] * (torch.arange(size) + 0.5))
    return F.normalize(cosines, dim=1)
