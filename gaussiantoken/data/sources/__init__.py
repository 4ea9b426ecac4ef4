"""Image sources, one module per container format."""
