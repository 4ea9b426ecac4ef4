"""Sample tokens from a generator, restricted to the tokenizer's allowed ids, and write their images."""

import math
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import trange
from transformers import LlamaForCausalLM, LogitsProcessorList

from gaussiantoken import GaussianTokenizer, InputError, Tokens
from gaussiantoken.data.numbered_images import NumberedImages
from gaussiantoken.generation.model import get_unconditional_id, list_trained_labels, load_generator
from gaussiantoken.generation.validation import check_number
from gaussiantoken.utils.tensor_files import hash_weights

SAMPLING_BATCH_SIZE = 128
MIN_TEMPERATURE = 1e-6  # effectively greedy; much lower values overflow the logits
MAX_GUIDANCE_SCALE = 1000  # keeps the guided logits finite at MIN_TEMPERATURE


def sample_tokens(
    generator: LlamaForCausalLM,
    tokenizer: GaussianTokenizer,
    labels: Sequence[int],
    temperature: float = 1.0,
    budget: int | None = None,
    *,
    guidance_scale: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
) -> Tokens:
    """Sample one image's tokens for each class in `labels`.

    Each id's logits pass through guidance, the mask of `allowed_ids`, the temperature, top-k and top-p, in that order.

    Args:
        generator: From `load_generator`.
        tokenizer: The model whose ids the generator was trained on.
        labels: The class of each image.
        temperature: The divisor of the logits, above 0.
        budget: Stop after this many Gaussians. Only for a pursuit model.
        guidance_scale: The s of classifier-free guidance, unconditional + s * (conditional - unconditional), from 0
            to 1000. 1 disables it, and 0 ignores the labels.
        top_k: Keep this many of the most probable ids. 0 keeps all.
        top_p: Keep the fewest ids whose total probability reaches this fraction, above 0 and at most 1.

    Returns:
        The tokens of `len(labels)` images.

    Raises:
        InputError: If an argument is out of range, or if the generator does not support guidance or `budget`.
    """
    class_count, size = (generator.config.gaussiantoken[name] for name in ("classes", "size"))
    label_array = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if label_array.ndim != 1 or label_array.dtype.kind not in "iu" or not len(label_array):
        raise InputError(f"labels must be a non-empty list of integers, not {labels!r:.80}")
    labels = label_array.tolist()
    if invalid := [label for label in labels if not 0 <= label < class_count]:
        raise InputError(f"labels must be from 0 to {class_count - 1} for this generator, not {invalid[0]}")

    arguments = _make_generate_arguments(generator, temperature, guidance_scale, top_k, top_p)

    def mask_logits(sequences: Tensor, logits: Tensor) -> Tensor:
        allowed = tokenizer.allowed_ids(sequences.shape[1] - 1, size)
        return logits.masked_fill(~F.pad(allowed, (0, logits.shape[1] - len(allowed))), -torch.inf)

    prompts = tokenizer.get_vocab_size(size) + torch.tensor(labels, device=generator.device)[:, None]
    if (unconditional_id := get_unconditional_id(generator)) is not None:
        arguments["negative_prompt_ids"] = torch.full_like(prompts, unconditional_id)
    # `generate` runs `logits_processor` after guidance, where -inf would give NaN, and before top-k and top-p.
    sequences = generator.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        logits_processor=LogitsProcessorList([mask_logits]),
        max_new_tokens=_resolve_id_count(generator, tokenizer, budget),
        do_sample=True,
        use_cache=True,
        **arguments,
    )
    return tokenizer.from_ids(sequences[:, 1:], size)


