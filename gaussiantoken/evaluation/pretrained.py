"""Load third-party weights from a local file or the Hub, without executing pickled code."""

import os

import torch
from safetensors.torch import load_file
from torch import Tensor

from gaussiantoken.errors import InputError, WeightsUnavailableError
from gaussiantoken.utils.filesystem import expand_path
from vqgan_trunk.lpips import LPIPS
from vqgan_trunk.weight_files import load_weights

VGG_REPOSITORY, VGG_FILE = "timm/vgg16.tv_in1k", "model.safetensors"  # torchvision's VGG16


def read_weights(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Return the state dict in a safetensors or PyTorch file."""
    path = expand_path(path)
    if not path.is_file():
        raise FileNotFoundError(f"no weights file at {path}")
    try:
        weights = load_file(path) if path.suffix == ".safetensors" else load_weights(path)
    except Exception as error:  # on arbitrary bytes the unpickler can raise any exception type
        raise InputError(f"{path} is damaged, or holds more than weights") from error
    if not isinstance(weights, dict) or not all(isinstance(value, Tensor) for value in weights.values()):
        raise InputError(f"{path} does not contain a flat state dict of tensors")
    return weights


def load_lpips(vgg_weights: str | None, option_name: str) -> LPIPS:
    """Load LPIPS from the file `vgg_weights`, or download VGG16 if it is None. Errors suggest `option_name`."""
    if vgg_weights is None:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(VGG_REPOSITORY, VGG_FILE)  # the weights never change, so this skips a request
        try:
            vgg_weights = cached if isinstance(cached, str) else hf_hub_download(VGG_REPOSITORY, VGG_FILE)
        except Exception as error:  # the Hub client propagates the exception types of its HTTP library
            raise WeightsUnavailableError(
                f"LPIPS needs VGG16, and {VGG_REPOSITORY} could not be downloaded ({type(error).__name__}). "
                f"Pass a local copy of its model.safetensors, or of torchvision's vgg16 weights, with {option_name}"
            ) from error
    weights = read_weights(vgg_weights)
    try:
        return LPIPS(weights).to(memory_format=torch.channels_last)
    except (KeyError, RuntimeError) as error:
        raise InputError(f"{vgg_weights} is not a VGG16 state dict with torchvision's keys: {error}") from error
