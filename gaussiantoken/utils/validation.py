"""Validation of arguments: images, sizes, indices, budgets, dtypes and devices."""

import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gaussiantoken.errors import InputError

MAX_PIXELS = 50_000_000
MAX_PADDED_PIXELS = 2 * MAX_PIXELS  # padding to whole tiles multiplies the area of a thin image
EXPECTED_IMAGES = "images must be a float tensor [B, 3, H, W] with values in [-1, 1]"
# These admit the overshoot of resampling, and of a generator in training, but reject pixel values from 0 to 255.
MAX_ENCODE_MAGNITUDE = 2.0
MAX_FORWARD_MAGNITUDE = 16.0
WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class AllocationLimit(TorchFunctionMode):
    """Raise `InputError(message)` before torch's factory functions allocate more than `max_elements` in this thread.

    Instantiating on the meta device would also find a model's size, but it imports torch._dynamo, which takes seconds.
    """

    FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)

    def __init__(self, max_elements: int, message: str) -> None:
        super().__init__()
        self.remaining, self.message = max_elements, message

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.FACTORIES and args:
            self.remaining -= math.prod(args if isinstance(args[0], int) else args[0])
            if self.remaining < 0:
                raise InputError(self.message)
        return func(*args, **(kwargs or {}))


def describe_value(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return "None" if value is None else type(value).__name__


def is_integer_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and not (
        value.is_floating_point() or value.is_complex() or value.dtype == torch.bool
    )


def _is_integer(value: object) -> bool:
    return isinstance(value, (int, np.integer, torch.SymInt)) and not isinstance(value, bool)


def check_size_type(size: Any) -> None:
    is_pair = isinstance(size, (tuple, list)) and len(size) == 2
    if not is_pair or not all(_is_integer(side) and side > 0 for side in size):
        raise InputError(f"size must be (height, width), two positive integers, not {size!r:.80}")


def check_size(size: Any, limit: int = MAX_PIXELS) -> None:
    check_size_type(size)
    if size[0] > limit // size[1]:  # the product of two numpy integers could overflow
        raise InputError(f"{size[1]} x {size[0]} pixels exceeds the limit of {limit:,} in one image")


def parse_side(size: Any) -> int:
    if not _is_integer(size) or not 0 < size <= math.isqrt(MAX_PIXELS):
        raise InputError(f"size must be None or an integer from 1 to {math.isqrt(MAX_PIXELS)}, not {size!r:.80}")
    return int(size)


def parse_count(name: str, value: Any, minimum: int) -> int | None:
    """Validate an optional integer argument."""
    if value is not None and not (_is_integer(value) and value >= minimum):
        raise InputError(f"{name} must be None or an integer of at least {minimum}, not {value!r:.80}")
    return None if value is None else int(value)


def parse_strings(name: str, values: Any) -> list[str]:
    """Validate a collection of strings. A single string would otherwise be read as its characters."""
    is_collection = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping)
    values = list(values) if is_collection else values
    if not is_collection or not all(isinstance(value, str) for value in values):
        raise InputError(f"{name} must be a list of strings, not {values!r:.80}")
    return values


def resolve_weight_dtype(dtype: Any, torch_dtype: Any) -> torch.dtype | None:
    """Validate `dtype` and its alias `torch_dtype`, and return the one that is not None."""
    for name, value in (("dtype", dtype), ("torch_dtype", torch_dtype)):
        if value is not None and value not in WEIGHT_DTYPES:
            raise InputError(f"{name} must be one of {', '.join(map(str, WEIGHT_DTYPES))}, not {value!r:.80}")
    if dtype is not None and torch_dtype not in (None, dtype):
        raise InputError(f"torch_dtype is an alias of dtype, so it must be None or {dtype}, not {torch_dtype}")
    return dtype or torch_dtype


def parse_device(device: Any) -> torch.device:
    """Return `device` as a `torch.device` on which this process can allocate."""
    try:
        return torch.empty(0, device=torch.device(device)).device
    except Exception as error:  # the type depends on the backend, and includes AssertionError and ImportError
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"device must be an available device, such as 'cpu' or 'cuda:0', not {device!r:.80}: {reason:.200}"
        ) from error


