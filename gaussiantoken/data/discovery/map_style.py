"""The splits of a map-style dataset, or of a mapping from split names to such datasets."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from gaussiantoken.data.discovery.split_names import SPLIT_WORDS, parse_split_name, split_into_words
from gaussiantoken.data.discovery.splits import EVALUATION_SPLITS, SPLIT_ORDER, DataSplits
from gaussiantoken.data.fingerprints import MAX_SCAN_COUNT
from gaussiantoken.data.omissions import format_names
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.data.sources.dataset import DatasetSource
from gaussiantoken.data.spec import MapStyleDataset
from gaussiantoken.errors import InputError

log = logging.getLogger(__name__)

SPLIT_ATTRIBUTES = ("split", "_split", "image_set")  # of Hugging Face's and torchvision's datasets


class DatasetSplits(DataSplits):
    """A mapping's keys name its splits. A single dataset has none, unless it declares that it is a val or test split.

    A declared train split counts as none, since Hugging Face gives that name to all unsplit data, and to both halves
    of its `train_test_split`.
    """

    def __init__(self, data: object) -> None:
        self.name, self._unused_keys = f"the {type(data).__name__}", []
        self._datasets: dict[str | None, MapStyleDataset]
        if isinstance(data, Mapping):
            keys = _assign_keys(data)
            self._unused_keys = [key for key in data if key not in keys.values()]
            self._datasets = {split: _check_map_style(data[key], f"data[{key!r}]") for split, key in keys.items()}
        else:
            dataset, declared_splits = _check_map_style(data, "data"), _list_declared_splits(data)
            self._datasets = {next((split for split in EVALUATION_SPLITS if split in declared_splits), None): dataset}

    @property
    def splits(self) -> list[str | None]:
        return [split for split in (None, *SPLIT_ORDER) if split in self._datasets]

    def open_split(self, split: str | None, *, with_labels: bool = True) -> ImageSource:
        """No job that takes a dataset uses labels, so the source has none."""
        source = DatasetSource(self._datasets[split], self.name + (f"'s {split} split" if split else ""))
        source.split = split
        details = f"{source.kind}, {f'{split} split' if split else 'no splits'}"
        source.description = f"{len(source):,} images in {self.name} ({details})"
        return source

    def open_evaluation_files(self) -> list[ImageSource]:
        splits = [split for split in EVALUATION_SPLITS if split in self._datasets]
        return [self.open_split(split) for split in splits if len(self._datasets[split]) <= MAX_SCAN_COUNT]

    def log_omissions(self) -> None:
        if self._unused_keys:
            log.warning("Skipped %s of %s: not a train, val or test split", format_names(self._unused_keys), self.name)

    def _get_split_hint(self) -> str:
        return 'a dict such as {"train": dataset} assigns a dataset to a split, whichever split it declares'


def _assign_keys(data: Mapping[Any, object]) -> dict[str, Any]:
    """Return the key of each split."""
    keys: dict[str, Any] = {}
    for key in data:
        if (name := parse_split_name(str(key))) is None:
            continue
        if name.split in keys:
            raise InputError(
                f"the {name.split} split of data may be {keys[name.split]!r} or {key!r}: pass only one of them"
            )
        keys[name.split] = key
    if not keys:
        raise InputError(f"data must have a key such as 'train', 'val' or 'test', but its keys are {list(data)!r:.80}")
    return keys


def _check_map_style(dataset: Any, parameter: str) -> MapStyleDataset:
    type_name = type(dataset).__name__
    expected = f"{parameter} must be a map-style dataset, with __len__ and __getitem__"
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, MapStyleDataset):
        hint = ", or a path" * (parameter == "data")
        if hasattr(dataset, "__iter__"):
            hint = ", because held-out images, resuming and ranks need random access"
        alternative = ": pass its .dataset" * hasattr(dataset, "dataset")
        raise InputError(f"{expected}{hint}, not {type_name}{alternative}")
    if isinstance(dataset, str | bytes | Mapping):
        raise InputError(f"{expected}, not {type_name}")
    if isinstance(dataset, Tensor | np.ndarray) and dataset.ndim != 4:
        raise InputError(f"{parameter} must be [N, C, H, W] or [N, H, W, C] as an array, not {list(dataset.shape)}")
    if not len(dataset):
        raise InputError(f"{parameter} must have at least one image, but the {type_name} is empty")
    return dataset


def _list_declared_splits(dataset: Any) -> set[str]:
    """Return the splits that the attributes of `dataset`, or of the datasets in it, name."""
    if isinstance(dataset, Subset):
        return _list_declared_splits(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return set().union(*map(_list_declared_splits, dataset.datasets))
    if getattr(dataset, "train", None) is False:
        return {"test"}
    values = (getattr(dataset, name, None) for name in SPLIT_ATTRIBUTES)
    names = [value for value in values if isinstance(value, str) or type(value).__module__.startswith("datasets.")]
    # An ImageFolder of a data set's root takes the split directories for classes.
    if isinstance(classes := getattr(dataset, "classes", None), list) and all(
        str(name).lower() in SPLIT_WORDS for name in classes
    ):
        names += classes
    return {SPLIT_WORDS[word] for name in names for word in split_into_words(str(name)) if word in SPLIT_WORDS}
