"""Contexts that make computations independent of the caller's precision and autograd settings."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

_BACKENDS: Any = torch.backends
# Each may run float32 operations in TF32 or bf16. cuDNN's convolutions do so by default.
_OPERATION_SETTINGS = (_BACKENDS.cudnn.conv, _BACKENDS.cuda.matmul, _BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.matmul)


class _TF32Guard:
    """The settings are process-wide, so the first thread to enter overrides them and the last to exit restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0
        self._overridden: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        with self._lock:
            self._depth += 1
            for setting in _OPERATION_SETTINGS:
                if (precision := setting.fp32_precision) not in ("ieee", "none"):
                    self._overridden.append((setting, precision))
                    setting.fp32_precision = "ieee"

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._depth -= 1
            while not self._depth and self._overridden:
                setting, precision = self._overridden.pop()
                setting.fp32_precision = "none"  # an inherited value must keep following its parent setting
                if setting.fp32_precision != precision:
                    setting.fp32_precision = precision


_TF32_GUARD = _TF32Guard()


def disable_tf32() -> AbstractContextManager[None]:
    """Run float32 convolutions and matrix products in IEEE float32. Operations under autocast are not affected.

    A compiled or exported graph cannot hold these process-wide settings, so it follows the caller's.
    """
    return nullcontext() if torch.compiler.is_compiling() else _TF32_GUARD


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


@contextmanager
def enforce_float32(device: torch.device) -> Iterator[None]:
    """Disable TF32, autocast and gradients."""
    with disable_tf32(), disable_autocast(device), torch.no_grad():
        yield


@contextmanager
def default_to_float32() -> Iterator[None]:
    """Make float32 torch's default dtype. That setting is process-wide, so it is only touched if it differs."""
    previous = torch.get_default_dtype()
    if previous == torch.float32:
        yield
        return
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


@contextmanager
def exit_inference_mode() -> Iterator[None]:
    """Replace inference mode by `no_grad`. Tensors created in inference mode can never take part in autograd."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield
