"""The figure of `gaussiantoken show`: each stage of one image's tokenization."""

from typing import NamedTuple

from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from gaussiantoken.images.image_io import to_pillow
from gaussiantoken.models.tokenizer import GaussianTokenizer
from gaussiantoken.tokens.batch import Tokens
from gaussiantoken.utils.pixels import compute_psnr, to_float, to_pixels
from gaussiantoken.visualization.drawing import Box, add_caption, draw_gaussians, make_image_grid, render_pca_map

PANEL_SIZE = 320
DETAIL_CELLS = 10  # the side of the detail crop in encoder cells, small enough to resolve single Gaussians
BUDGET_COUNT = 4


class Reconstruction(NamedTuple):
    tokens: Tokens
    image: Image.Image
    psnr: float
    count_label: str


def draw_token_figure(tokenizer: GaussianTokenizer, pixels: Tensor, tokens: Tokens) -> Image.Image:
    """Draw the original, its Gaussians if it has any, the feature map and the reconstruction.

    A large image gets a second row for a detail crop, and a model with a variable count two rows of budgets.

    Args:
        tokenizer: The model that encoded `tokens`.
        pixels: One image, uint8 [1, 3, H, W], on the CPU.
        tokens: Its tokens.
    """
    original, result, config = to_pillow(pixels[0]), _decode_tokens(tokenizer, tokens, pixels), tokenizer.config
    pca_map = render_pca_map(tokenizer.feature_map(tokens)[0])
    # A pursuit model's Gaussians span many cells, and are few enough to resolve at the training size.
    detail_size = config.image_size if tokens.is_ordered else DETAIL_CELLS * config.encoder_stride
    full_box, detail_box = (0, 0, *original.size), _find_detail_box(pixels, detail_size)
    captions = [
        f"original, {original.width} x {original.height}",
        f"{result.count_label}, colored by code",
        f"{'splatted map' if tokens.geometry else f'map of {result.count_label}'}, in false colors",
        f"reconstruction: {result.psnr:.1f} dB, {tokens.bits_per_image:,.0f} bits",
    ]
    rows = []
    for box in filter(None, (full_box, detail_box)):
        panel = _crop_panel(original, box)
        is_overview = detail_box is not None and box == full_box
        factor = config.map_scale if is_overview else 1  # without this reduction, the overview's map shows moire
        panels = [
            _outline_box(panel, detail_box, PANEL_SIZE / max(original.size)) if detail_box and is_overview else panel,
            draw_gaussians(panel, tokens, config.map_stride, box),
            _crop_panel(pca_map.reduce(factor), box, config.map_stride * factor),
            _crop_panel(result.image, box),
        ]
        row = [add_caption(p, text * (box == full_box), PANEL_SIZE) for p, text in zip(panels, captions, strict=True)]
        rows.append(row if tokens.geometry is not None else [row[0], *row[2:]])
    if tokenizer.head.has_variable_count:
        rows += _draw_budget_rows(tokenizer, pixels, result, detail_box or full_box)
    return make_image_grid(rows)


def _draw_budget_rows(
    tokenizer: GaussianTokenizer, pixels: Tensor, cached_reconstruction: Reconstruction, box: Box
) -> list[list[Image.Image]]:
    """Draw the Gaussians and reconstructions at geometrically spaced budgets, reusing `cached_reconstruction`."""
    budget_range = tokenizer.budget_range((pixels.shape[2], pixels.shape[3]))
    panel, overlays, images = _crop_panel(to_pillow(pixels[0]), box), [], []
    for step in tqdm(range(BUDGET_COUNT), "budgets", delay=1):
        budget, result = (
            round(budget_range[0] * (budget_range[-1] / budget_range[0]) ** (step / (BUDGET_COUNT - 1))),
            cached_reconstruction,
        )
        if budget != cached_reconstruction.tokens.indices.shape[1]:
            tokens = cached_reconstruction.tokens
            is_prefix = tokens.is_ordered and budget < tokens.indices.shape[1]
            tokens = tokens.truncate(budget) if is_prefix else tokenizer.encode(to_float(pixels), budget).compact()
            result = _decode_tokens(tokenizer, tokens, pixels)
        overlay = draw_gaussians(panel, result.tokens, tokenizer.config.map_stride, box)
        overlays.append(add_caption(overlay, f"{result.count_label}: {result.psnr:.1f} dB", PANEL_SIZE))
        images.append(add_caption(_crop_panel(result.image, box), "", PANEL_SIZE))
    return [overlays, images]


def _decode_tokens(tokenizer: GaussianTokenizer, tokens: Tokens, pixels: Tensor) -> Reconstruction:
    decoded = to_pixels(tokenizer.decode(tokens)).cpu()
    count_label = f"{int(tokens.live.sum()):,} {'codes' if tokens.geometry is None else 'Gaussians'}"
    return Reconstruction(tokens, to_pillow(decoded[0]), float(compute_psnr(pixels, decoded)), count_label)


def _find_detail_box(pixels: Tensor, side: int) -> Box | None:
    """Return the window with the highest variance near the center, or None if the image is at most 2 * `side`."""
    height, width = pixels.shape[2:]
    if max(height, width) <= 2 * side:
        return None
    window = min(side, height), min(side, width)
    top, left, step = (height - window[0]) // 4, (width - window[1]) // 4, max(1, side // 4)
    gray = pixels[..., top : height - top, left : width - left].float().mean(dim=1)
    variance = F.avg_pool2d(gray.square(), window, step)[0] - F.avg_pool2d(gray, window, step)[0].square()
    row, column = divmod(int(variance.argmax()), variance.shape[1])
    top, left = top + step * row, left + step * column
    return left, top, left + window[1], top + window[0]


def _crop_panel(image: Image.Image, box: Box, stride: int = 1) -> Image.Image:
    """Crop `box` and resize it to `PANEL_SIZE`. One pixel of `image` covers `stride` pixels of `box`."""
    left, top, right, bottom = box
    zoom = PANEL_SIZE / max(right - left, bottom - top)
    size = max(1, round(zoom * (right - left))), max(1, round(zoom * (bottom - top)))
    method = Image.Resampling.NEAREST if zoom >= 3 else Image.Resampling.LANCZOS
    return image.resize(size, method, (left / stride, top / stride, right / stride, bottom / stride))


def _outline_box(panel: Image.Image, box: Box, zoom: float) -> Image.Image:
    panel = panel.copy()
    for margin, color in ((3, "black"), (2, "yellow"), (1, "yellow")):
        corners = [zoom * edge + sign * margin for edge, sign in zip(box, (-1, -1, 1, 1), strict=True)]
        ImageDraw.Draw(panel).rectangle(corners, outline=color)
    return panel
