"""One of the authors' checkpoints as a stored model."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from gaussiantoken.errors import InputError
from gaussiantoken.models.convert.config import read_settings
from gaussiantoken.models.convert.key_mapping import (
    EMA_PREFIX,
    PARAMETER_SUFFIXES,
    UNUSED_KEYS,
    convert_key,
    get_ema_key,
)
from gaussiantoken.models.quantizers.base import make_initial_shape_moments
from gaussiantoken.models.storage import StoredModel

AUTHORS_CONFIG_FILE = "config.yaml"
CHECKPOINT_SUFFIX = ".ckpt"


def list_checkpoints(path: Path) -> list[Path]:
    """Return `path` if it names a checkpoint, else the checkpoints in that directory and one level below."""
    if path.suffix == CHECKPOINT_SUFFIX and not path.is_dir():
        return [path] * path.exists()
    return sorted(file for depth in ("", "[!.]*/") for file in path.glob(f"{depth}[!.]*{CHECKPOINT_SUFFIX}"))


def read_checkpoint(source: Path, use_ema: bool = True) -> StoredModel:
    """Convert a checkpoint file, or the one in a directory. Its config.yaml is beside it or one directory up.

    With `use_ema`, the parameters are the EMA copies, if the checkpoint has any.
    """
    path = _select_checkpoint(source.absolute())  # not resolved: the Hub's cache links to files without neighbors
    configs = [directory / AUTHORS_CONFIG_FILE for directory in path.parents[:2]]
    if not any(map(Path.is_file, configs)):
        raise FileNotFoundError(f"no {AUTHORS_CONFIG_FILE} beside {path} or one directory up")
    config, source_state = read_settings(next(filter(Path.is_file, configs))), _read_state(path)
    use_ema = use_ema and any(name.startswith(EMA_PREFIX) for name in source_state)

    weights = {"quantizer.shape_moments": make_initial_shape_moments()}  # the authors keep no such statistics
    for name, tensor in source_state.items():
        if UNUSED_KEYS.match(name):
            continue
        key = convert_key(name)
        if use_ema and key.endswith(PARAMETER_SUFFIXES):
            if get_ema_key(name) not in source_state:
                raise InputError(f"{path} has no EMA copy of {name}: use `convert --weights trained`")
            tensor = source_state[get_ema_key(name)]
        weights[key] = _convert_tensor(key, tensor)
    return StoredModel(config, weights, {"converted_from": path.name, "weights": "averaged" if use_ema else "trained"})


def _select_checkpoint(path: Path) -> Path:
    candidates = [path] if path.is_file() else list_checkpoints(path)
    if not candidates:
        raise FileNotFoundError(f"no checkpoint file at {path}")
    last = candidates[0].with_name(f"last{CHECKPOINT_SUFFIX}")
    if last in candidates and all(candidate.parent == last.parent for candidate in candidates):
        return last
    if len(candidates) > 1:
        names = ", ".join(str(candidate.relative_to(path)) for candidate in candidates[:5])
        raise InputError(f"{path} holds {len(candidates)} checkpoints ({names}): name one file, or its subfolder")
    return candidates[0]


def _convert_tensor(key: str, tensor: Tensor) -> Tensor:
    if key.startswith("decoder.upsamplers."):  # their depth-to-space order, to `pixel_shuffle`'s
        return rearrange(tensor, "(corner c) ... -> (c corner) ...", corner=4)
    if key.endswith(".codes"):
        return tensor.squeeze(0)
    if key.endswith(".usage"):  # a codebook with no counts would be reinitialized by k-means
        return tensor.squeeze(0) / tensor.mean() if tensor.any() else torch.ones_like(tensor).squeeze(0)
    return tensor


class _PickleStub:
    """Replaces any class or function that a checkpoint names, and does nothing."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _PickleMappingStub:
    """For classes such as Lightning's AttributeDict: torch's safe loader only fills dictionaries that it knows."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        return OrderedDict()


def _read_state(path: Path) -> dict[str, Tensor]:
    """Lightning also pickles its callbacks' state and hyperparameters. None of that is needed, imported or run."""
    try:
        if not zipfile.is_zipfile(path):
            raise InputError(f"{path} is truncated, or is not a PyTorch checkpoint")
        unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stubs: list[Any] = [
            (_PickleMappingStub if name.lower().endswith("dict") else _PickleStub, name) for name in unsafe_names
        ]
        with torch.serialization.safe_globals(stubs):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise InputError(f"{path} is damaged, or cannot be read without running pickled code") from error
    state = content.get("state_dict") if isinstance(content, dict) else None
    if not isinstance(state, dict) or not all(isinstance(tensor, Tensor) for tensor in state.values()):
        raise InputError(f"{path} is not a Lightning checkpoint: it has no state_dict of tensors")
    return state
