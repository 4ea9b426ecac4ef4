"""Validate the reconstructions that a caller's function returns."""

from torch import Tensor

from gaussiantoken.errors import InputError
from gaussiantoken.utils.validation import describe_value

# Decoders overshoot [-1, 1], which is clamped. An image may exceed MAX_MAGNITUDE only in isolated values.
MAX_MAGNITUDE, MAX_OUTLIER_FRACTION = 2.0, 0.01
# An output in [0, 1] has a mean squared error of at least this, unless its images are almost white.
MIN_UNIT_RANGE_ERROR = 0.05


def check_function_output(output: object, images: Tensor) -> None:
    """Require a float tensor with the shape and device of `images`, and values in about [-1, 1]."""
    expected = (
        f"the callable `tokenizer` must return a float tensor {list(images.shape)} on {images.device}, in [-1, 1]"
    )
    if not isinstance(output, Tensor):
        hint = ": return its .sample" * hasattr(output, "sample")
        raise InputError(f"{expected}, not {describe_value(output)}{hint}")
    if not output.is_floating_point() or output.shape != images.shape:
        raise InputError(f"{expected}, not {describe_value(output)}")
    if output.device != images.device:
        raise InputError(f"{expected}, not one on {output.device}")
    output = output.float()
    if not output.isfinite().all():
        raise InputError(f"{expected}, but its values include NaN or infinity")
    span = f"its values span {float(output.min()):.4g} to {float(output.max()):.4g}"
    if (output.abs() > MAX_MAGNITUDE).float().mean(dim=(1, 2, 3)).max() > MAX_OUTLIER_FRACTION:
        raise InputError(f"{expected}, but {span}: for 0 to 255, return images / 127.5 - 1; otherwise clamp them")
    if _is_in_unit_range(output, images):
        raise InputError(f"{expected}, but {span}, and match the images in [0, 1]: return 2 * images - 1")


def _is_in_unit_range(output: Tensor, images: Tensor) -> bool:
    """Return whether `output` is a poor reconstruction as it is, and a good one when mapped from [0, 1] to [-1, 1]."""
    error, mapped_error = (float((candidate - images).square().mean()) for candidate in (output, 2 * output - 1))
    return error > MIN_UNIT_RANGE_ERROR and 2 * mapped_error < min(error, float(images.var()))
