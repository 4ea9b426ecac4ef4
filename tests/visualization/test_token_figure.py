import numpy as np
import pytest
from PIL import Image

from gaussiantoken import GaussianTokenizer
from gaussiantoken.images.image_io import stack_pixels, to_pillow
from gaussiantoken.utils.pixels import to_float, to_pixels
from gaussiantoken.visualization.drawing import CAPTION_HEIGHT, GRID_GAP, draw_gaussians, render_pca_map
from gaussiantoken.visualization.token_figure import PANEL_SIZE, draw_token_figure
from tests.helpers import make_test_image, make_tiny_tokenizer


def draw_figure(tokenizer, image):
    pixels = stack_pixels([image])
    return draw_token_figure(tokenizer, pixels, tokenizer.encode(to_float(pixels)))


def crop_panel(figure, column, top=CAPTION_HEIGHT):
    left = column * (PANEL_SIZE + GRID_GAP)
    return figure.crop((left, top, left + PANEL_SIZE, top + PANEL_SIZE))


def resize_to_panel(image):
    return image.resize((PANEL_SIZE, PANEL_SIZE), Image.Resampling.NEAREST)


@pytest.mark.parametrize(
    ("variant", "size", "expected"),
    [
        ("dense", (32, 32), (1292, 348)),
        ("query", (1, 1), (1292, 348)),
        ("residual", (200, 100), (968, 512)),
        ("elastic", (32, 32), (1292, 1024)),
        ("elastic-discrete", (160, 3), (1292, 146)),  # a row of 28 + 6, then rows of 24, 28 + 24 and 24
    ],
)
def test_figure_size_follows_from_its_panels(variant, size, expected):
    assert draw_figure(make_tiny_tokenizer(variant), make_test_image(0, size)).size == expected


def test_panels_show_each_stage_in_order():
    tokenizer, image = GaussianTokenizer.from_pretrained("small"), make_test_image(0)
    figure, tokens = draw_figure(tokenizer, image), tokenizer.encode(to_float(stack_pixels([image])))
    expected = [
        resize_to_panel(image),
        draw_gaussians(resize_to_panel(image), tokens, tokenizer.config.map_stride),
        resize_to_panel(render_pca_map(tokenizer.feature_map(tokens)[0])),
        resize_to_panel(to_pillow(to_pixels(tokenizer.decode(tokens))[0])),
    ]
    assert len({panel.tobytes() for panel in expected}) == 4
    assert [np.array_equal(crop_panel(figure, column), panel) for column, panel in enumerate(expected)] == [True] * 4


def test_last_row_shows_reconstructions_at_geometric_budgets():
    tokenizer, image = GaussianTokenizer.from_pretrained("small-elastic"), make_test_image(0)
    figure = draw_figure(tokenizer, image)
    for column, budget in enumerate((16, 32, 64)):
        tokens = tokenizer.encode(to_float(stack_pixels([image])), budget).compact()
        expected = resize_to_panel(to_pillow(to_pixels(tokenizer.decode(tokens))[0]))
        assert np.array_equal(crop_panel(figure, column, figure.height - PANEL_SIZE), expected)
