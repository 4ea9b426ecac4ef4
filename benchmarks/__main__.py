"""python -m benchmarks COMMAND: each prints its results as JSON, with a description of the machine."""

import argparse
import inspect
import json
import logging
import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import (
    autoencoder,
    budget_models,
    budgets,
    codebook_usage,
    codec,
    commands,
    cuda_tests,
    discovery,
    generation,
    integration,
    memory,
    pipeline,
    pursuit,
    quality,
    reproduce,
    splat_work,
    splatting,
    step,
    time_to_quality,
)
from benchmarks.timing import BenchmarkContext, TimeoutInterrupt, describe_machine, limit_duration
from gaussiantoken.errors import InputError, TrainingError
from gaussiantoken.utils.environment import is_main_rank

# The default set, in order of importance. The first two batch sizes are the paper's for one GPU.
DEFAULT_GPU_BENCHMARKS = {
    "splat": splatting.compare_with_broadcast,
    "gsplat": splatting.compare_with_gsplat,
    "codec": codec.time_codec,
    "step-cifar100": partial(step.time_gpu_step, "cifar100", 64),
    "step-imagenet": partial(step.time_gpu_step, "imagenet", 4),
    "step-cifar100-384": partial(step.time_gpu_step, "cifar100", 384),
}
DEFAULT_GPU_TIMEOUT_SECONDS = 450  # with start-up and shutdown, under 8 minutes
GPU_BENCHMARKS = DEFAULT_GPU_BENCHMARKS | {
    "tests": cuda_tests.run_cuda_tests,
    "elastic": codec.time_elastic_model,
    "pursuit": pursuit.time_pursuit,
    "step-imagenet-fast": partial(step.time_gpu_step, "imagenet-fast", 12),
    "race": time_to_quality.compare_on_gpu,
}
CPU_BENCHMARKS = {
    "splat": splatting.compare_with_broadcast,
    "scaling": splatting.measure_scaling,
    "quantizer": codec.time_quantizer,
    "codec": codec.time_codec,
    "elastic": codec.time_elastic_model,
    "pursuit": pursuit.time_pursuit,
    "step": step.time_cpu_step,
    "race-step": time_to_quality.time_cpu_steps,
    "loading": pipeline.time_loading,
    "evaluation": pipeline.time_evaluation,
    "busy": commands.time_busy_training,
    "start-up": commands.time_startup,
    "commands": commands.time_commands,
}
# Each parameter of these functions becomes an option, which is required unless it has a default.
STANDALONE_BENCHMARKS = {
    "token-halves": quality.measure_token_sensitivity,
    "large-image": quality.measure_large_image,
    "latent-fit": integration.measure_latent_fit,
    "graph-error": integration.measure_graph_errors,
    "eval-memory": memory.measure_evaluation_memory,
    "train-memory": memory.measure_training_memory,
    "race": time_to_quality.compare_on_cpu,
    "generator": generation.evaluate_generator,
    "guidance": generation.measure_guidance,
    "codebook-use": codebook_usage.measure_codebook_usage,
    "discovery": discovery.measure_discovery,
    "splat-work": splat_work.measure_triton_work,
    "pursuit-codecs": pursuit.compare_with_codecs,
    "autoencoder": autoencoder.compare_with_autoencoder,
    "budget-model": budget_models.train_budget_model,
    "budget-rivals": budgets.compare_models,
    "budget-per-image": budgets.measure_psnr_targets,
    "budget-atlas": budgets.measure_atlas,
}
OPTION_NAMES = {"output_directory": "out", "image_count": "images"}  # where they differ from the parameters


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, benchmarks in (("gpu", GPU_BENCHMARKS), ("cpu", CPU_BENCHMARKS)):
        command = subparsers.add_parser(name, help=f"timings on the {name.upper()}; needs no network, data or weights")
        command.add_argument("--only", choices=benchmarks, action="append", help="run only this benchmark")
        command.add_argument(
            "--rehearse", action="store_true", help="run a smoke test at minimal sizes, on the CPU if there is no GPU"
        )
        command.add_argument("--json", type=Path, default=Path(f"benchmark-{name}.json"))
        command.add_argument("--data", help="real images, for `--only race`")
        command.add_argument("--vgg-weights", metavar="FILE", help="a local VGG16, for `--only race`")
        command.add_argument("--checkpoint", help="a checkpoint in the authors' format, to time `convert`")
    for name, function in STANDALONE_BENCHMARKS.items():
        command = subparsers.add_parser(name, help=inspect.getdoc(function).splitlines()[0])
        for key, parameter in inspect.signature(function).parameters.items():
            option = "--" + OPTION_NAMES.get(key, key).replace("_", "-")
            is_required = parameter.default is parameter.empty
            command.add_argument(option, dest=key, required=is_required, default=parameter.default)
    reproduce.add_arguments(subparsers.add_parser("reproduce", help=reproduce.__doc__))
    return parser.parse_args()


def run_suite(options: argparse.Namespace) -> dict[str, Any]:
    use_gpu = options.command == "gpu" and torch.cuda.is_available()
    if options.command == "gpu" and not use_gpu and not options.rehearse:
        sys.exit("error: there is no CUDA device; --rehearse runs the same code on the CPU at minimal sizes")
    if options.command == "cpu":
        os.environ["ACCELERATE_USE_CPU"] = "true"
    device = torch.device("cuda" if use_gpu else "cpu")
    benchmarks = GPU_BENCHMARKS if options.command == "gpu" else CPU_BENCHMARKS
    results = {"machine": describe_machine(device), "rehearsal": options.rehearse}
    options.json.parent.mkdir(parents=True, exist_ok=True)
    context = BenchmarkContext(device, options.rehearse, options.data, options.vgg_weights, options.checkpoint)
    has_timeout = use_gpu and not options.only
    names = options.only or (DEFAULT_GPU_BENCHMARKS if has_timeout else benchmarks)
    results |= {name: {"not measured": "the run ended before it"} for name in names}
    with suppress(TimeoutInterrupt), limit_duration(DEFAULT_GPU_TIMEOUT_SECONDS if has_timeout else 0):
        for name in names:
            results[name] = benchmarks[name](context)
            options.json.write_text(json.dumps(results, indent=2) + "\n")  # a later benchmark may be interrupted
    return results


def run_reproduction(options: argparse.Namespace) -> None:
    log = logging.getLogger("gaussiantoken")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO if is_main_rank() else logging.ERROR)
    try:
        reproduce.reproduce_paper(options)
    except (InputError, TrainingError, OSError) as error:
        sys.exit(f"error: {error}")


def main() -> None:
    options = parse_arguments()
    if options.command == "reproduce":
        return run_reproduction(options)
    if options.command in STANDALONE_BENCHMARKS:
        arguments = {name: value for name, value in vars(options).items() if name != "command"}
        results = {
            "machine": describe_machine(torch.device("cuda" if torch.cuda.is_available() else "cpu")),
            **STANDALONE_BENCHMARKS[options.command](**arguments),
        }
    else:
        results = run_suite(options)
    print(json.dumps(results, indent=2))
    if results.get("tests", {}).get("failed"):
        sys.exit("error: the CUDA tests failed")


if __name__ == "__main__":
    main()
