"""Tensors and sizes under torch.compile and torch.export."""

import torch
from torch import Tensor

from gaussiantoken.utils.compat import is_functorch_active


def is_traced(tensor: Tensor) -> bool:
    """Whether torch must see every operation on `tensor`, so that its memory must not be read directly."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_functorch_active():
        return True
    return type(tensor) is not Tensor or tensor.is_meta


def is_dynamic(size: int) -> bool:
    """Whether `size` is symbolic. A loop or a branch on it would specialize the graph to its current value."""
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # it imports sympy, which takes a second

    return not has_static_value(size)


def get_chunking_batch_size(batch_size: int) -> int:
    """Return the batch size by which to divide a memory limit. With a dynamic one, the limit applies to each image."""
    return 1 if is_dynamic(batch_size) else max(1, batch_size)
