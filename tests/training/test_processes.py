"""Training in subprocesses on the loopback interface: several ranks, signals and SIGKILL."""

import json
import os
import random
import signal
import sys
import time

import psutil
import pytest
import torch

from gaussiantoken import InputError
from gaussiantoken.training import train
from tests.helpers import (
    GAN_OVERRIDES,
    MODEL_VARIANTS,
    assert_same_state,
    compute_relative_error,
    find_free_port,
    flatten_tensors,
    load_last_checkpoint,
    make_quick_config,
    make_train_arguments,
    read_logged_metric,
    start_process,
    start_ranks,
    wait_for_processes,
    wait_until,
)

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

KILL_COUNT = int(os.environ.get("GAUSSIANTOKEN_TEST_KILLS", 4))
LONG_RUN_OVERRIDES = ["train.steps=100000", "train.log_every=1", "data.workers=1"]


def make_patched_command(code, arguments):
    """Return Python's arguments to run `code` and then the training command."""
    return [
        "-c",
        f"import os, sys, time, torch\n{code}\nfrom gaussiantoken.cli import main\nmain()",
        "train",
        *arguments[1:],
    ]


def get_latest_step(run):
    return max(read_logged_metric(run, "train/total"), default=0)


SAVE_EACH_RANK = """
from gaussiantoken.training.run import Run
save = Run.save_checkpoint
def save_with_rank_state(run):
    torch.save(run.trainer.state_dict(), f"{run.directory.path}.{run.distributed.rank}")
    save(run)
Run.save_checkpoint = save_with_rank_state
"""


@pytest.mark.parametrize("variant", ["discrete", "elastic-discrete", "pursuit"])
def test_ranks_keep_identical_state(image_directory, tmp_path, variant):
    """The run covers k-means initialization, code restarts, gradient accumulation and the GAN."""
    overrides = [
        *GAN_OVERRIDES,
        "train.steps=12",
        "train.accumulation=2",
        "model.restart_below=0.9",
        "train.log_every=1",
    ]
    preset, model_overrides = MODEL_VARIANTS[variant]
    arguments = make_train_arguments(image_directory, tmp_path / "run", *overrides, *model_overrides)
    arguments[arguments.index("--config") + 1] = preset
    output = wait_for_processes(*start_ranks(make_patched_command(SAVE_EACH_RANK, arguments), 2))
    assert set(read_logged_metric(tmp_path / "run", "train/skipped_steps").values()) == {0}
    assert "on 2 x cpu" in output and "Warning" not in output
    assert 0 < read_logged_metric(tmp_path / "run", "train/restart_rate")[12] < 1
    assert_same_state(torch.load(tmp_path / "run.0"), torch.load(tmp_path / "run.1"))


def test_two_ranks_match_one_rank_at_the_same_global_batch_size(image_directory, tmp_path):
    overrides = ["train.batch_size=8", "train.steps=10", "train.log_every=1", "data.crop=random_resized"]
    single_rank = start_process(make_train_arguments(image_directory, tmp_path / "one", *overrides))
    wait_for_processes(
        single_rank, *start_ranks(make_train_arguments(image_directory, tmp_path / "two", *overrides), 2)
    )
    assert read_logged_metric(tmp_path / "one", "train/learning_rate") == read_logged_metric(
        tmp_path / "two", "train/learning_rate"
    )
    for name in ("train/total", "train/gradient_norm", "validation/psnr"):
        assert read_logged_metric(tmp_path / "two", name) == pytest.approx(
            read_logged_metric(tmp_path / "one", name), rel=1e-4
        )
    expected, actual = (flatten_tensors(load_last_checkpoint(tmp_path / run)) for run in ("one", "two"))
    assert max(compute_relative_error(actual[name], expected[name]) for name in expected) < 1e-3


def test_signaled_run_resumes_with_a_different_rank_count(image_directory, tmp_path):
    arguments = make_train_arguments(image_directory, tmp_path, *GAN_OVERRIDES, *LONG_RUN_OVERRIDES)
    saved_step = 0
    # Only one rank receives the first signal. The others go to every process of the job, data workers included.
    for rank_count, signal_number, send_signal in [
        (2, signal.SIGTERM, os.kill),
        (1, signal.SIGINT, os.killpg),
        (2, signal.SIGTERM, os.killpg),
    ]:
        ranks = start_ranks(arguments, rank_count) if rank_count > 1 else [start_process(arguments)]
        wait_until(lambda saved_step=saved_step: get_latest_step(tmp_path) > saved_step + 2, *ranks)
        for process in ranks if send_signal is os.killpg else ranks[1:]:
            send_signal(process.pid, signal_number)
        output = wait_for_processes(*ranks, exit_code=128 + signal_number)
        assert "Traceback" not in output
        if saved_step:
            assert f"Resuming from step {saved_step}" in output and f"ranks: {3 - rank_count} -> {rank_count}" in output
        saved_step = load_last_checkpoint(tmp_path)["step"]
        assert f"saved at step {saved_step}" in output
        assert list(read_logged_metric(tmp_path, "train/total")) == list(range(1, saved_step + 1))


def test_second_job_in_the_same_directory_is_refused(image_directory, tmp_path):
    job = start_process(make_train_arguments(image_directory, tmp_path, *LONG_RUN_OVERRIDES))
    wait_until(lambda: get_latest_step(tmp_path) > 2, job)
    try:
        with pytest.raises(InputError, match="another job is training"):
            train(make_quick_config(*LONG_RUN_OVERRIDES), image_directory, tmp_path)
    finally:
        job.terminate()
        wait_for_processes(job, exit_code=143)


def test_job_fails_if_a_rank_is_killed(image_directory, tmp_path):
    main_rank, other_rank = start_ranks(make_train_arguments(image_directory, tmp_path, *LONG_RUN_OVERRIDES), 2)
    wait_until(lambda: get_latest_step(tmp_path) > 2, main_rank, other_rank)
    os.killpg(other_rank.pid, signal.SIGKILL)
    wait_for_processes(main_rank, other_rank, exit_code=None)
    assert main_rank.returncode != -signal.SIGKILL  # it exited by itself


def test_job_fails_if_a_data_worker_is_killed(image_directory, tmp_path):
    job = start_process(make_train_arguments(image_directory, tmp_path, *LONG_RUN_OVERRIDES, "data.workers=2"))
    wait_until(lambda: get_latest_step(tmp_path) > 2, job)
    psutil.Process(job.pid).children()[-1].kill()
    assert "DataLoader worker" in wait_for_processes(job, exit_code=1)


SLOW_VALIDATION = """
from gaussiantoken.evaluation.metrics import L1Metric
update = L1Metric.update
def update_with_delay(metric, batch):
    print("validating", len(batch.pixels), flush=True)
    time.sleep(3 * int(os.environ["RANK"]))
    update(metric, batch)
L1Metric.update = update_with_delay
"""


def test_validation_is_sharded_across_ranks(image_directory, tmp_path):
    arguments = make_train_arguments(image_directory, tmp_path, "train.validate_every=4")
    output = wait_for_processes(*start_ranks(make_patched_command(SLOW_VALIDATION, arguments), 2))
    assert output.count("validating 4") == 4 and list(read_logged_metric(tmp_path, "validation/psnr")) == [4, 6]


def test_two_node_evaluation_matches_two_node_validation(image_directory, tmp_path):
    def run_on_two_nodes(*arguments):
        rendezvous = ["--master_addr", "127.0.0.1", "--local_addr", "127.0.0.1", "--master_port", find_free_port()]
        launcher = ["-m", "torch.distributed.run", "--nnodes", 2, "--nproc_per_node", 1, *rendezvous]
        return wait_for_processes(*(start_process([*launcher, "--node_rank", node, *arguments]) for node in range(2)))

    assert "on 2 x cpu" in run_on_two_nodes(*make_train_arguments(image_directory, tmp_path, *GAN_OVERRIDES))
    options = ["--model", tmp_path, "--data", image_directory, "--metrics", "psnr", "--json", tmp_path / "metrics.json"]
    run_on_two_nodes("-m", "gaussiantoken", "eval", *options)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["count"] == 8 and metrics["psnr"] == pytest.approx(
        read_logged_metric(tmp_path, "validation/psnr")[6], abs=1e-3
    )


