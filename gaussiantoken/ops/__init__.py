"""Fused operators, each with a plain PyTorch reference."""
