"""The streaming Fréchet distance between two image sets, with cached reference statistics."""

import hashlib
import json
import logging
from pathlib import Path

import PIL
import torch
from safetensors import SafetensorError
from safetensors.torch import load as deserialize
from safetensors.torch import save as serialize
from torch import Tensor

from gaussiantoken.evaluation.feature_extractors import FeatureExtractor
from gaussiantoken.evaluation.protocols import Protocol
from gaussiantoken.utils.distributed import DistributedContext
from gaussiantoken.utils.filesystem import get_cache_directory, write_bytes

log = logging.getLogger(__name__)

CACHE_VERSION = 2  # increment it when decoding, cropping or a network's input changes
CPU_BATCH_SIZE = 16  # bounds memory, because the extractors upscale small images to 224 pixels or more


class Moments:
    """The sufficient statistics of a mean and a covariance, in float64."""

    def __init__(self, feature_dim: int) -> None:
        # With a 1 prepended to each feature vector, one matrix contains the count, the sums and the sums of products.
        self.sums = torch.zeros(feature_dim + 1, feature_dim + 1, dtype=torch.float64)

    def add(self, features: Tensor) -> None:
        rows = torch.cat([torch.ones(len(features), 1), features.cpu()], dim=1).double()
        self.sums.addmm_(rows.T, rows)

    def compute_mean_and_covariance(self) -> tuple[Tensor, Tensor]:
        count = self.sums[0, 0]
        mean = self.sums[0, 1:] / count
        return mean, (self.sums[1:, 1:] - count * mean.outer(mean)) / (count - 1)

    def compute_frechet_distance(self, other: "Moments") -> float:
        """Return |m1 - m2|^2 + tr(C1) + tr(C2) - 2 tr(sqrt(C1 C2)), for the means m and the covariances C."""
        mean, covariance = self.compute_mean_and_covariance()
        other_mean, other_covariance = other.compute_mean_and_covariance()
        sqrt_trace = torch.linalg.eigvals(covariance @ other_covariance).sqrt().real.sum()
        distance = (mean - other_mean).square().sum() + (covariance.trace() + other_covariance.trace()) - 2 * sqrt_trace
        return max(float(distance), 0.0)  # rounding can make the distance of identical sets slightly negative


class FrechetDistance:
    def __init__(
        self,
        extractor: FeatureExtractor,
        content_hash: str,
        protocol: Protocol,
        size: int,
        distributed: DistributedContext,
    ) -> None:
        """`content_hash` identifies the encoded bytes of the reference images."""
        self.extractor, self.distributed = extractor, distributed
        probe = torch.zeros(1, 3, size, size, dtype=torch.uint8, device=distributed.device)
        feature_dim = extractor.extract(probe).shape[1]
        self.reference, self.reconstructed = Moments(feature_dim), Moments(feature_dim)
        key = [CACHE_VERSION, content_hash, size, extractor.network_name, extractor.sha256, PIL.__version__]
        key += [distributed.device.type, protocol.crop, protocol.decode_options, protocol.inception_resize]
        digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()
        self._cache_path = get_cache_directory() / "statistics" / f"{digest}.safetensors"
        cached = distributed.run_on_main_rank(lambda: _read_cached_sums(self._cache_path))
        self.is_cached = cached is not None
        if cached is not None:
            self.reference.sums = cached

    def add(self, pixels: Tensor, reconstructed_pixels: Tensor) -> None:
        self.reconstructed.add(self._extract_features(reconstructed_pixels))
        if not self.is_cached:
            self.reference.add(self._extract_features(pixels))

    def compute(self) -> float:
        """Return the distance. Call once, on all ranks."""
        self.distributed.all_reduce_sum(self.reconstructed.sums)
        if not self.is_cached:
            self.distributed.all_reduce_sum(self.reference.sums)
        return self.distributed.run_on_main_rank(self._cache_and_compute)

    def _extract_features(self, pixels: Tensor) -> Tensor:
        chunks = pixels.split(CPU_BATCH_SIZE) if pixels.device.type == "cpu" else [pixels]
        return torch.cat([self.extractor.extract(chunk) for chunk in chunks])

    def _cache_and_compute(self) -> float:
        if not self.is_cached:
            try:
                write_bytes(self._cache_path, serialize({"sums": self.reference.sums}))
            except OSError as error:
                log.warning("the reference statistics were not cached: %s", error)
        return self.reference.compute_frechet_distance(self.reconstructed)


def _read_cached_sums(path: Path) -> Tensor | None:
    try:
        return deserialize(path.read_bytes())["sums"]
    except (OSError, SafetensorError):
        return None
