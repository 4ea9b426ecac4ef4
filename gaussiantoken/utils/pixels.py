"""Conversions between uint8 pixels and images in [-1, 1], and PSNR."""

import torch
from torch import Tensor

from gaussiantoken.errors import InputError

MSE_FLOOR = 4e-4  # 40 dB for images in [-1, 1]: added before a logarithm, so that flat images do not dominate a loss
MAX_PSNR = 100.0  # for an exact copy, whose infinite PSNR would dominate a mean


def to_float(pixels: Tensor) -> Tensor:
    """uint8 to [-1, 1]."""
    return pixels.float() / 127.5 - 1


def to_pixels(images: Tensor) -> Tensor:
    """[-1, 1] to uint8, clamped and rounded."""
    return to_pixel_range(images).round().to(torch.uint8)


def to_pixel_range(images: Tensor) -> Tensor:
    """[-1, 1] to floats in [0, 255], clamped."""
    if images.isnan().any():  # it would pass for black
        raise InputError("the model's reconstructions contain NaN")
    return (images.clamp(-1, 1) + 1) * 127.5


def compute_mse(pixels: Tensor, reconstructed: Tensor) -> Tensor:
    """The mean squared error [B] of each pair of uint8 images, at a data range of 1."""
    return ((reconstructed.float() - pixels) / 255).square().mean(dim=(1, 2, 3))


def convert_to_psnr(mse: Tensor) -> Tensor:
    return (-10 * mse.log10()).clamp(max=MAX_PSNR)


def compute_psnr(pixels: Tensor, reconstructed: Tensor) -> Tensor:
    """For each pair of uint8 images, [B]."""
    return convert_to_psnr(compute_mse(pixels, reconstructed))
