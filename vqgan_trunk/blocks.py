"""Layers that the encoder and decoder share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

EPSILON = 1e-6


def make_norm_layer(width: int, groups: int | None) -> nn.Module:
    return nn.GroupNorm(groups, width, eps=EPSILON) if groups else nn.Identity()


def make_strided_conv(in_width: int, out_width: int, stride: int, bias: bool = True) -> nn.Conv2d:
    """Return a convolution that downsamples by `stride`, with one cell of overlap per side: 3x3 at stride 1."""
    return nn.Conv2d(in_width, out_width, stride + 2, stride=stride, padding=1, bias=bias)


class ResidualBlock(nn.Module):
    def __init__(self, in_width: int, out_width: int, groups: int | None) -> None:
        super().__init__()
        # With normalization layers, which have a bias, the convolutions need none.
        self.norm1 = make_norm_layer(in_width, groups)
        self.conv1 = nn.Conv2d(in_width, out_width, 3, padding=1, bias=not groups)
        self.norm2 = make_norm_layer(out_width, groups)
        self.conv2 = nn.Conv2d(out_width, out_width, 3, padding=1, bias=not groups)
        self.shortcut = nn.Identity() if in_width == out_width else nn.Conv2d(in_width, out_width, 1, bias=False)
        self.recompute = False

    def forward(self, x: Tensor) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return self.shortcut(x) + checkpoint(self._run_branch, x, use_reentrant=False, preserve_rng_state=False)
        return self.shortcut(x) + self._run_branch(x)

    def _run_branch(self, x: Tensor) -> Tensor:
        return self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))


def make_residual_stack(in_width: int, out_width: int, block_count: int, groups: int | None) -> nn.Sequential:
    """Return `block_count` residual blocks, of which the first changes the width."""
    return nn.Sequential(*(ResidualBlock(out_width if i else in_width, out_width, groups) for i in range(block_count)))


def checkpoint_activations(model: nn.Module) -> None:
    """Enable activation checkpointing: each residual block saves only its input for the backward pass."""
    for module in model.modules():
        if isinstance(module, ResidualBlock):
            module.recompute = True
