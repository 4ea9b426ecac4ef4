"""Matching pursuit: approximate a latent map by a sum of atoms, each multiplied by a code."""

from gaussiantoken.ops.pursuit.operator import PursuitResult, run_pursuit

__all__ = ["PursuitResult", "run_pursuit"]
