import math
import random
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec

import pytest
import torch
from packaging.version import Version

from benchmarks.splat_work import count_triton_blocks
from gaussiantoken import InputError, splat
from gaussiantoken.ops.splat import reference
from tests.helpers import compute_relative_error

NO_TRITON = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
HAS_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on the GPU itself")
BROKEN_INTERPRETER = pytest.mark.skipif(
    bool(find_spec("triton")) and version("triton").startswith("3.6") and Version(version("numpy")) >= Version("2.4"),
    reason="Triton 3.6's interpreter needs numpy below 2.4",
)
KERNEL_TARGETS = [
    pytest.param(("cpu", "cpu"), id="cpu"),
    pytest.param(("triton", "cpu"), id="interpreter", marks=[NO_TRITON, HAS_GPU, BROKEN_INTERPRETER]),
    pytest.param(("triton", "cuda"), id="cuda", marks=[NO_TRITON, pytest.mark.cuda]),
]
ALL_TARGETS = [pytest.param(("reference", "cpu"), id="reference"), *KERNEL_TARGETS]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, for infinite values in the interpreter


def make_gaussians(batch_size, count, channels, size):
    means = (torch.rand(batch_size, count, 2) * 1.2 - 0.1) * torch.tensor(size[::-1])
    scales = 0.3 + 2.7 * torch.rand(batch_size, count, 2)
    return [means, scales, 4 * torch.randn(batch_size, count), torch.randn(batch_size, count, channels)]


def compute_map_and_gradients(inputs, size, backend, device="cpu", dtype=torch.float32):
    inputs = [tensor.to(device, dtype).detach().requires_grad_() for tensor in inputs]
    feature_map = splat(*inputs, size, backend=backend)
    upstream = torch.randn(feature_map.shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)
    return [tensor.cpu() for tensor in (feature_map, *torch.autograd.grad(feature_map, inputs, upstream))]


def assert_matches_reference(inputs, size, target):
    references = compute_map_and_gradients(inputs, size, "reference", dtype=torch.float64)
    for actual, expected in zip(compute_map_and_gradients(inputs, size, *target), references, strict=True):
        assert actual.shape == expected.shape
        assert compute_relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_values_follow_the_documented_conventions(target):
    # At 45 degrees the long axis points up and to the right.
    inputs = [[[2.5, 3.5]]], [[[2.0, 0.5]]], [[math.pi / 4]], [[[3.0]]]
    feature_map = compute_map_and_gradients(map(torch.tensor, inputs), (6, 5), *target)[0][0, 0]
    assert feature_map[3, 2].item() == pytest.approx(3)
    assert feature_map[2, 3].item() == pytest.approx(3 * math.exp(-1 / 4))
    assert feature_map[4, 3].item() == pytest.approx(3 * math.exp(-4), rel=1e-5)


@pytest.mark.parametrize("chunk", [1 << 22, 20])
def test_reference_passes_gradcheck(chunk, monkeypatch):
    monkeypatch.setattr(reference, "WEIGHTS_PER_CHUNK", chunk)
    inputs = [tensor.double().requires_grad_() for tensor in make_gaussians(2, 3, 2, (3, 4))]
    assert torch.autograd.gradcheck(lambda *tensors: splat(*tensors, (3, 4)), inputs)


def test_reference_does_not_save_the_weights_for_backward(monkeypatch):
    monkeypatch.setattr(reference, "WEIGHTS_PER_CHUNK", 4096)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        splat(
            *(tensor.requires_grad_() for tensor in make_gaussians(1, 128, 2, (32, 32))), (32, 32), backend="reference"
        )
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved}
    assert 0 < sum(storages.values()) < 128 * 32 * 32


@pytest.mark.parametrize("target", KERNEL_TARGETS)
@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_match_the_reference(target, seed):
    random_integer = random.Random(seed).randint
    torch.manual_seed(seed)
    size = (random_integer(1, 30), random_integer(1, 30))
    inputs = make_gaussians(random_integer(1, 3), random_integer(4, 40), random_integer(1, 20), size)
    inputs[1] = 0.1 + 2.9 * torch.rand_like(inputs[1])
    assert_matches_reference(inputs, size, target)


@pytest.mark.parametrize("target", KERNEL_TARGETS)
@pytest.mark.parametrize("channels", [1, 3, 8, 257])
@pytest.mark.parametrize("count", [0, 1, 300])
def test_single_tile_maps_match_the_reference(target, channels, count):
    assert_matches_reference(make_gaussians(1, count, channels, (7, 8)), (7, 8), target)


@pytest.mark.parametrize("target", KERNEL_TARGETS)
@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 3, 0)])
def test_empty_inputs_match_the_reference(target, shape):
    assert_matches_reference(make_gaussians(*shape, (4, 5)), (4, 5), target)


