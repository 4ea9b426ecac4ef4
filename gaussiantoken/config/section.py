"""The base class of validated settings, and its error messages."""

import reprlib
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from gaussiantoken.errors import InputError


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )


def validate_settings[S: BaseModel](section_class: type[S], settings: Mapping[str, Any], origin: str) -> S:
    """Build a section, or raise one error that names every invalid setting."""
    try:
        return section_class.model_validate(settings)
    except ValidationError as error:
        messages = (_describe_error(detail, section_class) for detail in error.errors())
        raise InputError(f"{origin}: {'; '.join(messages)}") from None


def _describe_error(detail: Mapping[str, Any], section_class: type[BaseModel]) -> str:
    key = ".".join(map(str, detail["loc"]))
    if detail["type"] == "extra_forbidden":
        return f"unknown setting {key}{suggest_key(key, section_class)}"
    if detail["type"] == "missing":
        return f"{key} is missing"
    if detail["type"] == "value_error":
        return f"{key}: {detail['ctx']['error']}".removeprefix(": ")
    return f"{key}={_format_value(detail['input'])}: {detail['msg'].replace('Input', 'it', 1)}"


def suggest_key(key: str, section_class: type[BaseModel]) -> str:
    keys = list_keys(section_class)
    same_name = [known for known in keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
    matches = same_name or get_close_matches(key, keys, n=1)
    return f" (did you mean {matches[0]}?)" if matches else ""


def list_keys(section_class: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in section_class.model_fields.items():
        keys.append(name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys += [f"{name}.{key}" for key in list_keys(field.annotation)]
    return keys


def _format_value(value: Any) -> str:
    try:
        return reprlib.Repr(maxstring=80, maxlevel=2).repr(value)
    except ValueError:  # an integer of more digits than Python converts
        return "..."
