"""Time `splat`, forward plus backward, against broadcast PyTorch and gsplat."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from benchmarks.memory import measure_peak_increase
from benchmarks.timing import BenchmarkContext, Workload
from gaussiantoken import splat

Operator = Callable[[Tensor, Tensor, Tensor, Tensor, tuple[int, int]], Tensor]

# B, K, D, h, w. The kernels were tuned on the first three.
SHAPES = [(64, 64, 3, 16, 16), (16, 256, 8, 32, 32), (4, 1024, 8, 64, 64), (1, 64, 8, 16, 16), (3, 700, 21, 45, 45)]
SHAPES += [(15, 270, 7, 31, 35), (17, 243, 9, 33, 29), (3, 1100, 7, 61, 67), (5, 950, 9, 65, 59)]
SMOKE_TEST_SHAPES = [(2, 8, 3, 8, 8)]
SCALING_SHAPES = [  # each second shape has ten times the Gaussians and the area
    [(64, 64, 3, 16, 16), (64, 640, 3, 40, 64)],
    [(16, 256, 8, 32, 32), (16, 2560, 8, 80, 128)],
    [(4, 1024, 8, 64, 64), (4, 10240, 8, 160, 256)],
]
GSPLAT_TILE_SIZE = 16


def splat_by_broadcasting(
    means: Tensor, scales: Tensor, rotations: Tensor, features: Tensor, size: tuple[int, int]
) -> Tensor:
    """Evaluate the formula by broadcasting, without the reference implementation's chunks and input guards."""
    dx = torch.arange(size[1], device=means.device) + 0.5 - means[..., 0, None, None]
    dy = torch.arange(size[0], device=means.device)[:, None] + 0.5 - means[..., 1, None, None]
    cos, sin = rotations.cos()[..., None, None], rotations.sin()[..., None, None]
    u, v = (dx * cos - dy * sin) / scales[..., 0, None, None], (dx * sin + dy * cos) / scales[..., 1, None, None]
    return torch.einsum("bkd,bkhw->bdhw", features, torch.exp(-0.5 * (u * u + v * v)))


def rasterize_with_gsplat(
    means: Tensor, scales: Tensor, rotations: Tensor, features: Tensor, size: tuple[int, int]
) -> Tensor:
    """Run gsplat's batched rasterizer without its 3D projection. It alpha-composites, whereas `splat` sums."""
    import gsplat

    cos, sin = rotations.cos(), rotations.sin()
    precision_u, precision_v = scales.pow(-2).unbind(-1)
    conics = torch.stack(
        [
            cos * cos * precision_u + sin * sin * precision_v,
            cos * sin * (precision_v - precision_u),
            sin * sin * precision_u + cos * cos * precision_v,
        ],
        -1,
    )
    rows, columns = (-(-side // GSPLAT_TILE_SIZE) for side in size)
    with torch.no_grad():
        variances = torch.stack(
            [cos * cos / precision_u + sin * sin / precision_v, sin * sin / precision_u + cos * cos / precision_v], -1
        )
        radii = (3.33 * variances.sqrt()).ceil().int()  # where its weights fall under 1/255
        _, keys, order = gsplat.isect_tiles(means, radii, torch.ones_like(rotations), GSPLAT_TILE_SIZE, columns, rows)
        offsets = gsplat.isect_offset_encode(keys, len(means), columns, rows)
    opacities = torch.full_like(rotations, 0.1)  # so that no cell saturates and skips its later Gaussians
    colors, _ = gsplat.rasterize_to_pixels(
        means, conics, features, opacities, size[1], size[0], GSPLAT_TILE_SIZE, offsets, order
    )
    return colors.permute(0, 3, 1, 2)


def wrap_per_image(operator: Operator) -> Operator:
    def apply_per_image(
        means: Tensor, scales: Tensor, rotations: Tensor, features: Tensor, size: tuple[int, int]
    ) -> Tensor:
        images = zip(means.split(1), scales.split(1), rotations.split(1), features.split(1), strict=True)
        return torch.cat([operator(*image, size) for image in images])

    return apply_per_image


def make_forward_backward(operator: Operator, shape: tuple[int, ...], device: torch.device) -> Workload:
    batch_size, count, channels, height, width = shape
    torch.manual_seed(0)
    means = torch.tensor([width, height]) * torch.rand(batch_size, count, 2)
    scales, rotations = 0.1 + 2.9 * torch.rand(batch_size, count, 2), torch.pi * torch.rand(batch_size, count)
    features = torch.randn(batch_size, count, channels)
    inputs = [tensor.to(device).requires_grad_() for tensor in (means, scales, rotations, features)]
    output_gradient = torch.randn(batch_size, channels, height, width, device=device)
    return lambda: torch.autograd.grad(operator(*inputs, (height, width)), inputs, output_gradient)


def compare_with_broadcast(context: BenchmarkContext) -> dict[str, Any]:
    operators = {"splat": splat, "broadcast": splat_by_broadcasting, "splat, per image": wrap_per_image(splat)}
    if context.device.type == "cpu" and not context.is_smoke_test:  # on a GPU, its time goes to the training steps
        torch._dynamo.config.recompile_limit = 2 * len(SHAPES)
        operators["broadcast, compiled"] = torch.compile(splat_by_broadcasting, dynamic=False)
    return _time_operators(context, operators)


def compare_with_gsplat(context: BenchmarkContext) -> dict[str, Any]:
    if context.device.type != "cuda" or find_spec("gsplat") is None:
        return {"not measured": "needs a CUDA device and gsplat 1.5, which builds with nvcc"}
    return _time_operators(
        context,
        {"splat": splat, "gsplat": rasterize_with_gsplat, "gsplat, per image": wrap_per_image(rasterize_with_gsplat)},
    )


def measure_scaling(context: BenchmarkContext) -> dict[str, Any]:
    """Measure time and memory for ten times the Gaussians on ten times the area."""
    results = {}
    for shapes in [SMOKE_TEST_SHAPES] if context.is_smoke_test else SCALING_SHAPES:
        workloads = {str(shape): make_forward_backward(splat, shape, context.device) for shape in shapes}
        results |= {
            name: row | {"megabytes": measure_peak_increase(workloads[name])}
            for name, row in context.time_workloads(workloads).items()
        }
    return results


def _time_operators(context: BenchmarkContext, operators: dict[str, Operator]) -> dict[str, Any]:
    return {
        str(shape): context.time_workloads(
            {name: make_forward_backward(operator, shape, context.device) for name, operator in operators.items()}
        )
        for shape in (SMOKE_TEST_SHAPES if context.is_smoke_test else SHAPES)
    }
