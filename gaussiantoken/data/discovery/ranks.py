"""Open a job's data on every rank."""

import os
from collections.abc import Callable

from gaussiantoken.data.discovery.dataset import DiscoveredData
from gaussiantoken.data.discovery.map_style import DatasetSplits
from gaussiantoken.data.discovery.splits import DataSplits
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.data.spec import ImageData
from gaussiantoken.errors import InputError
from gaussiantoken.utils.distributed import DistributedContext


def open_on_all_ranks(
    data: ImageData, open_sources: Callable[[DataSplits], list[ImageSource]], distributed: DistributedContext
) -> list[ImageSource]:
    """Return the result of `open_sources` on every rank. Only rank 0 lists a path, and no dataset is pickled."""
    if isinstance(data, str | os.PathLike):
        return distributed.run_on_main_rank(lambda: open_sources(DiscoveredData(data)))
    sources = distributed.run_on_all_ranks(lambda: open_sources(DatasetSplits(data)))
    signatures = distributed.gather_objects([source.get_signature() for source in sources])
    if ranks := [rank for rank, signature in enumerate(signatures) if signature != signatures[0]]:
        raise InputError(
            f"data must be the same dataset on every rank, but rank {ranks[0]} has other images than rank 0. Pass all "
            "of it to each rank, and seed any shuffle or random_split"
        )
    return sources
