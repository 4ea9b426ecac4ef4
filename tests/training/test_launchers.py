"""Jobs under stubs of Slurm's commands, and on a machine that reports several GPUs."""

import json
import os
import signal
import subprocess
import sys

import pytest
from transformers import TrainingArguments

from tests.helpers import (
    ROOT,
    find_free_port,
    load_last_checkpoint,
    make_train_arguments,
    read_logged_metric,
    run_cli,
    wait_for_processes,
    wait_until,
)

COMMAND_STUBS = {
    "srun": 'echo "srun $1 $2"; shift 2; echo $$ > step.pid; SLURM_PROCID=0 SLURM_LOCALID=0 exec "$@"',
    "scancel": 'kill -s "${1#--signal=}" "$(cat step.pid)"',
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "scontrol $*"; fi',
    "gaussiantoken": f'exec "{sys.executable}" -m gaussiantoken "$@"',
}


def start_batch_script(directory, arguments):
    for name, script in COMMAND_STUBS.items():
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)
    environment = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 1, "SLURM_CPUS_PER_TASK": 12, "MASTER_PORT": find_free_port()}
    environment |= {"PATH": f"{directory}:{os.environ['PATH']}", "PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1}
    return subprocess.Popen(
        ["bash", ROOT / "examples" / "train.sbatch", *map(str, arguments)],
        cwd=directory,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_slurm_script_saves_before_requeueing_at_the_time_limit(image_directory, tmp_path):
    run = tmp_path / "a run"
    job = start_batch_script(
        tmp_path, make_train_arguments(image_directory, run, "train.steps=100000", "train.log_every=1")[1:]
    )
    wait_until(lambda: read_logged_metric(run, "train/total"), job)
    job.send_signal(signal.SIGUSR1)
    output = wait_for_processes(job)
    assert "--cpus-per-task=12" in output
    assert output.index(f"saved at step {load_last_checkpoint(run)['step']}") < output.index("scontrol requeue 7")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_slurm_script_does_not_requeue_a_failed_job(tmp_path):
    job = start_batch_script(tmp_path, make_train_arguments("absent", tmp_path / "run")[1:])
    assert "scontrol requeue" not in wait_for_processes(job, exit_code=1)


def test_generator_batch_size_is_global_with_several_visible_gpus(image_directory, tmp_path, monkeypatch):
    post_init = TrainingArguments.__post_init__
    monkeypatch.setattr(TrainingArguments, "__post_init__", lambda self: (post_init(self), setattr(self, "_n_gpu", 4)))
    assert TrainingArguments(str(tmp_path), per_device_train_batch_size=2).train_batch_size == 8
    run_cli("encode", "--model", "small-discrete", "--data", image_directory, "--out", tmp_path / "shards")
    arguments = ["--model", "small-discrete", "--shards", tmp_path / "shards", "--out", tmp_path / "generator"]
    run_cli("train-generator", *arguments, "--steps=2", "--batch-size=2", "--width=32")
    state = json.loads((tmp_path / "generator" / "checkpoint-2" / "trainer_state.json").read_text())
    assert state["train_batch_size"] == 2
