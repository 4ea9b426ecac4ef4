"""Quality and size of an elastic model's tokens at each budget, against fixed-count models and the atlas."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gaussiantoken import Atlas, EntropyCoder, GaussianTokenizer, InputError, QualityWarning, Tokens
from gaussiantoken.data.loaders import EvaluationBatches, get_default_batch_size
from gaussiantoken.evaluation.selection import select_images
from gaussiantoken.utils.pixels import to_float, to_pixels
from gaussiantoken.utils.precision import enforce_float32

# All counts are per tile of 32 x 32 pixels.
MAIN_COUNTS = [16, 32, 64, 128]
ALL_COUNTS = [16, 20, 24, 28, *range(32, 129, 8)]
PSNR_TARGETS = [26, 28, 30]
MAX_COMPRESSED_TILES = 200  # entropy coding is slow, so the file size is measured on the first images only
# Of the names that `budget-model` gives its directories
FIXED_COUNT_PREFIXES = ("dense-", "fixed-")
FILE_SIZE_PREFIXES = ("elastic", "dense-")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class BudgetEvaluator:
    """One model and the evaluation images, or the first `image_count` of them."""

    def __init__(self, model: Path | str, data: str, size: int, image_count: int | None = None) -> None:
        self.tokenizer, self.tile_count = GaussianTokenizer.from_pretrained(model).to(DEVICE), (size // 32) ** 2
        source, indices, _ = select_images(self.tokenizer, data, None)
        source.prepare()
        self.pixels = EvaluationBatches(source, "adm", size)(indices[:image_count]).to(DEVICE)
        self.batches = to_float(self.pixels).split(get_default_batch_size(size, DEVICE))

    def map_batches(self, encode: Callable[[Tensor], Any]) -> list[Any]:
        return [encode(batch) for batch in self.batches]

    def encode_batches(self, count: int | None) -> list[Tokens]:
        return self.map_batches(lambda batch: self.tokenizer.encode(batch, count and count * self.tile_count).compact())

    def compute_errors(self, tokens: Sequence[Tokens]) -> np.ndarray:
        """Return each image's mean squared error, in 8-bit levels."""
        decoded = torch.cat([to_pixels(self.tokenizer.decode(batch)) for batch in tokens])
        return (decoded.float() - self.pixels).square().mean(dim=(1, 2, 3)).cpu().numpy()

    def compute_mean_psnr(self, tokens: Sequence[Tokens]) -> float:
        return round(float(np.mean(10 * np.log10(255**2 / self.compute_errors(tokens).clip(min=1e-5)))), 3)

    def measure_file_bits(self, tokens: Sequence[Tokens]) -> int:
        coder, subset = EntropyCoder(self.tokenizer), tokens[0][: max(1, MAX_COMPRESSED_TILES // self.tile_count)]
        return round(8 * np.mean([len(coder.compress(subset[i])) for i in range(len(subset))]) / self.tile_count)


def compare_models(models: str, data: str, size: str) -> dict[str, Any]:
    """Measure PSNR and file size of each model that `budget-model` wrote, at each count that it was trained for."""
    results: dict[str, Any] = {}
    for directory in sorted(Path(models).iterdir()):
        evaluator = BudgetEvaluator(directory, data, int(size))
        is_fixed_count = directory.name.startswith(FIXED_COUNT_PREFIXES)
        for count in [None] if is_fixed_count else MAIN_COUNTS:
            try:
                with enforce_float32(DEVICE):
                    tokens = evaluator.encode_batches(count)
                    row = {"psnr": evaluator.compute_mean_psnr(tokens)}
            except InputError as error:  # an ablation's scales can overflow
                results[f"{directory.name} at {count}"] = {"failed": str(error)}
                continue
            if directory.name.startswith(FILE_SIZE_PREFIXES):
                row["file_bits"] = evaluator.measure_file_bits(tokens)
            results[f"{directory.name} at {tokens[0].indices.shape[1] // evaluator.tile_count}"] = row
    return results


def measure_psnr_targets(model: str, data: str, size: str, image_count: str) -> dict[str, Any]:
    """Measure the tokens that `psnr=` saves against one fixed count with the same mean squared error."""
    evaluator, results = BudgetEvaluator(model, data, int(size), int(image_count)), {}
    with enforce_float32(DEVICE), warnings.catch_warnings(action="ignore", category=QualityWarning):
        fixed_errors = [evaluator.compute_errors(evaluator.encode_batches(count)).mean() for count in ALL_COUNTS]
        for target in PSNR_TARGETS:
            tokens = evaluator.map_batches(partial(evaluator.tokenizer.encode, psnr=target))
            errors = evaluator.compute_errors(tokens)
            counts = torch.cat([batch.counts for batch in tokens]).cpu().numpy() / evaluator.tile_count
            equivalent_count = float(np.interp(-np.log(errors.mean()), -np.log(fixed_errors), ALL_COUNTS))
            results[f"psnr={target}"] = {
                "mean count": round(float(counts.mean()), 1),
                "equivalent fixed count": round(equivalent_count, 1),
                "fraction saved": round(1 - float(counts.mean()) / equivalent_count, 3),
                "fraction below target": round(float((errors > 255**2 / 10 ** (target / 10)).mean()), 3),
                "90th percentile count": float(np.quantile(counts, 0.9)),
            }
    return results


def measure_atlas(model: str, data: str, size: str, image_count: str) -> dict[str, Any]:
    """Compare an atlas with encoding at each budget, and with prefixes of the full set in insertion order."""
    evaluator = BudgetEvaluator(model, data, int(size), int(image_count))

    def compute_atlas_psnr(atlases: list[Atlas], count: int) -> float:
        return evaluator.compute_mean_psnr([atlas.at(count * evaluator.tile_count) for atlas in atlases])

    with enforce_float32(DEVICE):
        atlases = evaluator.map_batches(evaluator.tokenizer.encode_atlas)
        curve = {count: compute_atlas_psnr(atlases, count) for count in range(ALL_COUNTS[0], ALL_COUNTS[-1] + 1)}
        prefixes = [replace(atlas, differences=torch.zeros_like(atlas.differences)) for atlas in atlases]
        rows = {
            count: {
                "atlas": curve[count],
                "direct": evaluator.compute_mean_psnr(evaluator.encode_batches(count)),
                "prefix": compute_atlas_psnr(prefixes, count),
            }
            for count in ALL_COUNTS
        }
    extra_bits = sum(atlas.extra_bits_per_image * len(atlas) for atlas in atlases) / len(evaluator.pixels)
    return {
        "psnr": rows,
        "minimum psnr increment": round(float(np.diff(list(curve.values())).min()), 3),
        "size overhead": round(extra_bits / atlases[0].full.bits_per_image, 3),
    }
