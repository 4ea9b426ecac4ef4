"""The `gaussiantoken` command-line interface."""

from gaussiantoken.cli.main import main

__all__ = ["main"]
