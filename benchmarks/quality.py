"""Measure a trained model's sensitivity to perturbed tokens, and its quality on a large image."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from einops import rearrange

from gaussiantoken import GaussianTokenizer
from gaussiantoken.data.discovery import EVALUATION_SPLITS, open_source
from gaussiantoken.data.loaders import EvaluationBatches
from gaussiantoken.evaluation.reconstruction import reconstruct_batch
from gaussiantoken.images.image_io import decode_image, stack_pixels
from gaussiantoken.utils.pixels import compute_psnr, to_pixels


def measure_token_sensitivity(model: str, data: str) -> dict[str, Any]:
    """Measure PSNR with each image's indices shuffled, and with each mean moved 0.1 cell in a random direction."""
    torch.manual_seed(0)
    tokenizer, source = GaussianTokenizer.from_pretrained(model), open_source(data, EVALUATION_SPLITS)
    batches = EvaluationBatches(source, "adm", tokenizer.config.image_size)
    totals = dict.fromkeys(("unperturbed", "indices shuffled", "means moved by 0.1 cell"), 0.0)
    for indices in torch.arange(len(source)).split(250):
        pixels, tokens, _ = reconstruct_batch(tokenizer, batches(indices.tolist()))
        shuffled = tokens.indices.gather(1, torch.rand(tokens.indices.shape).argsort(dim=1))
        moved = tokens.means + 0.1 * torch.nn.functional.normalize(torch.randn_like(tokens.means), dim=-1)
        for name, perturbed in zip(
            totals, (tokens, replace(tokens, indices=shuffled), replace(tokens, means=moved)), strict=True
        ):
            totals[name] += float(compute_psnr(pixels, to_pixels(tokenizer.decode(perturbed))).sum())
    return {"count": len(source), **{name: round(total / len(source), 2) for name, total in totals.items()}}


def measure_large_image(model: str, image: str) -> dict[str, Any]:
    """Compare the PSNR of an image encoded in one call with that of its training-size crops encoded separately."""
    tokenizer = GaussianTokenizer.from_pretrained(model)
    crop_size, pixels = tokenizer.config.image_size, stack_pixels([decode_image(Path(image).read_bytes(), image)])
    pixels = pixels[..., : pixels.shape[2] // crop_size * crop_size, : pixels.shape[3] // crop_size * crop_size]

    def split_into_crops(images: torch.Tensor) -> torch.Tensor:
        return rearrange(images, "1 c (rows i) (columns j) -> (rows columns) c i j", i=crop_size, j=crop_size)

    crops = split_into_crops(pixels)
    results = {
        "full image": split_into_crops(reconstruct_batch(tokenizer, pixels).reconstructed),
        "separate crops": torch.cat([reconstruct_batch(tokenizer, batch).reconstructed for batch in crops.split(250)]),
    }
    return {
        name: {
            "psnr": round(float(compute_psnr(crops.flatten(0, 1)[None], result.flatten(0, 1)[None])), 2),
            "mean psnr of the crops": round(float(compute_psnr(crops, result).mean()), 2),
        }
        for name, result in results.items()
    }
