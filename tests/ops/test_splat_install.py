"""The kernels in fresh processes: compiled for real GPUs, and on caches that are cold or cannot be written."""

import json
import shutil

import pytest

from tests.helpers import ROOT, start_process, wait_for_processes

SPLAT = """
import torch
from gaussiantoken import splat
total = splat(torch.full((1, 1, 2), 8.0), torch.ones(1, 1, 2), torch.zeros(1, 1), torch.ones(1, 1, 1), (16, 16)).sum()
print(f"{total:.3f}")
"""
TWO_PI = "6.283"


def test_triton_kernels_compile_without_nvcc(tmp_path):
    pytest.importorskip("triton")
    arguments = ["-m", "benchmarks.kernel_report"]
    output = wait_for_processes(
        start_process(arguments, TRITON_INTERPRET="0", TRITON_CACHE_DIR=tmp_path, PATH="/usr/bin:/bin")
    )
    reports = json.loads(output[output.index("[") :])
    compiled = {(report["kernel"], report["architecture"]) for report in reports}
    assert compiled == {
        (kernel, gpu) for kernel in ("forward_kernel", "backward_kernel", "search_kernel") for gpu in ("sm_80", "sm_90")
    }
    assert not any(report["atomics"] or report["spilled_bytes"] for report in reports)


def test_concurrent_processes_can_fill_a_cold_cache(tmp_path):
    assert (
        wait_for_processes(*(start_process(["-c", SPLAT], NUMBA_CACHE_DIR=tmp_path) for _ in range(4))).split()
        == [TWO_PI] * 4
    )
    assert list(tmp_path.rglob("*.nbi"))


def test_results_do_not_depend_on_the_kernel_cache(tmp_path):
    script = """
import torch
from gaussiantoken import splat
torch.manual_seed(0)
inputs = [(4 * torch.rand(2, 30, *shape)).requires_grad_() for shape in ([2], [2], [], [3])]
print([gradient.tolist() for gradient in torch.autograd.grad(splat(*inputs, (20, 9)).square().sum(), inputs)])
"""
    cold, warm = (
        wait_for_processes(start_process(["-c", script], NUMBA_CACHE_DIR=tmp_path, OMP_NUM_THREADS=2)) for _ in range(2)
    )
    assert cold == warm


def test_kernels_run_without_a_writable_cache(tmp_path):
    # Root ignores permissions, so a regular file occupies the path of each cache directory.
    shutil.copytree(ROOT / "gaussiantoken", tmp_path / "gaussiantoken", ignore=shutil.ignore_patterns("__pycache__"))
    blocked = tmp_path / "gaussiantoken" / "ops" / "splat" / "__pycache__"
    blocked.touch()
    process = start_process(["-P", "-c", SPLAT], PYTHONPATH=tmp_path, HOME=blocked, XDG_CACHE_HOME=blocked)
    assert wait_for_processes(process).split() == [TWO_PI]


def test_kernels_run_in_a_worker_forked_after_a_parallel_call():
    worker = "print(*torch.utils.data.DataLoader([0], num_workers=1, multiprocessing_context='fork', collate_fn=run))"
    script = f"{SPLAT}\ndef run(_):\n    exec({SPLAT!r})\n    return 'done'\n{worker}"
    assert wait_for_processes(start_process(["-W", "ignore", "-u", "-c", script], OMP_NUM_THREADS=2)).split() == [
        TWO_PI,
        TWO_PI,
        "done",
    ]
