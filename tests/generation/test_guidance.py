"""Label dropout, the held-out split of augmented shards, classifier-free guidance, top-k and top-p."""

import math
import shutil

import pytest
import torch
from transformers import LlamaForCausalLM

from benchmarks import generation as generation_benchmark
from gaussiantoken import InputError, TokenShards
from gaussiantoken.generation import training
from gaussiantoken.generation.model import create_generator, get_unconditional_id, load_generator
from gaussiantoken.generation.sampling import sample_tokens
from gaussiantoken.pipelines.encode_dataset import write_token_shards
from tests.generation.test_generation import HYPERPARAMETERS, write_two_class_shards
from tests.helpers import make_tiny_tokenizer, run_cli, write_test_images
from tests.output_helpers import read_tree

LABELS = [0, 1, 1]


def train_in(directory, tokenizer, name="generator", **settings):
    return training.train_generator(tokenizer, directory / "shards", directory / name, **HYPERPARAMETERS | settings)


@pytest.fixture
def recorded_sequences(monkeypatch):
    """The batches that the generator receives, keyed by whether it is in training mode."""
    batches, forward = {True: [], False: []}, LlamaForCausalLM.forward

    def record_batch(model, input_ids, labels=None, **arguments):
        batches[model.training].append(input_ids)
        return forward(model, input_ids, labels=labels, **arguments)

    monkeypatch.setattr(LlamaForCausalLM, "forward", record_batch)
    return batches


def test_labels_are_dropped_at_the_given_rate_and_only_in_training(tmp_path, recorded_sequences, monkeypatch):
    monkeypatch.setattr(training, "HOLDOUT_FRACTION", 0.6)
    monkeypatch.setattr(training, "CHECKPOINT_INTERVAL", 20)
    tokenizer = write_two_class_shards("discrete", tmp_path)
    train_in(tmp_path, tokenizer, steps=50, batch_size=8, label_dropout=0.3)
    unconditional_id = get_unconditional_id(load_generator(tmp_path / "generator", tokenizer))
    is_dropped = torch.stack(recorded_sequences[True]) == unconditional_id  # [steps, batch, 1 + L]
    assert unconditional_id == tokenizer.vocab_size + 2 and not is_dropped[..., 1:].any()
    assert float(is_dropped[..., 0].float().mean()) == pytest.approx(0.3, abs=0.07)
    assert len(is_dropped.unique(dim=0)) > 25
    held_out = torch.cat(recorded_sequences[False])
    assert len(held_out) >= 36 and (held_out != unconditional_id).all()


def test_label_dropout_resumes_exactly_within_an_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_INTERVAL", 7)
    tokenizer = write_two_class_shards("discrete", tmp_path)
    train_in(tmp_path, tokenizer, steps=14, label_dropout=0.5)
    shutil.copytree(tmp_path / "generator", tmp_path / "resumed", ignore=shutil.ignore_patterns("checkpoint-14"))
    (tmp_path / "resumed" / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"label_dropout: 0\.5 -> 0\.2"):
        train_in(tmp_path, tokenizer, "resumed", steps=14, label_dropout=0.2)
    train_in(tmp_path, tokenizer, "resumed", steps=14)
    actual, expected = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("resumed", "generator"))
    assert actual == expected


def test_no_view_of_a_held_out_image_is_trained_on(tmp_path, recorded_sequences, monkeypatch):
    monkeypatch.setattr(training, "HOLDOUT_FRACTION", 0.25)
    tokenizer = write_two_class_shards("discrete", tmp_path)
    data = write_test_images(tmp_path / "distinct", 8)
    write_token_shards(tokenizer, data, tmp_path / "views" / "shards", size=16, augment="ten-crop")
    train_in(tmp_path / "views", tokenizer, steps=6, batch_size=10)  # one epoch
    shards = TokenShards(tmp_path / "views" / "shards")
    names = {tuple(item["ids"].tolist()): shards.get_name(index) for index, item in enumerate(shards)}
    trained, held_out = (
        {names[tuple(ids)] for ids in torch.cat(recorded_sequences[is_training])[:, 1:].tolist()}
        for is_training in (True, False)
    )
    assert (len(trained), len(held_out), trained & held_out) == (6, 2, set())


