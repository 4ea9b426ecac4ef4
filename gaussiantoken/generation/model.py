"""The language model. A sequence is a class id, then an image's ids.

Class ids follow the tokenizer's vocabulary. With label dropout, one more id follows them, which stands for any class.
"""

import os
from collections.abc import Sequence

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from gaussiantoken import GaussianTokenizer, InputError, TokenLayout, TokenShards
from gaussiantoken.utils.filesystem import expand_path

ATTENTION_HEAD_WIDTH = 32
POSITION_SCALE = 0.25  # per cell, against shapes of about -1 to 1


def create_generator(
    tokenizer: GaussianTokenizer, shards: TokenShards, width: int, layers: int, has_unconditional_id: bool
) -> LlamaForCausalLM:
    if width % ATTENTION_HEAD_WIDTH:
        raise InputError(f"the generator's width must be a multiple of {ATTENTION_HEAD_WIDTH}, not {width}")
    class_count, image_settings = max(1, shards.classes), {"size": list(shards.size), "budget": shards.budget}
    id_count = tokenizer.get_vocab_size(shards.size) + class_count
    guidance_settings = {"unconditional_id": id_count} if has_unconditional_id else {}
    settings = {
        "vocab_size": id_count + has_unconditional_id,
        "max_position_embeddings": 1 + tokenizer.ids_per_image(shards.size, shards.budget),
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": width // ATTENTION_HEAD_WIDTH,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "eos_token_id": None,  # every sequence has the same length
        "gaussiantoken": {"model_id": tokenizer.token_id, "classes": class_count} | image_settings | guidance_settings,
    }
    model = LlamaForCausalLM(LlamaConfig.from_dict(settings))
    codebooks = [*tokenizer.quantizer.get_codes().cpu()]
    if tokenizer.shape_codebook is not None:
        codebooks.append(_append_positions(tokenizer.shape_codebook.cpu(), tokenizer.converter.get_layout(shards.size)))
    embeddings = torch.cat([_compute_embeddings(codes, width) for codes in codebooks])
    model.model.embed_tokens.weight.data[: len(embeddings)] = embeddings
    return model


def _append_positions(shapes: Tensor, layout: TokenLayout) -> Tensor:
    """Return a row for each shape id. A position code is appended as its cell's coordinates, or else one-hot."""
    if (position_count := layout.position_code_count) == 1:
        return shapes
    if layout.is_set:
        positions = torch.cartesian_prod(*(POSITION_SCALE * torch.arange(side) for side in layout.map_size))
    else:
        positions = torch.eye(position_count)
    return torch.cat([shapes.repeat(position_count, 1), positions.repeat_interleave(len(shapes), dim=0)], dim=1)


def _compute_embeddings(codes: Tensor, width: int) -> Tensor:
    """Return random Fourier features, so that similar codes start with similar embeddings even in a short run."""
    standardized = (codes - codes.mean(dim=0)) / codes.var(dim=0).sum().sqrt()
    return 0.1 * torch.cos(standardized @ torch.randn(codes.shape[1], width) + 2 * torch.pi * torch.rand(width))


def load_generator(directory: str | os.PathLike[str], tokenizer: GaussianTokenizer) -> LlamaForCausalLM:
    path = expand_path(directory)
    if not (path / "config.json").is_file():
        raise FileNotFoundError(f"no finished generator in {directory}")
    model_id = LlamaConfig.get_config_dict(path)[0].get("gaussiantoken", {}).get("model_id")
    if model_id is None:
        raise InputError(f"{directory} is not a generator: `gaussiantoken train-generator` creates one")
    if model_id != tokenizer.token_id:
        raise InputError(f"{directory} was trained on the ids of another model: {model_id}, not {tokenizer.token_id}")
    try:
        return LlamaForCausalLM.from_pretrained(path, use_safetensors=True).to(tokenizer.device)
    except SafetensorError as error:
        raise InputError(f"the generator in {directory} is damaged: {error}") from error


def list_trained_labels(generator: LlamaForCausalLM) -> Sequence[int]:
    """Return the labels of the generator's training data. Data without labels has only label 0."""
    settings = generator.config.gaussiantoken
    return settings.get("labels", range(settings["classes"]))  # stored only if there are gaps


def get_unconditional_id(generator: LlamaForCausalLM) -> int | None:
    """Return the id that replaces a dropped label, or None if the generator was trained without label dropout."""
    return generator.config.gaussiantoken.get("unconditional_id")


def to_sequences(items: list[dict[str, Tensor]], vocab_size: int) -> Tensor:
    """Collate items of `TokenShards` to int64 [B, 1 + L]. An item without a label gets class 0."""
    labels = torch.tensor([int(item.get("label", 0)) for item in items])
    if (labels < 0).any():
        raise InputError(f"a label is {labels.min()}, and the generator needs a class for each image")
    return torch.cat([vocab_size + labels[:, None], torch.stack([item["ids"] for item in items])], dim=1)
