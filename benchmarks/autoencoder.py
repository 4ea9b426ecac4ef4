"""A diffusers autoencoder beside this package's models, on the same crops."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from gaussiantoken import GaussianTokenizer, evaluate
from gaussiantoken.data.discovery import EVALUATION_SPLITS, open_source
from gaussiantoken.evaluation import Reconstructions
from gaussiantoken.evaluation.crop_export import write_crops

SIZE = 256


def compare_with_autoencoder(
    data: str,
    autoencoder: str = "stabilityai/sd-vae-ft-mse",
    models: str = "small",
    image_count: str = "30",
    metrics: str = "psnr,ssim,lpips",
) -> dict[str, Any]:
    """Evaluate a diffusers AutoencoderKL as a callable and from files, beside models, on evenly spaced images.

    `models` is comma-separated, and NAME:K sets a budget. An empty `autoencoder` evaluates only the models.
    """
    source, names = open_source(data, EVALUATION_SPLITS), metrics.split(",")
    count = min(int(image_count), len(source))
    dataset = [source.read(index * len(source) // count) for index in range(count)]
    results = _evaluate_autoencoder(autoencoder, dataset, names) if autoencoder else {}
    for entry in filter(None, models.split(",")):
        name, _, budget = entry.partition(":")
        tokenizer, budget = GaussianTokenizer.from_pretrained(name), int(budget) if budget else None
        result = evaluate(tokenizer, dataset, [*names, "file_bits"], split="all", size=SIZE, budget=budget)
        results[entry] = _select_values(result)
    return {"count": count, **results}


def _evaluate_autoencoder(name: str, dataset: list[bytes], metrics: list[str]) -> dict[str, Any]:
    reconstruct = _load_autoencoder(name)
    results = {f"{name}, callable": _select_values(evaluate(reconstruct, dataset, metrics, size=SIZE))}
    with TemporaryDirectory() as directory:
        write_crops(dataset, Path(directory), SIZE)
        psnrs = [_replace_with_reconstruction(path, reconstruct) for path in Path(directory).glob("*.png")]
        results[f"{name}, files"] = _select_values(evaluate(Reconstructions(directory), dataset, metrics))
    return results | {f"{name}, direct": {"psnr": round(float(np.mean(psnrs)), 5)}}


def _load_autoencoder(name: str) -> Callable[[Tensor], Tensor]:
    """Return a function that decodes the posterior's mode. It runs the network once for each distinct image."""
    from diffusers import AutoencoderKL

    network, outputs = AutoencoderKL.from_pretrained(name), {}

    @torch.no_grad()
    def reconstruct(images: Tensor) -> Tensor:
        keys = [image.add(1).mul(127.5).round().byte().cpu().numpy().tobytes() for image in images]
        for key, image in zip(keys, images, strict=True):
            if key not in outputs:
                outputs[key] = network.to(images.device)(image[None]).sample.cpu()
        return torch.cat([outputs[key] for key in keys]).to(images.device)

    return reconstruct


def _replace_with_reconstruction(path: Path, reconstruct: Callable[[Tensor], Tensor]) -> float:
    """Process a crop as another program would, without this package, and return its PSNR."""
    pixels = np.array(Image.open(path))
    output = reconstruct(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1)[0]
    reconstructed = ((output.clamp(-1, 1) + 1) * 127.5).round().byte().permute(1, 2, 0).numpy()
    Image.fromarray(reconstructed).save(path)
    return 10 * np.log10(255**2 / np.mean((pixels.astype(np.float64) - reconstructed) ** 2))


def _select_values(result: dict[str, Any]) -> dict[str, float]:
    return {name: round(value, 5) for name, value in result.items() if isinstance(value, float)}
