"""Reconstruction metrics of a tokenizer on a data set. docs/evaluation.md specifies the protocols."""

from gaussiantoken.evaluation.evaluator import evaluate
from gaussiantoken.evaluation.reconstruction_files import Reconstructions

__all__ = ["Reconstructions", "evaluate"]
