"""Write images in the format that ADM's evaluator reads: `arr_0`, uint8 [count, H, W, 3], in an npz file."""

import io
import math
import os
import shutil
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np

from gaussiantoken.errors import InputError
from gaussiantoken.evaluation.metrics import Metric, MetricContext
from gaussiantoken.evaluation.reconstruction import ReconstructedBatch
from gaussiantoken.utils.distributed import DistributedContext
from gaussiantoken.utils.outputs import OutputGroup, OutputKind

FILE_NAMES = ("reference.npz", "reconstructions.npz")
ARRAY_NAME = "arr_0.npy"
ZIP_COMMENT = b"gaussiantoken"  # identifies a file that this module wrote
COPY_BUFFER_SIZE = 1 << 20


class NpzWriter(Metric):
    """A metric with no values, which writes both files as a unit in a directory that all ranks share.

    Create it on all ranks. It holds its locks until `cleanup` exits. Each rank streams its images to its own part
    files, which `compute` concatenates.
    """

    def __init__(self, directory: str | os.PathLike[str], context: MetricContext, cleanup: ExitStack) -> None:
        self._distributed, size = context.distributed, context.batches.size
        self._shape = (len(context.indices), size, size, 3)
        kind = OutputKind("from an earlier `eval --npz`", self._is_replaceable)
        self._output = OutputGroup(directory, dict.fromkeys(FILE_NAMES, kind))
        self._distributed.run_on_main_rank(lambda: cleanup.enter_context(self._output.acquire()))
        self._parts = self._distributed.run_on_all_ranks(lambda: self._open_parts(cleanup))

    def update(self, batch: ReconstructedBatch) -> None:
        for part, pixels in zip(self._parts, (batch.pixels, batch.reconstructed), strict=True):
            part.write(pixels.round().byte().permute(0, 2, 3, 1).cpu().numpy().tobytes())

    def compute(self, distributed: DistributedContext) -> dict[str, float]:
        for part in self._parts:
            distributed.run_on_all_ranks(part.close)
        distributed.run_on_main_rank(self._join_parts)
        return {}

    def _open_parts(self, cleanup: ExitStack) -> list[BinaryIO]:
        if not self._output.staging_directory.is_dir():
            raise InputError(f"all ranks must share the --npz directory {self._output.directory}")
        return [
            cleanup.enter_context(self._get_part_path(name, self._distributed.rank).open("wb")) for name in FILE_NAMES
        ]

    def _join_parts(self) -> None:
        for name in FILE_NAMES:
            with zipfile.ZipFile(self._output.staging_directory / name, "w") as archive:
                archive.comment = ZIP_COMMENT
                with archive.open(ARRAY_NAME, "w", force_zip64=True) as array:
                    array.write(self._make_array_header())
                    for rank_index in range(self._distributed.world_size):
                        path = self._get_part_path(name, rank_index)
                        with path.open("rb") as part:
                            shutil.copyfileobj(part, array, COPY_BUFFER_SIZE)
                        path.unlink()
        self._output.commit()

    def _get_part_path(self, name: str, rank_index: int) -> Path:
        return self._output.staging_directory / f"{name}.{rank_index}"

    def _make_array_header(self) -> bytes:
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": self._shape})
        return header.getvalue()

    def _is_replaceable(self, path: Path) -> bool:
        """Version 0.2.0 wrote no comment. Its files are recognized if both exist and have this job's array shape."""
        try:
            with zipfile.ZipFile(path) as archive:
                if archive.comment == ZIP_COMMENT:
                    return True
            return all(self._has_same_array_shape(path.with_name(name)) for name in FILE_NAMES)
        except zipfile.BadZipFile:
            return False

    def _has_same_array_shape(self, path: Path) -> bool:
        header = self._make_array_header()
        with zipfile.ZipFile(path) as archive:
            entries = [(entry.filename, entry.compress_size) for entry in archive.infolist()]
            if entries != [(ARRAY_NAME, len(header) + math.prod(self._shape))]:
                return False
            with archive.open(ARRAY_NAME) as array:
                return array.read(len(header)) == header
