"""The fixed views of each image that `encode --augment` stores, as in LlamaGen (Sun et al., 2024)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gaussiantoken.errors import InputError


class Augmentation(NamedTuple):
    name: str | None  # stored in the manifest
    view_count: int
    crop_scale: float  # the side of the source crop, divided by the side of a view
    list_views: Callable[[Tensor, int], Sequence[Tensor]]

    def get_crop_size(self, size: int) -> int:
        return int(size * self.crop_scale)

    def make_views(self, crops: Tensor, size: int) -> Tensor:
        """Convert crops [B, 3, S, S] to [B * view_count, 3, size, size], where an image's views are consecutive."""
        # The result is channels-last like `crops`, because the memory format selects the convolution kernels.
        views = [view.movedim(1, -1) for view in self.list_views(crops, size)]
        return torch.stack(views, dim=1).flatten(0, 1).movedim(-1, 1)


def _list_ten_crops(crops: Tensor, size: int) -> Sequence[Tensor]:
    from torchvision.transforms.functional import ten_crop  # slow to import

    return ten_crop(crops, [size, size])


AUGMENTATIONS = (
    Augmentation(None, 1, 1.0, lambda crops, size: [crops]),
    Augmentation("flip", 2, 1.0, lambda crops, size: [crops, crops.flip(-1)]),
    Augmentation("ten-crop", 10, 1.1, _list_ten_crops),
)


def get_augmentation(augment: str | None) -> Augmentation:
    for augmentation in AUGMENTATIONS:
        if augmentation.name == augment:
            return augmentation
    names = ", ".join(repr(augmentation.name) for augmentation in AUGMENTATIONS)
    raise InputError(f"augment must be one of {names}, not {augment!r:.80}")
