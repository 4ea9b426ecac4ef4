"""Train a small rectified flow on a tokenizer's latents, then sample from it and decode."""

import argparse
import os
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.utils import save_image
from tqdm import trange

from gaussiantoken import GaussianTokenizer

BATCH_SIZE, HIDDEN_DIM, SAMPLE_COUNT, SAMPLING_STEPS = 32, 96, 16, 50


class VelocityModel(nn.Module):
    """Replace this with your model. It maps noisy latents [B, K, C] and times [B, 1, 1] to velocities."""

    def __init__(self, token_count: int, width: int) -> None:
        super().__init__()
        self.input_projection, self.output_projection = nn.Linear(width, HIDDEN_DIM), nn.Linear(HIDDEN_DIM, width)
        self.position_embedding = nn.Parameter(0.5 * torch.randn(token_count, HIDDEN_DIM))
        self.time_embedding = nn.Sequential(nn.Linear(1, HIDDEN_DIM), nn.SiLU(), nn.Linear(HIDDEN_DIM, HIDDEN_DIM))
        layer = nn.TransformerEncoderLayer(HIDDEN_DIM, 4, 2 * HIDDEN_DIM, 0.0, batch_first=True, norm_first=True)
        self.transformer = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)

    def forward(self, latents: Tensor, times: Tensor) -> Tensor:
        hidden = self.input_projection(latents) + self.position_embedding + self.time_embedding(times)
        return self.output_projection(self.transformer(hidden))


def main() -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory of PNG or JPEG files")
    parser.add_argument("output_path", type=Path, help="a new PNG file")
    parser.add_argument("--steps", type=int, default=1000, help="the number of optimizer steps")
    options = parser.parse_args()
    if os.path.lexists(options.output_path):
        parser.error(f"{options.output_path} already exists: choose another path")
    paths = sorted(path for path in options.data.rglob("*") if path.suffix.lower() in (".png", ".jpg", ".jpeg"))
    if not paths:
        parser.error(f"data must be a directory of PNG or JPEG files, but {options.data} has none")
    options.output_path.parent.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    tokenizer = GaussianTokenizer.from_pretrained("small")
    latents = torch.cat([encode_files(tokenizer, paths[start : start + 64]) for start in range(0, len(paths), 64)])
    model = VelocityModel(*latents.shape[1:])
    loss, zero_velocity_loss = train_flow(model, latents, options.steps), 1 + latents.square().mean().item()
    images = tokenizer.decode_latents(sample_latents(model, latents.shape[1:]), quantize=True)
    with options.output_path.open("xb") as file:
        save_image((images + 1) / 2, file, format="PNG", nrow=8, padding=0)
    print(f"The last loss was {loss:.2f}; a zero velocity has {zero_velocity_loss:.2f}. Samples: {options.output_path}")
    return loss, zero_velocity_loss


def encode_files(tokenizer: GaussianTokenizer, paths: list[Path]) -> Tensor:
    images = tokenizer.preprocess([Image.open(path) for path in paths], size=tokenizer.config.image_size)
    return tokenizer.to_latents(tokenizer.encode(images))


def train_flow(model: VelocityModel, latents: Tensor, steps: int) -> float:
    """Regress the velocity of the straight path from noise at time 0 to data at time 1. Return the last loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps):
        batch = latents[torch.randint(len(latents), (BATCH_SIZE,))]
        noise, times = torch.randn_like(batch), torch.rand(BATCH_SIZE, 1, 1)
        loss = F.mse_loss(model(noise.lerp(batch, times), times), batch - noise)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    return loss.item()


@torch.no_grad()
def sample_latents(model: VelocityModel, shape: torch.Size) -> Tensor:
    """Integrate the velocity with Euler's method."""
    latents = torch.randn(SAMPLE_COUNT, *shape)
    for step in range(SAMPLING_STEPS):
        latents += model(latents, torch.full((SAMPLE_COUNT, 1, 1), step / SAMPLING_STEPS)) / SAMPLING_STEPS
    return latents


if __name__ == "__main__":
    main()
