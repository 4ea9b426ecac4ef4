"""VQGAN's encoder, without attention."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from vqgan_trunk.blocks import make_norm_layer, make_residual_stack, make_strided_conv
from vqgan_trunk.dct import make_shortcut


class Encoder(nn.Module):
    """Encode images [B, 3, H, W] to [B, out_width, H / stride, W / stride], with stride = patch * 2^(levels - 1).

    `patch` is the stride of the input convolution. `groups=None` disables normalization: the receptive field is then
    local, so a cell's value does not depend on the image size. `has_shortcut` adds the block DCT of the images.
    """

    def __init__(
        self,
        widths: Sequence[int],
        block_count: int,
        out_width: int,
        patch: int = 1,
        groups: int | None = 32,
        has_shortcut: bool = False,
    ) -> None:
        super().__init__()
        self.conv_in = make_strided_conv(3, widths[0], patch, bias=not groups)
        self.levels = nn.ModuleList(
            make_residual_stack(input_width, width, block_count, groups)
            for input_width, width in zip([widths[0], *widths], widths, strict=False)
        )
        self.downsamplers = nn.ModuleList(nn.Conv2d(width, width, 3, stride=2, padding=1) for width in widths[:-1])
        self.middle = make_residual_stack(widths[-1], widths[-1], block_count, groups)
        self.norm_out = make_norm_layer(widths[-1], groups)
        self.conv_out = nn.Conv2d(widths[-1], out_width, 1)
        self.shortcut = (
            make_shortcut(self.conv_out, patch * 2 ** (len(widths) - 1), out_width) if has_shortcut else None
        )

    def forward(self, images: Tensor) -> Tensor:
        x = self.conv_in(images)
        for index, level in enumerate(self.levels):
            x = level(x)
            if index < len(self.downsamplers):
                x = self.downsamplers[index](x)
        x = self.conv_out(F.silu(self.norm_out(self.middle(x))))
        return x if self.shortcut is None else x + self.shortcut(images)