def test_the_views_of_one_image_are_too_few_to_train_on(tmp_path):
    tokenizer = make_tiny_tokenizer("discrete")
    write_token_shards(tokenizer, write_test_images(tmp_path / "data", 1), tmp_path / "shards", augment="flip")
    with pytest.raises(InputError, match=r"at least 2 images, and .* has 1$"):
        train_in(tmp_path, tokenizer)


@pytest.mark.parametrize("value", [-0.1, 1, math.nan, "0.1", True])
def test_invalid_label_dropout_is_rejected_before_training(value, tmp_path):
    with pytest.raises(InputError, match=f"label_dropout must be a number of at least 0 and below 1, not {value!r}"):
        train_in(tmp_path, write_two_class_shards("discrete", tmp_path), label_dropout=value)
    assert not (tmp_path / "generator").exists()


def test_shards_without_labels_allow_neither_label_dropout_nor_guidance(tmp_path):
    tokenizer = make_tiny_tokenizer("discrete")
    write_token_shards(tokenizer, write_test_images(tmp_path / "data", 3), tmp_path / "shards")
    with pytest.raises(InputError, match=r"label_dropout must be 0 .* fewer than 2 distinct labels, not 0\.1"):
        train_in(tmp_path, tokenizer, steps=1, label_dropout=0.1)
    train_in(tmp_path, tokenizer, steps=1)
    with pytest.raises(InputError, match=r"guidance_scale must be 1, not 2, .* without labels"):
        sample_tokens(load_generator(tmp_path / "generator", tokenizer), tokenizer, [0], guidance_scale=2)


def create_random_generator(variant, directory, size=8, budget=None):
    """Return a tokenizer and an untrained generator, whose weights are large enough for its context to matter."""
    tokenizer = make_tiny_tokenizer(variant)
    for label in range(2):
        write_test_images(directory / "data" / str(label), 1, first=label)
    write_token_shards(tokenizer, directory / "data", directory / "shards", size=size, budget=budget)
    generator = create_generator(tokenizer, TokenShards(directory / "shards"), 32, 1, has_unconditional_id=True)
    for weight in generator.parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=0.2)
    return tokenizer, generator.eval()


@torch.no_grad()
def compute_guided_logits(generator, tokenizer, ids, labels, guidance_scale):
    """Return the masked logits [B, L, vocabulary] of each position of `ids`, computed without a key-value cache."""
    size = generator.config.gaussiantoken["size"]
    vocab_size = tokenizer.get_vocab_size(size)
    class_ids = vocab_size + torch.tensor(labels)[:, None]
    conditional, unconditional = (
        generator(torch.cat([first_ids, ids[:, :-1]], dim=1)).logits[..., :vocab_size]
        for first_ids in (class_ids, torch.full_like(class_ids, vocab_size + 2))
    )
    logits = unconditional + guidance_scale * (conditional - unconditional)
    return logits.masked_fill(~tokenizer.allowed_ids(torch.arange(ids.shape[1]), size), -torch.inf)


@pytest.mark.parametrize(
    ("variant", "size", "budget"),
    [
        ("grid", 16, None),
        ("residual", 8, None),
        ("discrete", 8, None),
        ("elastic-discrete", 32, 20),
        ("pursuit", 32, 6),
    ],
)
def test_greedy_guided_sampling_equals_a_direct_computation(variant, size, budget, tmp_path, monkeypatch):
    tokenizer, generator = create_random_generator(variant, tmp_path, size, budget)
    sampled_ids, from_ids = [], tokenizer.from_ids
    monkeypatch.setattr(tokenizer, "from_ids", lambda ids, size: sampled_ids.append(ids) or from_ids(ids, size))
    for scale in (0, 1, 3):
        tokens = sample_tokens(generator, tokenizer, LABELS, guidance_scale=scale, top_k=1)
        logits = compute_guided_logits(generator, tokenizer, sampled_ids[-1], LABELS, scale)
        assert torch.equal(sampled_ids[-1], logits.argmax(dim=2))
        assert tokenizer.decode(tokens).shape == (3, 3, size, size)
    assert not torch.equal(sampled_ids[1], sampled_ids[2])


@pytest.fixture
def random_generator(tmp_path):
    return create_random_generator("discrete", tmp_path)


