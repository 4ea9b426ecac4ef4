"""Parquet shards in the Hugging Face layout: a column of encoded images, and an optional label column."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from filelock import FileLock
from tqdm import tqdm

from gaussiantoken.data.omissions import Omissions
from gaussiantoken.data.sources.base import ImageSource
from gaussiantoken.errors import InputError
from gaussiantoken.utils.filesystem import get_cache_directory, open_atomic

IMAGE_COLUMNS = ("image", "img", "jpg", "png", "webp")
LABEL_COLUMNS = ("label", "fine_label", "labels", "cls")
# Reading one Parquet row decodes its whole row group. Data up to this size is loaded into memory, and larger
# data is decoded once into Arrow files in the cache, which are memory-mapped.
IN_MEMORY_BYTES = 1 << 29
CACHE_SCHEMA = pa.schema([("image", pa.large_binary())])


class ParquetShards(ImageSource):
    kind = "Parquet"

    def __init__(self, root: Path, shards: Sequence[str], omissions: Omissions) -> None:
        self.paths = [root.absolute() / shard for shard in shards]
        names, positions, label_column = [], [], None
        labels: list[Any] = []
        for shard, path in enumerate(self.paths):
            with _open_parquet(path) as file:
                _get_image_column(file, path)
                rows = _find_downloaded_rows(file)
                if failed_count := file.metadata.num_rows - len(rows):
                    omissions.add("a row whose download failed", shards[shard], failed_count, is_expected=True)
                label_column = next((name for name in LABEL_COLUMNS if name in file.schema_arrow.names), None)
                labels += file.read([label_column])[0].take(rows).to_pylist() if label_column else [None]
            names += [f"{path.name}, row {row}" for row in rows.tolist()]
            positions.append(np.stack([np.full_like(rows, shard), rows], axis=1))
        has_one_type = {type(label) for label in labels} in ({str}, {int}, {bool})
        super().__init__(names, labels if has_one_type else None, f"the {label_column} column")
        self.positions = np.concatenate(positions)  # each image's shard and row
        self._columns: list[pa.ChunkedArray] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_columns": []}

    def prepare(self) -> None:
        if self._columns:
            return
        if sum(path.stat().st_size for path in self.paths) <= IN_MEMORY_BYTES:
            self._columns = [
                pa.chunked_array([*_iterate_image_batches(path)], pa.large_binary()) for path in self.paths
            ]
        else:
            progress = tqdm(self.paths, f"unpacking into {get_cache_directory()}", unit="shard", delay=2)
            self._columns = [_load_cached_column(path) for path in progress]

    def _read_bytes(self, index: int) -> bytes:
        self.prepare()
        shard, row = self.positions[index].tolist()
        return self._columns[shard][row].as_py() or b""

    def get_sizes(self, indices: np.ndarray) -> np.ndarray:
        self.prepare()
        sizes = [pc.binary_length(column).fill_null(0).to_numpy() for column in self._columns]
        starts = np.cumsum([0, *map(len, sizes)])
        return np.concatenate(sizes)[starts[self.positions[indices, 0]] + self.positions[indices, 1]]


def has_image_bytes(path: Path) -> bool:
    """Return False for a table of metadata or paths. A damaged file counts as a shard, and fails when it is read."""
    try:
        with _open_parquet(path) as file:
            columns = _find_binary_columns(file)
            if not columns or not file.metadata.num_rows or f"{columns[0]}.path" not in _list_column_paths(file):
                return bool(columns)
            group = file.metadata.row_group(0)
            statistics = group.column(_list_column_paths(file).index(f"{columns[0]}.bytes")).statistics
            if statistics is not None and statistics.has_null_count:
                return statistics.null_count < group.num_rows
            is_typed = not pa.types.is_null(file.schema_arrow.field(columns[0]).type.field("bytes").type)
        return is_typed and read_first_image(path)[0] is not None
    except InputError:
        return True


def read_first_image(path: Path) -> tuple[bytes | None, str | None]:
    """Return the bytes and the path in the first row."""
    with _open_parquet(path) as file:
        batch = next(file.iter_batches(batch_size=1, columns=[_get_image_column(file, path)]), None)
    value = None if batch is None else batch[0][0].as_py()
    return (value["bytes"], value.get("path")) if isinstance(value, dict) else (value, None)


def read_text_columns(path: Path, names: Sequence[str]) -> dict[str, list[str]]:
    """Return those of the lowercase columns `names` that the file has, as text. An image column gives its paths."""
    columns = {}
    with _open_parquet(path) as file:
        for name in (name for name in file.schema_arrow.names if name.lower() in names):
            cells = file.read([name])[0].to_pylist()
            values = (cell.get("path") if isinstance(cell, dict) else cell for cell in cells)
            columns[name.lower()] = ["" if value is None else str(value) for value in values]
    return columns


@contextmanager
def _open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path) as file:
            yield file
    except (pa.ArrowException, OSError) as error:  # a damaged page is an OSError
        raise InputError(f"{path} is damaged or is not Parquet: {error}") from error


def _list_column_paths(file: pq.ParquetFile) -> list[str]:
    return [file.schema.column(index).path for index in range(len(file.schema))]


def _find_downloaded_rows(file: pq.ParquetFile) -> np.ndarray:
    """img2dataset also writes a row for each URL that failed."""
    if not {"status", "error_message"} <= set(file.schema_arrow.names):
        return np.arange(file.metadata.num_rows)
    return np.flatnonzero([status == "success" for status in file.read(["status"])[0].to_pylist()])


def _find_binary_columns(file: pq.ParquetFile) -> list[str]:
    """Return the column with an image's name, or else all columns of bytes."""

    def is_binary_type(data_type: pa.DataType) -> bool:
        if pa.types.is_struct(data_type):
            return data_type.get_field_index("bytes") >= 0
        return pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type)

    candidates = [field.name for field in file.schema_arrow if is_binary_type(field.type)]
    return [name for name in IMAGE_COLUMNS if name in candidates][:1] or candidates


