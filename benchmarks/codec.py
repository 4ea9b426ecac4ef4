"""Time `encode`, `decode` and the quantizer in float32, against other libraries."""

import contextlib
import io
import warnings
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from benchmarks.memory import measure_peak_increase
from benchmarks.timing import BenchmarkContext, Workload
from gaussiantoken import GaussianTokenizer, QualityWarning
from gaussiantoken.models.quantizers.codebook import Codebook
from gaussiantoken.utils.nearest_codes import find_nearest_codes

# The batch's shape (B, H, W) and the presets to compare. Ratios are relative to the first preset.
CASES = [
    ((1, 256, 256), ["imagenet-fast", "imagenet"]),
    ((2, 208, 336), ["imagenet-fast"]),
    ((1, 32, 32), ["cifar100-fast", "cifar100", "small"]),
    ((32, 32, 32), ["cifar100-fast", "cifar100", "small"]),
]
SMOKE_TEST_CASES = [((1, 32, 32), ["small"])]


class TamingVQGAN(nn.Module):
    """taming-transformers' `VQModel`, assembled from its modules without Lightning."""

    def __init__(self, image_size: int) -> None:
        from taming.modules.diffusionmodules.model import Decoder, Encoder
        from taming.modules.vqvae.quantize import VectorQuantizer

        super().__init__()
        # Its f16 ImageNet config, or for 32 pixels the f4 trunk of the preset `cifar100-grid`.
        multipliers = (1, 1, 2, 2, 4) if image_size == 256 else (1, 2, 2)
        options = {"ch": 128, "ch_mult": multipliers, "num_res_blocks": 2, "resolution": image_size, "double_z": False}
        options |= {"in_channels": 3, "out_ch": 3, "z_channels": 256, "attn_resolutions": [16] * (image_size == 256)}
        with contextlib.redirect_stdout(io.StringIO()):
            self.encoder = nn.Sequential(Encoder(**options), nn.Conv2d(256, 256, 1))
            self.decoder = nn.Sequential(nn.Conv2d(256, 256, 1), Decoder(**options))
        self.quantize = VectorQuantizer(1024, 256, beta=0.25)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        return self.quantize(self.encoder(images))[0]

    @torch.no_grad()
    def decode(self, quantized: Tensor) -> Tensor:
        return self.decoder(quantized)


def time_codec(context: BenchmarkContext) -> dict[str, Any]:
    """Compare the presets with taming-transformers' VQGAN at the same token count. Weights are random."""
    results = {}
    for (batch_size, *size), presets in SMOKE_TEST_CASES if context.is_smoke_test else CASES:
        models: dict[str, Any] = {preset: GaussianTokenizer.from_config(preset) for preset in presets}
        if find_spec("taming"):
            models["taming"] = TamingVQGAN(models[presets[0]].config.image_size)
        images = torch.rand(batch_size, 3, *size, device=context.device) * 2 - 1
        encoders: dict[str, Workload] = {}
        decoders: dict[str, Workload] = {}
        for name, model in models.items():
            tokens = model.eval().to(context.device).encode(images)
            encoders[name] = lambda model=model, images=images: model.encode(images)
            decoders[name] = lambda model=model, tokens=tokens: model.decode(tokens)
        results[str(list(images.shape))] = {
            "encode": context.time_workloads(encoders),
            "decode": context.time_workloads(decoders),
        }
    return results


def time_elastic_model(context: BenchmarkContext) -> dict[str, Any]:
    """Time each encoding mode of `small-elastic` on a photograph, against `small`."""
    from skimage import data

    dense_model, model = (
        GaussianTokenizer.from_pretrained(name).to(context.device) for name in ("small", "small-elastic")
    )
    photograph = torch.tensor(data.astronaut(), device=context.device).permute(2, 0, 1) / 127.5 - 1
    crops = rearrange(photograph[:, ::2, ::2], "c (m h) (n w) -> (m n) c h w", h=32, w=32)

    def time_modes(images: Tensor) -> dict[str, Any]:
        tile_count, atlas = images[0, 0].numel() // 32**2, model.encode_atlas(images)
        workloads: dict[str, Workload] = {"small": partial(dense_model.encode, images)}
        workloads |= {f"budget {count}": partial(model.encode, images, count * tile_count) for count in (16, 64, 128)}
        workloads |= {"psnr 28": partial(model.encode, images, psnr=28), "atlas": partial(model.encode_atlas, images)}
        workloads |= {
            "at 40": partial(atlas.at, 40 * tile_count),
            "decode": partial(model.decode, atlas.at(40 * tile_count)),
        }
        return context.time_workloads(workloads)

    cases = [crops[20:21], crops, photograph[None, :, ::2, ::2], photograph[None]]
    cases = cases[:1] if context.is_smoke_test else cases
    with warnings.catch_warnings(action="ignore", category=QualityWarning):
        return {str(list(images.shape)): time_modes(images) for images in cases}


def time_quantizer(context: BenchmarkContext) -> dict[str, Any]:
    """Time the search and the codebook update for 16,384 vectors and codes, against vector-quantize-pytorch."""
    from vector_quantize_pytorch import VectorQuantize

    count = 64 if context.is_smoke_test else 16384
    vectors, codebook = torch.randn(count, 8), Codebook(count, 8, decay=0.8, restart_below=1 / 12)
    baseline = VectorQuantize(dim=8, codebook_size=count, decay=0.8).train()
    workloads: dict[str, Workload] = {
        "gaussiantoken": lambda: codebook.update_codes(
            vectors, find_nearest_codes(vectors, codebook.codes), accept=torch.tensor(True)
        ),
        "vector-quantize-pytorch": lambda: baseline(vectors[None]),
    }
    # This is the codebook's first update, which includes k-means.
    megabytes = {name: measure_peak_increase(workload) for name, workload in workloads.items()}
    return {name: row | {"megabytes": megabytes[name]} for name, row in context.time_workloads(workloads).items()}
