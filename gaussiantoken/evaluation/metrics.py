"""The `Metric` interface, its implementations, the table of metric names, and the loop that computes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from gaussiantoken.data.loaders import EvaluationBatches, get_default_batch_size
from gaussiantoken.data.workers import prefetch_batches
from gaussiantoken.errors import InputError
from gaussiantoken.evaluation.feature_extractors import FeatureExtractor, load_fid_inception
from gaussiantoken.evaluation.frechet import FrechetDistance
from gaussiantoken.evaluation.pretrained import load_lpips
from gaussiantoken.evaluation.protocols import DEFAULT_PROTOCOL, Protocol
from gaussiantoken.evaluation.reconstruction import ReconstructedBatch
from gaussiantoken.evaluation.selection import hash_images
from gaussiantoken.evaluation.ssim import compute_ssim
from gaussiantoken.models.tokenizer import GaussianTokenizer
from gaussiantoken.utils.distributed import DistributedContext
from gaussiantoken.utils.pixels import compute_mse, convert_to_psnr, to_float, to_pixel_range
from gaussiantoken.utils.precision import enforce_float32
from gaussiantoken.utils.tensor_files import hash_weights
from vqgan_trunk.lpips import LPIPS
from vqgan_trunk.lpips import MIN_IMAGE_SIZE as MIN_LPIPS_SIZE

MIN_SSIM_SIZE = 11


class Metric(ABC):
    """An accumulator over the reconstructed batches of one data set."""

    def prepare(self) -> None:  # noqa: B027
        """Run slow or collective setup. It is called on all ranks, after every metric has loaded its network."""

    @abstractmethod
    def update(self, batch: ReconstructedBatch) -> None:
        """Accumulate one of this rank's batches. It must not communicate with other ranks."""

    @abstractmethod
    def compute(self, distributed: DistributedContext) -> dict[str, float]:
        """Reduce over the ranks and return the values by name. It is called once, on all ranks."""

    def describe_networks(self) -> dict[str, dict[str, str]]:
        """Return the name and SHA-256 of each pretrained network in use, by metric name."""
        return {}


@dataclass
class MetricContext:
    """The inputs of one evaluation, from which its metrics are created."""

    tokenizer: GaussianTokenizer | None  # None if the reconstructions come without tokens
    batches: EvaluationBatches
    indices: np.ndarray  # of the evaluated images in `batches.source`
    protocol: Protocol
    distributed: DistributedContext
    inception_weights: str | None = None
    vgg_weights: str | None = None

    @cached_property
    def content_hash(self) -> str:
        """The fingerprint of the evaluated images. The first access must be on all ranks."""
        return hash_images(self.batches.source, self.indices, self.distributed)

    @cached_property
    def codebook_usage(self) -> "CodebookUsage":
        """The one instance that utilization, perplexity and the plot share."""
        return CodebookUsage(self.get_tokenizer())

    def get_tokenizer(self) -> GaussianTokenizer:
        """Return the tokenizer, for a metric that declares `needs_tokens`."""
        assert self.tokenizer is not None
        return self.tokenizer


def compute_metrics(
    context: MetricContext,
    metrics: Sequence[Metric],
    reconstruct: Callable[[Any], ReconstructedBatch],
    batch_size: int | None = None,
    workers: int | None = 0,
    show_progress: bool = False,
    load_batch: Callable[[Sequence[int]], Any] | None = None,
) -> dict[str, float]:
    """Return the values of `metrics` over the images of `context`. Call on all ranks.

    Each rank takes a contiguous slice, and no image is dropped or repeated to balance them. `reconstruct` gets uint8
    pixels [B, 3, H, W] on the CPU, runs in float32 without gradients, and returns tensors on the rank's device.
    With `load_batch`, it gets that function's result for the batch's indices instead.
    """
    distributed, image_count = context.distributed, len(context.indices)
    rank_indices = context.indices[distributed.get_rank_slice(image_count)].tolist()
    keys = list(batched(rank_indices, batch_size or get_default_batch_size(context.batches.size, distributed.device)))

    def update_metrics() -> None:
        progress = tqdm(desc="evaluating", total=image_count, unit="image", disable=not show_progress, delay=1)
        loader = prefetch_batches(load_batch or context.batches, keys, workers, distributed.device)
        with progress, closing(loader):
            for batch in map(reconstruct, loader):
                for metric in metrics:
                    metric.update(batch)
                progress.update(min(len(batch.pixels) * distributed.world_size, image_count - progress.n))

    with enforce_float32(distributed.device):
        for metric in metrics:
            metric.prepare()
        distributed.run_on_all_ranks(update_metrics)
        return {name: value for metric in metrics for name, value in metric.compute(distributed).items()}


