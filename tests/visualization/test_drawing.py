import math

import numpy as np
import torch
from PIL import Image

from gaussiantoken.visualization.drawing import draw_gaussians
from tests.helpers import make_random_images, make_test_image, make_tiny_tokenizer


def test_ellipse_is_the_one_standard_deviation_contour():
    tokenizer = make_tiny_tokenizer()
    geometry = torch.tensor([[[6.0, 9.0]]]), torch.tensor([[[4.0, 1.0]]]), torch.tensor([[math.pi / 6]])
    tokens = tokenizer.make_tokens(torch.tensor([[3]]), *geometry)
    drawn = np.asarray(draw_gaussians(Image.new("RGB", (256, 256)), tokens, tokenizer.config.map_stride))
    y, x = (drawn.max(axis=2) > 200).nonzero()
    dx, dy, cos, sin = (x + 0.5) / 16 - 6, (y + 0.5) / 16 - 9, math.cos(math.pi / 6), math.sin(math.pi / 6)
    distances = np.hypot((dx * cos - dy * sin) / 4, dx * sin + dy * cos)
    assert len(distances) > 100 and np.abs(distances - 1).max() < 0.06


def test_tokens_without_geometry_leave_the_image_unchanged():
    image, tokens = make_test_image(0), make_tiny_tokenizer("grid").encode(make_random_images(1))
    assert np.array_equal(draw_gaussians(image, tokens, 4), make_test_image(0))