def test_top_k_counts_only_allowed_ids(random_generator):
    tokenizer, generator = random_generator
    ids = tokenizer.to_ids(sample_tokens(generator, tokenizer, LABELS * 20, 100.0, guidance_scale=2, top_k=3))
    logits = compute_guided_logits(generator, tokenizer, ids, LABELS * 20, 2)
    ranks = (logits > logits.gather(2, ids[..., None])).sum(dim=2)
    assert torch.bincount(ranks.flatten()).div(ranks.numel()).tolist() == pytest.approx([1 / 3] * 3, abs=0.08)


def test_top_p_counts_only_the_probability_of_allowed_ids(random_generator):
    tokenizer, generator = random_generator
    ids = tokenizer.to_ids(sample_tokens(generator, tokenizer, LABELS * 20, guidance_scale=2, top_p=0.6))
    probabilities = compute_guided_logits(generator, tokenizer, ids, LABELS * 20, 2).softmax(dim=2)
    preceding_probability = (probabilities * (probabilities > probabilities.gather(2, ids[..., None]))).sum(dim=2)
    assert 0.57 < preceding_probability.max() < 0.6001


def test_extreme_options_give_decodable_tokens(random_generator):
    tokenizer, generator = random_generator
    tokens = sample_tokens(generator, tokenizer, LABELS, 1e-40, guidance_scale=1000, top_k=10**30, top_p=1e-30)
    assert tokenizer.decode(tokens).isfinite().all()


def test_invalid_options_are_named(random_generator):
    tokenizer, generator = random_generator
    for name, expected, values in (
        ("guidance_scale", "a number from 0 to 1000", (-1, 1001, math.nan, "2", None)),
        ("top_k", "a non-negative integer", (-1, 2.5, True)),
        ("top_p", "a number above 0 and at most 1", (0, 1.5, math.nan)),
        ("temperature", "a positive finite number", (0, math.inf)),
    ):
        for value in values:
            with pytest.raises(InputError, match=f"{name} must be {expected}, not {value!r}"):
                sample_tokens(generator, tokenizer, LABELS, **{name: value})


def test_commands_train_with_label_dropout_and_resume_only_the_same_sampling_options(tmp_path):
    write_two_class_shards("discrete", tmp_path)
    model, settings = ["--model", tmp_path / "model"], ["--shards", tmp_path / "shards", "--steps=1", "--width=32"]
    run_cli("train-generator", *model, *settings, "--out", tmp_path / "default")
    run_cli("train-generator", *model, *settings, "--out", tmp_path / "plain", "--label-dropout=0")
    sample = ["sample", *model, "--out", tmp_path / "out", "--count=3"]
    options = ["--guidance-scale=2", "--top-k=9", "--top-p=0.9"]
    with pytest.raises(SystemExit, match="without label dropout"):
        run_cli(*sample, "--generator", tmp_path / "plain", *options)
    assert not (tmp_path / "out").exists()

    sample += ["--generator", tmp_path / "default"]
    run_cli(*sample, *options)
    expected = read_tree(tmp_path / "out")
    (tmp_path / "out" / "1-class1.png").unlink()
    for omitted in options:
        with pytest.raises(SystemExit, match="not an output of the same command"):
            run_cli(*sample, *(option for option in options if option != omitted))
    run_cli(*sample, *options)
    assert read_tree(tmp_path / "out") == expected


def test_benchmark_reports_each_guidance_scale(tmp_path, monkeypatch):
    train_in(tmp_path, write_two_class_shards("discrete", tmp_path), steps=1)
    for split in ("train", "test"):
        shutil.copytree(tmp_path / "data", tmp_path / "splits" / split)
    monkeypatch.setattr(generation_benchmark, "_load_feature_network", lambda: lambda pixels: pixels[:, :, 0, 0] / 1)
    paths = (str(tmp_path / name) for name in ("model", "generator", "splits"))
    results = generation_benchmark.measure_guidance(*paths, scales="1,2.5", image_count="10")
    assert results.pop("test images") == {"accuracy, %": 100, "accuracy, standard error": 0}
    assert results.keys() == {"guidance scale 1", "guidance scale 2.5"}
    assert all(row["Frechet distance"] > row["Frechet distance, standard error"] > 0 for row in results.values())
