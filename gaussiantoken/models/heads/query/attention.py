"""The attention layers of the query head, after Deformable DETR (Zhu et al., 2021, arXiv 2010.04159)."""

import math

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional as F

HEAD_COUNT = 4
LEARNED_POINT_COUNT = 4


def make_feed_forward(in_width: int, width: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(nn.Linear(in_width, 4 * width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(4 * width, width))


def _initialize_matrices(module: nn.Module) -> None:
    for parameter in module.parameters():
        if parameter.ndim > 1:
            nn.init.xavier_uniform_(parameter)


def compute_sine_embedding(height: int, width: int, channels: int, device: torch.device) -> Tensor:
    """Return DETR's positional embedding, [hw, channels]: first y, then x, with sine and cosine interleaved."""
    periods = 10000 ** (torch.arange(0, channels // 2, 2, device=device) / (channels // 2))

    def embed_axis(cells: int) -> Tensor:
        angles = (2 * math.pi * (torch.arange(cells, device=device) + 0.5) / (cells + 1e-6))[:, None] / periods
        return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)

    return torch.cat([embed_axis(height).repeat_interleave(width, dim=0), embed_axis(width).repeat(height, 1)], dim=-1)


class DeformableAttention(nn.Module):
    """Each head of each query mixes the memory at five points near a reference: one fixed, four chosen by the query."""

    fixed_offsets: Tensor  # [1, 2] in cells. Zero, except in the authors' checkpoints.

    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_offsets = nn.Linear(width, HEAD_COUNT * LEARNED_POINT_COUNT * 2)
        self.to_logits = nn.Linear(width, HEAD_COUNT * (1 + LEARNED_POINT_COUNT))
        self.to_values = nn.Linear(width, width)
        self.to_output = nn.Linear(width, width)
        self.register_buffer("fixed_offsets", torch.zeros(1, 2))

        directions = torch.tensor([[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0], [0.0, -1.0]])  # one for each head
        steps = torch.arange(1, LEARNED_POINT_COUNT + 1)
        with torch.no_grad():
            self.to_offsets.bias.copy_((directions[:, None] * steps[:, None]).flatten())
        for parameter in (
            self.to_offsets.weight,
            *self.to_logits.parameters(),
            self.to_values.bias,
            self.to_output.bias,
        ):
            nn.init.zeros_(parameter)
        nn.init.xavier_uniform_(self.to_values.weight)
        nn.init.xavier_uniform_(self.to_output.weight)

    def forward(
        self,
        queries: Tensor,  # [B, Q, E]
        references: Tensor,  # [B or 1, Q, 2]: (x, y) as fractions of the map
        memory: Tensor,  # [B, h, w, E]
    ) -> Tensor:  # [B, Q, E]
        batch, height, width, _ = memory.shape
        learned = self.to_offsets(queries).unflatten(-1, (HEAD_COUNT, LEARNED_POINT_COUNT, 2))
        offsets = torch.cat([self.fixed_offsets.expand(*learned.shape[:3], 1, 2), learned], dim=-2)
        fractions = torch.stack([offsets[..., 0] / width, offsets[..., 1] / height], dim=-1)
        points = rearrange(references[:, :, None, None] + fractions, "b q head point xy -> (b head) q point xy")
        values = rearrange(self.to_values(memory), "b h w (head c) -> (b head) c h w", head=HEAD_COUNT)
        samples = F.grid_sample(values, (2 * points - 1).to(values.dtype), align_corners=False)
        logits = rearrange(self.to_logits(queries), "b q (head point) -> (b head) 1 q point", head=HEAD_COUNT)
        mixed = (samples * logits.softmax(dim=-1)).sum(dim=-1)
        return self.to_output(rearrange(mixed, "(b head) c q -> b q (head c)", b=batch, head=HEAD_COUNT))


class DeformableLayer(nn.Module):
    """Deformable attention, then a feed-forward network, each added to its input and normalized."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.deformable = DeformableAttention(width)
        self.deformable_norm = nn.LayerNorm(width)
        self.feed_forward = make_feed_forward(width, width, dropout)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        _initialize_matrices(self.feed_forward)

    def forward(self, x: Tensor, position: Tensor, references: Tensor, memory: Tensor) -> Tensor:
        x = self.deformable_norm(x + self.dropout(self.deformable(x + position, references, memory)))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))


class QueryLayer(DeformableLayer):
    """A deformable layer, before which the queries attend to each other."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__(width, dropout)
        self.self_attention = nn.MultiheadAttention(width, HEAD_COUNT, dropout=dropout, batch_first=True)
        self.self_attention_norm = nn.LayerNorm(width)
        _initialize_matrices(self.self_attention)

    def forward(self, x: Tensor, position: Tensor, references: Tensor, memory: Tensor) -> Tensor:
        embedded = x + position
        attended, _ = self.self_attention(embedded, embedded, x, need_weights=False)
        return super().forward(self.self_attention_norm(x + self.dropout(attended)), position, references, memory)
