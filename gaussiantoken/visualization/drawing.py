"""Draw image grids, Gaussians and feature maps with Pillow."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from gaussiantoken.images.image_io import to_pillow
from gaussiantoken.tokens.batch import Tokens
from gaussiantoken.utils.pixels import to_pixels

Box = tuple[int, int, int, int]  # left, top, right and bottom, in an image's pixels

UPSCALED_SIZE = 256  # small images are upscaled to at most this side, in pixels
GRID_GAP = 4
CAPTION_HEIGHT = 28
SUPERSAMPLING = 3  # for antialiasing, ellipses are drawn at this scale and then downsampled
CELLS_PER_CHUNK = 1 << 18  # of a feature map that `render_pca_map` projects at once
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def upscale_image(pixels: Tensor) -> Image.Image:
    """Upscale one uint8 image [3, H, W] by an integer factor, with nearest-neighbor sampling."""
    image = to_pillow(pixels)
    scale_factor = max(1, UPSCALED_SIZE // max(image.size))
    return image.resize((image.width * scale_factor, image.height * scale_factor), Image.Resampling.NEAREST)


def make_image_grid(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    """Arrange rows of images on a white background."""
    width = max(image.width for row in rows for image in row) + GRID_GAP
    heights = [row[0].height + GRID_GAP for row in rows]
    canvas = Image.new("RGB", (width * max(map(len, rows)) - GRID_GAP, sum(heights) - GRID_GAP), "white")
    for i, row in enumerate(rows):
        for j, image in enumerate(row):
            canvas.paste(image, (j * width, sum(heights[:i])))
    return canvas


def add_caption(image: Image.Image, caption: str, width: int) -> Image.Image:
    """Center `image` on a white panel of `width`, below `caption` unless that is empty."""
    top = CAPTION_HEIGHT if caption else 0
    canvas = Image.new("RGB", (width, top + image.height), "white")
    canvas.paste(image, ((width - image.width) // 2, top))
    ImageDraw.Draw(canvas).text((width / 2, top - 8), caption, "#222", ImageFont.load_default(15), anchor="ms")
    return canvas


def draw_gaussians(image: Image.Image, tokens: Tokens, map_stride: int, box: Box | None = None) -> Image.Image:
    """Dim `image` and draw each Gaussian on it, as an ellipse at one standard deviation, colored by code.

    `image` shows `box` of the one image in `tokens`, or all of it. With no Gaussian in view, it is returned as is.
    """
    if tokens.geometry is None:
        return image
    left, top, right, _ = box or (0, 0, tokens.size[1], tokens.size[0])
    canvas = np.array(image.point(lambda level: level * 0.4).resize([SUPERSAMPLING * side for side in image.size], 0))
    scale_factor, extent = canvas.shape[1] / (right - left), np.array(canvas.shape[1::-1])
    codes, means, scales, rotations = (t[tokens.live].cpu().numpy() for t in (tokens.indices, *tokens.geometry))
    means, scales = (means * map_stride - (left, top)) * scale_factor, np.abs(scales) * map_stride * scale_factor
    radii = scales.max(axis=1, keepdims=True)
    if not (visible := ((means > -radii) & (means < extent + radii)).all(axis=1)).any():
        return image
    codes, means, scales, rotations = codes[visible], means[visible], scales[visible], rotations[visible, None]

    # Enough points for a gapless outline of the largest ellipse, with the total capped by the canvas size.
    angles = np.linspace(0, 2 * math.pi, 1 + int(min(7 * scales.max(), canvas.size / len(codes))), endpoint=False)
    u, v = scales[:, :1] * np.cos(angles), scales[:, 1:] * np.sin(angles)
    cos, sin = np.cos(rotations), np.sin(rotations)
    line_width = int(np.clip(np.median(scales) / 5, 1, SUPERSAMPLING + 1))
    points = np.stack([u * cos + v * sin, v * cos - u * sin], axis=-1) + means[:, None]
    points = (points - line_width / 2).round().astype(int)
    in_bounds = ((points >= 0) & (points <= extent - line_width)).all(axis=-1)
    (x, y), colors = points[in_bounds].T, _get_code_colors(codes)[in_bounds.nonzero()[0]]
    for dy, dx in np.ndindex(line_width, line_width):
        canvas[y + dy, x + dx] = colors
    return Image.fromarray(canvas).reduce(SUPERSAMPLING)


def _get_code_colors(codes: np.ndarray) -> np.ndarray:
    """Return RGB colors, uint8 [K, 3]. Consecutive codes get distant hues."""
    hsv = np.stack(np.broadcast_arrays(codes * GOLDEN_RATIO % 1 * 255, 165, 255), axis=-1).astype(np.uint8)
    return np.asarray(Image.frombytes("HSV", (len(codes), 1), hsv.tobytes()).convert("RGB"))[0]


def render_pca_map(feature_map: Tensor) -> Image.Image:
    """Render a map [D, h, w] by its first three principal components: one as luminance and two as chrominance."""
    cells = feature_map.flatten(1).T.float().cpu()
    sample = cells[:: len(cells) // 65536 | 1]
    mean = sample.mean(dim=0)
    axes = torch.linalg.svd(sample - mean, full_matrices=False).Vh[:3]
    axes = axes * axes.sum(dim=1, keepdim=True).sign()  # a component's sign is arbitrary
    deviations = ((sample - mean) @ axes.T).square().mean(dim=0).sqrt() + 1e-6
    rgb_basis = axes.new_tensor([[0.36, 0.36, 0.36], [0.24, 0.0, -0.24], [-0.12, 0.2, -0.12]])[: len(axes)]
    pixels = torch.empty(len(cells), 3, dtype=torch.uint8)
    for chunk, output in zip(cells.split(CELLS_PER_CHUNK), pixels.split(CELLS_PER_CHUNK), strict=True):
        output.copy_(to_pixels(((chunk - mean) @ axes.T / deviations @ rgb_basis).tanh()))
    return to_pillow(pixels.T.unflatten(1, feature_map.shape[1:]))
