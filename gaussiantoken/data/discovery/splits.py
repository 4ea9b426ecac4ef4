"""The interface of a job's data: its splits, and the choice among them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from gaussiantoken.data.discovery.split_names import SPLIT_WORDS, STANDARD_NAMES
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.errors import InputError

SPLIT_ORDER = ("train", "val", "test")
TRAINING_SPLITS = ("train",)
# Papers report the val split of ImageNet and Mini-ImageNet, and the test split of data sets without a val split.
EVALUATION_SPLITS = ("val", "test")


class DataSplits(ABC):
    name: str  # for messages

    @property
    @abstractmethod
    def splits(self) -> list[str | None]:
        """The names of the splits, or [None] if there are none."""

    @abstractmethod
    def open_split(self, split: str | None, *, with_labels: bool = True) -> ImageSource:
        """Open one of `splits`."""

    @abstractmethod
    def open_evaluation_files(self) -> list[ImageSource]:
        """Return the evaluation splits whose copies training must exclude."""

    @abstractmethod
    def log_omissions(self) -> None:
        """Log the parts of the data that no split uses."""

    @abstractmethod
    def _get_split_hint(self) -> str:
        """Return how to select images regardless of their split's name."""

    def choose_split(self, requested_splits: Sequence[str]) -> str | None:
        for split in (*requested_splits, None):
            if split in self.splits:
                return split
        raise InputError(
            f"{self.name} has no {' or '.join(requested_splits)} split, only {', '.join(map(str, self.splits))}; "
            f"{self._get_split_hint()}"
        )

    def resolve_split(self, name: str) -> str | None:
        """Return the split for the user's `name`, where "all" selects data without splits."""
        if name not in (*STANDARD_NAMES, "all"):
            raise InputError(f"unknown split {name!r}: choose from train, val, test, or all for data without splits")
        if name == "all" and len(self.splits) == 1:
            return self.splits[0]
        split = self.choose_split([SPLIT_WORDS.get(name, name)])
        if split is None:
            raise InputError(f"{self.name} has no splits, so it has no {name} split")
        return split
