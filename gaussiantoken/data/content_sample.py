"""Detect a change in data whose images are named by index, so that their names cannot reveal it."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from gaussiantoken.data.fingerprints import ContentIndex

MAX_SAMPLE_COUNT = 4096  # of a source that is too large to read in full at every resume


class ContentSample(NamedTuple):
    """The fingerprints of every `stride`-th image, of `image_count` images."""

    image_count: int
    stride: int
    fingerprints: np.ndarray

    @classmethod
    def from_index(cls, content_index: ContentIndex) -> Self:
        count = len(content_index.source)
        stride = 1 if content_index.is_small else math.ceil(count / MAX_SAMPLE_COUNT)
        return cls(count, stride, content_index.get_fingerprints(np.arange(0, count, stride)))

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        return cls(state["count"], state["stride"], state["fingerprints"].numpy().view(np.uint64))

    def state_dict(self) -> dict[str, Any]:
        fingerprints = torch.from_numpy(self.fingerprints.view(np.int64).copy())
        return {"count": self.image_count, "stride": self.stride, "fingerprints": fingerprints}

    def describe_difference(self, content_index: ContentIndex) -> str | None:
        """Return how the source of `content_index` differs from the sampled one, or None if it does not."""
        source, indices = content_index.source, np.arange(0, self.image_count, self.stride)
        if len(source) != self.image_count:
            return f"it had {self.image_count:,} images, and data has {len(source):,}"
        changed = indices[content_index.get_fingerprints(indices) != self.fingerprints]
        if not len(changed):
            return None
        return f"{len(changed):,} of {len(indices):,} compared images differ, such as {source.get_location(changed[0])}"
