"""Evaluate a trained generator: against sampling from each position's frequencies, and at several guidance scales."""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gaussiantoken import GaussianTokenizer, Tokens, TokenShards
from gaussiantoken.data.discovery import open_split
from gaussiantoken.data.loaders import EvaluationBatches
from gaussiantoken.evaluation.feature_extractors import load_feature_extractor
from gaussiantoken.evaluation.frechet import FrechetDistance, Moments
from gaussiantoken.evaluation.protocols import DEFAULT_PROTOCOL
from gaussiantoken.evaluation.selection import hash_images
from gaussiantoken.images.image_io import to_pillow
from gaussiantoken.pipelines.encode_dataset import write_token_shards
from gaussiantoken.utils.distributed import DistributedContext
from gaussiantoken.utils.pixels import to_pixels
from gaussiantoken.visualization.drawing import make_image_grid

FEATURE_NETWORK = "resnet18.a1_in1k"
SAMPLE_COUNT, BATCH_SIZE = 2000, 250
SMOOTHING = 1.0  # added to each allowed id's count
# The guidance benchmark resizes images to this side. The network's own 224 pixels cost three times as much.
FEATURE_SIZE, FEATURE_BATCH_SIZE = 128, 25
REAL_IMAGE_COUNT = 5000  # at most, from each split
PROBE_WEIGHT_DECAY = 1e-2
BOOTSTRAP_COUNT = 20


@torch.no_grad()
def evaluate_generator(model: str, generator: str, data: str) -> dict[str, Any]:
    """Measure the test images' negative log-likelihood and the samples' Fréchet distance."""
    # These need the `generate` extra.
    from gaussiantoken.generation.model import load_generator, to_sequences
    from gaussiantoken.generation.sampling import sample_tokens

    torch.manual_seed(0)
    tokenizer, sequences = GaussianTokenizer.from_pretrained(model), {}
    language_model = load_generator(generator, tokenizer)
    with tempfile.TemporaryDirectory() as shard_directory:
        for split in ("train", "test"):
            write_token_shards(tokenizer, data, Path(shard_directory) / split, split=split)
            sequences[split] = to_sequences(list(TokenShards(Path(shard_directory) / split)), tokenizer.vocab_size)
    training, test = sequences["train"][:, 1:], sequences["test"]
    counts = SMOOTHING * tokenizer.allowed_ids(torch.arange(training.shape[1]))  # [L, vocabulary]
    frequencies = F.normalize(counts.scatter_add(1, training.T, torch.ones(training.T.shape)), p=1, dim=1)
    nats = sum(float(language_model(batch, labels=batch).loss) * batch[:, 1:].numel() for batch in test.split(50))
    bits = {"generator": nats / math.log(2), "frequencies": -float(frequencies.gather(1, test[:, 1:].T).log2().sum())}

    labels = torch.arange(SAMPLE_COUNT) % language_model.config.gaussiantoken["classes"]
    samples: dict[str, list[Tokens]] = {
        "generator": [sample_tokens(language_model, tokenizer, batch.tolist()) for batch in labels.split(BATCH_SIZE)],
        "frequencies": list(map(tokenizer.from_ids, frequencies.multinomial(SAMPLE_COUNT, True).T.split(BATCH_SIZE))),
    }
    images = {
        name: torch.cat([to_pixels(tokenizer.decode(tokens)) for tokens in batches])
        for name, batches in samples.items()
    }
    make_image_grid([[*map(to_pillow, row)] for pixels in images.values() for row in pixels[:64].split(16)]).save(
        Path(generator) / "samples.png"
    )
    return {
        name: {
            "bits per test image": round(bits[name] / len(test), 1),
            f"fd_{FEATURE_NETWORK}": _compute_frechet_distance(images[name], data),
        }
        for name in images
    }


def _compute_frechet_distance(samples: Tensor, data: str) -> float:
    """Return the Fréchet distance between `samples` and the test images."""
    source, distributed, size = open_split(data, "test"), DistributedContext(), samples.shape[-1]
    indices, batches = torch.arange(len(source)), EvaluationBatches(source, "adm", size)
    content_hash = hash_images(source, indices.numpy(), distributed)
    distance = FrechetDistance(
        load_feature_extractor(FEATURE_NETWORK, distributed.device), content_hash, DEFAULT_PROTOCOL, size, distributed
    )
    distance.add(batches(indices.tolist()).to(distributed.device), samples.to(distributed.device))
    return round(distance.compute(), 2)


