"""One Gaussian or a few for each cell of the encoder's map, in raster order."""

import math

import torch
from torch import Tensor, nn

from gaussiantoken.config.schema import ModelConfig
from gaussiantoken.models.heads.base import Head, HeadOutput
from gaussiantoken.tokens.geometry import GEOMETRY_DIM, Geometry
from gaussiantoken.tokens.layouts.raster import RasterLayout

# In cells of the encoder's map.
MIN_SCALE, MAX_SCALE = 0.15, 0.6
MAX_OFFSET = 0.5

# The gradient of the map with respect to geometry is proportional to the features, so geometry carries no information
# if they vanish. Under the rotation trick their mean decays to zero unless it is fixed.
FEATURE_MEAN = 0.5


def fix_feature_mean(features: Tensor) -> Tensor:
    return features - features.mean(dim=-1, keepdim=True) + FEATURE_MEAN


def check_feature_dim(config: ModelConfig) -> None:
    if config.feature_dim < 2:
        raise ValueError(f"the {config.head} head fixes each feature vector's mean, so feature_dim must be at least 2")


class DenseHead(Head):
    settings = (*Head.settings, "gaussians_per_cell")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.to_geometry = nn.Linear(config.head_width, config.gaussians_per_cell * GEOMETRY_DIM)
        self.to_features = nn.Linear(config.head_width, config.gaussians_per_cell * config.feature_dim)

    @classmethod
    def validate_config(cls, config: ModelConfig) -> None:
        check_feature_dim(config)

    def get_layout(self, map_size: tuple[int, int]) -> RasterLayout:
        return RasterLayout(map_size, self.config.map_scale, self.config.gaussians_per_cell, (MIN_SCALE, MAX_SCALE))

    def forward(self, encoded: Tensor, counts: Tensor | None = None) -> HeadOutput:
        cells = encoded.flatten(2).mT.to(self.to_features.weight.dtype)  # [B, hw, E]
        logits, features = (
            layer(cells).float().unflatten(2, (self.config.gaussians_per_cell, -1)).flatten(1, 2)
            for layer in (self.to_geometry, self.to_features)
        )
        offsets, scales, rotations = logits.split([2, 2, 1], dim=-1)
        map_scale = self.config.map_scale
        layout = self.get_layout((map_scale * encoded.shape[2], map_scale * encoded.shape[3]))
        features = fix_feature_mean(features)
        geometry = Geometry(
            means=map_scale * (layout.compute_block_centers(encoded.device) + MAX_OFFSET * offsets.tanh()),
            scales=map_scale * MIN_SCALE * torch.exp(math.log(MAX_SCALE / MIN_SCALE) * scales.sigmoid()),
            rotations=math.pi * rotations.squeeze(-1).sigmoid(),
        )
        return HeadOutput(features, geometry)
