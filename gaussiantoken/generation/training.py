"""Train the generator with `transformers`' Trainer, which runs on accelerate."""

import math
import os
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Subset
from transformers import TrainingArguments, set_seed

from gaussiantoken import GaussianTokenizer, InputError, TokenShards
from gaussiantoken.generation.directory import CheckpointPruner, GeneratorDirectory
from gaussiantoken.generation.label_dropout import LabelDropoutTrainer
from gaussiantoken.generation.model import create_generator, get_unconditional_id, load_generator, to_sequences
from gaussiantoken.generation.validation import check_number
from gaussiantoken.utils.distributed import DistributedContext

HOLDOUT_FRACTION, MAX_HOLDOUT_COUNT = 0.02, 512
MAX_UNUSED_LABELS = 1 << 15
CHECKPOINT_INTERVAL = 500
DEFAULT_LABEL_DROPOUT = 0.1  # LlamaGen's value


class SingleDeviceArguments(TrainingArguments):
    """Without a launcher, `Trainer` would replicate the model on every visible GPU and multiply the batch by that."""

    @property
    def n_gpu(self) -> int:
        return min(1, super().n_gpu)


def train_generator(
    tokenizer: GaussianTokenizer,
    shards: str | os.PathLike[str],
    output_directory: str | os.PathLike[str],
    *,
    steps: int,
    batch_size: int,
    width: int,
    layers: int,
    learning_rate: float,
    label_dropout: float | None = None,
) -> float:
    """Train a class-conditional generator, or resume its training.

    Args:
        tokenizer: The discrete model that encoded the shards.
        shards: The output directory of `gaussiantoken encode --data`.
        output_directory: New, empty, or with a generator of the same settings.
        steps: The number of optimizer steps.
        batch_size: The sequences per step, over all ranks.
        width: The hidden size, a multiple of 32.
        layers: The number of transformer layers.
        learning_rate: The peak of the cosine schedule.
        label_dropout: The probability of training a sequence without its label. Guidance needs it above 0. The
            default is the resumed run's value, or else 0.1, or 0 if the shards have fewer than 2 distinct labels.

    Returns:
        The held-out cross-entropy in bits per image, given the labels.

    Raises:
        InputError: If an argument is invalid or differs from the resumed run's, or if training diverges.
        TrainingError: If a checkpoint cannot be written.
    """
    tokenizer.get_vocab_size()  # rejects a continuous model before the shards are read
    dataset, distributed = TokenShards(shards, tokenizer), DistributedContext()
    vocab_size = tokenizer.get_vocab_size(dataset.size)
    if batch_size % distributed.world_size:
        raise InputError(
            f"the global batch_size {batch_size} must be a multiple of the rank count, {distributed.world_size}"
        )
    if (image_count := len(dataset) // dataset.view_count) < 2:
        raise InputError(f"the generator needs at least 2 images, and {shards} has {image_count}")
    labels = dataset.list_labels()
    _check_labels(labels, shards)
    directory = GeneratorDirectory(output_directory)
    if label_dropout is None:
        label_dropout = distributed.run_on_main_rank(directory.find_label_dropout)
    label_dropout = _resolve_label_dropout(label_dropout, len(labels))
    set_seed(0)
    model = create_generator(tokenizer, dataset, width, layers, has_unconditional_id=label_dropout > 0)
    if len(labels) < dataset.classes:
        model.config.gaussiantoken["labels"] = labels
    train_set, eval_set = _split_by_image(dataset)
    settings = {"model_id": tokenizer.token_id, "shards": dataset.content_id, "steps": steps, "batch_size": batch_size}
    settings |= {"width": width, "layers": layers, "learning_rate": learning_rate, "label_dropout": label_dropout}

    def collate_batch(items: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        return dict.fromkeys(("input_ids", "labels"), to_sequences(items, vocab_size))

    with ExitStack() as cleanup:
        distributed.run_on_main_rank(lambda: cleanup.enter_context(directory.acquire(settings)))
        cleanup.enter_context(directory.convert_write_errors())
        arguments = _make_arguments(directory.path, steps, batch_size // distributed.world_size, learning_rate)
        trainer = LabelDropoutTrainer(
            model,
            arguments,
            collate_batch,
            train_set,
            eval_set,
            callbacks=[CheckpointPruner(directory)],
            label_dropout=label_dropout,
            unconditional_id=get_unconditional_id(model),
        )
        step, checkpoint = distributed.run_on_main_rank(directory.find_newest_checkpoint)
        if step < steps:
            trainer.train(resume_from_checkpoint=str(checkpoint) if step else None)
        else:  # the Trainer would run an extra step
            model.load_state_dict(load_generator(checkpoint, tokenizer).state_dict())
        loss_in_nats = trainer.evaluate()["eval_loss"]
        if not math.isfinite(loss_in_nats):
            raise InputError(f"the generator diverged at --learning-rate {learning_rate:g}: lower it, and change --out")
        distributed.run_on_main_rank(lambda: directory.save_model(model))
    return loss_in_nats / math.log(2) * tokenizer.ids_per_image(dataset.size, dataset.budget)


def _resolve_label_dropout(label_dropout: float | None, label_count: int) -> float:
    if label_dropout is None:
        return DEFAULT_LABEL_DROPOUT if label_count > 1 else 0.0
    check_number("label_dropout", label_dropout, "a number of at least 0 and below 1", lambda value: 0 <= value < 1)
    if label_dropout and label_count < 2:
        raise InputError(f"label_dropout must be 0 for shards with fewer than 2 distinct labels, not {label_dropout}")
    return float(label_dropout)


def _split_by_image(dataset: TokenShards) -> tuple[Subset, Subset]:
    """Return the training and held-out items, drawn from torch's global generator. An image's views stay together."""
    item_indices = torch.arange(len(dataset)).view(-1, dataset.view_count)
    holdout_count = min(MAX_HOLDOUT_COUNT, math.ceil(HOLDOUT_FRACTION * len(item_indices)))
    shuffled = item_indices[torch.randperm(len(item_indices))]
    train_indices, eval_indices = shuffled[:-holdout_count], shuffled[-holdout_count:]
    return Subset(dataset, train_indices.flatten().tolist()), Subset(dataset, eval_indices.flatten().tolist())


def _check_labels(labels: list[int], shards: str | os.PathLike[str]) -> None:
    """`labels` are distinct and sorted. Every value from 0 to the largest gets an id in the vocabulary."""
    if labels and (labels[0] < 0 or labels[-1] + 1 - len(labels) > MAX_UNUSED_LABELS):
        raise InputError(
            f"the {len(labels):,} distinct labels in {shards} range from {labels[0]} to {labels[-1]}. The generator "
            f"needs labels from 0 up, with at most {MAX_UNUSED_LABELS:,} unused values: renumber them and encode again"
        )


def _make_arguments(directory: Path, steps: int, rank_batch_size: int, learning_rate: float) -> TrainingArguments:
    return SingleDeviceArguments(
        str(directory),
        max_steps=steps,
        per_device_train_batch_size=rank_batch_size,
        per_device_eval_batch_size=rank_batch_size,
        learning_rate=learning_rate,
        lr_scheduler_type="cosine",
        warmup_steps=steps // 20,
        adam_beta2=0.95,
        weight_decay=0.1,
        use_cpu=not torch.accelerator.is_available(),
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False),
        eval_strategy="steps",
        eval_steps=CHECKPOINT_INTERVAL,
        logging_steps=CHECKPOINT_INTERVAL,
        save_steps=CHECKPOINT_INTERVAL,
        prediction_loss_only=True,
        remove_unused_columns=False,
        ddp_find_unused_parameters=False,
        report_to="none",
    )
