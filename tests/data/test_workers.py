"""Real data worker processes, under the signals that schedulers and terminals send."""

import os
import signal
import sys

import psutil
import pytest

from tests.helpers import (
    load_last_checkpoint,
    make_train_arguments,
    read_logged_metric,
    start_process,
    wait_for_processes,
    wait_until,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the patches reach workers only through fork")

# From step 3 on, a batch creates a marker file and then takes DELAY seconds.
SLOW_BATCHES = """
import os, time
from gaussiantoken.cli import main
from gaussiantoken.data.loaders import TrainingBatches

load_batch = TrainingBatches.__call__

def load_slowly(batches, step):
    if step == 3:
        open(os.environ["MARKER"], "w").close()
        time.sleep(float(os.environ["DELAY"]))
    return load_batch(batches, step)

TrainingBatches.__call__ = load_slowly
main()
"""


def start_slow_job(image_directory, directory, delay):
    """Return the job and its workers once it waits for its fourth batch."""
    settings = ["train.steps=1000", "train.log_every=1", "data.workers=2"]
    arguments = ["-c", SLOW_BATCHES, "train", *make_train_arguments(image_directory, directory / "run", *settings)[1:]]
    job = start_process(arguments, MARKER=directory / "marker", DELAY=delay)
    wait_until(
        lambda: (directory / "marker").exists() and 3 in read_logged_metric(directory / "run", "train/total"), job
    )
    descendants = psutil.Process(job.pid).children(recursive=True)
    return job, [process for process in descendants if process.name() == "pt_data_worker"]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_workers_exit_when_their_rank_is_killed_during_a_batch(image_directory, tmp_path):
    job, workers = start_slow_job(image_directory, tmp_path, delay=1000)
    job.kill()
    wait_for_processes(job, exit_code=-signal.SIGKILL, timeout=60)  # the output pipe closes when its last writer exits
    wait_until(lambda: all(map(has_exited, workers)))
    assert len(workers) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_process_group_during_a_slow_batch_saves_a_checkpoint(signal_number, image_directory, tmp_path):
    job, workers = start_slow_job(
        image_directory, tmp_path, delay=12
    )  # torch checks its workers after 5 s without a batch
    os.killpg(job.pid, signal_number)
    output = wait_for_processes(job, exit_code=128 + signal_number)
    assert "Traceback" not in output and load_last_checkpoint(tmp_path / "run")["step"] == 4
    assert len(workers) == 2 and all(map(has_exited, workers))


def test_a_signal_while_workers_start_saves_a_checkpoint(image_directory, tmp_path):
    script = """
import os, signal, torch
from gaussiantoken.cli import main
seed = torch.manual_seed  # a worker calls this after it installs torch's signal handlers, and before gaussiantoken's
rank_pid = os.getpid()
torch.manual_seed = lambda value: (os.getpid() != rank_pid and os.killpg(0, signal.SIGTERM), seed(value))
main()
"""
    wait_for_processes(
        start_process(["-c", script, "train", *make_train_arguments(image_directory, tmp_path, "data.workers=2")[1:]]),
        exit_code=143,
    )
    assert load_last_checkpoint(tmp_path)["step"] == 1


def test_a_script_without_a_main_guard_can_use_workers(image_directory, tmp_path):
    (tmp_path / "script.py").write_text(f"""
from gaussiantoken import GaussianTokenizer
from gaussiantoken.evaluation import evaluate
print(evaluate(GaussianTokenizer.from_pretrained("small"), {str(image_directory)!r}, ["psnr"], workers=2)["count"])
""")
    assert wait_for_processes(start_process([tmp_path / "script.py"])).split()[-1] == "101"
