"""Write the crops that an evaluation compares with, as the input of another program."""

import hashlib
import json
from collections import Counter
from contextlib import closing
from functools import partial
from itertools import batched
from pathlib import Path

from tqdm import tqdm

from gaussiantoken.data.loaders import EvaluationBatches, get_default_batch_size
from gaussiantoken.data.numbered_images import JOB_KEY
from gaussiantoken.data.png import encode_png, read_png_info
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.data.spec import ImageData
from gaussiantoken.data.workers import prefetch_batches
from gaussiantoken.errors import InputError
from gaussiantoken.evaluation.protocols import resolve_protocol
from gaussiantoken.evaluation.reconstruction_files import get_relative_name, strip_image_suffix
from gaussiantoken.evaluation.selection import select_images
from gaussiantoken.images.image_io import to_pillow
from gaussiantoken.utils.distributed import DistributedContext
from gaussiantoken.utils.filesystem import open_atomic, remove_partial_files
from gaussiantoken.utils.outputs import OutputDirectory, OutputKind, check_output_file
from gaussiantoken.utils.validation import check_size


def write_crops(
    data: ImageData,
    output_directory: Path,
    size: int,
    *,
    split: str | None = None,
    protocol: str = "default",
    crop: str | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
) -> int:
    """Write a PNG for each image, under a name that `Reconstructions` matches, and return their count.

    The options are `evaluate`'s. The same call completes or repeats an earlier one.
    """
    check_size((size, size))
    settings, device = resolve_protocol(protocol, crop), DistributedContext().device
    source = select_images(None, data, split).source
    paths = [output_directory / name for name in _choose_file_names(source)]
    job = [size, settings.crop, settings.decode_options, source.hash_names().tobytes().hex()]
    job_id = hashlib.sha256(json.dumps(job).encode()).hexdigest()[:16]
    kind = OutputKind("a crop from the same command", lambda path: read_png_info(path).get(JOB_KEY) == job_id)
    directory_kind = OutputKind("an output of the same command", lambda _: any(map(kind.matches, paths)))
    with OutputDirectory(output_directory, directory_kind).acquire():
        for path in paths:
            check_output_file(path, kind)
        for directory in {path.parent for path in paths}:
            remove_partial_files(directory)
        source.prepare()
        encode = partial(_encode_crops, EvaluationBatches(source, settings.crop, size, settings.decode_options), job_id)
        keys = list(batched(range(len(source)), batch_size or get_default_batch_size(size, device)))
        with closing(prefetch_batches(encode, keys, workers, device)) as batches:
            contents = (content for batch in batches for content in batch)
            for path, content in zip(tqdm(paths, "cropping", unit="image", delay=1), contents, strict=True):
                with open_atomic(path, sync=False) as file:
                    file.write(content)
    return len(paths)


def _encode_crops(batches: EvaluationBatches, job_id: str, indices: tuple[int, ...]) -> list[bytes]:
    return [encode_png(to_pillow(pixels), **{JOB_KEY: job_id}) for pixels in batches(indices)]


def _choose_file_names(source: ImageSource) -> list[str]:
    """Replace each suffix by .png. Images that differ only in their suffixes keep them, as in a.jpg.png."""
    names = [get_relative_name(source.get_name(index)) for index in range(len(source))]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"images are matched by name, but two of the {source.description} are named {duplicates[0]}")
    counts = Counter(key for name in names for key in {name, strip_image_suffix(name)})
    return [f"{stem if counts[stem := strip_image_suffix(name)] == 1 else name}.png" for name in names]
