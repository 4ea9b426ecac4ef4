"""Model directories: config.json and model.safetensors, beside a model card."""

import json
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ConfigDict
from safetensors import SafetensorError
from safetensors.torch import load_file
from safetensors.torch import save as serialize
from torch import Tensor, nn

from gaussiantoken.config.schema import ModelConfig
from gaussiantoken.config.section import Section, validate_settings
from gaussiantoken.errors import InputError
from gaussiantoken.models.model_card import CARD_FILE, is_unedited_card
from gaussiantoken.utils.filesystem import check_format, check_writable, expand_path, read_json, read_prefix
from gaussiantoken.utils.outputs import SAVE_TIMEOUT, OutputGroup, OutputKind, locate_committed_file

FORMAT = "gaussiantoken.model"
FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
RUN_MODEL_DIRECTORY = "model"
RUN_CONFIG_FILE = "config.yaml"
MAX_READ_ATTEMPTS = 10

# These files are recognized by their first bytes, so that a truncated one can be replaced too.
CONFIG_SIGNATURE = re.compile(rb'\s*\{\s*"format"\s*:\s*"gaussiantoken\.model"')
WEIGHTS_SIGNATURE = b'"quantizer.shape_moments":{"dtype"'
SIGNATURE_BYTES = 1 << 20


class StoredModel(NamedTuple):
    config: ModelConfig
    weights: dict[str, Tensor]
    provenance: dict[str, Any]


class _RunRecord(Section):
    model_config = ConfigDict(extra="ignore", strict=True)

    images: int
    step: int
    steps: int
    settings: dict[str, Any]


class _Provenance(Section):
    """The types of the entries that are read back. The provenance itself is kept as it was stored."""

    model_config = ConfigDict(extra="ignore")

    runs: tuple[_RunRecord, ...] = ()
    kept_out: tuple[dict[str, Any], ...] = ()


def write_model(model_directory: str | os.PathLike[str], model: StoredModel, card: bytes) -> None:
    """Write or replace the model as a unit. An edited card and all other files in the directory are preserved."""
    output = make_model_output(model_directory)
    with output.acquire(SAVE_TIMEOUT):
        header = {"format": FORMAT, "format_version": FORMAT_VERSION}
        header |= {"model": model.config.model_dump(mode="json"), "provenance": model.provenance}
        weights = {name: tensor.detach().cpu().contiguous() for name, tensor in model.weights.items()}
        config = (json.dumps(header, indent=2) + "\n").encode()
        output.write({CONFIG_FILE: config, WEIGHTS_FILE: serialize(weights), CARD_FILE: card})


def make_model_output(directory: str | os.PathLike[str]) -> OutputGroup:
    kinds = {
        WEIGHTS_FILE: OutputKind("the weights of a gaussiantoken model", _is_model_weights),
        CONFIG_FILE: OutputKind("the config of a gaussiantoken model", _is_model_config),
    }
    if _is_card_writable(expand_path(directory) / CARD_FILE):
        kinds[CARD_FILE] = OutputKind("an unedited model card", is_unedited_card)
    return OutputGroup(directory, kinds)


def _is_card_writable(path: Path) -> bool:
    try:
        check_writable(path)
        return is_unedited_card(path)
    except (FileNotFoundError, NotADirectoryError):
        return True
    except InputError:  # a linked or read-only card is preserved, like an edited one
        return False


def _is_model_config(path: Path) -> bool:
    return CONFIG_SIGNATURE.match(read_prefix(path, SIGNATURE_BYTES)) is not None


def _is_model_weights(path: Path) -> bool:
    config = locate_committed_file(path.parent, WEIGHTS_FILE, CONFIG_FILE)
    return _is_model_config(config) and WEIGHTS_SIGNATURE in read_prefix(path, SIGNATURE_BYTES)


def read_model(model_directory: Path) -> StoredModel:
    """Read one version of the model, even while another process replaces it."""
    for attempt in range(1, MAX_READ_ATTEMPTS + 1):
        try:
            header, weights = _read_files(model_directory)
            break
        except (InputError, FileNotFoundError):
            if attempt == MAX_READ_ATTEMPTS:
                raise
    settings, provenance, origin = header.get("model", {}), header.get("provenance", {}), model_directory / CONFIG_FILE
    if not (isinstance(settings, dict) and isinstance(provenance, dict)):
        raise InputError(f'{origin} is damaged: "model" and "provenance" must be JSON objects')
    validate_settings(_Provenance, provenance, f"the provenance in {origin}")
    return StoredModel(validate_settings(ModelConfig, settings, str(origin)), weights, provenance)


def _read_files(directory: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    locate = partial(locate_committed_file, directory, WEIGHTS_FILE)
    with locate(CONFIG_FILE).open("rb") as config_file:  # while it is open, no newer config can get its inode
        header = read_json(locate(CONFIG_FILE))
        check_format(header, FORMAT, FORMAT_VERSION, directory / CONFIG_FILE)
        try:
            weights = load_file(locate(WEIGHTS_FILE))
        except (SafetensorError, RuntimeError) as error:
            raise InputError(f"the model in {directory} is damaged: {error}") from error
        if not os.path.samestat(os.fstat(config_file.fileno()), locate(CONFIG_FILE).stat()):
            raise InputError(f"another job keeps replacing the model in {directory}: load a copy, or try again")
    return header, weights


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], origin: object) -> None:
    """`load_state_dict`, with a message that names at most three mismatches."""
    expected = module.state_dict()
    mismatches = [f"{name} is missing" for name in expected if name not in weights]
    for name, tensor in weights.items():
        if name not in expected:
            mismatches.append(f"{name} is not part of the model")
        elif tensor.shape != expected[name].shape:
            mismatches.append(f"{name} is {list(tensor.shape)} where the model has {list(expected[name].shape)}")
    if mismatches:
        suffix = f"; and {len(mismatches) - 3} more" if len(mismatches) > 3 else ""
        raise InputError(f"the weights of {origin} do not match its config: {'; '.join(mismatches[:3])}{suffix}")
    module.load_state_dict(weights)
