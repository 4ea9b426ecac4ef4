import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import pytest
import torch
from torch.nn import functional as F

from gaussiantoken import InputError
from gaussiantoken.evaluation.pretrained import load_lpips, read_weights
from tests.helpers import MaliciousPickle, compute_relative_error, make_random_images, make_tiny_tokenizer
from vqgan_trunk.blocks import checkpoint_activations
from vqgan_trunk.discriminator import MIN_IMAGE_SIZE, PatchDiscriminator
from vqgan_trunk.gan_losses import LeCam, compute_adaptive_weight, compute_generator_loss, compute_hinge_loss


def test_discriminator_equals_taming_transformers():
    taming = pytest.importorskip("taming.modules.discriminator.model")
    reference, discriminator = taming.NLayerDiscriminator().apply(taming.weights_init), PatchDiscriminator()
    discriminator.load_state_dict(dict(reference.main.named_parameters()))
    images = make_random_images(3, (40, 48))
    assert compute_relative_error(discriminator(images), reference(images)) < 1e-6
    assert discriminator(make_random_images(1, (MIN_IMAGE_SIZE,) * 2)).shape == (1, 1, 1, 1)


def test_hinge_loss_equals_taming_transformers(monkeypatch):
    # taming imports `requests` only to download weights, and does not declare it as a dependency.
    if find_spec("requests") is None:
        monkeypatch.setitem(sys.modules, "requests", ModuleType("requests"))
    pytest.importorskip("taming")
    taming = import_module("taming.modules.losses.vqperceptual")
    real, fake = 2 * torch.randn(2, 4, 1, 3, 3)
    assert compute_hinge_loss(real, fake) == taming.hinge_d_loss(real, fake)


def test_generator_loss_averages_logits_per_image():
    logits = torch.tensor([[4.0, -4.0], [1.0, 3.0]]).view(2, 1, 1, 2)
    assert compute_generator_loss(logits) == pytest.approx(float(F.softplus(torch.tensor([0.0, -2.0])).mean()))


def test_lecam_uses_the_ema_of_valid_steps():
    lecam = LeCam(decay=0.5)
    lecam.update(torch.tensor(2.0), torch.tensor(-4.0), torch.tensor(True))
    lecam.update(torch.tensor(torch.nan), torch.tensor(0.0), torch.tensor(False))
    assert lecam.running_means.tolist() == [1, -2]
    assert lecam(torch.tensor([1.0, -5.0]), torch.tensor([-1.0, 3.0])) == 9 / 2 + 4 / 2


def test_adaptive_weight_is_the_ratio_of_gradient_norms():
    weight = torch.ones(4, requires_grad=True)
    assert compute_adaptive_weight(6 * weight.sum(), 2 * weight.sum(), weight) == pytest.approx(3, rel=1e-4)


def test_lpips_equals_torchmetrics(vgg_file, monkeypatch):
    import torchvision
    from torchmetrics.functional.image import lpips as reference

    layers = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    layers.load_state_dict({name.removeprefix("features."): tensor for name, tensor in torch.load(vgg_file).items()})
    monkeypatch.setattr(reference, "_get_tv_model_features", lambda *arguments, **keywords: layers)
    monkeypatch.setattr(torch, "load", partial(torch.load, weights_only=False))  # for torchmetrics' own old file
    images = make_random_images(3, (32, 48))
    targets = (images + 0.3 * torch.randn_like(images)).clamp(-1, 1)
    expected = reference.learned_perceptual_image_patch_similarity(images, targets, net_type="vgg", reduction="none")
    torch.testing.assert_close(load_lpips(vgg_file, "")(images, targets), expected.flatten(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("zero_features", [False, True])
def test_lpips_gradients_are_finite_for_degenerate_inputs(vgg_file, zero_features):
    lpips = load_lpips(vgg_file, "")
    if zero_features:  # every feature is zero, so the norm that LPIPS divides by is too
        for parameter in lpips.features.parameters():
            parameter.zero_()
    targets = torch.stack([torch.full((3, 32, 32), -1.0), torch.zeros(3, 32, 32), make_random_images(1)[0]])
    images = targets.clone().requires_grad_()
    distance = lpips(images, targets)
    distance.sum().backward()
    assert not distance.any() and images.grad.isfinite().all()


@pytest.fixture
def checkpointing_runs():
    """The gradients and the number of saved elements of an encoder, without and with activation checkpointing."""
    encoder, images = make_tiny_tokenizer("grid").encoder, make_random_images()

    def compute_gradients():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            loss = encoder(images).square().sum()
        return torch.autograd.grad(loss, list(encoder.parameters())), sum(sizes)

    baseline = compute_gradients()
    checkpoint_activations(encoder)
    return baseline, compute_gradients()


def test_activation_checkpointing_preserves_gradients(checkpointing_runs):
    (expected, _), (actual, _) = checkpointing_runs
    torch.testing.assert_close(actual, expected)


def test_activation_checkpointing_halves_the_saved_activations(checkpointing_runs):
    (_, baseline_count), (_, saved_count) = checkpointing_runs
    assert saved_count < baseline_count / 2


def save_legacy_file(weights, directory):
    torch.save(weights, directory / "legacy.pth", _use_new_zipfile_serialization=False)
    return directory / "legacy.pth"


def test_legacy_weight_files_load_exactly(tmp_path):
    shared = torch.randn(4, 6)
    weights = torch.nn.BatchNorm2d(3).state_dict() | {"a": shared.T, "b": shared[1:3], "c": torch.nn.Parameter(shared)}
    torch.testing.assert_close(read_weights(save_legacy_file(weights, tmp_path)), weights, rtol=0, atol=0)


def test_a_truncated_legacy_weight_file_is_rejected(tmp_path):
    path = save_legacy_file({"a": torch.randn(4, 6)}, tmp_path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="damaged"):
        read_weights(path)


def test_legacy_weight_files_execute_no_code(tmp_path):
    with pytest.raises(InputError, match="more than weights"):
        read_weights(save_legacy_file({"a": MaliciousPickle(tmp_path / "ran")}, tmp_path))
    assert not (tmp_path / "ran").exists()
