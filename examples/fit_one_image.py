"""Fit Gaussians to one image with `splat` alone. Their features are RGB colors, so the splatted map is the image."""

import argparse
import math
import os
from pathlib import Path

import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import to_tensor
from torchvision.utils import save_image
from tqdm import trange

from gaussiantoken import splat

MAX_IMAGE_SIZE = (256, 256)


def main() -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, help="an 8-bit image file")
    parser.add_argument("output_path", type=Path, help="a new PNG file")
    parser.add_argument("--count", type=int, default=2000, help="the number of Gaussians")
    parser.add_argument("--steps", type=int, default=300, help="the number of optimizer steps")
    options = parser.parse_args()
    if os.path.lexists(options.output_path):
        parser.error(f"{options.output_path} already exists: choose another path")
    options.output_path.parent.mkdir(parents=True, exist_ok=True)

    rendered, psnr = fit_gaussians(load_image(options.image), options.count, options.steps)
    with options.output_path.open("xb") as file:
        save_image((rendered + 1) / 2, file, format="PNG")
    print(f"{options.count} Gaussians give {psnr:.1f} dB: {options.output_path}")
    return psnr


def load_image(path: Path) -> Tensor:
    """Return float [1, 3, H, W] in [-1, 1], downscaled to fit `MAX_IMAGE_SIZE`."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file).convert("RGB")
    image.thumbnail(MAX_IMAGE_SIZE)
    return to_tensor(image)[None] * 2 - 1


def fit_gaussians(target: Tensor, count: int, steps: int) -> tuple[Tensor, float]:
    """Return the image that `count` Gaussians render after fitting them to `target`, and its PSNR."""
    height, width = target.shape[2:]
    spacing = math.sqrt(width * height / count)

    torch.manual_seed(0)
    means = torch.quasirandom.SobolEngine(2, scramble=True).draw(count)[None] * torch.tensor([width, height])
    log_scales = math.log(0.7 * spacing) + 0.1 * torch.randn(1, count, 2)
    rotations, colors = math.pi * torch.rand(1, count), torch.zeros(1, count, 3)
    learning_rates = {means: 0.05 * spacing, log_scales: 0.04, rotations: 0.08, colors: 0.03}
    optimizer = torch.optim.Adam(
        [{"params": [tensor.requires_grad_()], "lr": learning_rate} for tensor, learning_rate in learning_rates.items()]
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    for _ in trange(steps):
        rendered = splat(means, log_scales.exp(), rotations, colors, size=(height, width))
        loss = (rendered - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()

    return rendered.detach(), 10 * math.log10(4 / loss.item())


if __name__ == "__main__":
    main()
