import numpy as np
import pytest
import torch
from torch.nn import functional as F

from gaussiantoken import InputError
from gaussiantoken.ops.pursuit import run_pursuit

BACKENDS = ["reference", "cpu", "triton"]


def make_problem(seed, max_side=24, max_count=40):
    """Return random arguments with asymmetric kernels of different supports, on a map that may be smaller than they."""
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    height, width, feature_dim, shape_count, radius = (int(rng.integers(1, n)) for n in (max_side, max_side, 11, 10, 5))
    kernels = torch.rand(shape_count, 2 * radius + 1, 2 * radius + 1, generator=generator) + 0.1
    distances = (torch.arange(2 * radius + 1) - radius).abs()
    kernels *= (
        distances.maximum(distances[:, None]) <= torch.tensor(rng.integers(0, radius + 1, shape_count))[:, None, None]
    )
    return {
        "latents": torch.randn(2, feature_dim, height, width, generator=generator),
        "kernels": F.normalize(kernels, dim=(1, 2)),
        "codes": torch.randn(int(rng.integers(1, 300)), feature_dim, generator=generator),
        "counts": torch.tensor([max_count, int(rng.integers(0, max_count))]),
        "max_count": max_count,
        "candidate_count": int(rng.integers(1, 6)),
    }


def render_atoms(kernels, height, width):
    """Return every atom as a float64 map, [h * w * S, h, w]."""
    impulses = torch.eye(height * width, dtype=torch.float64).view(-1, 1, height, width)
    return F.conv_transpose2d(impulses, kernels.double()[None], padding=kernels.shape[1] // 2).flatten(0, 1)


def assert_greedy_choices(problem, result, tolerance=1e-3):
    """Replay `result` on an explicit residual. Each choice must be optimal up to rounding."""
    atoms, codes = render_atoms(problem["kernels"], *problem["latents"].shape[2:]), problem["codes"].double()
    for image, count in enumerate(problem["counts"].tolist()):
        residual = problem["latents"][image].double()
        norms = atoms.square().sum(dim=(1, 2))
        for step in range(count):
            correlations = torch.einsum("ahw,dhw->ad", atoms, residual)
            energies = correlations.square().sum(dim=1) / norms
            gains = 2 * correlations @ codes.T - norms[:, None] * codes.square().sum(dim=1)
            atom, index = int(result.atoms[image, step]), int(result.indices[image, step])
            threshold = energies.topk(min(problem["candidate_count"], len(energies))).values[-1]
            assert energies[atom] >= threshold - tolerance
            assert (
                gains[atom, index]
                >= gains[(energies > threshold + tolerance) | (torch.arange(len(norms)) == atom)].max() - tolerance
            )
            torch.testing.assert_close(
                result.targets[image, step].double(), correlations[atom] / norms[atom], atol=1e-3, rtol=1e-3
            )
            residual = residual - codes[index][:, None, None] * atoms[atom]
        assert not any(part[image, count:].any() for part in result)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_each_step_makes_the_greedy_choice(backend, seed):
    problem = make_problem(seed)
    assert_greedy_choices(problem, run_pursuit(**problem, backend=backend))


@pytest.mark.parametrize("seed", range(4))
def test_the_interpreted_triton_kernel_makes_the_greedy_choice(seed):
    problem = make_problem(seed, max_count=4)
    assert_greedy_choices(problem, run_pursuit(**problem, backend="triton"))


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_each_step_on_cuda_makes_the_greedy_choice(backend, seed):
    problem = make_problem(seed)
    arguments = {name: value.cuda() if isinstance(value, torch.Tensor) else value for name, value in problem.items()}
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = run_pursuit(**arguments, backend=backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_greedy_choices(problem, type(result)(*(part.cpu() for part in result)))


def test_the_cpu_backend_equals_the_reference_without_ties():
    problem = make_problem(0) | {"latents": torch.randn(2, 8, 40, 37), "codes": torch.randn(64, 8)}
    problem["kernels"] = F.normalize(torch.rand(3, 5, 5), dim=(1, 2))
    for actual, expected in zip(run_pursuit(**problem), run_pursuit(**problem, backend="reference"), strict=True):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_ties_go_to_the_lowest_indices(backend):
    latents, kernels, codes = torch.ones(1, 1, 2, 70), torch.ones(2, 1, 1), torch.tensor([[3.0], [1.0], [1.0]])
    result = run_pursuit(latents, kernels, codes, torch.tensor([3]), 3, backend=backend)
    assert (result.atoms.tolist(), result.indices.tolist()) == ([[0, 2, 4]], [[1, 1, 1]])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf, 1e30])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter
def test_degenerate_latents_give_valid_indices(backend, value):
    result = run_pursuit(
        torch.full((1, 2, 3, 3), value), torch.ones(2, 3, 3), torch.randn(5, 2), torch.tensor([3]), 3, backend=backend
    )
    assert set(result.atoms[0].tolist()) <= set(range(18)) and set(result.indices[0].tolist()) <= set(range(5))


def test_the_result_does_not_depend_on_the_thread_count():
    problem, thread_count = make_problem(3), torch.get_num_threads()
    try:
        results = [(torch.set_num_threads(count), run_pursuit(**problem))[1] for count in (1, 2)]
    finally:
        torch.set_num_threads(thread_count)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("latents", torch.zeros(2, 3, 4)),
        ("kernels", torch.ones(2, 4, 4)),
        ("codes", torch.zeros(4, 99)),
        ("counts", torch.tensor([1])),
        ("backend", "cuda"),
        ("max_count", -1),
    ],
)
def test_invalid_arguments_are_named(name, value):
    with pytest.raises(InputError, match=f"{name} must be"):
        run_pursuit(**make_problem(0) | {name: value})
