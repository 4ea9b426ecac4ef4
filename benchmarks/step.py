"""Time a training step with LPIPS and the GAN. Pixels and VGG weights are random, which does not change the time."""

import time
from itertools import count
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.reference_step import make_reference_step
from benchmarks.timing import BenchmarkContext, Workload
from gaussiantoken import GaussianTokenizer
from gaussiantoken.config.loader import load_config
from gaussiantoken.config.schema import Config
from gaussiantoken.training.schedule import Schedule
from gaussiantoken.training.trainer import Trainer
from gaussiantoken.utils.distributed import DistributedContext
from vqgan_trunk.lpips import LPIPS

KERNEL_TABLE_ROWS = 15
CPU_BATCH_SIZE = 8
CPU_HAS_BF16 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # otherwise a bf16 step takes 14 times as long
STEPS_PER_SAMPLE = 4  # consecutive steps let the host run ahead of the device, as it does in training
PAPER_PRESETS = ("cifar100", "imagenet")  # which the reference step can train
SMOKE_TEST_OVERRIDES = ["model.image_size=32", "model.width=32", "model.blocks=1", "train.batch_size=2"]


def make_random_pixels(config: Config, device: torch.device) -> Tensor:
    shape = (config.train.batch_size, config.model.image_size, config.model.image_size, 3)
    pixels = torch.randint(256, shape, dtype=torch.uint8).permute(0, 3, 1, 2)
    return pixels.pin_memory() if device.type == "cuda" else pixels


def make_training_step(config: Config) -> Workload:
    distributed, lpips = DistributedContext(), LPIPS(None).to(memory_format=torch.channels_last)
    trainer = Trainer(config, Schedule(10**6, 1000, gan_start=0), GaussianTokenizer(config.model), lpips, distributed)
    pixels, steps = make_random_pixels(config, distributed.device), count()
    return lambda: trainer.step(next(steps), pixels)


def time_gpu_step(preset: str, batch_size: int, context: BenchmarkContext) -> dict[str, Any]:
    """Time and profile a step with default settings. Its FLOP rate is a fraction of a large bf16 matrix product's."""
    overrides = SMOKE_TEST_OVERRIDES if context.is_smoke_test else [f"train.batch_size={batch_size}"]
    config, start = load_config(preset, overrides), time.perf_counter()
    with torch.compiler.config.patch(force_disable_caches=True):  # as in a user's first run
        steps = {"gaussiantoken": make_training_step(config)}
        steps["gaussiantoken"]()
    torch.get_device_module(context.device).synchronize()
    first_step_seconds = round(time.perf_counter() - start, 1)

    with FlopCounterMode(display=False) as flop_counter:
        make_training_step(load_config(preset, [*overrides, "train.compile=false", "train.batch_size=1"]))()
    matrix_size = 64 if context.is_smoke_test else 8192
    matrix = torch.randn(matrix_size, matrix_size, dtype=torch.bfloat16, device=context.device)
    peak_flops_per_ms = 2 * matrix_size**3 / context.time_workloads({"matmul": lambda: matrix @ matrix})["matmul"]["ms"]

    if preset in PAPER_PRESETS:
        steps["reference"] = make_reference_step(config, make_random_pixels(config, context.device), context.device)
    workloads = {name: lambda step=step: [step() for _ in range(STEPS_PER_SAMPLE)] for name, step in steps.items()}
    rows = context.time_workloads(workloads, min_seconds=5)
    for row in rows.values():
        row["images"] = STEPS_PER_SAMPLE * config.train.batch_size
        row["images_per_second"] = round(1000 * row["images"] / row["ms"], 1)
        flops_per_ms = row["images"] * flop_counter.get_total_flops() / row["ms"]
        row["fraction_of_matmul_peak"] = round(flops_per_ms / peak_flops_per_ms, 3)
    return rows | {"first step, s": first_step_seconds, "profile": profile_step(steps["gaussiantoken"], context.device)}


def profile_step(step: Workload, device: torch.device) -> dict[str, Any]:
    """Return the count and total time of one step's kernels, and the slowest. On a CPU, operators stand for kernels."""
    with torch.profiler.profile() as profiler:
        step()
        torch.get_device_module(device).synchronize()
    kernels = [
        {"name": event.key[:120], "calls": event.count, "ms": microseconds / 1000}
        for event in profiler.key_averages()
        if event.device_type.name.lower() == device.type and not event.is_user_annotation
        if (microseconds := round(event.self_device_time_total or event.self_cpu_time_total))
    ]
    kernels.sort(key=itemgetter("ms"), reverse=True)
    totals = {key: round(sum(kernel[key] for kernel in kernels), 3) for key in ("calls", "ms")}
    return totals | {"slowest kernels": kernels[:KERNEL_TABLE_ROWS]}


def time_cpu_step(context: BenchmarkContext) -> dict[str, Any]:
    overrides = SMOKE_TEST_OVERRIDES if context.is_smoke_test else [f"train.batch_size={CPU_BATCH_SIZE}"]
    config, device = load_config("cifar100", overrides), context.device
    workloads = {"cifar100, reference": make_reference_step(config, make_random_pixels(config, device), device)}
    for preset in ("cifar100", "cifar100-fast"):
        workloads[preset] = make_training_step(load_config(preset, overrides))
        if CPU_HAS_BF16:
            workloads[f"{preset}, bf16"] = make_training_step(load_config(preset, [*overrides, "train.precision=bf16"]))
    return context.time_workloads(workloads)
