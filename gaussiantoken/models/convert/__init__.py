"""Reading the Lightning checkpoints of the paper's authors."""

from gaussiantoken.models.convert.checkpoint import (
    AUTHORS_CONFIG_FILE,
    CHECKPOINT_SUFFIX,
    list_checkpoints,
    read_checkpoint,
)

__all__ = ["AUTHORS_CONFIG_FILE", "CHECKPOINT_SUFFIX", "list_checkpoints", "read_checkpoint"]
