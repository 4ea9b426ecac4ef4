"""Settings that a model does not read, and the documentation of every setting."""

import json
import re
from fractions import Fraction

import pytest

from gaussiantoken import GaussianTokenizer, InputError
from gaussiantoken.config.loader import load_config
from gaussiantoken.config.schema import Config
from gaussiantoken.config.yaml_files import parse_yaml
from tests.helpers import ROOT

ELASTIC_VALUES = {
    "additions": "error",
    "update_network": False,
    "largest_error": 2.0,
    "partial_rounds": 0.1,
    "bounded_anisotropy": False,
}


def write_release_config(preset, directory, **model_changes):
    """Write a config as release 0.2.0 stored it: with every `model` key of that release, read or not."""
    config = load_config(preset)
    added_keys = {"head_options", "quantizer", "quantizer_options"}
    model = {key: value for key, value in config.model if key not in added_keys} | model_changes
    path = directory / "stored.yaml"
    path.write_text(json.dumps(config.model_dump(mode="json") | {"model": model}))  # JSON is valid YAML
    return path


def read_documented_defaults():
    """Return the default cell of each key in docs/settings.md, by "section.key"."""
    defaults, page = {}, (ROOT / "docs" / "settings.md").read_text()
    for section, text in re.findall(r"^## `(\w+)`\n(.*?)(?=^## |\Z)", page, re.MULTILINE | re.DOTALL):
        for key_cell, default_cell in re.findall(r"^\| (`[^|]*)\|([^|]*)\|", text, re.MULTILINE):
            keys = re.findall(r"`(\w+)`", key_cell)
            values = re.findall(r"\[.*?\]|[^,\s`]+", default_cell) or ["unset"] * len(keys)
            defaults |= {f"{section}.{key}": value for key, value in zip(keys, values, strict=True)}
    return defaults


def parse_documented_default(text):
    if text == "unset":
        return None
    value = float(Fraction(text)) if "/" in text else parse_yaml(text, "a documented default")
    return tuple(value) if isinstance(value, list) else value


def get_schema_defaults():
    """Return each default by "section.key". An empty mapping counts as unset."""
    defaults = {
        f"{name}.{key}": field.get_default(call_default_factory=True)
        for name, section in Config.model_fields.items()
        for key, field in section.annotation.model_fields.items()
    }
    return {key: None if value == {} else value for key, value in defaults.items()}


def test_settings_page_lists_exactly_the_schema_keys():
    assert read_documented_defaults().keys() == get_schema_defaults().keys()


def test_documented_defaults_equal_the_schema_defaults():
    actual = {key: parse_documented_default(text) for key, text in read_documented_defaults().items()}
    expected = get_schema_defaults()
    assert actual and actual == {key: expected[key] for key in actual}


@pytest.mark.parametrize(("name", "value"), ELASTIC_VALUES.items())
def test_other_heads_reject_elastic_settings(name, value, tmp_path):
    (tmp_path / "written.yaml").write_text(f"model:\n  head: grid\n  {name}: {value}\n")
    override = f"model.{name}={value}"
    for source, overrides in [
        (tmp_path / "written.yaml", []),
        (write_release_config("cifar100", tmp_path), [override]),
        ("small", [override]),
        ("small-elastic", ["model.head=dense", "model.budgets=null", override]),
    ]:
        with pytest.raises(InputError, match=f"{name} has no effect with head="):
            load_config(source, overrides)


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [
        ("small-grid", ["model.head_width=7"]),
        ("small", ["model.dropout=0.5"]),
        ("small", ["model.norm_groups=7"]),
        ("small", ["model.restart_below=0.5"]),
    ],
)
def test_unread_ignorable_settings_are_reset_to_their_defaults(preset, overrides):
    base_overrides = ["model.quantizer=fsq"] * (preset == "small")  # FSQ does not read restart_below
    assert load_config(preset, [*base_overrides, *overrides]) == load_config(preset, base_overrides)


def test_release_yaml_with_unused_elastic_settings_loads_with_a_warning(tmp_path, caplog):
    assert load_config(write_release_config("small", tmp_path, **ELASTIC_VALUES)) == load_config("small")
    assert re.search(r"Ignoring .*model\.partial_rounds", caplog.text)


def test_release_checkpoint_config_with_unused_elastic_settings_validates(tmp_path):
    settings = json.loads(write_release_config("small", tmp_path, **ELASTIC_VALUES).read_text())
    assert Config(**settings) == load_config("small")


def test_release_model_with_unused_elastic_settings_loads(tmp_path):
    settings = json.loads(write_release_config("small", tmp_path, **ELASTIC_VALUES).read_text())
    GaussianTokenizer.from_config("small").save_pretrained(tmp_path / "model")
    path = tmp_path / "model" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model": settings["model"]}))
    assert GaussianTokenizer.from_pretrained(tmp_path / "model").config == load_config("small").model
