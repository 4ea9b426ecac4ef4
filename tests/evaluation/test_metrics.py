import json

import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from gaussiantoken import InputError
from gaussiantoken.evaluation import evaluate, metrics
from gaussiantoken.evaluation.frechet import Moments
from gaussiantoken.evaluation.reconstruction import ReconstructedBatch
from gaussiantoken.images.image_io import stack_pixels
from gaussiantoken.utils.distributed import DistributedContext
from tests.helpers import make_test_image, make_tiny_tokenizer, run_cli, write_test_images

GAUSSIAN_WINDOW = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}


class MeanLevel(metrics.ImageMetric):
    name = "mean_level"

    def compute_per_image(self, pixels, reconstructed):
        return pixels.float().mean(dim=(1, 2, 3))


@pytest.mark.parametrize(
    ("metric_class", "reference_function", "options"),
    [(metrics.PSNRMetric, peak_signal_noise_ratio, {}), (metrics.SSIMMetric, structural_similarity, GAUSSIAN_WINDOW)],
)
@pytest.mark.parametrize("noise_level", [3, 10, 40])
def test_image_metric_equals_scikit_image(metric_class, reference_function, options, noise_level):
    pixels, metric = stack_pixels([make_test_image(seed, (40, 33)) for seed in range(3)]), metric_class()
    noisy = (pixels + noise_level * torch.randn(pixels.shape)).clamp(0, 255).byte()
    for rows in (slice(0, 2), slice(2, 3)):
        metric.update(ReconstructedBatch(pixels[rows], None, noisy[rows]))
    pairs = zip(pixels.numpy() / 255, noisy.numpy() / 255, strict=True)
    expected = np.mean([reference_function(*pair, data_range=1, **options) for pair in pairs])
    assert metric.compute(DistributedContext()) == {metric.name: pytest.approx(expected, abs=1e-4)}


def test_codebook_usage_counts_distinct_codes_over_all_batches():
    tokenizer = make_tiny_tokenizer("grid", "model.codebook_size=16")
    usage = metrics.CodebookUsage(tokenizer)
    for indices in ([0, 1], [2, 3], [0, 1], [3, 2]):
        usage.update(ReconstructedBatch(None, tokenizer.make_tokens(torch.tensor([indices]), size=(4, 8)), None))
    assert usage.compute(DistributedContext()) == pytest.approx({"utilization": 4 / 16, "perplexity": 4})


def test_moments_equal_the_batch_statistics():
    features, moments = torch.randn(50, 4) + 3, Moments(4)
    for chunk in features.split(7):
        moments.add(chunk)
    expected = features.double().mean(0), features.double().T.cov()
    torch.testing.assert_close(moments.compute_mean_and_covariance(), expected)


def test_frechet_distance_equals_the_closed_form_for_an_affine_map():
    features, moments, mapped = torch.randn(50, 4), Moments(4), Moments(4)
    moments.add(features)
    mapped.add(3 * features + 1)
    expected = (2 * features.mean(0) + 1).square().sum() + (3 - 1) ** 2 * features.T.cov().trace()
    assert moments.compute_frechet_distance(mapped) == pytest.approx(float(expected), rel=1e-5)


def test_new_table_entry_is_computed_for_every_report_row(tmp_path, monkeypatch):
    spec = metrics.MetricSpec(lambda context: MeanLevel(), axis_label="mean level")
    monkeypatch.setitem(metrics.METRICS, "mean_level", spec)
    data = write_test_images(tmp_path / "data", 3)
    run_cli("report", "--model", "small", "--data", data, "--metrics", "mean_level", "--out", tmp_path)
    values = [row["mean_level"] for row in json.loads((tmp_path / "report.json").read_text())]
    assert values == pytest.approx([np.mean([make_test_image(seed) for seed in range(3)])] * 11)


@pytest.mark.parametrize("name", ["ssim", "lpips"])
def test_size_below_the_minimum_of_a_metric_is_rejected(name, image_directory):
    with pytest.raises(InputError, match=f"{name} needs a size of at least"):
        evaluate(make_tiny_tokenizer(), image_directory, [name], size=8)
