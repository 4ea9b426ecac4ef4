import numpy as np
import pytest
import torch

from gaussiantoken import GaussianTokenizer, InputError
from tests.helpers import load_real_crops
from vqgan_trunk.dct import BlockDCT


@pytest.mark.parametrize("block_size", [1, 2, 8])
def test_the_complete_transform_is_orthonormal(block_size):
    transform, images = BlockDCT(block_size, 3 * block_size**2), torch.randn(2, 3, 16, 24)
    coefficients = transform(images)
    assert float(coefficients.norm()) == pytest.approx(float(images.norm()))
    torch.testing.assert_close(transform.invert_coefficients(coefficients), images)


def test_the_first_channel_is_the_block_mean():
    images = torch.randn(2, 3, 8, 16)
    expected = np.sqrt(3 * 64) * torch.nn.functional.avg_pool2d(images.mean(dim=1), 8)
    torch.testing.assert_close(BlockDCT(8, 1)(images)[:, 0], expected)


def test_the_channels_hold_nearly_as_much_energy_as_the_best_selection():
    images = load_real_crops()
    energies = BlockDCT(8, 192)(images).square().sum(dim=(0, 2, 3))
    assert energies[24:].sum() < 1.5 * energies.sort().values[:-24].sum()


def test_an_untrained_trunk_equals_its_shortcut():
    tokenizer, transform, images = GaussianTokenizer.from_config("photo-grid"), BlockDCT(8, 12), load_real_crops()
    latents = tokenizer.encoder(images)
    torch.testing.assert_close(latents, transform(images))
    torch.testing.assert_close(tokenizer.decoder(latents), transform.invert_coefficients(latents))


@pytest.mark.parametrize(
    ("preset", "override", "message"),
    [
        ("photo", "model.feature_dim=193", "at most the 192 values"),
        ("small", "model.dct_shortcut=true", "has no effect"),
        ("photo", "model.dct_shortcut=false", "needs dct_shortcut"),
    ],
)
def test_an_unusable_shortcut_is_rejected(preset, override, message):
    with pytest.raises(InputError, match=message):
        GaussianTokenizer.from_config(preset, [override])
