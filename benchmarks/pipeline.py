"""Time data loading and evaluation against equivalent loops in torchvision and torchmetrics."""

import tempfile
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler

from benchmarks.timing import BenchmarkContext
from gaussiantoken import GaussianTokenizer
from gaussiantoken.config.schema import DataConfig
from gaussiantoken.data.discovery import TRAINING_SPLITS, open_source
from gaussiantoken.data.loaders import TrainingBatches
from gaussiantoken.evaluation import evaluate

BATCH_SIZE = 64
# File format, image size, image count, crop and crop size. 500 x 375 is ImageNet's most common size.
LOADING_CASES = [
    ("png", (32, 32), 2048, "center", 32),
    ("jpg", (500, 375), 512, "random_resized", 256),
    ("jpg", (2000, 1500), 64, "random_resized", 256),
]
EVALUATION_CASES = [("png", (32, 32), 2000, "center", 32), ("jpg", (500, 375), 32, "center", 256)]
SMOKE_TEST_CASES = [("png", (32, 32), 8, "center", 32)]


def write_images(directory: Path, suffix: str, size: tuple[int, int], image_count: int) -> Path:
    """Write smooth random images with added noise, which compress about as well as photographs."""
    (directory / "class").mkdir(parents=True)
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 8, (size[1], size[0], 1))
    for index in range(image_count):
        coarse = Image.fromarray(rng.integers(0, 256, (size[1] // 8, size[0] // 8, 3), dtype=np.uint8))
        pixels = np.asarray(coarse.resize(size, Image.Resampling.BICUBIC)) + noise
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        image.save(directory / "class" / f"{index}.{suffix}", quality=90)
    return directory


def _make_torchvision_dataset(directory: Path, crop: str, crop_size: int, *transforms: Any) -> Any:
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    crops = [v2.Resize(crop_size), v2.CenterCrop(crop_size)] if crop == "center" else [v2.RandomResizedCrop(crop_size)]
    return ImageFolder(directory, v2.Compose([*crops, *transforms, v2.PILToTensor()]))


def time_loading(context: BenchmarkContext) -> dict[str, Any]:
    """Time one batch of 64 training images, in one process."""
    from torchvision.transforms import v2

    results = {}
    for suffix, size, image_count, crop, crop_size in SMOKE_TEST_CASES if context.is_smoke_test else LOADING_CASES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = write_images(Path(temporary_directory), suffix, size, image_count)
            source, config, steps = open_source(directory, TRAINING_SPLITS), DataConfig(crop=crop, flip=True), count()
            batches = TrainingBatches(
                source, np.arange(image_count), config, crop_size, 0, BATCH_SIZE, range(BATCH_SIZE)
            )
            dataset = _make_torchvision_dataset(directory, crop, crop_size, v2.RandomHorizontalFlip())
            baseline = iter(DataLoader(dataset, BATCH_SIZE, sampler=RandomSampler(dataset, num_samples=10**8)))
            workloads = {
                "gaussiantoken": lambda batches=batches, steps=steps: batches(next(steps)),
                "torchvision": baseline.__next__,
            }
            results[f"{size[0]} x {size[1]} {suffix} to {crop_size}"] = context.time_workloads(workloads)
    return results


def time_evaluation(context: BenchmarkContext) -> dict[str, Any]:
    """Time PSNR and SSIM of `small` on a directory."""
    from torchmetrics.image import PeakSignalNoiseRatio, StructuralSimilarityIndexMeasure

    tokenizer, results = GaussianTokenizer.from_config("small").eval(), {}

    def evaluate_with_torchmetrics(directory: Path, crop_size: int) -> list[float]:
        metrics = [PeakSignalNoiseRatio(1.0, dim=(1, 2, 3)), StructuralSimilarityIndexMeasure(data_range=1.0)]
        dataset = _make_torchvision_dataset(directory, "center", crop_size)
        for pixels, _ in DataLoader(dataset, max(8, 2**17 // crop_size**2)):
            decoded = tokenizer.decode(tokenizer.encode(pixels / 127.5 - 1))
            for metric in metrics:
                metric.update(torch.round((decoded + 1) * 127.5) / 255, pixels / 255)
        return [float(metric.compute()) for metric in metrics]

    for suffix, size, image_count, _, crop_size in SMOKE_TEST_CASES if context.is_smoke_test else EVALUATION_CASES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = write_images(Path(temporary_directory), suffix, size, image_count)
            workloads = {
                "gaussiantoken": partial(evaluate, tokenizer, directory, ["psnr", "ssim"], size=crop_size),
                "torchmetrics": partial(evaluate_with_torchmetrics, directory, crop_size),
            }
            results[f"{image_count} images at {crop_size}"] = context.time_workloads(workloads)
    return results
