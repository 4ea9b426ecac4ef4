"""Data sets built from lists of paths. Every image has its own pixels, which identify it."""

import io
import tarfile
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from gaussiantoken.data.discovery import DiscoveredData


def make_image(key):
    """Return a PNG file whose pixels depend only on `key`."""
    file = io.BytesIO()
    Image.frombytes("RGB", (2, 2), zlib.crc32(str(key).encode()).to_bytes(4) * 3).save(file, "PNG")
    return file.getvalue()


def make_images(*directories, count=2):
    """Return `count` files for each directory, by path. File names repeat between directories."""
    paths = [f"{directory}/{index}.png".lstrip("/") for directory in directories for index in range(count)]
    return make_named_images(*paths)


def make_named_images(*paths):
    return {path: make_image(path) for path in paths}


def make_tar(members, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, content in members.items():
            content = content.encode() if isinstance(content, str) else content
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return file.getvalue()


def make_parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file)
    return file.getvalue()


def make_image_shard(contents, **columns):
    return make_parquet(image=[{"bytes": content, "path": None} for content in contents], **columns)


def write_files(root, files):
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def read_contents(source):
    return [source.read(index) for index in range(len(source))]


def read_splits(data, images):
    """Return each split's images, as sorted keys of `images`."""
    keys, discovered = {content: key for key, content in images.items()}, DiscoveredData(data)
    return {split: sorted(map(keys.get, read_contents(discovered.open_split(split)))) for split in discovered.splits}


def read_classes(source):
    """Return each image's class name, or its label if classes have no names."""
    if source.labels is None:
        return None
    return [source.class_names[label] if source.class_names else label for label in source.labels.tolist()]


def count_omissions(data):
    """Return the number of unused files by reason."""
    discovered = DiscoveredData(data)
    for split in discovered.splits:
        discovered.open_split(split)
    return {reason: omission.count for reason, omission in discovered.omissions.by_reason.items()}
