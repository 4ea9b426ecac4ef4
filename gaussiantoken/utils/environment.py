"""The launcher's environment variables. This module does not import torch, so `--help` can use it."""

import os


def get_world_size() -> int:
    """Return the number of ranks that the launcher started, or 1 without a launcher."""
    return int(os.environ.get("WORLD_SIZE", 1))


def is_main_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"
