"""The paper's head: K learned anchors that read the encoder's map and are refined in three rounds."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gaussiantoken.config.schema import ModelConfig
from gaussiantoken.models.heads.base import Head, HeadOutput, Stages
from gaussiantoken.models.heads.query.attention import (
    DeformableLayer,
    QueryLayer,
    compute_sine_embedding,
    make_feed_forward,
)
from gaussiantoken.models.heads.query.tiling import encode_tiles, splat_tiles
from gaussiantoken.tokens.geometry import Geometry, compute_cell_centers
from gaussiantoken.tokens.layouts.raster import TiledLayout

ROUND_COUNT = 3
LAYER_COUNT = 2
LOGIT_LIMIT = 9.21024
MIN_SCALE = 0.1
INITIAL_MAX_SCALE, FINAL_MAX_SCALE = 4.0, 3.0
# In the authors' schedule the limit decreases by this rate times the mean scale's excess over the middle of its range.
MAX_SCALE_DECAY_RATE, MIN_SCALE_EXCESS = 1e-3, 1e-2


class Anchors(NamedTuple):
    """Gaussians before their sigmoids, each field [B or 1, K, its width]."""

    position: Tensor
    rotation: Tensor
    scale: Tensor
    features: Tensor

    @classmethod
    def from_columns(cls, table: Tensor) -> "Anchors":
        return cls(*table.split([2, 1, 2, table.shape[-1] - 5], dim=-1))


def _apply_sigmoid(logits: Tensor) -> Tensor:
    return logits.float().clamp(-LOGIT_LIMIT, LOGIT_LIMIT).sigmoid()


def _clone_module(module: nn.Module, count: int) -> nn.ModuleList:
    """The authors' layers and rounds start with equal weights."""
    return nn.ModuleList(copy.deepcopy(module) for _ in range(count))


def _initialize_anchors(count: int, width: int) -> Tensor:
    """Return logits of uniform geometry, but with the second scale in the middle of its range, then normal features."""
    return torch.cat([torch.rand(count, 4).logit(1e-4), torch.zeros(count, 1), torch.randn(count, width)], dim=-1)


def _make_embedding_mlp(in_width: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        *(layer for fan_in in (in_width, width) for layer in (nn.Linear(fan_in, width), nn.ReLU(), nn.LayerNorm(width)))
    )


class AnchorEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.position = _make_embedding_mlp(2, width)
        self.rotation = _make_embedding_mlp(1, width)
        self.scale = _make_embedding_mlp(2, width)
        self.features = _make_embedding_mlp(width, width)
        self.output = _make_embedding_mlp(width, width)

    def forward(self, anchors: Anchors) -> Tensor:
        geometry = self.position(anchors.position) + self.rotation(anchors.rotation) + self.scale(anchors.scale)
        return self.output(geometry + self.features(anchors.features))


