"""Feature extractors for Fréchet distances. Only the standard Inception weights are reported as rfid."""

import hashlib
import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import is_offline_mode
from torch import Tensor, nn
from torch.nn import functional as F

from gaussiantoken.errors import InputError, WeightsUnavailableError
from gaussiantoken.evaluation.pretrained import read_weights
from gaussiantoken.utils.filesystem import expand_path
from gaussiantoken.utils.tensor_files import hash_weights

INCEPTION_URL = (
    "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth"
)
INCEPTION_SHA256_PREFIX = "6726825d"
INCEPTION_SIZE = (299, 299)
TIMM_ALIASES = {"dinov2": "vit_small_patch14_dinov2.lvd142m"}
DINOV2_SIZE = 224  # timm's default is 518, but Fréchet distances on DINOv2 are quoted at 224


class FeatureExtractor(NamedTuple):
    metric_name: str  # the key of its distance in the result
    network_name: str
    sha256: str
    extract: Callable[[Tensor], Tensor]  # pixels [B, 3, H, W] in [0, 255] to features [B, D]


def load_fid_inception(weights: str | None, device: torch.device, resize: str = "tensorflow") -> FeatureExtractor:
    """Load the 2015-12-05 Inception network from the file `weights`, or download it if `weights` is None."""
    path = expand_path(weights) if weights else _download_inception()
    if not path.is_file():
        raise FileNotFoundError(f"no weights file at {path}")
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    if not sha256.startswith(INCEPTION_SHA256_PREFIX):
        raise InputError(
            f"{path} is not the standard Inception weights: its SHA-256 starts with {sha256[:8]}, not "
            f"{INCEPTION_SHA256_PREFIX}. Pass a copy of {INCEPTION_URL}"
        )
    return FeatureExtractor("rfid", "inception-2015-12-05", sha256, _load_inception(path, device, resize))


def load_feature_extractor(name: str, device: torch.device, resize: str = "tensorflow") -> FeatureExtractor:
    """Load the extractor `name`: a timm model, `dinov2`, or a weights file for the Inception architecture."""
    path = expand_path(name)
    if path.is_file() or path.suffix in (".pth", ".pt", ".safetensors"):
        extract, sha256 = _load_inception(path, device, resize), hashlib.sha256(path.read_bytes()).hexdigest()
        return FeatureExtractor(f"fd_inception_{sha256[:8]}", f"inception with {path.name}", sha256, extract)
    return _load_timm_extractor(name, device)


def _download_inception() -> Path:
    path = Path(torch.hub.get_dir()) / "checkpoints" / INCEPTION_URL.rpartition("/")[2]  # torch-fidelity's cache path
    try:
        if not path.exists():
            if is_offline_mode():
                raise OSError("HF_HUB_OFFLINE is set")
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(INCEPTION_URL, str(path), hash_prefix=INCEPTION_SHA256_PREFIX)
    except (OSError, RuntimeError) as error:
        raise WeightsUnavailableError(
            f"rFID needs the standard Inception weights, which could not be downloaded ({error}). Fetch "
            f"{INCEPTION_URL} elsewhere and pass --inception-weights FILE"
        ) from error
    return path


def _load_inception(path: Path, device: torch.device, resize: str) -> Callable[[Tensor], Tensor]:
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    # torch-fidelity unpickles its weights file without restrictions, so it gets a copy with only the tensors.
    buffer = io.BytesIO()
    torch.save(read_weights(path), buffer)
    buffer.seek(0)
    try:
        network = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], buffer)
    except RuntimeError as error:
        raise InputError(f"{path} does not contain weights for torch-fidelity's Inception network") from error
    *layers, _classifier = network.children()
    backbone = nn.Sequential(*layers, nn.Flatten()).eval()
    backbone.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return lambda pixels: backbone(_preprocess_for_inception(pixels.float(), resize))


def _preprocess_for_inception(pixels: Tensor, resize: str) -> Tensor:
    """Resize and normalize as the original TensorFlow graph does, or as pytorch-fid does."""
    from torch_fidelity.interpolate_compat_tensorflow import interpolate_bilinear_2d_like_tensorflow1x

    if resize == "tensorflow":
        return (interpolate_bilinear_2d_like_tensorflow1x(pixels, INCEPTION_SIZE, align_corners=False) - 128) / 128
    return 2 * F.interpolate(pixels / 255, INCEPTION_SIZE, mode="bilinear", align_corners=False) - 1


def _load_timm_extractor(name: str, device: torch.device) -> FeatureExtractor:
    import timm

    name = name.removeprefix("timm/")
    model_name = TIMM_ALIASES.get(name, name)
    if ":" not in model_name and not timm.is_model(model_name):
        raise InputError(f"--fd-network {name} is not a timm model, a weights file or {' or '.join(TIMM_ALIASES)}")
    options: dict[str, Any] = {"img_size": DINOV2_SIZE} if "dinov2" in model_name else {}
    try:
        network = timm.create_model(model_name, pretrained=True, num_classes=0, **options)
    except Exception as error:  # timm propagates the exception types of the Hub client and its HTTP library
        raise WeightsUnavailableError(f"cannot load the weights of {model_name}: {error}") from error
    sha256 = hash_weights(network.state_dict())
    network.eval().to(device)
    data_config = timm.data.resolve_model_data_config(network)
    size = options.get("img_size") or data_config["input_size"][1:]
    mean, std = (torch.tensor(data_config[key], device=device).view(3, 1, 1) for key in ("mean", "std"))

    def extract_features(pixels: Tensor) -> Tensor:
        resized = F.interpolate(pixels / 255, size, mode="bicubic", antialias=True).clamp(0, 1)
        return network((resized - mean) / std)

    return FeatureExtractor("fd_" + re.sub(r"[^\w.-]", "_", name), model_name, sha256, extract_features)
