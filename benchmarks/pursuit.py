"""The pursuit head: its speed against a grid with the same trunk, and its quality against JPEG 2000 and WebP."""

import io
from bisect import bisect_left
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks.timing import BenchmarkContext, Workload
from gaussiantoken import EntropyCoder, GaussianTokenizer
from gaussiantoken.data.discovery import EVALUATION_SPLITS, open_source
from gaussiantoken.data.loaders import EvaluationBatches
from gaussiantoken.images.image_io import stack_pixels, to_pillow
from gaussiantoken.ops.pursuit import run_pursuit
from gaussiantoken.utils.pixels import compute_psnr, to_float, to_pixels

# The batch size, the side of the images, and the number of Gaussians.
CASES = [(1, 256, 256), (8, 256, 256), (1, 256, 1024), (1, 1024, 4096)]
MAX_REFERENCE_COUNT = 256
MAX_SETTING = 100


class Codec(NamedTuple):
    make_options: Callable[[int], dict[str, Any]]  # Pillow's, from a setting that increases the file size
    header_bytes: int  # not counted


CODECS = {
    # The 9/7 wavelet and the color transform, at compression ratios from 1,000 to 10.
    "JPEG 2000": Codec(
        lambda setting: (
            {"format": "JPEG2000", "no_jp2": True, "irreversible": True, "mct": 1}
            | {"quality_layers": [10 ** (3 - setting / 50)]}
        ),
        header_bytes=140,
    ),
    "WebP": Codec(lambda setting: {"format": "WEBP", "quality": setting, "method": 6}, header_bytes=0),
}


def time_pursuit(context: BenchmarkContext) -> dict[str, Any]:
    """Time the search on each backend, and `encode`, on a photograph."""
    from skimage import data

    model = GaussianTokenizer.from_pretrained("photo").to(context.device)
    grid = GaussianTokenizer.from_config("photo-grid").eval().to(context.device)
    results = {}
    for batch_size, side, count in [(1, 64, 4)] if context.is_smoke_test else CASES:
        pixels = stack_pixels([Image.fromarray(data.astronaut()).resize((side, side))] * batch_size)
        images = to_float(pixels).to(context.device)
        latents = model.encoder(images).detach()
        counts = torch.full((batch_size,), count, device=context.device)
        search = partial(run_pursuit, latents, model.head.kernels, model.codebook, counts, count)
        backends = ["cpu" if images.is_cpu else "triton", *["reference"] * (batch_size * count <= MAX_REFERENCE_COUNT)]
        encoders: dict[str, Workload] = {
            "grid": partial(grid.encode, images),
            "pursuit": partial(model.encode, images, count),
        }
        results[f"{batch_size} x {side} x {side}, {count} Gaussians"] = {
            "search": context.time_workloads({backend: partial(search, backend=backend) for backend in backends}),
            "encode": context.time_workloads(encoders),
        }
    return results


def compare_with_codecs(model: str, data: str, budgets: str = "200,1024") -> dict[str, Any]:
    """Compare a variable-count model's mean PSNR with JPEG 2000's and WebP's, at each image's file size."""
    tokenizer, source = GaussianTokenizer.from_pretrained(model), open_source(data, EVALUATION_SPLITS)
    coder, batches = EntropyCoder(tokenizer), EvaluationBatches(source, "adm", tokenizer.config.image_size)
    results = {}
    for budget in map(int, budgets.split(",")):
        rows = []
        for pixels in (batches([index]) for index in range(len(source))):
            content = coder.compress(tokenizer.encode(to_float(pixels), budget))
            psnr = float(compute_psnr(pixels, to_pixels(tokenizer.decode(coder.decompress(content)))))
            codec_psnrs = [_interpolate_codec_psnr(codec, pixels, len(content)) for codec in CODECS.values()]
            rows.append([len(content), psnr, *codec_psnrs])
        means = np.mean(rows, axis=0).round(2).tolist()
        results[f"{budget} Gaussians"] = dict(zip(("bytes", "gaussiantoken", *CODECS), means, strict=True))
    return {"count": len(source), **results}


def _interpolate_codec_psnr(codec: Codec, pixels: Tensor, byte_count: int) -> float:
    """Interpolate between the two nearest settings. Below its smallest file, a codec gets that file's PSNR."""

    @cache
    def measure_setting(setting: int) -> tuple[int, float]:
        file = io.BytesIO()
        to_pillow(pixels[0]).save(file, **codec.make_options(setting))
        decoded = stack_pixels([Image.open(file).convert("RGB")])
        return len(file.getvalue()) - codec.header_bytes, float(compute_psnr(pixels, decoded))

    upper = bisect_left(range(MAX_SETTING), byte_count, key=lambda setting: measure_setting(setting)[0])
    sizes, psnrs = zip(measure_setting(max(0, upper - 1)), measure_setting(upper), strict=True)
    return float(np.interp(byte_count, sizes, psnrs))
