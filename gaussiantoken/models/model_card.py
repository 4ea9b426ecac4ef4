"""The README.md of a model directory, in the form of the Hub's model cards."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gaussiantoken.config.schema import Config, ModelConfig
from gaussiantoken.utils.mappings import flatten_sections

CARD_FILE = "README.md"
PATH_SETTINGS = {
    "train": {"init_from"},
    "loss": {"vgg_weights"},
}  # a card may be published, so it omits the user's paths

TEMPLATE = """---
library_name: gaussiantoken
tags: [image-tokenizer, gaussian-splatting]
---

# An image tokenizer for gaussiantoken

It turns an image of {size} x {size} pixels into {tokens}, and back. It also takes other sizes.

```python
import torch
from gaussiantoken import GaussianTokenizer

tokenizer = GaussianTokenizer.from_pretrained(MODEL)  # this directory, or its Hub id
tokens = tokenizer.encode(torch.rand(1, 3, {size}, {size}) * 2 - 1)
images = tokenizer.decode(tokens)
```

## Architecture

{architecture}

## Training

{training}

## Limits

This card states no quality: `gaussiantoken eval --model MODEL --data PATH` measures it.
Only a model with the same codebooks can decode these tokens.

The method is that of GaussianToken (Dong et al., 2025, arXiv 2501.15619).

"""


def make_training_record(config: Config, images: int, step: int, steps: int) -> dict[str, Any]:
    """Return the card's data about one run. A model's provenance keeps these under "runs", oldest first."""
    settings = config.model_dump(mode="json", exclude={"model": True, **PATH_SETTINGS}, exclude_defaults=True)
    return {"images": images, "step": step, "steps": steps, "settings": flatten_sections(settings)}


def make_card(config: ModelConfig, provenance: Mapping[str, Any], count_range: range) -> bytes:
    text = TEMPLATE.format(
        size=config.image_size,
        tokens=_describe_tokens(config, count_range),
        architecture=_format_settings(flatten_sections({"model": config.model_dump()})),
        training=_describe_training(provenance),
    )
    return _append_checksum(text.encode())


def is_unedited_card(path: Path) -> bool:
    content = path.read_bytes().replace(b"\r\n", b"\n")
    return _append_checksum(content.rpartition(b"<!--")[0]) == content


def _append_checksum(card: bytes) -> bytes:
    return (
        card + f"<!-- Saving the model replaces this card, unless it was edited: {zlib.crc32(card):08x} -->\n".encode()
    )


def _describe_tokens(config: ModelConfig, count_range: range) -> str:
    count = f"{count_range[0]} to {count_range[-1]}" if len(count_range) > 1 else count_range[0] * config.codes_per_cell
    if not config.head_class.has_geometry:
        return f"a grid of {count} codes"
    return f"{count} Gaussians with {'discrete' if config.is_discrete else 'continuous'} geometry"


def _describe_training(provenance: Mapping[str, Any]) -> str:
    parts = ["Converted from a checkpoint in the format of the paper's authors."] * ("converted_from" in provenance)
    for run in provenance.get("runs", []):
        summary = (
            f"{run['step']:,} of {run['steps']:,} steps on {run['images']:,} images, with these non-default settings:"
        )
        parts.append(f"{summary}\n\n{_format_settings(run['settings'])}")
    return "\n\nThen ".join(parts) or "No training is on record for these weights."


def _format_settings(settings: Mapping[str, Any]) -> str:
    return "\n".join(" ".join(["   ", key, "=", *str(value).split()]) for key, value in settings.items())