def _make_generate_arguments(
    generator: LlamaForCausalLM, temperature: float, guidance_scale: float, top_k: int, top_p: float
) -> dict[str, Any]:
    """Validate the options, and return them as arguments of `generate`, whose own default for top_k is 50."""
    check_number("temperature", temperature, "a positive finite number", lambda value: 0 < value < math.inf)
    check_number(
        "guidance_scale",
        guidance_scale,
        f"a number from 0 to {MAX_GUIDANCE_SCALE}",
        lambda value: 0 <= value <= MAX_GUIDANCE_SCALE,
    )
    check_number(
        "top_k", top_k, "a non-negative integer", lambda value: isinstance(value, Integral) and int(value) >= 0
    )
    check_number("top_p", top_p, "a number above 0 and at most 1", lambda value: 0 < value <= 1)
    if guidance_scale != 1 and get_unconditional_id(generator) is None:
        cause = (
            "without label dropout: train another with --label-dropout 0.1"
            if len(list_trained_labels(generator)) > 1
            else "without labels, or on one class"
        )
        raise InputError(f"guidance_scale must be 1, not {guidance_scale}, because the generator was trained {cause}")
    return {
        "temperature": max(float(temperature), MIN_TEMPERATURE),
        "guidance_scale": float(guidance_scale),
        "top_k": int(top_k),
        "top_p": float(top_p),
    }


def _resolve_id_count(generator: LlamaForCausalLM, tokenizer: GaussianTokenizer, budget: int | None) -> int:
    size, trained_budget = generator.config.gaussiantoken["size"], generator.config.gaussiantoken.get("budget")
    id_count = tokenizer.ids_per_image(size, trained_budget)
    if budget is None:
        return id_count
    if not tokenizer.converter.get_layout(size).is_set:
        raise InputError("budget needs a pursuit model, because only its ids are in order of importance")
    check_number("budget", budget, "a positive integer", lambda value: isinstance(value, Integral) and int(value) > 0)
    if budget > trained_budget:
        raise InputError(
            f"budget must be at most {trained_budget}, the count that the generator was trained on, not {budget}"
        )
    return id_count // trained_budget * budget


def write_samples(
    tokenizer: GaussianTokenizer,
    generator_directory: str,
    output_directory: Path,
    count: int,
    temperature: float,
    seed: int,
    labels: Sequence[int] = (),
    budget: int | None = None,
    *,
    guidance_scale: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
) -> None:
    """Write `<index>-class<label>.png`, cycling through `labels`, or else through the labels of the training data.

    `sample_tokens` describes the sampling options.
    """
    model = load_generator(generator_directory, tokenizer)
    options: dict[str, Any] = {"guidance_scale": guidance_scale, "top_k": top_k, "top_p": top_p}
    # Both validate their arguments, before the output directory is created.
    _make_generate_arguments(model, temperature, **options)
    _resolve_id_count(model, tokenizer, budget)
    trained_labels = list_trained_labels(model)
    if untrained := set(labels).difference(trained_labels):
        raise InputError(f"no training image of the generator has the label {min(untrained)}: choose other --labels")
    labels = list(labels or trained_labels)

    def get_label(index: int) -> int:
        return labels[index % len(labels)]

    job_key = [*(hash_weights(module.state_dict()) for module in (model, tokenizer.decoder)), labels, temperature, seed]
    # Options at their defaults are omitted, so that a job of an earlier release keeps its key and can be resumed.
    job_key += [] if budget is None else [budget]
    job_key += [] if (guidance_scale, top_k, top_p) == (1, 0, 1) else [options]
    output = NumberedImages(output_directory, count, job_key, lambda index: f"-class{get_label(index)}")
    with output.acquire():
        if len(output.complete_indices) == count:
            return
        # All batches draw from one random stream, so a resumed job samples the finished batches again.
        torch.manual_seed(seed % (1 << 64))
        for start in trange(0, count, SAMPLING_BATCH_SIZE, desc="sampling", unit="batch", delay=1):
            indices = range(start, min(count, start + SAMPLING_BATCH_SIZE))
            tokens = sample_tokens(model, tokenizer, list(map(get_label, indices)), temperature, budget, **options)
            for row, index in enumerate(indices):
                if index not in output.complete_indices:
                    output.write(index, tokenizer.decode(tokens[row])[0])
