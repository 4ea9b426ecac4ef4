"""Heads, a quantizer and losses that use only public names, as another package would define them."""

from typing import ClassVar

import torch
from pydantic import BaseModel, PositiveInt
from torch import nn

from gaussiantoken import (
    Geometry,
    Head,
    HeadOutput,
    Quantizer,
    QuantizerOutput,
    RasterLayout,
    TokenLayout,
    register_head,
    register_loss,
    register_quantizer,
)


class ConvolutionOptions(BaseModel):
    kernel_size: PositiveInt = 1


@register_head("convolution")
class ConvolutionHead(Head):
    """One Gaussian per encoder cell. BatchNorm adds an integer buffer, which the EMA must handle."""

    options_class = ConvolutionOptions
    default_loss_weights: ClassVar = {"offset": 0.5}

    def __init__(self, config):
        super().__init__(config)
        self.norm = nn.BatchNorm2d(self.in_width)
        self.convolution = nn.Conv2d(self.in_width, 5 + config.feature_dim, self.options.kernel_size, padding="same")

    def get_layout(self, map_size):
        return RasterLayout(map_size, self.config.map_scale)

    def forward(self, encoded, counts=None):
        values = self.convolution(self.norm(encoded.float())).flatten(2).mT
        offsets, scales, rotations, features = values.tensor_split([2, 4, 5], dim=-1)
        scale = self.config.map_scale
        layout = RasterLayout((scale * encoded.shape[2], scale * encoded.shape[3]), scale)
        means = scale * (layout.compute_block_centers(encoded.device) + offsets.tanh() / 2)
        geometry = Geometry(means, scale * (0.2 + 0.4 * scales.sigmoid()), rotations[..., 0])
        return HeadOutput(features, geometry, losses={"offset": offsets.square().mean()})


@register_head("top-k")
class TopKHead(ConvolutionHead):
    """A variable count: the cells with the largest features, in no spatial order."""

    has_variable_count = True

    def get_layout(self, map_size):
        return TokenLayout(map_size, range(1, map_size[0] * map_size[1] // self.config.map_scale**2 + 1))

    def forward(self, encoded, counts=None):
        output = super().forward(encoded)
        features, geometry, losses = output.features, output.geometry, output.losses
        max_count = features.shape[1]
        if counts is None:
            counts = torch.randint(1 if self.training else max_count, max_count + 1, (len(encoded),))
        selection = torch.arange(len(encoded))[:, None], features.norm(dim=-1).argsort(dim=1, descending=True)
        return HeadOutput(features[selection], Geometry(*(part[selection] for part in geometry)), counts, losses)


class SignOptions(BaseModel):
    magnitude: float = 1.0


@register_quantizer("sign")
class SignQuantizer(Quantizer):
    """One bit per channel, with a learned gain and no loss."""

    settings = ()
    options_class = SignOptions

    def __init__(self, config):
        super().__init__(config)
        self.codebook_size = 2**config.feature_dim
        self.gain = nn.Parameter(torch.full((config.feature_dim,), self.options.magnitude))
        self.register_buffer("bit_values", 2 ** torch.arange(config.feature_dim))

    def forward(self, features, mask=None):
        indices = ((features > 0) * self.bit_values).sum(dim=-1, keepdim=True)
        return QuantizerOutput(self.lookup(indices) + (features - features.detach()), indices)

    def lookup(self, indices):
        return self.gain * (2 * (indices // self.bit_values % 2) - 1)


@register_loss("edges")
def compute_edge_loss(images, output):
    return (output.reconstruction - images).diff(dim=-1).abs().mean()


class PooledOptions(BaseModel):
    window: PositiveInt = 2


@register_loss("pooled")
class PooledLoss(nn.Module):
    options_class = PooledOptions

    def __init__(self, options):
        super().__init__()
        self.pool = nn.AvgPool2d(options.window)

    def forward(self, images, output):
        return self.pool(output.reconstruction - images).square().mean()
