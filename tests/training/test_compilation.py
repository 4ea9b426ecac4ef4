"""End-to-end training under inductor in bf16, with LPIPS, the GAN loss, data workers, validation and a resume."""

import json
import os

import pytest

from tests.helpers import MODEL_VARIANTS, get_real_data_path, read_logged_metric, start_ranks, wait_for_processes

STEP_COUNT, GAN_START, STOP_STEP = 12, 3, 7
COMMON_OVERRIDES = [
    f"train.steps={STEP_COUNT}",
    f"loss.gan_start={GAN_START / STEP_COUNT}",
    "train.precision=bf16",
    "data.workers=2",
]
COMMON_OVERRIDES += ["train.batch_size=2", "train.log_every=1", "train.validate_every=6", "train.trackers=[]"]
TIMEOUT_SECONDS = 7200

# Runs the CLI, prints dynamo's counters after each step, and sends SIGTERM to its own process at STOP_STEP.
JOB_SCRIPT = """
import json, os, signal, torch
from torch._dynamo.utils import counters
from gaussiantoken.cli import main
from gaussiantoken.training.trainer import Trainer

if 0 < torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):  # NCCL rejects two ranks on one GPU
    torch.distributed.init_process_group("gloo")
original_step = Trainer.step

def run_step_and_print_counters(trainer, step, pixels):
    result = original_step(trainer, step, pixels)
    report = [counters["stats"]["unique_graphs"], list(counters["graph_break"]), bool(counters["inductor"])]
    print("\\ncounters", json.dumps(report), flush=True)
    if step + 1 == int(os.environ["STOP_STEP"]):
        os.kill(os.getpid(), signal.SIGTERM)
    return result

Trainer.step = run_step_and_print_counters
main()
"""


def check_compiled_job(arguments, rank_count, directory, script=JOB_SCRIPT, **environment):
    def run_job(name, stop_step, exit_code):
        command = ["-c", script, "train", *arguments, "--out", directory / name, f"train.compile={name == 'compiled'}"]
        ranks = start_ranks(command, rank_count, STOP_STEP=stop_step, **environment)
        return wait_for_processes(*ranks, exit_code=exit_code, timeout=TIMEOUT_SECONDS)

    output = run_job("compiled", STOP_STEP, 143) + run_job("compiled", 0, 0)
    reports = [json.loads(line.removeprefix("counters")) for line in output.splitlines() if line.startswith("counters")]
    assert reports == [[2, [], True]] * STEP_COUNT * rank_count  # the tokenizer and LPIPS, from the first step on
    assert f"Resuming from step {STOP_STEP}" in output
    run_job("eager", 0, 0)
    compiled_directory, eager_directory = directory / "compiled", directory / "eager"
    assert set(read_logged_metric(compiled_directory, "train/skipped_steps").values()) == {0}
    for name, tolerance in (("train/total", 0.1), ("validation/loss", 0.1)):
        actual, expected = read_logged_metric(compiled_directory, name), read_logged_metric(eager_directory, name)
        print(name, "largest relative difference", max(abs(actual[step] / expected[step] - 1) for step in expected))
        assert actual == pytest.approx(expected, rel=tolerance)


def test_tiny_compiled_job_on_two_ranks_matches_eager_losses(image_directory, vgg_file, tmp_path):
    preset, variant_overrides = MODEL_VARIANTS["query"]
    overrides = [*COMMON_OVERRIDES, *variant_overrides, "loss.discriminator_width=4", f"loss.vgg_weights={vgg_file}"]
    script = (
        "from gaussiantoken.models.heads.query import head as query\nquery.ROUND_COUNT = query.LAYER_COUNT = 1"
        + JOB_SCRIPT
    )  # fewer layers reduce the compile time
    check_compiled_job(["--config", preset, "--data", image_directory, *overrides], 2, tmp_path, script)


@pytest.mark.skipif("GAUSSIANTOKEN_TEST_LONG" not in os.environ, reason="needs GAUSSIANTOKEN_TEST_LONG")
@pytest.mark.parametrize("rank_count", [1, 2])
@pytest.mark.parametrize("preset", ["cifar100", "cifar100-fast"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_full_size_compiled_job_matches_eager_losses(device, preset, rank_count, vgg_file, tmp_path):
    overrides = [
        *COMMON_OVERRIDES,
        *[f"loss.vgg_weights={vgg_file}"] * ("GAUSSIANTOKEN_TEST_DOWNLOADS" not in os.environ),
    ]
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "0") if device == "cuda" else ""
    data_path = get_real_data_path("cifar100")
    if device == "cpu":  # one shard has fewer held-out images to validate on
        data_path = min(data_path.glob("train-*.parquet"))
    arguments = ["--config", preset, "--data", data_path, *overrides]
    check_compiled_job(arguments, rank_count, tmp_path, CUDA_VISIBLE_DEVICES=visible_devices)
