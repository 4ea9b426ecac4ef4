"""Factories, assertions and process helpers that the tests share."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import torch
from einops import rearrange
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

from gaussiantoken import GaussianTokenizer, Tokens
from gaussiantoken.cli import main
from gaussiantoken.config.loader import load_config

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"

TINY_OVERRIDES = ["model.width=8", "model.head_width=8", "model.codebook_size=64", "model.feature_dim=4"]
QUICK_OVERRIDES = [
    *TINY_OVERRIDES,
    "train.batch_size=4",
    "train.steps=6",
    "train.trackers=[]",
    "loss.discriminator_width=4",
]
GAN_OVERRIDES = ["loss.gan=0.1", "loss.gan_start=0.25"]
PAPER_TRUNK_OVERRIDES = ["model.width=32", "model.blocks=1", "model.codebook_size=64"]
QUERY_OVERRIDES = ["model.head_width=32", "model.num_gaussians=12"]
PURSUIT_OVERRIDES = [
    *("model.image_size=32", "model.width=16", "model.multipliers=1", "model.feature_dim=6", "model.codebook_size=64"),
    *("model.head_options.min_count=4", "model.head_options.max_count=96"),
]
MODEL_VARIANTS = {
    "dense": ("small", TINY_OVERRIDES),
    "query": ("cifar100", [*PAPER_TRUNK_OVERRIDES, *QUERY_OVERRIDES]),
    "discrete": ("small-discrete", [*TINY_OVERRIDES, "model.shape_codebook_size=32"]),
    "query-discrete": ("cifar100", [*PAPER_TRUNK_OVERRIDES, *QUERY_OVERRIDES, "model.shape_codebook_size=32"]),
    "elastic": ("small-elastic", TINY_OVERRIDES),
    "elastic-discrete": ("small-elastic", [*TINY_OVERRIDES, "model.shape_codebook_size=32"]),
    "pursuit": ("photo", PURSUIT_OVERRIDES),
    "pursuit-learned": ("photo", [*PURSUIT_OVERRIDES, "model.learned_encoder=true", "loss.commitment=0.25"]),
    "grid": ("cifar100-grid", PAPER_TRUNK_OVERRIDES),
    "residual": ("cifar100-grid", [*PAPER_TRUNK_OVERRIDES, "model.codes_per_cell=2"]),
}


def make_tiny_tokenizer(variant="dense", *overrides):
    preset, variant_overrides = MODEL_VARIANTS[variant]
    return GaussianTokenizer.from_config(preset, [*variant_overrides, *overrides]).eval()


def assert_same_tokens(actual, expected):
    assert (actual.size, actual.model_id, actual.bits_per_image) == (
        expected.size,
        expected.model_id,
        expected.bits_per_image,
    )
    assert_same_state(vars(actual), vars(expected))


def run_cli(*arguments):
    main([str(argument) for argument in arguments])


def make_quick_config(*overrides):
    return load_config("small", [*QUICK_OVERRIDES, *overrides])


def get_real_data_path(name):
    """Return the path of the external dataset `name`, or skip the test if it is missing."""
    path = Path(os.environ.get("GAUSSIANTOKEN_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"needs {name} under GAUSSIANTOKEN_TEST_DATA")
    return path


def compute_relative_error(actual, expected):
    difference = (actual.detach().cpu().double() - expected.detach().cpu().double()).norm()
    return float(difference / expected.detach().cpu().double().norm().clamp(min=1e-30))


def make_test_image(seed, size=(32, 32)):
    """Return a low-frequency RGB image of `size` (W, H), which a tiny tokenizer can fit."""
    low_resolution_pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(low_resolution_pixels).resize(size, Image.Resampling.BICUBIC)


def write_test_images(directory, count, first=0, size=(32, 32)):
    directory.mkdir(parents=True, exist_ok=True)
    for seed in range(first, first + count):
        make_test_image(seed, size).save(directory / f"{seed:04d}.png")
    return directory


def make_random_images(count=2, size=(32, 32)):
    return torch.rand(count, 3, *size) * 2 - 1


def make_random_tokens(batch_size=3, token_count=64, codebook_size=1024, map_side=16):
    """Return continuous tokens of no model, whose means lie up to 8 cells outside the map."""
    means = torch.rand(batch_size, token_count, 2) * (map_side + 16) - 8
    scales, rotations = torch.rand(batch_size, token_count, 2) * 4, torch.rand(batch_size, token_count) * 3
    indices = torch.randint(codebook_size, (batch_size, token_count))
    size, map_size = (2 * map_side, 2 * map_side), (map_side, map_side)
    return Tokens(indices, means, scales, rotations, size, map_size, codebook_size, "model", packing_block_size=2)


def load_real_crops():
    """Return 12 crops [12, 3, 32, 32] of a photograph that is in no bundled model's training data."""
    image = Image.fromarray(skimage.data.coffee()).resize((128, 96), Image.Resampling.LANCZOS)
    return rearrange(torch.tensor(np.asarray(image)) / 127.5 - 1, "(m h) (n w) c -> (m n) c h w", h=32, w=32)