@torch.no_grad()
def measure_guidance(
    model: str, generator: str, data: str, scales: str = "1,2,4,8", image_count: int | str = 1000
) -> dict[str, Any]:
    """Measure the samples' class accuracy and Fréchet distance at each guidance scale, with standard errors."""
    # These need the `generate` extra.
    from gaussiantoken.generation.model import list_trained_labels, load_generator
    from gaussiantoken.generation.sampling import sample_tokens

    torch.manual_seed(0)
    tokenizer, extract_features = GaussianTokenizer.from_pretrained(model), _load_feature_network()
    language_model = load_generator(generator, tokenizer)
    size = language_model.config.gaussiantoken["size"][0]
    train_pixels, train_labels = _load_real_images(data, "train", size)
    test_pixels, test_labels = _load_real_images(data, "test", size)
    classify = _fit_linear_probe(extract_features(train_pixels), train_labels)
    test_features = extract_features(test_pixels)
    results = {"test images": _summarize_accuracy(classify(test_features) == test_labels)}

    trained_labels = torch.tensor(list_trained_labels(language_model))
    labels = trained_labels[torch.arange(int(image_count)) % len(trained_labels)]
    for scale in map(float, scales.split(",")):
        torch.manual_seed(0)
        batches = (
            sample_tokens(language_model, tokenizer, batch.tolist(), guidance_scale=scale)
            for batch in labels.split(BATCH_SIZE)
        )
        features = torch.cat([extract_features(to_pixels(tokenizer.decode(tokens))) for tokens in batches])
        accuracy = _summarize_accuracy(classify(features) == labels)
        results[f"guidance scale {scale:g}"] = accuracy | _summarize_distance(features, test_features)
    return results


def _load_feature_network() -> Callable[[Tensor], Tensor]:
    """Return a function from uint8 pixels [B, 3, H, W] to the features [B, D] at FEATURE_SIZE."""
    import timm

    network = timm.create_model(FEATURE_NETWORK, pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))

    def extract_batch(pixels: Tensor) -> Tensor:
        resized = F.interpolate(pixels / 255, FEATURE_SIZE, mode="bicubic", antialias=True).clamp(0, 1)
        return network((resized - mean) / std)

    return lambda pixels: torch.cat([extract_batch(batch) for batch in pixels.split(FEATURE_BATCH_SIZE)])


def _load_real_images(data: str, split: str, size: int) -> tuple[Tensor, Tensor]:
    """Return the pixels and labels of a random subset of `split`."""
    source = open_split(data, split)
    order = torch.randperm(len(source), generator=torch.Generator().manual_seed(0))
    indices = order[:REAL_IMAGE_COUNT].sort().values.tolist()
    return EvaluationBatches(source, "adm", size)(indices), torch.from_numpy(source.labels[indices])


def _fit_linear_probe(features: Tensor, labels: Tensor) -> Callable[[Tensor], Tensor]:
    """Fit a logistic regression on standardized features, and return a function from features to labels."""
    mean, std = features.mean(dim=0), features.std(dim=0).clamp(min=1e-6)
    inputs, probe = (features - mean) / std, torch.nn.Linear(features.shape[1], int(labels.max()) + 1)
    optimizer = torch.optim.LBFGS(probe.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(probe(inputs), labels) + PROBE_WEIGHT_DECAY / 2 * probe.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return lambda features: probe((features - mean) / std).argmax(dim=1)


def _summarize_accuracy(is_correct: Tensor) -> dict[str, float]:
    percentages = 100 * is_correct.float()
    return {
        "accuracy, %": round(float(percentages.mean()), 1),
        "accuracy, standard error": round(float(percentages.std()) / math.sqrt(len(percentages)), 1),
    }


def _summarize_distance(features: Tensor, reference_features: Tensor) -> dict[str, float]:
    """Return the Fréchet distance, and its standard error from resampling `features` with a fixed reference."""
    reference = Moments(features.shape[1])
    reference.add(reference_features)

    def compute_distance(rows: Tensor) -> float:
        moments = Moments(rows.shape[1])
        moments.add(rows)
        return reference.compute_frechet_distance(moments)

    resampled_indices = torch.randint(len(features), (BOOTSTRAP_COUNT, len(features)))
    distances = torch.tensor([compute_distance(features[indices]) for indices in resampled_indices])
    return {
        "Frechet distance": round(compute_distance(features), 2),
        "Frechet distance, standard error": round(float(distances.std()), 2),
    }
