"""Vector quantization: gradient estimators, residual codes and padding masks."""

import copy

import pytest
import torch

from gaussiantoken.config.schema import ModelConfig
from gaussiantoken.models.quantizers.base import Assignments
from gaussiantoken.models.quantizers.vector import VectorQuantizer, apply_rotation_trick
from tests.helpers import (
    compute_relative_error,
    forbid_host_reads,
    make_random_images,
    make_tiny_tokenizer,
    start_ranks,
    wait_for_processes,
)

ACCEPT = torch.tensor(True)


def run_update_step(quantizer, features, shapes=None, mask=None):
    """Quantize `features` and `shapes`, update the quantizer's state, and return the losses."""
    _, indices, losses = quantizer(features, mask)
    shape_indices = None
    if shapes is not None:
        _, shape_indices, shape_losses = quantizer.quantize_shapes(shapes, mask)
        losses = losses | shape_losses
    quantizer.update_state(Assignments(features, indices, shapes, shape_indices, mask), ACCEPT)
    return losses


@pytest.mark.parametrize("use_rotation_trick", [True, False])
def test_quantizer_matches_vector_quantize_pytorch(use_rotation_trick):
    reference_library = pytest.importorskip("vector_quantize_pytorch")
    reference = reference_library.VectorQuantize(
        dim=3, codebook_size=16, decay=0.8, threshold_ema_dead_code=0, rotation_trick=use_rotation_trick
    )
    quantizer = VectorQuantizer(
        ModelConfig(head="dense", codebook_size=16, restart_below=0, rotation_trick=use_rotation_trick)
    )
    codebook, uniform_count = quantizer.levels[0], 4 * 64 / 16
    codebook.usage.fill_(1)
    reference._codebook.embed[0] = codebook.codes
    reference._codebook.cluster_size.fill_(uniform_count)
    reference._codebook.embed_avg[0] = codebook.codes * uniform_count
    for _ in range(10):
        features, output_gradient = torch.randn(4, 64, 3, requires_grad=True), torch.randn(4, 64, 3)
        expected, expected_indices, expected_loss = reference(features)
        quantized, indices, losses = quantizer(features)
        quantizer.update_state(Assignments(features.detach(), indices), ACCEPT)
        assert torch.equal(indices[..., 0], expected_indices)
        assert compute_relative_error(losses["commitment"], expected_loss) < 1e-4
        assert (
            compute_relative_error(
                *(torch.autograd.grad(output, features, output_gradient)[0] for output in (quantized, expected))
            )
            < 1e-4
        )
        assert compute_relative_error(codebook.codes, reference.codebook) < 1e-4


def test_rotation_trick_is_exact_with_finite_gradients_for_degenerate_vectors():
    features = torch.tensor([[0.0, 0.0], [1.0, 0.0], [1.0, 2.0]], requires_grad=True)
    codes = torch.tensor([[0.5, 0.1], [-1.0, 0.0], [0.0, 0.0]])
    quantized = apply_rotation_trick(features, codes)
    quantized.sum().backward()
    assert torch.equal(quantized, codes) and features.grad.isfinite().all()


def test_second_residual_code_reduces_the_error():
    errors = []
    for codes_per_cell in (1, 2):
        quantizer = VectorQuantizer(ModelConfig(head="grid", codebook_size=32, codes_per_cell=codes_per_cell))
        for _ in range(30):
            losses = run_update_step(quantizer, torch.randn(4, 256, 3))
        errors.append(losses["commitment"])
    assert errors[1] < errors[0] / 4


def test_padding_does_not_affect_losses_or_statistics():
    masked_quantizer = VectorQuantizer(
        ModelConfig(head="dense", codebook_size=64, shape_codebook_size=8, restart_below=0)
    )
    for codebook in (*masked_quantizer.levels, masked_quantizer.shapes):
        codebook.usage.fill_(1)
    unpadded_quantizer, mask = copy.deepcopy(masked_quantizer), torch.arange(40) < torch.tensor([[40], [7], [20]])
    features, shapes = torch.randn(3, 40, 3), torch.randn(3, 40, 5)
    actual = run_update_step(masked_quantizer, features, shapes, mask)
    expected = run_update_step(unpadded_quantizer, features[mask][None], shapes[mask][None])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(masked_quantizer.state_dict(), unpadded_quantizer.state_dict())


def test_elastic_pass_masks_padding_without_a_host_read():
    tokenizer, images = make_tiny_tokenizer("elastic-discrete").train(), make_random_images(4)
    for _ in range(2):  # a codebook reads `usage` until it has observed its k-means initialization
        tokenizer(images)
    with forbid_host_reads():
        output = tokenizer.reconstruct(images)
        tokenizer.quantizer.update_state(output.assignments, ACCEPT)
    assert output.counts.min() < 128 and torch.equal(output.assignments.mask[:, -128:].sum(dim=1), output.counts)


def test_ranks_with_different_padding_match_a_single_process_update():
    script = """
import torch, torch.distributed as dist
from gaussiantoken.config.schema import ModelConfig
from gaussiantoken.models.quantizers.vector import VectorQuantizer
from tests.models.quantizers.test_vector import run_update_step
torch.manual_seed(0)
vectors, mask = torch.randn(2, 50, 5), torch.arange(50) < torch.tensor([[50], [9]])
def train_quantizer(rows):
    torch.manual_seed(0)
    quantizer = VectorQuantizer(ModelConfig(head="dense", feature_dim=5, codebook_size=32, shape_codebook_size=8))
    for _ in range(3):
        run_update_step(quantizer, vectors[rows], vectors[rows], mask[rows])
    return quantizer.state_dict()
expected = train_quantizer([0, 1])
dist.init_process_group("gloo")
torch.testing.assert_close(train_quantizer([dist.get_rank()]), expected)
dist.destroy_process_group()
"""
    wait_for_processes(*start_ranks(["-c", script], 2))