def measure_psnr(tokenizer, tokens, images):
    return 10 * torch.log10(4 / (tokenizer.decode(tokens) - images).square().mean(dim=(1, 2, 3)))


def load_last_checkpoint(run_directory):
    return torch.load(max((run_directory / "checkpoints").glob("*.pt")), weights_only=True)


def flatten_tensors(state, prefix=""):
    """Return every tensor of the nested dict `state`, keyed by its path."""
    if isinstance(state, dict):
        return {
            path: tensor
            for key, value in state.items()
            for path, tensor in flatten_tensors(value, f"{prefix}/{key}").items()
        }
    return {prefix: state} if isinstance(state, torch.Tensor) else {}


def assert_same_state(actual, expected):
    actual, expected = flatten_tensors(actual), flatten_tensors(expected)
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []


def read_logged_metric(run_directory, name):
    """Return the values of the metric `name` in metrics.jsonl, keyed by step."""
    path = run_directory / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    rows = [json.loads(line) for line in lines if line.endswith("\n")]
    return {row["step"]: row[name] for row in rows if name in row}


def make_train_arguments(data_path, run_directory, *overrides):
    return [
        ROOT / "train.py",
        "--config",
        "small",
        "--data",
        data_path,
        "--out",
        run_directory,
        *QUICK_OVERRIDES,
        *overrides,
    ]


def find_free_port():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


def start_process(arguments, **environment):
    """Start a single-threaded, CPU-only Python process in a new process group."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": ROOT}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={name: str(value) for name, value in (os.environ | defaults | environment).items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def start_ranks(arguments, rank_count, **environment):
    """Start `rank_count` processes with the environment variables of a distributed launcher."""
    launcher_environment = {
        "WORLD_SIZE": rank_count,
        "LOCAL_WORLD_SIZE": rank_count,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": find_free_port(),
    }
    return [
        start_process(arguments, RANK=rank, LOCAL_RANK=rank, **launcher_environment, **environment)
        for rank in range(rank_count)
    ]


def wait_for_processes(*processes, exit_code=0, timeout=300):
    """Assert the exit code of `processes` and return their output. `exit_code=None` expects any non-zero exit code."""
    try:
        output = "".join(process.communicate(timeout=timeout)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert all(
        process.returncode != 0 if exit_code is None else process.returncode == exit_code for process in processes
    ), output
    return output


def wait_until(condition, *processes):
    deadline = time.monotonic() + 200
    while not condition():
        if time.monotonic() > deadline or any(process.poll() is not None for process in processes):
            for process in processes:
                process.kill()
            pytest.fail(
                "a process exited or the timeout expired before `condition` was true: "
                + "".join(process.communicate()[0] for process in processes)
            )
        time.sleep(0.0005)


class HostReadDetector(TorchDispatchMode):
    """Reject operators whose Python result or output shape depends on tensor values. On a GPU they synchronize."""

    INDEXING_OPERATORS = ("index", "index_put", "index_put_", "_index_put_impl_")

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in self.INDEXING_OPERATORS:  # only a boolean index is data-dependent
            is_host_read = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            is_host_read = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags})
        assert not is_host_read, f"host read in {operator}"
        return operator(*args, **(kwargs or {}))


@contextmanager
def forbid_host_reads():
    """Raise `AssertionError` on any operation that would copy tensor values from a GPU to the host."""

    def reject_call(name):
        raise AssertionError(f"host read in Tensor.{name}")

    with pytest.MonkeyPatch.context() as patch, HostReadDetector():
        for name in ("tolist", "cpu"):  # on the CPU, these dispatch no data-dependent operator
            patch.setattr(torch.Tensor, name, lambda *_, name=name, **__: reject_call(name))
        yield


class MaliciousPickle:
    """Unpickling an instance creates the directory `path`."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)