@pytest.mark.parametrize("target", KERNEL_TARGETS)
def test_narrow_gaussians_far_from_the_origin_match_the_reference(target):
    inputs = make_gaussians(1, 16, 2, (3, 10))
    inputs[0][..., 0] += 1000
    inputs[1] = 0.1 + 0.2 * torch.rand(1, 16, 2)
    assert_matches_reference(inputs, (3, 1010), target)


@pytest.mark.parametrize("target", ALL_TARGETS)
@pytest.mark.parametrize("scale", [0.0, -1.5, 1e-30, 1e9, 1e30, math.inf])
@pytest.mark.parametrize("axes", [[0], [0, 1]])
def test_extreme_scales_match_the_reference(target, scale, axes):
    inputs = make_gaussians(1, 5, 2, (9, 12))
    inputs[1][0, 2, axes] = scale
    assert_matches_reference(inputs, (9, 12), target)


@pytest.mark.parametrize("target", ALL_TARGETS)
@pytest.mark.parametrize("offset", [-1e3, 1e6, 1e30, -3e37])
def test_out_of_bounds_means_give_zeros(target, offset):
    inputs = make_gaussians(2, 5, 2, (9, 12))
    inputs[0] += offset
    assert not any(tensor.any() for tensor in compute_map_and_gradients(inputs, (9, 12), *target))


@pytest.mark.parametrize("target", ALL_TARGETS)
@pytest.mark.parametrize("field", range(4))
def test_nan_propagates_only_within_its_image(target, field):
    inputs = make_gaussians(2, 5, 2, (9, 20))
    inputs[0][0, 3] = -500  # a fast path would skip this one
    inputs[field][0, 3] = math.nan
    feature_map, grad_means, *_ = compute_map_and_gradients(inputs, (9, 20), *target)
    assert feature_map[0].isnan().all()
    assert feature_map[1].isfinite().all() and grad_means[1].isfinite().all()


@pytest.mark.parametrize("target", KERNEL_TARGETS)
def test_kernels_write_exactly_their_output_buffers(target):
    backend, device = target
    kernels = import_module(f"gaussiantoken.ops.splat.{backend}_kernels")
    inputs = [tensor.to(device) for tensor in make_gaussians(2, 19, 17, (11, 13))]
    shapes = [(2, 17, 11, 13), *(tensor.shape for tensor in inputs)]
    padded = [torch.full((shape[0] + 2, *shape[1:]), math.nan, device=device) for shape in shapes]
    feature_map, *gradients = (tensor[1:-1] for tensor in padded)
    kernels.forward(*inputs, feature_map)
    kernels.backward(torch.ones_like(feature_map), *inputs, *gradients)
    for tensor in padded:
        assert tensor[1:-1].isfinite().all() and tensor[[0, -1]].isnan().all()


@pytest.mark.parametrize("target", KERNEL_TARGETS)
def test_results_are_bit_identical_for_any_thread_count(target):
    inputs, thread_count = make_gaussians(3, 30, 3, (20, 9)), torch.get_num_threads()
    results = []
    for count in (1, 2, 5):
        torch.set_num_threads(count)
        results.append(compute_map_and_gradients(inputs, (20, 9), *target))
        assert torch.get_num_threads() == count
    torch.set_num_threads(thread_count)
    assert all(torch.equal(*pair) for result in results[1:] for pair in zip(results[0], result, strict=True))


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_strided_inputs_under_autocast_give_the_float32_result(target):
    backend, device = target
    inputs = [tensor.to(device) for tensor in make_gaussians(2, 9, 3, (8, 8))]
    inputs[3] = inputs[3].bfloat16()
    strided = [tensor.transpose(0, 1).contiguous().transpose(0, 1) for tensor in inputs]
    with torch.autocast(device, torch.bfloat16):
        result = splat(*strided, (8, 8), backend=backend)
    assert result.dtype == torch.float32
    assert torch.equal(result, splat(*inputs[:3], inputs[3].float(), (8, 8), backend=backend))


@pytest.mark.parametrize("target", KERNEL_TARGETS)
def test_operator_passes_opcheck(target):
    backend, device = target
    inputs = [tensor.to(device).requires_grad_() for tensor in make_gaussians(2, 5, 3, (6, 7))]
    results = torch.library.opcheck(torch.ops.gaussiantoken.splat.default, (*inputs, 6, 7, backend))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_compiles_as_one_graph(target):
    backend, device = target
    torch.compiler.reset()
    compiler = "aot_eager" if backend == "reference" else "inductor"

    def compute_loss(*inputs):
        return splat(*inputs, (6, 7), backend=backend).square().sum()

    inputs = [tensor.to(device).requires_grad_() for tensor in make_gaussians(2, 5, 3, (6, 7))]
    compiled = torch.autograd.grad(torch.compile(compute_loss, fullgraph=True, backend=compiler)(*inputs), inputs)
    torch.testing.assert_close(compiled, torch.autograd.grad(compute_loss(*inputs), inputs))


