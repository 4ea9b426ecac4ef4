"""Precision, compilation and cuDNN settings of a training step."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from gaussiantoken.config.schema import Config
from gaussiantoken.errors import InputError
from gaussiantoken.ops.backends import TRITON_CAN_LAUNCH

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(setting: str, device: torch.device) -> str:
    """`auto` is the launcher's --mixed_precision if it has one, else bf16 on a GPU that has it, else fp32."""
    if setting != "auto":
        return setting
    launcher_precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if launcher_precision not in ("no", "bf16", "fp16"):
        raise InputError(f"the launcher asks for {launcher_precision}, but training runs in {', '.join(DTYPES)}")
    if launcher_precision != "no":
        return launcher_precision
    return "bf16" if _has_native_bf16(device) else "fp32"


def should_compile(config: Config, device: torch.device) -> bool:
    """By default only on a GPU, where fusing norms, activations and small layers outweighs the compile time."""
    if config.train.compile is not None:
        return config.train.compile
    takes_inner_gradients = config.loss.adaptive_gan or config.model.head_class.needs_gradients_to_encode
    return _has_native_bf16(device) and TRITON_CAN_LAUNCH and not takes_inner_gradients


@contextmanager
def autotune_convolutions() -> Iterator[None]:
    """Let cuDNN benchmark its algorithms. Every step has the same shapes, so it does that once."""
    previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous


def _has_native_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
