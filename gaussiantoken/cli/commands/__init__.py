"""Each command's options and handler. Handlers import their jobs when they run, so `--help` does not import torch."""
