"""Gradients to the inputs of a network, without gradients to its parameters."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _DetachParameters(TorchFunctionMode):
    """Unlike `requires_grad_` and `functional_call`, a mode does not modify the module, which threads may share."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.inputs = inputs  # the caller's own tensors may be instances of `nn.Parameter` too

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*map(self._detach, args), **{key: self._detach(value) for key, value in (kwargs or {}).items()})

    def _detach(self, value: Any) -> Any:
        is_weight = isinstance(value, nn.Parameter) and not any(value is tensor for tensor in self.inputs)
        return value.detach() if is_weight else value


def track_input_gradients(inputs: list[Tensor | None]) -> AbstractContextManager[Any]:
    """Treat parameters as constants, so that a result requires gradients if and only if one of `inputs` does."""
    tracked = [tensor for tensor in inputs if tensor is not None and tensor.requires_grad]
    return _DetachParameters(tracked) if tracked and torch.is_grad_enabled() else torch.no_grad()


def copy_inference_tensor(tensor: Tensor) -> Tensor:
    """Return a tensor that autograd may save, which one from `torch.inference_mode` is not."""
    is_unsavable = not torch.compiler.is_compiling() and torch.is_grad_enabled() and tensor.is_inference()
    return tensor.clone() if is_unsavable else tensor
