"""Find the smallest token count at which an image reaches a PSNR."""

from collections.abc import Callable

import torch
from torch import Tensor

from gaussiantoken.utils.pixels import convert_to_psnr, to_float, to_pixels


def compute_decoded_psnr(reconstruction: Tensor, images: Tensor) -> Tensor:
    """Return the PSNR [B] of what `decode` would give, in float32 or in 8 bits, whichever is lower."""
    versions = torch.stack([reconstruction.clamp(-1, 1), to_float(to_pixels(reconstruction))])
    return convert_to_psnr((versions - images).square().mean(dim=(2, 3, 4)).amax(dim=0) / 4)


def bisect_counts(reaches_target: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Search each image's count in (`low`, `high`], given a function from counts [B] to a bool mask [B].

    Returns the counts, and the mask of the images that stay below the target even at `high`.
    """
    below_target = ~reaches_target(high)
    while (is_searching := ~below_target & (high > low + 1)).any():
        counts = torch.where(is_searching, (low + high) // 2, high)
        reached = reaches_target(counts)
        low, high = torch.where(is_searching & ~reached, counts, low), torch.where(reached, counts, high)
    return high, below_target
