"""The backends that every operator has, and their requirements."""

import os
import shutil
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any, Literal, get_args

import torch

from gaussiantoken.errors import InputError

Backend = Literal["reference", "cpu", "triton"]

_HAS_TRITON = find_spec("triton") is not None
# Triton builds its launcher with a C compiler, which slim containers lack.
TRITON_CAN_LAUNCH = _HAS_TRITON and bool(os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"))
_BACKENDS = get_args(Backend)


def check_backend(backend: Backend, device: torch.device) -> None:
    if backend not in _BACKENDS:
        raise InputError(f"backend must be one of {', '.join(_BACKENDS)}, not {backend!r}")
    if backend == "cpu" and device.type != "cpu":
        raise InputError(f"the cpu backend needs CPU tensors, but these are on {device}")
    if backend == "triton" and not _HAS_TRITON:
        raise InputError("the triton backend needs the triton package, which is not installed")


def select_triton_device(device: torch.device) -> AbstractContextManager[Any]:
    """Return the context in which to launch a kernel on tensors of `device`."""
    import triton

    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise InputError(f"the triton backend needs CUDA tensors, but these are on {device}")
    return torch.cuda.device(device.index) if device.type == "cuda" else nullcontext()
