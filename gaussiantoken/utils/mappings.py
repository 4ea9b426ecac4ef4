"""Flatten and compare dictionaries of settings."""

from collections.abc import Mapping
from typing import Any


def flatten_sections(sections: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Turn {"train": {"seed": 0}} into {"train.seed": 0}."""
    return {f"{section}.{key}": value for section, values in sections.items() for key, value in values.items()}


def describe_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    """Return "key: old -> new" for each key whose value differs. A missing key counts as None."""
    keys = [key for key in {**before, **after} if before.get(key) != after.get(key)]
    return {key: f"{key}: {before.get(key)} -> {after.get(key)}" for key in keys}
