"""`run_pursuit`: argument validation, the atoms' norms, and its registration as one operator."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from gaussiantoken.errors import InputError
from gaussiantoken.ops.backends import Backend, check_backend
from gaussiantoken.ops.pursuit.state import PursuitResult, SearchState, compute_squared_norms
from gaussiantoken.utils.precision import enforce_float32
from gaussiantoken.utils.validation import describe_value

MODULES = {"reference": "reference", "cpu": "cpu_kernels", "triton": "triton_kernels"}


def run_pursuit(
    latents: Tensor,
    kernels: Tensor,
    codes: Tensor,
    counts: Tensor,
    max_count: int,
    candidate_count: int = 4,
    backend: Backend = "cpu",
) -> PursuitResult:
    """Greedily choose the (atom, code) pairs that most reduce the squared error to `latents`.

    An atom is a kernel centered on a cell and clipped to the map. Each step takes the `candidate_count` atoms that
    could reduce the error most, finds the best code for each, and keeps the best pair. Ties go to the lowest atom index
    among candidates, to the lowest code index, and to the earliest candidate. No step depends on `counts`, so a
    smaller count gives a prefix. There are no gradients.

    Args:
        latents: Float [B, D, h, w].
        kernels: Float [S, 2R + 1, 2R + 1], each nonzero at its center.
        codes: Float [N, D].
        counts: int64 [B], the number of steps for each image. Values above `max_count` are clamped.
        max_count: K, the length of the result.
        candidate_count: Atoms that each step compares.
        backend: "reference", "cpu" or "triton". "cpu" copies tensors of another device to the host and back. The
            other two never synchronize with the host.

    Returns:
        The atoms, their codes and their unquantized coefficients. Non-finite latents give valid indices.

    Raises:
        InputError: If the shapes or devices do not match, a count is negative, or `backend` is unavailable.
    """
    _check_arguments(latents, kernels, codes, counts)
    check_backend(backend, torch.device("cpu") if backend == "cpu" else latents.device)
    if max_count < 0 or candidate_count < 1:
        raise InputError(f"max_count must be at least 0 and candidate_count 1, got {max_count} and {candidate_count}")
    latents, kernels, codes = (tensor.detach().float() for tensor in (latents, kernels, codes))
    arguments = latents, kernels, codes, counts, max_count, candidate_count, backend
    return PursuitResult(*torch.ops.gaussiantoken.pursuit(*arguments))


def _allocate_result(*arguments: Any) -> tuple[Tensor, ...]:
    latents, _kernels, _codes, counts, max_count, _candidate_count, _backend = arguments
    shape = latents.shape[0], max_count
    return counts.new_zeros(shape), counts.new_zeros(shape), latents.new_zeros(*shape, latents.shape[1])


def _run_search(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, max_count, candidate_count, backend = arguments
    latents, kernels, codes, counts = (tensor.contiguous() for tensor in tensors)
    if backend == "cpu" and not latents.is_cpu:
        outputs = _run_search(*(tensor.cpu() for tensor in tensors), max_count, candidate_count, backend)
        return tuple(output.to(latents.device) for output in outputs)
    result = PursuitResult(*_allocate_result(*arguments))
    if result.atoms.numel():
        with enforce_float32(latents.device):
            inverse_norms = 1 / compute_squared_norms(kernels, *latents.shape[2:])
            state = SearchState(latents, inverse_norms, kernels, codes, counts.clamp(max=max_count))
            search = import_module(f"gaussiantoken.ops.pursuit.{MODULES[backend]}").search_atoms
            search(state, min(candidate_count, inverse_norms.numel()), result)
    return tuple(result)


def _check_arguments(latents: Tensor, kernels: Tensor, codes: Tensor, counts: Tensor) -> None:
    if latents.ndim != 4 or not latents.shape[1:].numel():
        raise InputError(f"latents must be [B, D, h, w], got {describe_value(latents)}")
    if kernels.ndim != 3 or not len(kernels) or kernels.shape[1] != kernels.shape[2] or kernels.shape[1] % 2 == 0:
        raise InputError(f"kernels must be [S, 2R + 1, 2R + 1], got {describe_value(kernels)}")
    if codes.shape[1:] != latents.shape[1:2] or not len(codes):
        raise InputError(f"codes must be [N, {latents.shape[1]}], got {describe_value(codes)}")
    if counts.shape != latents.shape[:1] or counts.dtype != torch.int64:
        raise InputError(f"counts must be int64 [{len(latents)}], got {describe_value(counts)}")
    if any(tensor.device != latents.device for tensor in (kernels, codes, counts)):
        raise InputError(f"kernels, codes and counts must be on the device of latents, {latents.device}")


torch.library.define(
    "gaussiantoken::pursuit",
    "(Tensor latents, Tensor kernels, Tensor codes, Tensor counts, SymInt max_count, "
    "int candidate_count, str backend) -> (Tensor, Tensor, Tensor)",
)
torch.library.impl("gaussiantoken::pursuit", "default", _run_search)
torch.library.register_fake("gaussiantoken::pursuit", _allocate_result)
