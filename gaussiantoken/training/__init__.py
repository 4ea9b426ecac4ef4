"""Tokenizer training. The entry point is `train` in `loop.py`."""

from gaussiantoken.training.loop import train

__all__ = ["train"]
