"""Errors that the user can correct. The commands print them as one message, without a traceback."""


class InputError(ValueError):
    """A setting, tensor or file is invalid. The message names the cause."""


class WeightsUnavailableError(InputError):
    """A pretrained network could not be downloaded."""


class TrainingError(RuntimeError):
    """A run cannot continue. Its checkpoints are intact."""


class QualityWarning(UserWarning):
    """Some images do not reach a PSNR target, even at the full budget."""
