"""The `data` argument of a job, with the options that override discovery."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from gaussiantoken.errors import InputError


@runtime_checkable
class MapStyleDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


type DataLocation = str | os.PathLike[str]
type ImageData = DataLocation | MapStyleDataset | Mapping[str, MapStyleDataset]  # a mapping's keys name splits


@dataclass(frozen=True)
class DataSpec:
    """A data set with explicit splits or labels. It is accepted wherever the path of a data set is.

    Paths are resolved when a job opens the data set: relative to `root`, or else to the working directory.

    Args:
        root: The data set's directory or file, as for `--data`. Splits that are not given are discovered in it.
        train: The directory, glob or list file of the train split, as for `--train-data`. It disables discovery.
        validation: The same for the val split, as for `--val-data`. Its files are excluded from the train split.
        labels: A list file with an image name and a label in each row, as for `--labels`.

    Raises:
        InputError: `root`, `train` and `validation` are all None.
    """

    root: DataLocation | None = None
    train: DataLocation | None = None
    validation: DataLocation | None = None
    labels: DataLocation | None = None

    def __post_init__(self) -> None:
        if self.root is None and self.train is None and self.validation is None:
            raise InputError("no data was given: pass --data, or --train-data and --val-data")

    def __fspath__(self) -> str:
        return os.fspath(self.root or self.train or self.validation or "")

    def __str__(self) -> str:
        return os.fspath(self)