def _get_image_column(file: pq.ParquetFile, path: Path) -> str:
    columns = _find_binary_columns(file)
    if len(columns) != 1:
        raise InputError(f"{path} needs one binary column, or one named `image`; it has {file.schema_arrow.names}")
    return columns[0]


def _iterate_image_batches(path: Path) -> Iterator[pa.Array]:
    with _open_parquet(path) as file:
        for batch in file.iter_batches(batch_size=1024, columns=[_get_image_column(file, path)]):
            images = pc.struct_field(batch[0], "bytes") if pa.types.is_struct(batch[0].type) else batch[0]
            for row in batch[0].filter(images.is_null()).to_pylist() if images.null_count else ():
                if row and row.get("path"):
                    raise InputError(
                        f"{path} has only the path of {row['path']}, and the bytes of other images: write it again "
                        "with all images embedded, or pass the directory of the image files"
                    )
            yield images.cast(pa.large_binary())


def _load_cached_column(path: Path) -> pa.ChunkedArray:
    status = path.stat()
    cache_directory = get_cache_directory() / "parquet" / hashlib.sha256(bytes(path.resolve())).hexdigest()[:24]
    cache_path = cache_directory / f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}.arrow"
    cache_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(cache_directory.with_suffix(".lock")):
        if not cache_path.exists():
            for stale_file in cache_directory.iterdir():
                stale_file.unlink()
            with open_atomic(cache_path) as file, pa.ipc.new_file(file, CACHE_SCHEMA) as writer:
                for images in _iterate_image_batches(path):
                    writer.write_batch(pa.record_batch([images], schema=CACHE_SCHEMA))
        return pa.ipc.open_file(pa.memory_map(str(cache_path))).read_all()[0]
