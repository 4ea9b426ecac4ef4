"""A layout in which every Gaussian stores its cell index, so that the tokens of an image are a multiset."""

import torch
from torch import Tensor

from gaussiantoken.errors import InputError
from gaussiantoken.tokens.geometry import compute_cell_centers, find_cells
from gaussiantoken.tokens.layouts.base import TokenLayout
from gaussiantoken.tokens.shapes import ShapeNormalizer, ShapeTable

# Without size=, this many Gaussians in at most this fraction of the map imply a smaller image.
MIN_EXTENT_COUNT, MAX_EXTENT_FRACTION = 8, 0.7
# In cells.
OFFSET_UNIT, MIN_SCALE, MAX_SCALE = 0.5, 0.25, 4.0


def make_cell_normalizer(centers: Tensor) -> ShapeNormalizer:
    return ShapeNormalizer(centers, OFFSET_UNIT, MIN_SCALE, MAX_SCALE)


class CellLayout(TokenLayout):
    is_set = True

    def __init__(self, map_size: tuple[int, int], count: range) -> None:
        super().__init__(map_size, count)
        self.position_code_count = map_size[0] * map_size[1]

    def get_shape_normalizer(self, device: torch.device, means: Tensor | None = None) -> ShapeNormalizer:
        assert means is not None
        return make_cell_normalizer(compute_cell_centers(find_cells(means, self.map_size, 1), self.map_size[1]))

    def compute_position_codes(self, means: Tensor, valid_mask: Tensor) -> Tensor:
        return find_cells(means, self.map_size, 1)

    def make_shape_table(self, shape_codes: Tensor) -> ShapeTable:
        origins = shape_codes.new_zeros(0, 2)
        return ShapeTable(
            make_cell_normalizer(origins).denormalize_shapes(shape_codes), origins, map_size=self.map_size
        )

    def check_extent(self, means: Tensor, image_size: tuple[int, int], is_size_explicit: bool) -> None:
        if not means.numel():
            return
        (left, top), (right, bottom) = (extreme.tolist() for extreme in means.detach().flatten(0, 1).aminmax(dim=0))
        (height, width), has_evidence = self.map_size, not is_size_explicit and means.shape[1] >= MIN_EXTENT_COUNT
        is_outside = min(left, top) < -OFFSET_UNIT or max(right - width, bottom - height) > OFFSET_UNIT
        if is_outside or (has_evidence and (right + 1) * (bottom + 1) < MAX_EXTENT_FRACTION * height * width):
            raise InputError(
                f"these means span x from {left:.1f} to {right:.1f} and y from {top:.1f} to {bottom:.1f}, but size "
                f"{image_size} has {height} x {width} cells: pass the image's size=(H, W), such as tokens.size"
            )
