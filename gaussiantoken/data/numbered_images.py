"""A directory of numbered PNGs from one job, which the same job can complete after a failure."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from gaussiantoken.data.png import read_png_info, to_png
from gaussiantoken.utils.filesystem import open_atomic
from gaussiantoken.utils.outputs import OutputDirectory, OutputKind, check_output_file

JOB_KEY = "gaussiantoken_job"
PNG_TRAILER = b"IEND\xaeB`\x82"


class NumberedImages:
    """Each PNG stores a hash of `job`, so outputs of different jobs never mix, and resuming needs no other file.

    Args:
        directory: New, empty, or with images of the same job.
        count: The number of images.
        job: JSON values that determine the images.
        get_suffix: Returns the text that follows an image's index in its file name.
    """

    def __init__(
        self, directory: Path, count: int, job: object, get_suffix: Callable[[int], str] = lambda index: ""
    ) -> None:
        self._count, self._get_suffix = count, get_suffix
        self._job_id = hashlib.sha256(json.dumps([count, job]).encode()).hexdigest()[:16]
        self._image_kind = OutputKind("an image from the same command", self._has_job_id)
        self._output = OutputDirectory(directory, OutputKind("an output of the same command", self._has_job_images))
        self.complete_indices: set[int] = set()

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Lock the directory, check every file that the job would replace, and fill `complete_indices`."""
        with self._output.acquire():
            for index, path in self._iterate_existing_files():
                check_output_file(path, self._image_kind)
                if path.read_bytes().endswith(PNG_TRAILER):
                    self.complete_indices.add(index)
            yield

    def write(self, index: int, image: Tensor) -> None:
        """Write float [3, H, W] in [-1, 1], unless the image at `index` is complete."""
        if index not in self.complete_indices:
            path = self._output.path / self._get_file_name(index)
            check_output_file(path, self._image_kind)
            # Without fsync, a power failure can truncate a file. The next `acquire` then finds no trailer.
            with open_atomic(path, sync=False) as file:
                file.write(to_png(image, **{JOB_KEY: self._job_id}))

    def _get_file_name(self, index: int) -> str:
        return f"{index:0{len(str(self._count))}d}{self._get_suffix(index)}.png"

    def _iterate_existing_files(self) -> Iterator[tuple[int, Path]]:
        for path in self._output.path.glob("[0-9]*.png"):
            digits = path.name[: len(str(self._count))]
            if digits.isdecimal() and int(digits) < self._count and path.name == self._get_file_name(int(digits)):
                yield int(digits), path

    def _has_job_id(self, path: Path) -> bool:
        return read_png_info(path).get(JOB_KEY) == self._job_id

    def _has_job_images(self, directory: Path) -> bool:
        return any(path.is_file() and self._has_job_id(path) for _, path in self._iterate_existing_files())