def test_precision_defaults_to_that_of_accelerate_launch(image_directory, tmp_path):
    launcher = ["-m", "accelerate.commands.launch", "--cpu", "--num_processes", 1, "--mixed_precision", "bf16"]
    assert "on 1 x cpu in bf16" in wait_for_processes(
        start_process([*launcher, *make_train_arguments(image_directory, tmp_path)])
    )


def test_partial_checkpoint_write_fails_without_a_traceback(image_directory, tmp_path):
    # Beyond RLIMIT_FSIZE a write fails partway, as on a full disk.
    limit_file_size = """
import resource
from gaussiantoken.training.run import Run
save = Run.save_checkpoint
Run.save_checkpoint = lambda run: (save(run), resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000)))
"""
    arguments = make_train_arguments(
        image_directory, tmp_path, "train.checkpoint_every=2", "train.trackers=tensorboard"
    )
    output = wait_for_processes(start_process(make_patched_command(limit_file_size, arguments)), exit_code=1)
    assert "resumes from step 2" in output and "Traceback" not in output
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000002.pt"]


def test_repeatedly_killed_run_is_bit_identical_to_an_uninterrupted_run(image_directory, tmp_path):
    steps, run = 20 * KILL_COUNT + 20, tmp_path / "killed"
    intervals = ["train.checkpoint_every=4", "train.validate_every=6", "train.log_every=1"]
    overrides = [*GAN_OVERRIDES, *intervals, f"train.steps={steps}", "data.workers=2", "data.crop=random_resized"]
    uninterrupted = start_process(make_train_arguments(image_directory, tmp_path / "uninterrupted", *overrides))
    # Simulate slow storage, so that SIGKILL can arrive during a checkpoint write.
    delayed_save = "(save(state, file), file.truncate(999), time.sleep(0.05), file.seek(0), save(state, file))"
    patch = f"save = torch.save\ntorch.save = lambda state, file: {delayed_save}"
    arguments = make_patched_command(patch, make_train_arguments(image_directory, run, *overrides))
    rng, interrupted_write_count = random.Random(0), 0
    for kill_index in range(KILL_COUNT):
        target_step, process = get_latest_step(run) + rng.randint(1, 8), start_process(arguments)
        wait_until(lambda target_step=target_step: get_latest_step(run) >= target_step, process)
        if kill_index % 2:
            wait_until(lambda: any(run.glob("checkpoints/.*.partial")), process)
        time.sleep(rng.uniform(0, 0.03))
        # Data workers that outlive their parent must not keep the directory locked.
        (os.killpg if kill_index < KILL_COUNT - 1 else os.kill)(process.pid, signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
        process.stdout.close()
        interrupted_write_count += any(run.glob("checkpoints/.*.partial"))
    wait_for_processes(start_process(arguments), uninterrupted)
    print(f"{KILL_COUNT} kills, {interrupted_write_count} during a checkpoint write")
    assert interrupted_write_count and not any(run.rglob(".*.partial"))
    assert_same_state(load_last_checkpoint(run), load_last_checkpoint(tmp_path / "uninterrupted"))
    for name in ("model/model.safetensors", "best/model.safetensors"):
        assert (run / name).read_bytes() == (tmp_path / "uninterrupted" / name).read_bytes()
    assert read_logged_metric(run, "train/total") == read_logged_metric(tmp_path / "uninterrupted", "train/total")
    assert len((run / "metrics.jsonl").read_text().splitlines()) == steps + -(-steps // 6)