class ImageMetric(Metric):
    """A reduction of one value for each image. It needs no tokens, and `compute` resets it for another data set."""

    name: str

    def __init__(self, protocol: Protocol = DEFAULT_PROTOCOL) -> None:
        self.protocol = protocol
        self._values: list[float] = []

    @abstractmethod
    def compute_per_image(self, pixels: Tensor, reconstructed: Tensor) -> Tensor:
        """Return [B] for two batches [B, 3, H, W] in [0, 255]."""

    def reduce_values(self, values: Tensor) -> Tensor:
        """Reduce the float64 values of all images, in the data set's order, to a scalar."""
        return values.mean()

    def update(self, batch: ReconstructedBatch) -> None:
        self._values += self.compute_per_image(batch.pixels, batch.reconstructed).tolist()

    def compute(self, distributed: DistributedContext) -> dict[str, float]:
        values = torch.tensor([*chain.from_iterable(distributed.gather_objects(self._values))], dtype=torch.float64)
        self._values = []
        return {self.name: float(self.reduce_values(values))}

    def convert_to_uint8(self, pixels: Tensor) -> Tensor:
        """Truncate `pixels` as the authors' code does, unless the protocol has already rounded them.

        In that code a uint8 reference passes through float32 in [-1, 1], which lowers the levels 1 to 63 by one. The
        lookup table is computed on the CPU, as in their data loader, because CUDA rounds the division differently.
        """
        if self.protocol.round_pixels or pixels.dtype != torch.uint8:
            return pixels.to(torch.uint8)
        levels = to_pixel_range(to_float(torch.arange(256, dtype=torch.float32, device="cpu")))
        return levels.to(pixels.device, torch.uint8)[pixels.int()]


class PSNRMetric(ImageMetric):
    name = "psnr"

    def compute_per_image(self, pixels: Tensor, reconstructed: Tensor) -> Tensor:
        return compute_mse(self.convert_to_uint8(pixels), self.convert_to_uint8(reconstructed))

    def reduce_values(self, values: Tensor) -> Tensor:
        groups = values.split(self.protocol.psnr_group_size)
        return convert_to_psnr(torch.stack([group.mean() for group in groups])).mean()


class SSIMMetric(ImageMetric):
    name = "ssim"

    def compute_per_image(self, pixels: Tensor, reconstructed: Tensor) -> Tensor:
        pixels, reconstructed = map(self.convert_to_uint8, (pixels, reconstructed))
        return compute_ssim(pixels, reconstructed, self.protocol.ssim_window)


class L1Metric(ImageMetric):
    name = "l1"

    def compute_per_image(self, pixels: Tensor, reconstructed: Tensor) -> Tensor:
        return (to_float(reconstructed) - to_float(pixels)).abs().mean(dim=(1, 2, 3))


class LPIPSMetric(ImageMetric):
    name = "lpips"

    def __init__(self, network: LPIPS) -> None:
        super().__init__()
        self._network = network

    def compute_per_image(self, pixels: Tensor, reconstructed: Tensor) -> Tensor:
        return self._network(to_float(reconstructed), to_float(pixels))

    def describe_networks(self) -> dict[str, dict[str, str]]:
        return {self.name: {"name": "vgg16", "sha256": hash_weights(self._network.state_dict())}}


class CodebookUsage(Metric):
    """Utilization and perplexity, from a histogram of each codebook. Both are means over the residual levels."""

    def __init__(self, tokenizer: GaussianTokenizer) -> None:
        # [codebooks, codes], by the prefix of the metric names.
        self._histograms = {"": torch.zeros(tokenizer.quantizer.get_codes().shape[:2], dtype=torch.int64)}
        if tokenizer.shape_codebook is not None:
            self._histograms["shape_"] = torch.zeros(1, len(tokenizer.shape_codebook), dtype=torch.int64)

    def update(self, batch: ReconstructedBatch) -> None:
        for prefix, histograms in self._histograms.items():
            indices = getattr(batch.tokens, f"{prefix}indices")[batch.tokens.live].cpu().reshape(-1, len(histograms))
            for histogram, level_indices in zip(histograms, indices.T, strict=True):
                histogram += torch.bincount(level_indices, minlength=len(histogram))

    def compute(self, distributed: DistributedContext) -> dict[str, float]:
        values = {}
        for prefix, histograms in self._histograms.items():
            frequencies = distributed.all_reduce_sum(histograms).double() / histograms.sum(dim=1, keepdim=True)
            values[f"{prefix}utilization"] = float((frequencies > 0).double().mean())
            values[f"{prefix}perplexity"] = float(torch.special.entr(frequencies).sum(dim=1).exp().mean())
        return values

    def get_counts_by_codebook(self) -> dict[str, Tensor]:
        """Return each codebook's histogram [N] by its display name. After `compute` it covers all ranks."""
        levels = self._histograms[""]
        counts = {f"residual level {level}": histogram for level, histogram in enumerate(levels, start=1)}
        counts = counts if len(levels) > 1 else {"features": levels[0]}
        return counts | ({"shapes": self._histograms["shape_"][0]} if "shape_" in self._histograms else {})


