"""Large images run in tiles or windows, with the result of a single pass."""

import pytest
import skimage.data
import torch
from torch.nn import functional as F

from gaussiantoken import GaussianTokenizer, splat
from gaussiantoken.models import tiled_inference
from gaussiantoken.ops.splat import cpu_kernels
from tests.helpers import compute_relative_error, make_random_images, make_tiny_tokenizer, measure_psnr


def use_small_tiles(monkeypatch, tile_side):
    monkeypatch.setattr(tiled_inference, "MAX_UNTILED_PIXELS", 0)
    monkeypatch.setattr(tiled_inference, "TILE_SIDE", tile_side)


@pytest.mark.parametrize("size", [(1, 1), (7, 30), (23, 9)])
def test_run_in_tiles_equals_a_single_pass(size, monkeypatch):
    use_small_tiles(monkeypatch, 8)
    inputs = torch.randn(2, *size)

    def blur_tile(rows, columns):
        blurred = F.avg_pool2d(inputs[:, rows, columns], 7, 1, 3)
        return blurred, blurred.repeat_interleave(3, 1).repeat_interleave(3, 2)

    expected = blur_tile(slice(None), slice(None))
    assert all(map(torch.equal, tiled_inference.run_in_tiles(blur_tile, size, stride=1, halo=3), expected))


@pytest.mark.parametrize("trunk_overrides", [[], ["model.multipliers=1,2,2", "model.patch=1", "model.blocks=2"]])
def test_halo_covers_the_trunk_receptive_field(trunk_overrides, monkeypatch):
    tokenizer, images = make_tiny_tokenizer("dense", *trunk_overrides), make_random_images(1, (30, 201))
    tokens = tokenizer.encode(images)
    expected = tokenizer.decode(tokens)
    use_small_tiles(monkeypatch, 32)
    torch.testing.assert_close(tokenizer.encode(images).geometry, tokens.geometry)
    torch.testing.assert_close(tokenizer.decode(tokens), expected)


def test_tiled_elastic_rounds_add_no_error_at_tile_boundaries(monkeypatch):
    tokenizer = GaussianTokenizer.from_pretrained("small-elastic")
    photograph = torch.tensor(skimage.data.coffee()[150:180, 100:477]).permute(2, 0, 1)[None] / 127.5 - 1
    images, budgets = torch.cat([photograph, photograph.flip(3)]), [1536, 500]
    expected = tokenizer.encode(images, budgets)
    use_small_tiles(monkeypatch, 96)
    actual = tokenizer.encode(images, budgets)
    assert actual.counts.tolist() == budgets
    assert (measure_psnr(tokenizer, actual, images) - measure_psnr(tokenizer, expected, images)).abs().max() < 0.02
    errors = [(tokenizer.decode(tokens) - images).square().mean(dim=(0, 1, 2)) for tokens in (actual, expected)]
    assert (errors[0] / errors[1])[[95, 96, 191, 192, 287, 288]].max() < 1.1  # the columns at the tiles' edges


def test_convolution_width_is_bounded_by_the_tile_with_its_halo(monkeypatch):
    tokenizer, widths = make_tiny_tokenizer("elastic"), []
    for layer in tokenizer.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda module, inputs, output: widths.append(output.shape[3]))
    use_small_tiles(monkeypatch, 96)
    tokenizer.decode(tokenizer.encode(make_random_images(1, (8, 480))))
    assert max(widths) == 24 + 2 * 16


def test_chunked_splatting_equals_a_single_pass(monkeypatch):
    gaussians = 40 * torch.rand(2, 50, 2), 3 * torch.rand(2, 50, 2), torch.rand(2, 50), torch.randn(2, 50, 3)
    expected = splat(*gaussians, (43, 40))
    monkeypatch.setattr(cpu_kernels, "MAX_SCRATCH_BYTES", 3000)
    assert compute_relative_error(splat(*gaussians, (43, 40)), expected) == 0


def test_run_in_windows_equals_a_pointwise_network():
    inputs = torch.randn(2, 3, 21, 34)
    upsampled = tiled_inference.run_in_windows(
        torch.nn.Upsample(scale_factor=2), inputs, window=8, in_scale=1, out_scale=2
    )
    torch.testing.assert_close(upsampled, torch.nn.Upsample(scale_factor=2)(inputs))


def test_run_in_windows_blends_overlapping_windows():
    # A per-window mean is the worst case of a normalization layer. Without blending, the output would step by 32.
    ramp = torch.arange(128.0).expand(1, 1, 32, 128)
    means = tiled_inference.run_in_windows(
        lambda window: window.mean((2, 3), keepdim=True).expand_as(window), ramp, 32, 1, 1
    )
    assert means.diff().abs().max() <= 3.01


def test_query_tiles_merge_into_one_map():
    tokenizer, image = make_tiny_tokenizer("query"), make_random_images(1, (64, 96))
    image_tokens, tile_tokens = tokenizer.encode(image), tokenizer.encode(image[..., 32:, 64:])
    assert image_tokens.map_size == (32, 48) and torch.equal(image_tokens.indices[:, -12:], tile_tokens.indices)
    torch.testing.assert_close(image_tokens.means[:, -12:], tile_tokens.means + torch.tensor([32, 16]))
    maps = [
        tokenizer.head.render(tokenizer.codebook[tokens.indices], tokens.geometry, tokens.map_size)
        for tokens in (image_tokens, tile_tokens)
    ]
    assert compute_relative_error(maps[0][..., 16:, 32:], maps[1]) < 1e-4


@pytest.mark.parametrize("size", [(512, 512), (250, 333)])
def test_large_dense_reconstruction_equals_that_of_a_crop(size):
    tokenizer, images = make_tiny_tokenizer("dense"), make_random_images(1, size)
    decoded = tokenizer.decode(tokenizer.encode(images))
    expected = tokenizer.decode(tokenizer.encode(images[..., 96:, 160:]))
    assert decoded.shape == images.shape
    margin = 80  # in pixels: the receptive field of the encoder, the Gaussians and the decoder
    actual = decoded[..., 96 + margin :, 160 + margin :]
    torch.testing.assert_close(actual, expected[..., margin:, margin:], atol=1e-3, rtol=0)


@pytest.mark.parametrize("size", [(512, 512), (250, 333)])
def test_large_query_reconstruction_equals_that_of_a_crop(size):
    tokenizer, images = make_tiny_tokenizer("query"), make_random_images(1, size)
    decoded = tokenizer.decode(tokenizer.encode(images))
    # Tiles have a stride of 32 pixels and windows of 24, so a crop at a multiple of 96 has the same of both.
    top, left = (96 * (side // 96 - 1) for side in size)
    expected = tokenizer.decode(tokenizer.encode(images[..., top:, left:]))
    assert decoded.shape == images.shape
    torch.testing.assert_close(decoded[..., top + 32 :, left + 32 :], expected[..., 32:, 32:], atol=1e-3, rtol=0)
