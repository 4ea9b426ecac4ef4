"""VQGAN's decoder, without attention, and with adaptive normalization conditioned on the input feature map."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqgan_trunk.blocks import EPSILON, make_norm_layer, make_residual_stack, make_strided_conv
from vqgan_trunk.dct import make_shortcut


class AdaptiveNorm(nn.Module):
    def __init__(self, map_width: int, width: int, groups: int) -> None:
        super().__init__()
        self.groups = groups
        self.gamma = nn.Linear(map_width, width)
        self.beta = nn.Linear(map_width, width)

    def forward(self, x: Tensor, feature_map: Tensor) -> Tensor:
        cells = feature_map.flatten(2)  # [B, D, hw]
        variance, mean = torch.var_mean(cells, dim=-1, correction=min(1, cells.shape[-1] - 1))
        gain, bias = self.gamma((variance + EPSILON).sqrt()), self.beta(mean)
        return F.group_norm(x, self.groups, eps=EPSILON) * gain[..., None, None] + bias[..., None, None]


class Decoder(nn.Module):
    """Decode [B, in_width, h, w] to images [B, 3, h * scale, w * scale], with scale = patch * 2^(levels - 1) / fold.

    `widths` and the modules start at the finest level, as in the encoder. `input_stride` is the stride of the input
    convolution. `patch`, `groups` and `has_shortcut` mirror the encoder's.
    """

    def __init__(
        self,
        widths: Sequence[int],
        block_count: int,
        in_width: int,
        patch: int = 1,
        input_stride: int = 1,
        groups: int | None = 32,
        has_shortcut: bool = False,
    ) -> None:
        super().__init__()
        self.patch = patch
        input_widths = [*widths[1:], widths[-1]]
        self.conv_in = make_strided_conv(in_width, widths[-1], input_stride)
        self.middle = make_residual_stack(widths[-1], widths[-1], block_count, groups)
        self.adaptive_norms = nn.ModuleList(AdaptiveNorm(in_width, width, groups) for width in input_widths if groups)
        self.levels = nn.ModuleList(
            make_residual_stack(input_width, width, block_count, groups)
            for input_width, width in zip(input_widths, widths, strict=True)
        )
        self.upsamplers = nn.ModuleList(nn.Conv2d(width, 4 * width, 3, padding=1) for width in widths[1:])
        self.norm_out = make_norm_layer(widths[0], groups)
        self.conv_out = nn.Conv2d(widths[0], 3 * patch**2, 3, padding=1)
        self.shortcut = make_shortcut(self.conv_out, patch * 2 ** (len(widths) - 1), in_width) if has_shortcut else None

    def forward(self, feature_map: Tensor) -> Tensor:
        x = self.middle(self.conv_in(feature_map))
        for index in reversed(range(len(self.levels))):
            if self.adaptive_norms:
                x = self.adaptive_norms[index](x, feature_map)
            x = self.levels[index](x)
            if index:
                x = F.pixel_shuffle(self.upsamplers[index - 1](x), 2)
        images = F.pixel_shuffle(self.conv_out(F.silu(self.norm_out(x))), self.patch)
        return images if self.shortcut is None else images + self.shortcut.invert_coefficients(feature_map)
