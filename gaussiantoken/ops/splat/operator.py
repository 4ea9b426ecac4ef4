"""`splat`, and the registration that lets autograd and torch.compile see the fused kernels as one operator."""

from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from gaussiantoken.errors import InputError
from gaussiantoken.ops.backends import TRITON_CAN_LAUNCH, Backend, check_backend
from gaussiantoken.ops.splat.reference import splat_reference
from gaussiantoken.utils.compat import is_functorch_differentiating
from gaussiantoken.utils.precision import disable_autocast
from gaussiantoken.utils.tracing import is_traced
from gaussiantoken.utils.validation import check_size_type, describe_value


def splat(
    means: Tensor,
    scales: Tensor,
    rotations: Tensor,
    features: Tensor,
    size: tuple[int, int],
    backend: Backend | None = None,
) -> Tensor:
    """Sum K Gaussians, each multiplied by its feature vector, at the cell centers of an h x w feature map.

    The result is differentiable with respect to all four tensors. Second derivatives need `backend="reference"`.

    Args:
        means: Float [B, K, 2], the centers (x, y) in cells. x points right and y down; the first cell's center is
            (0.5, 0.5).
        scales: Float [B, K, 2], the standard deviations along each Gaussian's two axes, in cells.
        rotations: Float [B, K], in radians, counter-clockwise on screen.
        features: Float [B, K, D].
        size: The feature map's (h, w).
        backend: "reference", "cpu" or "triton". By default, CPU tensors use the numba kernels, and CUDA tensors the
            Triton kernels if Triton and a C compiler are installed. All other inputs, and float64, use the reference.
            So do the derivatives of `torch.func`, and `torch.export`, whose graph must run without Python.

    Returns:
        The feature map [B, D, h, w]: float64 if any input is, and otherwise float32, also under autocast.

    Raises:
        InputError: A tensor has the wrong shape, dtype or device, `size` is not two positive integers, or `backend` is
            unknown or does not support the inputs.
    """
    tensors = (means, scales, rotations, features)
    _check_arguments(*tensors, size)
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    backend = _choose_backend(backend, means.device, dtype)
    means, scales, rotations, features = (tensor.to(dtype).contiguous() for tensor in tensors)
    if backend == "reference":
        with disable_autocast(means.device):
            return splat_reference(means, scales, rotations, features, *size)
    operator = torch.ops.gaussiantoken.splat if is_traced(features) else _SplatFunction.apply
    return operator(means, scales, rotations, features, *size, backend)


def _check_arguments(means: Tensor, scales: Tensor, rotations: Tensor, features: Tensor, size: Any) -> None:
    tensors_by_name = {"means": means, "scales": scales, "rotations": rotations, "features": features}
    for name, tensor in tensors_by_name.items():
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            raise InputError(f"{name} must be a floating-point tensor, not {describe_value(tensor)}")
        if tensor.device != means.device:
            raise InputError(f"{name} is on {tensor.device} but means is on {means.device}")
    if features.ndim != 3:
        raise InputError(f"features must be [B, K, D], not {list(features.shape)}")
    for name, trailing_shape in (("means", [2]), ("scales", [2]), ("rotations", [])):
        expected, actual = [*features.shape[:2], *trailing_shape], list(tensors_by_name[name].shape)
        if actual != expected:
            raise InputError(f"{name} must be {expected} for features [B, K, D] = {list(features.shape)}, not {actual}")
    check_size_type(size)


def _choose_backend(backend: Backend | None, device: torch.device, dtype: torch.dtype) -> Backend:
    if backend is None:
        if torch.compiler.is_exporting() or is_functorch_differentiating():
            return "reference"
        if dtype == torch.float32 and device.type == "cpu":
            return "cpu"
        return "triton" if dtype == torch.float32 and device.type == "cuda" and TRITON_CAN_LAUNCH else "reference"
    check_backend(backend, device)
    if backend != "reference" and dtype == torch.float64:
        raise InputError(f"the {backend} backend computes in float32; float64 needs backend='reference'")
    if backend != "reference" and is_functorch_differentiating():  # a custom operator's tangents would be zero
        raise InputError(f"the derivatives of torch.func need backend='reference', not {backend!r}")
    return backend


@cache
def _import_kernels(backend: str) -> Any:
    # numba and Triton are slow to import, and a process seldom needs both.
    return import_module(f"gaussiantoken.ops.splat.{backend}_kernels")


def _allocate_feature_map(*arguments: Any) -> Tensor:
    *_, features, height, width, _backend = arguments
    return features.new_empty(features.shape[0], features.shape[2], height, width)


def _allocate_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    _grad_map, *gaussians, _backend = arguments
    return tuple(torch.empty_like(tensor, memory_format=torch.contiguous_format) for tensor in gaussians)


def _run_forward(*arguments: Any) -> Tensor:
    *gaussians, _, _, backend = arguments
    feature_map = _allocate_feature_map(*arguments)
    _import_kernels(backend).forward(*(tensor.contiguous() for tensor in gaussians), feature_map)
    return feature_map


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, backend = arguments
    gradients = _allocate_gradients(*arguments)
    _import_kernels(backend).backward(*(tensor.contiguous() for tensor in tensors), *gradients)
    return gradients


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.backend = inputs[-1]


def _compute_gradients(ctx: Any, grad_map: Tensor) -> tuple[Tensor | None, ...]:
    return *torch.ops.gaussiantoken.splat_backward(grad_map, *ctx.saved_tensors, ctx.backend), None, None, None


def _reject_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise InputError("second derivatives of splat need backend='reference', or torch.func's transforms")


class _SplatFunction(torch.autograd.Function):
    """The operator without the dispatcher, whose overhead on a GPU exceeds the kernel time."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _save_inputs(ctx, arguments, None)
        return _run_forward(*arguments)

    @staticmethod
    def backward(ctx: Any, grad_map: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # the registered operator raises an error if a second derivative is computed
            return _compute_gradients(ctx, grad_map)
        return *_run_backward(grad_map, *ctx.saved_tensors, ctx.backend), None, None, None


# `torch.library.custom_op` would do the same, but its first call imports the compiler, which takes a second.
_GAUSSIAN_SCHEMA = "Tensor means, Tensor scales, Tensor rotations, Tensor features"
torch.library.define(
    "gaussiantoken::splat", f"({_GAUSSIAN_SCHEMA}, SymInt height, SymInt width, str backend) -> Tensor"
)
torch.library.define(
    "gaussiantoken::splat_backward",
    f"(Tensor grad_map, {_GAUSSIAN_SCHEMA}, str backend) -> (Tensor, Tensor, Tensor, Tensor)",
)
torch.library.impl("gaussiantoken::splat", ("cpu", "cuda"), _run_forward)
torch.library.impl("gaussiantoken::splat_backward", ("cpu", "cuda"), _run_backward)
torch.library.register_fake("gaussiantoken::splat", _allocate_feature_map)
torch.library.register_fake("gaussiantoken::splat_backward", _allocate_gradients)
torch.library.register_autograd("gaussiantoken::splat", _compute_gradients, setup_context=_save_inputs)
torch.library.register_autograd("gaussiantoken::splat_backward", _reject_second_derivative)
