"""The examples and the benchmarks."""

import ast
import json
import runpy
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch.optim.optimizer import register_optimizer_step_pre_hook

import gaussiantoken
from benchmarks import __main__ as benchmark_cli
from benchmarks import splatting, step, timing
from benchmarks.reference_step import make_reference_step
from gaussiantoken import GaussianTokenizer, splat
from gaussiantoken.config.loader import load_config
from gaussiantoken.evaluation import evaluate
from tests.helpers import (
    MODEL_VARIANTS,
    ROOT,
    compute_relative_error,
    load_last_checkpoint,
    make_test_image,
    read_logged_metric,
    start_process,
    wait_for_processes,
    wait_until,
    write_test_images,
)

CPU = torch.device("cpu")


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """A function that calls an example's `main` in `tmp_path`."""

    def call_main(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(ROOT / "examples" / name))["main"]()

    monkeypatch.chdir(tmp_path)
    return call_main


def list_imported_names(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    from_imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    return names + [f"{node.module}.{alias.name}" for node in from_imports for alias in node.names]


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_example_imports_only_public_names(path):
    public_names = {"gaussiantoken.cli.main", *(f"gaussiantoken.{name}" for name in gaussiantoken.__all__)}
    names = {name for name in list_imported_names(path) if name.startswith(("gaussiantoken", "vqgan_trunk"))}
    assert names and names - public_names == set()


def test_second_quickstart_run_updates_the_comparison(run_example, tmp_path, capsys):
    path = tmp_path / "runs" / "quickstart" / "before-and-after.png"
    run_example("quickstart.py", "train.steps=3")
    assert "test split" in capsys.readouterr().err and Image.open(path).size == (900, 604)
    first_content = path.read_bytes()
    run_example("quickstart.py", "train.steps=6")
    assert "Resuming from step 3" in capsys.readouterr().err and path.read_bytes() != first_content


@pytest.mark.parametrize(
    ("name", "arguments", "existing_file"),
    [
        ("quickstart.py", [], "runs/quickstart/before-and-after.png"),
        ("quickstart.py", [], "runs/quickstart/coffee.png"),
        ("fit_one_image.py", ["a.png", "a.png"], "a.png"),
        ("generate.py", [".", "a.png"], "a.png"),
        ("flow_matching.py", [".", "a.png"], "a.png"),
    ],
)
def test_example_does_not_replace_a_user_file(run_example, tmp_path, capsys, name, arguments, existing_file):
    path = tmp_path / existing_file
    path.parent.mkdir(parents=True, exist_ok=True)
    make_test_image(0).save(path)
    expected = path.read_bytes()
    with pytest.raises(SystemExit) as exit_info:
        run_example(name, *arguments)
    assert "already exists" in f"{exit_info.value} {capsys.readouterr().err}" and path.read_bytes() == expected


def test_fit_one_image_exceeds_30_db(run_example, tmp_path):
    make_test_image(0, (48, 32)).save(tmp_path / "a.png")
    assert run_example("fit_one_image.py", "a.png", "fitted.png", "--count", 100, "--steps", 100) > 30
    assert Image.open(tmp_path / "fitted.png").size == (48, 32)


def test_generate_reduces_the_loss_below_the_uniform_10_bits(run_example, image_directory, tmp_path):
    assert run_example("generate.py", image_directory, "samples.png", "--steps", 30) < 9
    assert Image.open(tmp_path / "samples.png").size == (256, 64)


def test_flow_matching_reduces_the_loss_below_that_of_a_zero_velocity(run_example, image_directory, tmp_path):
    loss, zero_velocity_loss = run_example("flow_matching.py", image_directory, "samples.png", "--steps", 30)
    assert loss < 0.9 * zero_velocity_loss
    assert Image.open(tmp_path / "samples.png").size == (256, 64)


def test_fine_tune_improves_held_out_psnr(run_example, image_directory, capsys):
    before, after = run_example("fine_tune.py", image_directory, "run", "train.steps=60", "train.batch_size=8")
    assert after > before + 0.5 and "on 8 held-out images" in capsys.readouterr().out


@pytest.fixture
def reproduce_arguments(vgg_file, tmp_path):
    write_test_images(tmp_path / "data" / "train", 20)
    write_test_images(tmp_path / "data" / "test", 5, first=20)
    arguments = ["-m", "benchmarks", "reproduce", "--data", tmp_path / "data", "--out", tmp_path / "run"]
    return [*arguments, "--vgg-weights", vgg_file, *MODEL_VARIANTS["query"][1], "train.batch_size=2"]


def test_reproduce_fails_if_the_time_limit_precedes_the_first_step(reproduce_arguments):
    output = wait_for_processes(start_process([*reproduce_arguments, "--seconds", 0.01]), exit_code=1)
    assert "ended before the first step" in output


def test_reproduce_reports_the_results_of_a_resumed_run(reproduce_arguments, tmp_path):
    arguments = [*reproduce_arguments, "train.log_every=1"]
    job = start_process([*arguments, "--seconds", 1000])
    wait_until(lambda: read_logged_metric(tmp_path / "run", "train/total"), job)
    job.terminate()
    wait_for_processes(job, exit_code=143)
    stop_step = load_last_checkpoint(tmp_path / "run")["step"]

    output = wait_for_processes(start_process([*arguments, "--seconds", 25]))
    results = json.loads((tmp_path / "run" / "results.json").read_text())
    assert "rfid was not measured" in output and "The run is unfinished" in output
    assert (results["finished"], results["steps"], results["training_images"]) == (False, 3900, 16)
    assert [job["steps"] for job in results["jobs"]] == [[0, stop_step], [stop_step, results["step"]]]
    tokenizer = GaussianTokenizer.from_pretrained(tmp_path / "run")
    for protocol in ("default", "authors"):
        expected = evaluate(tokenizer, tmp_path / "data", ["psnr"], protocol=protocol)
        assert results[f"{protocol}_protocol"]["psnr"] == pytest.approx(expected["psnr"], abs=1e-3)
    assert Image.open(tmp_path / "run" / "curves.png").size == (1300, 320)


def test_timings_are_per_call_and_exclude_the_warm_up(monkeypatch):
    clock = SimpleNamespace(seconds=0.0, perf_counter=lambda: clock.seconds)
    monkeypatch.setattr(timing, "time", clock)

    def make_workload(seconds):
        warm_up_seconds = [10.0]

        def advance_clock():
            clock.seconds += warm_up_seconds.pop() if warm_up_seconds else seconds

        return advance_clock

    workloads = {"fast": make_workload(0.002), "slow": make_workload(0.05)}
    assert timing.BenchmarkContext(CPU, is_smoke_test=False).time_workloads(workloads) == {
        "fast": {"ms": 2.0, "quartiles": [2.0, 2.0], "ratio": 1.0},
        "slow": {"ms": 50.0, "quartiles": [50.0, 50.0], "ratio": 25.0},
    }


@pytest.mark.parametrize("baseline", [splatting.splat_by_broadcasting, splatting.wrap_per_image(splat)])
def test_splat_baseline_computes_the_same_gradients(baseline):
    actual, expected = (splatting.make_forward_backward(op, (2, 8, 3, 8, 12), CPU)() for op in (baseline, splat))
    assert max(map(compute_relative_error, actual, expected)) < 1e-3


def test_reference_step_gives_both_optimizers_gradients():
    config, gradient_norms = load_config("cifar100", step.SMOKE_TEST_OVERRIDES), []

    def record_gradient_norm(optimizer, *arguments):
        gradients = [parameter.grad for parameter in optimizer.param_groups[0]["params"] if parameter.grad is not None]
        gradient_norms.append(float(torch.nn.utils.get_total_norm(gradients)))

    with register_optimizer_step_pre_hook(record_gradient_norm):
        make_reference_step(config, step.make_random_pixels(config, CPU), CPU)()
    assert len(gradient_norms) == 2 and all(0 < norm < torch.inf for norm in gradient_norms)


def test_gpu_benchmark_fails_if_a_cuda_test_fails(tmp_path, monkeypatch):
    path, failure = tmp_path / "results.json", subprocess.CompletedProcess([], 1, "F.\n1 failed, 1 passed\n", "")
    monkeypatch.setattr(benchmark_cli.cuda_tests, "subprocess", SimpleNamespace(run=lambda *_, **__: failure))
    monkeypatch.setattr(sys, "argv", ["benchmarks", "gpu", "--rehearse", "--only=tests", f"--json={path}"])
    with pytest.raises(SystemExit, match="the CUDA tests failed"):
        benchmark_cli.main()
    assert json.loads(path.read_text())["tests"] == {"failed": True, "summary": "1 failed, 1 passed"}


def test_gpu_benchmark_is_refused_without_a_gpu(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["benchmarks", "gpu"])
    with pytest.raises(SystemExit, match="no CUDA device"):
        benchmark_cli.main()


def test_gpu_benchmark_smoke_test_reports_every_workload(tmp_path):
    options = [f"--only={name}" for name in ("splat", "gsplat", "codec", "step-imagenet", "race")]
    path = tmp_path / "results.json"
    wait_for_processes(start_process(["-m", "benchmarks", "gpu", "--rehearse", *options, "--json", path]))
    results = json.loads(path.read_text())
    assert results["rehearsal"] and results["machine"]["gpu"] is None
    assert list(results["gsplat"]) == list(results["race"]) == ["not measured"]
    assert list(results["splat"]["(2, 8, 3, 8, 8)"]) == ["splat", "broadcast", "splat, per image"]
    assert all("small" in results["codec"]["[1, 3, 32, 32]"][method] for method in ("encode", "decode"))
    assert list(results["step-imagenet"]) == ["gaussiantoken", "reference", "first step, s", "profile"]
    times = [kernel["ms"] for kernel in results["step-imagenet"]["profile"]["slowest kernels"]]
    assert len(times) == step.KERNEL_TABLE_ROWS and times == sorted(times, reverse=True) and times[-1] > 0
    for row in map(results["step-imagenet"].get, ("gaussiantoken", "reference")):  # 4 steps of 2 images
        assert row["images_per_second"] == pytest.approx(8000 / row["ms"], abs=0.051)


def test_a_benchmark_is_interrupted_at_its_timeout():
    with pytest.raises(timing.TimeoutInterrupt), timing.limit_duration(0.01):
        time.sleep(60)
