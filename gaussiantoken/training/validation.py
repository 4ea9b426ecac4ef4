"""Compute validation metrics and preview images on the held-out images."""

from functools import partial

import numpy as np
from PIL import Image
from torch import Tensor

from gaussiantoken.data.loaders import EvaluationBatches
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.evaluation.metrics import (
    MIN_SSIM_SIZE,
    L1Metric,
    LPIPSMetric,
    MetricContext,
    PSNRMetric,
    SSIMMetric,
    compute_metrics,
)
from gaussiantoken.evaluation.protocols import DEFAULT_PROTOCOL
from gaussiantoken.evaluation.reconstruction import reconstruct_batch
from gaussiantoken.models.tokenizer import GaussianTokenizer
from gaussiantoken.utils.distributed import DistributedContext
from gaussiantoken.visualization.drawing import draw_gaussians, make_image_grid, upscale_image
from gaussiantoken.visualization.plots import plot_code_usage
from vqgan_trunk.lpips import LPIPS

PREVIEW_IMAGE_COUNT = 6


def validate_model(
    model: GaussianTokenizer,
    source: ImageSource,
    indices: np.ndarray,
    lpips: LPIPS | None,
    distributed: DistributedContext,
) -> tuple[dict[str, float], dict[str, Image.Image]]:
    """Return the metrics and, on the main rank, the preview images. Call on all ranks, which divide `indices`.

    The metric "loss" is L1, plus LPIPS if `lpips` is given.
    """
    batches = EvaluationBatches(source, "adm", model.config.image_size)
    context = MetricContext(model, batches, indices, DEFAULT_PROTOCOL, distributed)
    ssim_metrics = [SSIMMetric()] if batches.size >= MIN_SSIM_SIZE else []
    lpips_metrics = [] if lpips is None else [LPIPSMetric(lpips)]
    accumulators = [PSNRMetric(), *ssim_metrics, *lpips_metrics, L1Metric(), context.codebook_usage]
    metrics = compute_metrics(context, accumulators, partial(reconstruct_batch, model))
    metrics["loss"] = metrics["l1"] + metrics.get("lpips", 0.0)
    if not distributed.is_main:
        return metrics, {}
    previews = _draw_previews(model, batches(indices[:PREVIEW_IMAGE_COUNT].tolist()))
    return metrics, previews | {"code_usage": plot_code_usage(context.codebook_usage.get_counts_by_codebook())}


def _draw_previews(model: GaussianTokenizer, pixels: Tensor) -> dict[str, Image.Image]:
    pixels, tokens, reconstructed = reconstruct_batch(model, pixels)
    originals = list(map(upscale_image, pixels))
    previews = {"reconstructions": make_image_grid([originals, list(map(upscale_image, reconstructed))])}
    if tokens.geometry is not None:
        overlays = [draw_gaussians(image, tokens[i], model.config.map_stride) for i, image in enumerate(originals)]
        previews["gaussians"] = make_image_grid([overlays])
    return previews
