"""Codebook usage after training on real images."""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from gaussiantoken import GaussianTokenizer
from gaussiantoken.evaluation import evaluate
from gaussiantoken.training import train

# Codebook size, batch size and steps.
CASES = [(1024, 4, 3000), (1024, 256, 500), (16384, 4, 3000), (16384, 32, 1000)]


def measure_codebook_usage(data: str) -> dict[str, Any]:
    """Measure utilization, perplexity and the restart rate for small and large codebooks and batches."""
    results = {}
    for codebook_size, batch_size, steps in CASES:
        overrides = [f"model.codebook_size={codebook_size}", f"train.batch_size={batch_size}", f"train.steps={steps}"]
        with tempfile.TemporaryDirectory() as run_directory:
            # The paper's optimizer and decay. That decay is lower than `small`'s, so unused codes expire sooner.
            train(
                "small",
                data,
                run_directory,
                [*overrides, "model.codebook_decay=0.8", "train.optimizer=adamw", "train.trackers=[]"],
            )
            metrics = evaluate(
                GaussianTokenizer.from_pretrained(run_directory), data, ["utilization", "perplexity", "psnr"]
            )
            rows = [json.loads(line) for line in (Path(run_directory) / "metrics.jsonl").read_text().splitlines()]
        restart_rates = [
            row["train/restart_rate"] for row in rows if "train/restart_rate" in row and row["step"] > steps / 2
        ]
        results[" ".join(overrides)] = {
            **{name: metrics[name] for name in ("count", "utilization", "perplexity", "psnr")},
            "mean restart rate, second half": statistics.mean(restart_rates),
        }
    return results
