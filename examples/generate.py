"""A generative pipeline: encode images to ids, train a small language model on them, then sample and decode."""

import argparse
import math
import os
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler
from torchvision.utils import save_image
from tqdm import tqdm

from gaussiantoken import GaussianTokenizer, TokenShards
from gaussiantoken.cli import main as run_cli

TOKENIZER_NAME = "small-discrete"
BATCH_SIZE, HIDDEN_DIM = 16, 128


class LanguageModel(nn.Module):
    """Replace this with your model. The id `vocab_size` is the start-of-sequence token."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size + 1, HIDDEN_DIM)
        self.output_projection = nn.Linear(HIDDEN_DIM, vocab_size)
        self.gru = nn.GRU(HIDDEN_DIM, HIDDEN_DIM, batch_first=True)
        self.start_ids = torch.full((BATCH_SIZE, 1), vocab_size)

    def forward(self, ids: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        hidden, state = self.gru(self.embedding(ids), state)
        return self.output_projection(hidden), state


def main() -> float:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a directory of images, or any other data set")
    parser.add_argument("output_path", type=Path, help="a new PNG file")
    parser.add_argument("--steps", type=int, default=500, help="the number of optimizer steps")
    options = parser.parse_args()
    if os.path.lexists(options.output_path):
        parser.error(f"{options.output_path} already exists: choose another path")
    options.output_path.parent.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    tokenizer = GaussianTokenizer.from_pretrained(TOKENIZER_NAME)
    invalid_mask = ~tokenizer.allowed_ids(torch.arange(tokenizer.ids_per_image()))  # [128, vocab_size]
    model = LanguageModel(tokenizer.vocab_size)
    with tempfile.TemporaryDirectory() as shard_directory:
        run_cli(["encode", "--model", TOKENIZER_NAME, "--data", options.data, "--out", shard_directory])
        bits_per_id = train_language_model(model, TokenShards(shard_directory), invalid_mask, options.steps)
    images = tokenizer.decode(tokenizer.from_ids(sample_ids(model, invalid_mask)))
    with options.output_path.open("xb") as file:
        save_image((images + 1) / 2, file, format="PNG", nrow=8, padding=0)
    print(f"The last training loss was {bits_per_id:.1f} bits per id. Samples: {options.output_path}")
    return bits_per_id


def train_language_model(model: LanguageModel, dataset: TokenShards, invalid_mask: Tensor, steps: int) -> float:
    """Train `model` by next-token prediction, and return the last batch's loss in bits per id."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    sampler = RandomSampler(dataset, num_samples=steps * BATCH_SIZE)
    for batch in tqdm(DataLoader(dataset, BATCH_SIZE, sampler=sampler)):
        ids = batch["ids"]  # [BATCH_SIZE, 128]
        logits, _ = model(torch.cat([model.start_ids, ids[:, :-1]], dim=1))
        loss = F.cross_entropy(logits.masked_fill(invalid_mask, -math.inf).flatten(0, 1), ids.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item() / math.log(2)


@torch.no_grad()
def sample_ids(model: LanguageModel, invalid_mask: Tensor) -> Tensor:
    """Sample a batch of sequences, excluding the ids that are invalid at each position."""
    ids, state = [model.start_ids], None
    for position_mask in invalid_mask:
        logits, state = model(ids[-1], state)
        ids.append(logits[:, 0].masked_fill(position_mask, -math.inf).softmax(dim=1).multinomial(1))
    return torch.cat(ids[1:], dim=1)


if __name__ == "__main__":
    main()
