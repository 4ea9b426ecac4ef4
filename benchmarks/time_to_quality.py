"""Quality against training time: `cifar100-fast` and `cifar100`, on the same images."""

import tempfile
import time
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.step import CPU_HAS_BF16, SMOKE_TEST_OVERRIDES, make_training_step
from benchmarks.timing import BenchmarkContext
from gaussiantoken import GaussianTokenizer
from gaussiantoken.config.loader import load_config
from gaussiantoken.config.schema import Config
from gaussiantoken.evaluation import evaluate
from gaussiantoken.training import train

PAPER_PRESET, FAST_PRESET = PRESETS = "cifar100", "cifar100-fast"
CPU_OVERRIDES = ["train.batch_size=8", f"train.precision={'bf16' if CPU_HAS_BF16 else 'fp32'}"]
CPU_WIDTH_DIVISOR = 2  # the smallest integer at which two cores take 2,000 steps of `cifar100` in 30 minutes
CHANNELS_PER_GROUP = 4  # as in the paper's first level


def compare_on_gpu(context: BenchmarkContext) -> dict[str, Any]:
    if context.data is None:
        return {"not measured": "needs real images in --data"}
    overrides, seconds = (SMOKE_TEST_OVERRIDES, 0) if context.is_smoke_test else ([], 90)
    return _compare_presets(dict.fromkeys(PRESETS, overrides), seconds, 1 / 2, context)


def compare_on_cpu(data: str) -> dict[str, Any]:
    """Train both presets at half their width: `cifar100` for 30 minutes, and `cifar100-fast` for a fifth of that."""
    context = BenchmarkContext(torch.device("cpu"), is_smoke_test=False, data=data)
    return _compare_presets({preset: _make_cpu_overrides(preset) for preset in PRESETS}, 30 * 60, 1 / 5, context)


def time_cpu_steps(context: BenchmarkContext) -> dict[str, Any]:
    overrides = {name: SMOKE_TEST_OVERRIDES if context.is_smoke_test else _make_cpu_overrides(name) for name in PRESETS}
    return _time_steps(overrides, context)


def _compare_presets(
    overrides: dict[str, list[str]], seconds: float, time_fraction: float, context: BenchmarkContext
) -> dict[str, Any]:
    """Train the paper's preset for `seconds`, then the fast one for equal steps and for `time_fraction` of the time."""
    timings = _time_steps(overrides, context)  # this also fills the compiler's cache for both
    steps = max(2, round(1000 * seconds / timings[PAPER_PRESET]["ms"]))
    paper, fast = (_train_and_evaluate(preset, overrides[preset], steps, context) for preset in PRESETS)
    results = {"paper": paper, "fast, equal steps": fast}
    if fast["seconds"] > time_fraction * paper["seconds"]:
        reduced_steps = max(2, int(0.95 * steps * time_fraction * paper["seconds"] / fast["seconds"]))
        row = _train_and_evaluate(FAST_PRESET, overrides[FAST_PRESET], reduced_steps, context)
        results[f"fast, {time_fraction:.0%} of the time"] = row
    return results


def _make_cpu_overrides(preset: str) -> list[str]:
    width = load_config(preset).model.width // CPU_WIDTH_DIVISOR
    return [*CPU_OVERRIDES, f"model.width={width}", f"model.norm_groups={width // CHANNELS_PER_GROUP}"]


def _time_steps(overrides: dict[str, list[str]], context: BenchmarkContext) -> dict[str, Any]:
    workloads = {name: make_training_step(load_config(name, overrides[name])) for name in (FAST_PRESET, PAPER_PRESET)}
    return context.time_workloads(workloads, min_seconds=20)


def _train_and_evaluate(preset: str, overrides: list[str], steps: int, context: BenchmarkContext) -> dict[str, Any]:
    """Return the test metrics of a complete run. The warm-up, the EMA and the GAN's start all scale with `steps`."""
    assert context.data is not None
    step_overrides = [f"train.{key}={steps}" for key in ("steps", "validate_every", "checkpoint_every")]
    config = load_config(preset, [*overrides, *step_overrides, f"loss.vgg_weights={context.vgg_weights or 'null'}"])
    with tempfile.TemporaryDirectory() as run_directory:
        start = time.perf_counter()
        train(config, context.data, run_directory)
        seconds = round(time.perf_counter() - start, 1)
        model = GaussianTokenizer.from_pretrained(run_directory)
    metrics = evaluate(model, context.data, ["psnr", "lpips", "utilization"], vgg_weights=context.vgg_weights)
    row = {"settings": " ".join([preset, *overrides]), "trunk_gflop": _count_trunk_gigaflops(config), "steps": steps}
    return row | {"seconds": seconds} | {name: metrics[name] for name in ("count", "psnr", "lpips", "utilization")}


def _count_trunk_gigaflops(config: Config) -> float:
    """Count the operations for one image in the encoder and the decoder, without the head."""
    tokenizer, image_size = GaussianTokenizer(config.model), config.model.image_size
    with FlopCounterMode(display=False) as flop_counter, torch.no_grad():
        tokenizer.encoder(torch.zeros(1, 3, image_size, image_size))
        tokenizer.decoder(torch.zeros(1, config.model.feature_dim, *[config.model.map_size] * 2))
    return round(flop_counter.get_total_flops() / 1e9, 3)
