"""Long training runs on real images. They take about half an hour, so they are opt-in."""

import math
import os

import pytest

from benchmarks import codebook_usage, memory
from gaussiantoken.config.loader import list_presets
from gaussiantoken.training import train
from tests.helpers import get_real_data_path, read_logged_metric

pytestmark = pytest.mark.skipif("GAUSSIANTOKEN_TEST_LONG" not in os.environ, reason="needs GAUSSIANTOKEN_TEST_LONG")


@pytest.mark.parametrize("preset", [name for name in list_presets() if not name.startswith(("small", "photo"))])
def test_full_size_preset_has_finite_lpips_and_gan_losses(preset, tmp_path, vgg_file):
    overrides = ["train.steps=2", "train.batch_size=1", "train.log_every=1", "train.precision=bf16", "loss.gan_start=0"]
    weights = [] if "GAUSSIANTOKEN_TEST_DOWNLOADS" in os.environ else [f"loss.vgg_weights={vgg_file}"]
    data = get_real_data_path("cifar100" if preset.startswith("cifar") else "imagenet-sample")
    train(preset, data, tmp_path, [*overrides, *weights])
    assert read_logged_metric(tmp_path, "train/skipped_steps") == {1: 0, 2: 0}
    assert all(math.isfinite(read_logged_metric(tmp_path, f"train/{name}")[2]) for name in ("lpips", "gan", "hinge"))


def test_memory_is_constant_over_5000_steps():
    print(megabytes := memory.measure_training_memory(str(get_real_data_path("cifar100"))))
    _, _, *steady_state = megabytes.values()  # the first epoch fills the bounded cache of decoded images
    assert max(steady_state) < 1.02 * steady_state[0]


def test_codebook_utilization_is_high_at_a_low_restart_rate():
    for case, metrics in codebook_usage.measure_codebook_usage(str(get_real_data_path("cifar100"))).items():
        print(case, metrics)
        assert metrics["utilization"] > (0.90 if "16384" in case else 0.95)
        assert metrics["mean restart rate, second half"] < 0.01