@pytest.mark.parametrize("target", KERNEL_TARGETS[1:])
@pytest.mark.parametrize("seed", range(6))
def test_sorted_gaussians_of_all_sizes_match_the_reference(target, seed, monkeypatch):
    monkeypatch.setattr("gaussiantoken.ops.splat.triton_kernels.MAX_UNSORTED_COUNT", 0)
    torch.manual_seed(seed)
    size = [(1, 1), (8, 9), (3, 130), (70, 5), (33, 41), (17, 64)][seed]
    inputs = make_gaussians(2, 21, 3, size)
    inputs[1] = 0.3 * 60 ** (torch.rand(2, 21, 1).square() * torch.rand(2, 21, 2))
    inputs[0][0, 0], inputs[1][1, 0, 0], inputs[1][1, 1] = -1e30, math.inf, -1.5
    assert_matches_reference(inputs, size, target)


@pytest.mark.parametrize("target", KERNEL_TARGETS[1:])
@pytest.mark.parametrize("field", range(4))
def test_a_sorted_nan_reaches_every_cell_of_its_image(target, field, monkeypatch):
    monkeypatch.setattr("gaussiantoken.ops.splat.triton_kernels.MAX_UNSORTED_COUNT", 0)
    inputs = make_gaussians(2, 3, 2, (3, 60))
    inputs[0][0, 1], inputs[1][0, 1] = -500, 0.1
    inputs[field][0, 1] = math.nan
    feature_map = compute_map_and_gradients(inputs, (3, 60), *target)[0]
    assert feature_map[0].isnan().all() and feature_map[1].isfinite().all()


@NO_TRITON
@HAS_GPU
@BROKEN_INTERPRETER
def test_triton_work_grows_linearly_with_the_area():
    small, large = (count_triton_blocks((8, width), width, is_sorted=True) for width in (128, 512))
    assert all(large[name] < 4.8 * small[name] for name in ("forward", "backward"))


@pytest.mark.cuda
@pytest.mark.parametrize("count", [256, 5000])
def test_the_default_cuda_backend_does_not_synchronize(count):
    inputs = [tensor.cuda().requires_grad_() for tensor in make_gaussians(4, count, 8, (32, 32))]
    expected = splat(*inputs, (32, 32), backend="triton")
    expected.sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = splat(*inputs, (32, 32))
        result.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(result, expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"means": torch.zeros(2, 4, 3)}, r"means must be \[2, 4, 2\]"),
        ({"rotations": torch.zeros(2, 4, 1)}, r"rotations must be \[2, 4\]"),
        ({"features": torch.zeros(4, 3)}, r"features must be \[B, K, D\]"),
        ({"scales": torch.ones(2, 4, 2, dtype=torch.int64)}, "scales must be a floating-point"),
        ({"size": (0, 4)}, "two positive integers"),
        ({"size": 8}, "two positive integers"),
        ({"backend": "metal"}, "backend must be one of"),
    ],
)
def test_invalid_arguments_are_named_in_the_error(overrides, message):
    arguments = dict(zip(["means", "scales", "rotations", "features"], make_gaussians(2, 4, 3, (4, 4)), strict=True))
    with pytest.raises(InputError, match=message):
        splat(**{**arguments, "size": (4, 4), **overrides})


def test_vmap_gives_each_slice_its_own_map():
    *geometry, features = make_gaussians(2, 5, 3, (8, 8))
    mapped = torch.vmap(lambda slice_features: splat(*geometry, slice_features, (8, 8)))(
        torch.stack([features, -features])
    )
    torch.testing.assert_close(mapped[1], splat(*geometry, -features, (8, 8)))


@pytest.mark.parametrize("weights_per_chunk", [100, 1 << 23])
def test_functorch_derivatives_are_correct_or_refused(weights_per_chunk, monkeypatch):
    monkeypatch.setattr("gaussiantoken.ops.splat.reference.WEIGHTS_PER_CHUNK", weights_per_chunk)
    *geometry, features = make_gaussians(2, 5, 3, (8, 8))

    def render(features, backend=None):
        return splat(*geometry, features, (8, 8), backend)

    tangent = torch.randn_like(features)
    torch.testing.assert_close(torch.func.jvp(render, (features,), (tangent,))[1], render(tangent), atol=1e-4, rtol=0)
    gradient = torch.func.grad(lambda features: render(features).sum())(features)
    torch.testing.assert_close((gradient * tangent).sum(), render(tangent).sum(), atol=1e-3, rtol=1e-4)
    with pytest.raises(ValueError, match="need backend='reference', not 'cpu'"):
        torch.func.jvp(lambda features: render(features, "cpu"), (features,), (tangent,))
