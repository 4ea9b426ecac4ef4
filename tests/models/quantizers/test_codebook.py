"""Nearest-code search, k-means initialization, EMA updates and restarts of one codebook."""

import pytest
import torch

from gaussiantoken.models.quantizers.codebook import Codebook
from gaussiantoken.utils.nearest_codes import find_nearest_codes

ACCEPT = torch.tensor(True)


def update_codebook(codebook, vectors):
    return codebook.update_codes(vectors, find_nearest_codes(vectors, codebook.codes), ACCEPT)


def test_find_nearest_codes_is_euclidean_across_chunks():
    vectors, codes = torch.randn(3000, 5), torch.randn(700, 5)
    assert torch.equal(find_nearest_codes(vectors, codes), torch.cdist(vectors.double(), codes.double()).argmin(dim=1))


def test_find_nearest_codes_is_exact_for_close_codes_far_from_zero():
    vectors, codes = 30 + 0.02 * torch.randn(500, 8), 30 + 0.02 * torch.randn(200, 8)
    assert torch.equal(find_nearest_codes(vectors, codes), torch.cdist(vectors.double(), codes.double()).argmin(dim=1))


def test_first_update_runs_kmeans():
    centers = torch.tensor([[-5.0], [5.0]])
    codebook = Codebook(2, 1, decay=0.8, restart_below=0.1)
    update_codebook(codebook, centers.repeat(500, 1) + 0.1 * torch.randn(1000, 1))
    torch.testing.assert_close(codebook.codes.sort(dim=0).values, centers, atol=0.02, rtol=0)


def test_unused_code_restarts_from_a_batch_vector():
    codebook = Codebook(4, 2, decay=0.8, restart_below=0.1)
    update_codebook(codebook, torch.randn(200, 2))
    codebook.codes[2], codebook.usage[2] = 100, 0.11
    vectors = torch.randn(200, 2)
    assert update_codebook(codebook, vectors).tolist() == [False, False, True, False]
    assert (vectors == codebook.codes[2]).all(dim=1).any()


@pytest.mark.parametrize("is_initialized", [False, True])
def test_rejected_or_nan_batch_leaves_the_codebook_unchanged(is_initialized):
    codebook, vectors = Codebook(8, 2, decay=0.8, restart_below=0.9), torch.randn(64, 2)
    if is_initialized:
        update_codebook(codebook, vectors)
    expected = codebook.codes.clone(), codebook.usage.clone()
    assert not codebook.update_codes(vectors, find_nearest_codes(vectors, codebook.codes), ~ACCEPT).any()
    vectors[5] = torch.nan
    assert not update_codebook(codebook, vectors).any()
    assert torch.equal(codebook.codes, expected[0]) and torch.equal(codebook.usage, expected[1])


@pytest.mark.parametrize("vectors_per_step", [32, 4096])
def test_codes_stay_in_use_with_few_restarts_at_any_batch_size(vectors_per_step):
    codebook = Codebook(256, 4, decay=0.8, restart_below=1 / 12)
    restart_counts = [int(update_codebook(codebook, torch.randn(vectors_per_step, 4)).sum()) for _ in range(400)]
    assert sum(restart_counts[200:]) < 10
    assert len(find_nearest_codes(torch.randn(20000, 4), codebook.codes).unique()) > 0.98 * 256


@pytest.mark.parametrize("is_initialized", [False, True])
def test_padding_is_excluded_from_kmeans_and_restarts(is_initialized):
    codebook, mask = Codebook(16, 2, decay=0.8, restart_below=0.9), torch.arange(200) % 20 == 3
    codebook.usage.fill_(0.01 * is_initialized)
    vectors = torch.rand(200, 2) + 1000 * ~mask[:, None]
    restarted_mask = codebook.update_codes(vectors, find_nearest_codes(vectors, codebook.codes), ACCEPT, mask)
    assert restarted_mask.sum() == (10 if is_initialized else 16) and codebook.codes.abs().max() < 10