class BitRate(Metric):
    """The mean size of an image's tokens, reported as `name`. `count_bits` returns the total size of a batch's."""

    def __init__(self, name: str, count_bits: Callable[[Any], float]) -> None:
        self._name, self._count_bits = name, count_bits
        self._totals = np.zeros(2)  # bits and images

    def update(self, batch: ReconstructedBatch) -> None:
        self._totals += self._count_bits(batch.tokens), len(batch.pixels)

    def compute(self, distributed: DistributedContext) -> dict[str, float]:
        bit_count, image_count = np.sum(distributed.gather_objects(self._totals), axis=0)
        return {self._name: float(bit_count / image_count)}


class FrechetMetric(Metric):
    """The Fréchet distance between the images and their reconstructions, on the features of `extractor`."""

    def __init__(self, context: MetricContext, extractor: FeatureExtractor) -> None:
        self._context, self.extractor = context, extractor

    def prepare(self) -> None:
        context, size = self._context, self._context.batches.size
        self._distance = FrechetDistance(
            self.extractor, context.content_hash, context.protocol, size, context.distributed
        )

    def update(self, batch: ReconstructedBatch) -> None:
        self._distance.add(batch.pixels, batch.reconstructed)

    def compute(self, distributed: DistributedContext) -> dict[str, float]:
        return {self.extractor.metric_name: self._distance.compute()}

    def describe_networks(self) -> dict[str, dict[str, str]]:
        return {self.extractor.metric_name: {"name": self.extractor.network_name, "sha256": self.extractor.sha256}}


def _create_rfid(context: MetricContext) -> Metric:
    extractor = load_fid_inception(
        context.inception_weights, context.distributed.device, context.protocol.inception_resize
    )
    return FrechetMetric(context, extractor)


def _create_lpips(context: MetricContext) -> Metric:
    return LPIPSMetric(load_lpips(context.vgg_weights, "--vgg-weights FILE").to(context.distributed.device))


def _create_file_bits(context: MetricContext) -> Metric:
    from gaussiantoken.serialization.entropy_coder import EntropyCoder

    if not (context.protocol.compact or context.get_tokenizer().is_discrete):
        raise InputError("file_bits measures files with 16-bit geometry, so it cannot be used with float32 geometry")
    compress = EntropyCoder(context.get_tokenizer()).compress
    return BitRate("file_bits", lambda tokens: sum(8 * len(compress(tokens[i])) for i in range(len(tokens))))


class MetricSpec(NamedTuple):
    """An entry of `METRICS`.

    Args:
        create: Returns a metric whose values include the entry's name. It runs on every rank, must not communicate
            with other ranks, and may raise `WeightsUnavailableError`.
        min_image_size: The shortest side, in pixels, that the metric accepts.
        axis_label: If set, `report` also measures JPEG and WebP with the metric, an `ImageMetric`, and plots it.
        is_default: Whether `evaluate` computes it when no metrics are specified.
        needs_tokens: Whether it applies only to a `GaussianTokenizer`.
    """

    create: Callable[[MetricContext], Metric]
    min_image_size: int = 1
    axis_label: str | None = None
    is_default: bool = True
    needs_tokens: bool = False


METRICS = {
    "rfid": MetricSpec(_create_rfid),
    "psnr": MetricSpec(lambda context: PSNRMetric(context.protocol), axis_label="PSNR (dB)"),
    "ssim": MetricSpec(lambda context: SSIMMetric(context.protocol), MIN_SSIM_SIZE, axis_label="SSIM"),
    "lpips": MetricSpec(_create_lpips, MIN_LPIPS_SIZE, axis_label="LPIPS (lower is better)"),
    "utilization": MetricSpec(lambda context: context.codebook_usage, needs_tokens=True),
    "perplexity": MetricSpec(lambda context: context.codebook_usage, needs_tokens=True),
    "file_bits": MetricSpec(_create_file_bits, is_default=False, needs_tokens=True),
}


def select_applicable_metrics(names: Sequence[str], has_tokens: bool) -> list[str]:
    """Return `names`, without those that need tokens if there are none. Unknown names are kept."""
    return [name for name in names if has_tokens or not (name in METRICS and METRICS[name].needs_tokens)]
