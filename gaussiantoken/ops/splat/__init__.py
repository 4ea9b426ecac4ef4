"""The splatting operator: a plain sum of 2D Gaussians on a feature map. docs/method.md gives the conventions."""

from gaussiantoken.ops.splat.operator import splat

__all__ = ["splat"]
