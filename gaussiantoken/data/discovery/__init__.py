"""Detect the splits, labels and container format of a data set. docs/data.md lists the rules."""

from gaussiantoken.data.discovery.dataset import DiscoveredData, open_source, open_split
from gaussiantoken.data.discovery.ranks import open_on_all_ranks
from gaussiantoken.data.discovery.splits import EVALUATION_SPLITS, TRAINING_SPLITS, DataSplits

__all__ = [
    "EVALUATION_SPLITS",
    "TRAINING_SPLITS",
    "DataSplits",
    "DiscoveredData",
    "open_on_all_ranks",
    "open_source",
    "open_split",
]
