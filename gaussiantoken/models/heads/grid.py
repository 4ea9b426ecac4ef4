"""VQGAN's tokens: the cells of the encoder's map, without geometry."""

from torch import Tensor

from gaussiantoken.config.schema import ModelConfig
from gaussiantoken.models.heads.base import Head, HeadOutput
from gaussiantoken.tokens.geometry import Geometry
from gaussiantoken.tokens.layouts.raster import GridLayout


class GridHead(Head):
    settings = ("codes_per_cell", "dct_shortcut")
    has_geometry = False

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.in_width = config.feature_dim

    def get_layout(self, map_size: tuple[int, int]) -> GridLayout:
        return GridLayout(map_size, self.config.codes_per_cell)

    def forward(self, encoded: Tensor, counts: Tensor | None = None) -> HeadOutput:
        return HeadOutput(encoded.flatten(2).mT)

    def render(self, features: Tensor, geometry: Geometry | None, map_size: tuple[int, int]) -> Tensor:
        return features.mT.unflatten(2, map_size)
