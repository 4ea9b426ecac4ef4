"""Read presets, YAML files and key=value overrides into a validated `Config`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gaussiantoken.config.schema import Config, ModelConfig
from gaussiantoken.config.section import suggest_key, validate_settings
from gaussiantoken.config.yaml_files import MAX_YAML_BYTES, parse_yaml, read_yaml
from gaussiantoken.errors import InputError
from gaussiantoken.utils.filesystem import expand_path
from gaussiantoken.utils.validation import parse_strings

# On the command line, the brackets of these lists are optional.
LIST_SETTINGS = (
    "train.trackers",
    "train.betas",
    "model.multipliers",
    "model.budgets",
    "model.quantizer_options.levels",
)
MAX_KEY_DEPTH = 8
YAML_NULLS = ("null", "Null", "NULL", "~")


def list_presets() -> dict[str, Path]:
    # Installing copies the repository's configs/ into the package.
    installed = Path(__file__).parents[1] / "presets"
    directory = installed if installed.is_dir() else Path(__file__).parents[2] / "configs"
    return {path.stem: path for path in sorted(directory.glob("*.yaml"), key=lambda path: path.stem)}


def load_config(source: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Read and validate a training config.

    Args:
        source: The name of a preset, or the path of a YAML file.
        overrides: Strings such as "train.steps=100" or "loss.extra.my_loss=0.5", with values in YAML syntax.

    Returns:
        The immutable config.

    Raises:
        FileNotFoundError: If `source` is neither a preset nor a file.
        InputError: If the file or an override is malformed. The message names every invalid setting.
    """
    path = list_presets().get(str(source), expand_path(source))
    if not path.is_file():
        raise FileNotFoundError(f"config {source} is neither a file nor a preset ({', '.join(list_presets())})")
    # A heading with nothing under it reads as null.
    settings: dict[str, Any] = {name: {} if section is None else section for name, section in read_yaml(path).items()}
    changes: dict[str, Any] = {}
    for override in parse_strings("overrides", overrides):
        key, equals, text = override.partition("=")
        if not (equals and "." in key):
            raise InputError(f"{override!r} is not of the form section.key=value{suggest_key(key, Config)}")
        value = _parse_value(key.strip(), text)
        for name in reversed(key.strip().split(".", maxsplit=MAX_KEY_DEPTH)):
            value = {name: value}
        changes = _merge_settings(changes, value)
    if "epochs" in changes.get("train", {}):
        changes["train"].setdefault("steps", None)  # the file's steps would take precedence
    if "model" in changes and isinstance(settings.get("model"), dict):
        settings["model"] = _drop_replaced_settings(settings["model"], changes["model"])
    return validate_settings(Config, _merge_settings(settings, changes), f"config {source}")


def _merge_settings(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merge_settings(base.get(key), value) for key, value in changes.items()}


def _drop_replaced_settings(settings: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a file's `model` section without the keys of a head or quantizer that `changes` replace."""
    settings = ModelConfig.migrate_stored_settings(settings)  # type: ignore[operator]
    replaced = ModelConfig.find_unused_keys({**settings, **changes}) - ModelConfig.find_unused_keys(settings)
    replaced |= {
        f"{kind}_options" for kind in ("head", "quantizer") if changes.get(kind) not in (None, settings.get(kind))
    }
    return {key: value for key, value in settings.items() if key not in replaced}


def _parse_value(key: str, text: str) -> Any:
    if not text.strip():  # as from an unset shell variable; it must not mean the default
        raise InputError(f"{key}= has no value")
    if key in ("train.init_from", "loss.vgg_weights"):  # a path may hold `#`, `: ` or brackets
        return None if text == "null" else text
    if len(text) > MAX_YAML_BYTES:
        raise InputError(f"the value of {key} is over {MAX_YAML_BYTES:,} characters, too large for a config")
    if key in LIST_SETTINGS and not text.lstrip().startswith("[") and text.strip() not in YAML_NULLS:
        text = f"[{text}]"
    return parse_yaml(text, f"the value of {key}")
