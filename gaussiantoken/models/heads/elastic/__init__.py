"""A variable-count head that adds and moves Gaussians in rounds, after L2D2-GS (Song et al., 2026, arXiv 2606.29374).

Each encoder cell has a few slots for Gaussians, so the update network is convolutional and takes any image size.
"""