class Readout(nn.Module):
    def __init__(self, width: int, out_width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for _ in range(2):
            self.layers.extend([nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()])
            self.layers.append(nn.LayerNorm(width))
        self.layers.append(nn.Linear(width, out_width))
        self.gain = nn.Parameter(torch.ones(out_width))

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * self.layers(x)


class RefinementRound(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.layers = _clone_module(QueryLayer(width, dropout), LAYER_COUNT)
        self.merge_norm = nn.LayerNorm(2 * width)
        self.merge_linear = nn.Linear(2 * width, width)
        self.merge_feed_forward = make_feed_forward(2 * width, width, dropout=0.0)
        self.readout = Readout(width, 5 + width)

    def forward(self, queries: Tensor, anchors: Anchors, embedding: Tensor, memory: Tensor) -> tuple[Tensor, Anchors]:
        attended, references = queries, _apply_sigmoid(anchors.position)
        for layer in self.layers:
            attended = layer(attended, embedding, references, memory)
        merged = self.merge_norm(torch.cat([attended, queries], dim=-1))
        queries = self.merge_linear(merged) + self.merge_feed_forward(merged)
        refined = Anchors.from_columns(self.readout(queries + embedding))
        return queries, refined._replace(position=anchors.position + refined.position)


class QueryHead(Head):
    """It is built for one map size, and processes a larger image in tiles."""

    settings = (*Head.settings, "num_gaussians", "dropout")
    weight_matrix_count = 150
    max_scale: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        assert config.num_gaussians is not None
        width, dropout, self.padding_unit = config.head_width, config.dropout, config.image_size
        projection = nn.Conv2d(width, width, 1)
        nn.init.xavier_uniform_(projection.weight)
        nn.init.zeros_(projection.get_parameter("bias"))
        self.projection = nn.Sequential(projection, nn.GroupNorm(32, width))
        self.memory_layers = _clone_module(DeformableLayer(width, dropout), LAYER_COUNT)
        self.anchors = nn.Parameter(_initialize_anchors(config.num_gaussians, width))
        self.embedding = AnchorEmbedding(width)
        self.rounds = _clone_module(RefinementRound(width, dropout), ROUND_COUNT)
        self.to_features = Readout(width, config.feature_dim)
        self.register_buffer("max_scale", torch.tensor(INITIAL_MAX_SCALE))

    @classmethod
    def validate_config(cls, config: ModelConfig) -> None:
        if config.num_gaussians is None:
            raise ValueError("the query head needs num_gaussians")
        if config.head_width % 32:
            raise ValueError("the query head needs a head_width that is a multiple of 32")

    def get_layout(self, map_size: tuple[int, int]) -> TiledLayout:
        def compute_anchor_means() -> Tensor:
            return self._compute_means(Anchors.from_columns(self.anchors.detach()))

        scale_range = MIN_SCALE, INITIAL_MAX_SCALE
        return TiledLayout(map_size, self.config.map_size, len(self.anchors), scale_range, compute_anchor_means)

    def forward(self, encoded: Tensor, counts: Tensor | None = None) -> HeadOutput:
        memory = self._encode_memory(encoded.to(self.anchors.dtype))
        anchors = Anchors.from_columns(self.anchors[None])
        queries = memory.new_zeros(memory.shape[0], len(self.anchors), self.in_width)
        for refine in self.rounds:
            queries, anchors = refine(queries, anchors, self.embedding(anchors), memory)
        features = self.to_features(anchors.features)
        geometry = Geometry(
            means=self._compute_means(anchors),
            scales=MIN_SCALE + (self.max_scale.float() - MIN_SCALE) * _apply_sigmoid(anchors.scale),
            rotations=math.pi * _apply_sigmoid(anchors.rotation).squeeze(-1),
        )
        return HeadOutput(features, geometry)

    def encode(self, stages: Stages, images: Tensor, counts: Tensor | None) -> HeadOutput:
        if max(images.shape[2:]) <= self.config.image_size:
            return super().encode(stages, images, counts)
        return encode_tiles(lambda tiles: self.encode(stages, tiles, None), stages.pad_images(images), self.config)

    def render(self, features: Tensor, geometry: Geometry | None, map_size: tuple[int, int]) -> Tensor:
        if geometry is None or max(map_size) == self.config.map_size:
            return super().render(features, geometry, map_size)
        return splat_tiles(features, geometry, map_size, self.config.map_size)

    def anneal(self, progress: float) -> None:
        # The limit never increases, so fine-tuning continues from the model's current value.
        self.max_scale.clamp_(max=INITIAL_MAX_SCALE + progress * (FINAL_MAX_SCALE - INITIAL_MAX_SCALE))

    def adapt_max_scale(self, mean_scale: Tensor, accept: Tensor) -> None:
        excess = (mean_scale - (MIN_SCALE + self.max_scale) / 2).clamp(min=MIN_SCALE_EXCESS)
        lowered = (self.max_scale - MAX_SCALE_DECAY_RATE * excess).clamp(min=FINAL_MAX_SCALE)
        self.max_scale.copy_(torch.where(accept & (self.max_scale > FINAL_MAX_SCALE), lowered, self.max_scale))

    def _compute_means(self, anchors: Anchors) -> Tensor:
        return _apply_sigmoid(anchors.position) * self.config.map_size + TiledLayout.mean_offset

    def _encode_memory(self, encoded: Tensor) -> Tensor:
        """Apply self-attention to the encoder's map [B, E, h, w], and return it as [B, h, w, E]."""
        _, channels, height, width = encoded.shape
        cells = self.projection(encoded).flatten(2).mT
        position = compute_sine_embedding(height, width, channels, encoded.device).to(cells.dtype)
        x, y = compute_cell_centers(torch.arange(height * width, device=encoded.device), width).unbind(-1)
        centers = torch.stack([x / width, y / height], dim=-1)
        for layer in self.memory_layers:
            cells = layer(cells, position, centers[None], cells.unflatten(1, (height, width)))
        return cells.unflatten(1, (height, width))