def check_has_data(name: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise InputError(f"{name} must be on a device that holds data, such as cpu or cuda, not on meta")


def get_header_integer(header: Any, name: str, low: int, high: int) -> int:
    """Return `header[name]` from a file's JSON, which must be an integer from `low` to `high`."""
    if type(value := header[name]) is not int or not low <= value <= high:
        raise InputError(f"{name} must be an integer from {low} to {high:,}, not {value!r:.40}")
    return value


def get_image_size(images: Tensor) -> tuple[int, int]:
    return images.shape[2], images.shape[3]


def check_psnr(psnr: Any) -> float:
    if isinstance(psnr, bool) or not isinstance(psnr, Real) or not 0 < float(psnr) < math.inf:
        raise InputError(f"psnr must be a number of decibels above zero, not {psnr!r}")
    return float(psnr)


def get_index_byte_count(codebook_size: int) -> int:
    return max(1, -(-(codebook_size - 1).bit_length() // 8))


def check_index_range(name: str, indices: Tensor, stop: int) -> None:
    if (is_outside := (indices < 0) | (indices >= stop)).any():
        raise InputError(f"{name} must lie in 0 to {stop - 1}, but one is {indices[is_outside][0]}")


def check_images(images: Tensor, max_magnitude: float, allow_nan: bool) -> None:
    if not isinstance(images, Tensor):
        raise InputError(f"{EXPECTED_IMAGES}, not {describe_value(images)}")
    if not images.is_floating_point():
        raise InputError(f"{EXPECTED_IMAGES}, not {describe_value(images)}: for 0 to 255, use images / 127.5 - 1")
    if images.ndim != 4 or images.shape[1] != 3:
        hint = ": add a batch axis with images[None]" if images.ndim == 3 and images.shape[0] == 3 else ""
        hint = ": for channels last, use images.movedim(-1, -3)" if images.shape[-1:] == (3,) else hint
        raise InputError(f"{EXPECTED_IMAGES}, not {describe_value(images)}{hint}")
    check_size(tuple(images.shape[2:]))
    if torch.compiler.is_compiling() or not len(images):
        return
    check_has_data("images", images)
    low, high = (float(extreme) for extreme in images.detach().aminmax())
    if low < -max_magnitude or high > max_magnitude:
        raise InputError(
            f"{EXPECTED_IMAGES}, but these span {low:.4g} to {high:.4g}: for 0 to 255, use images / 127.5 - 1"
        )
    if not (allow_nan or low <= high):
        raise InputError(f"{EXPECTED_IMAGES}, but these contain NaN")


def check_latents(latents: Tensor, count: int, width: int) -> None:
    if not isinstance(latents, Tensor) or not latents.is_floating_point() or latents.shape[1:] != (count, width):
        raise InputError(
            f"latents must be a float tensor [B, {count}, {width}] at this size, not {describe_value(latents)}: pass "
            "size=(H, W) for another image size"
        )
    if torch.compiler.is_compiling():
        return
    check_has_data("latents", latents)
    if not latents.isfinite().all():
        raise InputError("the latents contain NaN or infinity")


def parse_budget(budget: Any, image_count: int | None = None) -> Tensor:
    """Return `budget` as an int64 scalar. With `image_count` it may hold a count per image, and is [image_count]."""
    counts = np.asarray(budget.cpu() if is_integer_tensor(budget) else None if isinstance(budget, Tensor) else budget)
    is_integer = counts.dtype.kind in "iu" or type(budget) is int or not counts.size
    if not is_integer or counts.shape not in ((), (image_count,)):
        actual = repr(budget) if isinstance(budget, float | str | bool) else describe_value(budget)
        alternative = "" if image_count is None else f", or one for each of the {image_count} images"
        raise InputError(f"budget must be an integer{alternative}, not {actual}")
    if any(abs(count) >= 1 << 63 for count in counts.reshape(-1).tolist()):
        raise InputError("budget must be a 64-bit integer")
    return torch.tensor(counts.astype(np.int64)).expand(() if image_count is None else (image_count,))


def check_budget(budget: Any, count_range: range, size: tuple[int, int], image_count: int | None = None) -> Tensor:
    """`parse_budget`, which also requires every count to be in the `count_range` of an image of `size`."""
    counts = parse_budget(budget, image_count)
    if outside := [count for count in counts.reshape(-1).tolist() if count not in count_range]:
        raise InputError(
            f"at {size[1]} x {size[0]} pixels the budget must be from {count_range[0]} to {count_range[-1]} Gaussians, "
            f"not {outside[0]}"
        )
    return counts
