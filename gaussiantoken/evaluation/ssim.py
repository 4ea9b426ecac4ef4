"""The structural similarity index (Wang et al., 2004), with a separable window."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

K1, K2 = 0.01, 0.03
# Each window's unnormalized weights along one axis, and its K2. The uniform window is scikit-image's default, whose
# sample covariance, 49/48 of the population's, is equivalent to a smaller K2.
WINDOWS = {
    "gaussian": ([math.exp(-((offset / 1.5) ** 2) / 2) for offset in range(-5, 6)], K2),
    "uniform": ([1.0] * 7, K2 * math.sqrt(48 / 49)),
}


def compute_ssim(pixels: Tensor, reconstructed: Tensor, window: str) -> Tensor:
    """Return the mean SSIM [B] of two uint8 batches [B, 3, H, W], over the windows that lie inside the image."""
    weights, k2 = WINDOWS[window]
    x, y = (batch.flatten(0, 1).permute(1, 2, 0).contiguous().float() for batch in (pixels, reconstructed))
    # The moments of x + y and x - y give the formula's terms from four maps [H, W, 3 B]. Subtracting the midpoint
    # reduces cancellation.
    maps, channel_count = x.new_empty(4, *x.shape), x.shape[2]
    torch.add(x, y, out=maps[0]).sub_(255)
    torch.sub(x, y, out=maps[1])
    torch.square(maps[:2].div_(255), out=maps[2:])
    kernel = maps.new_tensor(weights).div(sum(weights)).expand(channel_count, 1, 1, -1)
    maps = F.conv2d(maps.permute(0, 3, 1, 2), kernel, groups=channel_count)
    means, second_moments = F.conv2d(maps, kernel.mT, groups=channel_count).chunk(2)
    luminance = _compare_terms((means[0] + 1).square(), means[1].square(), K1)
    total_variance, difference_variance = second_moments.addcmul_(means, means, value=-1)
    structure = _compare_terms(total_variance, difference_variance, k2)
    return (luminance * structure).mean(dim=2).mean(dim=1).view(-1, 3).mean(dim=1)


def _compare_terms(total: Tensor, difference: Tensor, k: float) -> Tensor:
    """Return (2 ab + k^2) / (a^2 + b^2 + k^2), given `total` = (a + b)^2 and `difference` = (a - b)^2."""
    shifted = total + 2 * k**2
    return (shifted - difference) / (shifted + difference)
