"""Drawings, plots and figures. These modules return images, and do not write files."""
