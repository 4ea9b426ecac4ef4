"""Detect metadata in an unsupported format that assigns training images to an evaluation split.

Files are searched as text, so the check does not depend on their format or column names.
"""

import codecs
import re
import struct
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import PurePosixPath

from gaussiantoken.data.discovery.layouts import AmbiguousLayoutError
from gaussiantoken.data.discovery.listing import Listing, MetadataFile
from gaussiantoken.data.discovery.split_names import (
    PARTITION_NAME,
    SPLIT_WORDS,
    TRAIN_WORDS,
    has_train_and_evaluation,
    parse_split_name,
    strip_accents,
)
from gaussiantoken.data.file_types import IMAGE_SUFFIXES
from gaussiantoken.data.sources.base import ImageSource

MAX_METADATA_FILE_COUNT = 256  # those nearest to the root are searched
SAMPLE_BYTES = 1 << 21  # from each end of a file, since rows are often sorted by split
# A table beside train/ also has rows for the splits that were not downloaded.
MIN_PRESENT_FRACTION = 0.98

_SUFFIX_PATTERN = f"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_IMAGE_NAME = re.compile(rf"(?<![\w.-])([\w.-]+){_SUFFIX_PATTERN}(?![\w.])")
_DELIMITER = r"""["',;|\x00-\x09\x0b-\x1f\ufffd]"""  # in binary formats, lengths and padding delimit the strings
_SPLIT_FIELD = re.compile(
    rf"(?:^|{_DELIMITER}|{_SUFFIX_PATTERN} |, )({'|'.join(SPLIT_WORDS)})(?={_DELIMITER}|$| \S+{_SUFFIX_PATTERN})", re.M
)
_SPLIT_COLUMN = re.compile(rf"(?:^|{_DELIMITER}) ?(?:split|partition|is_?(?:train|val|test)\w*)(?:{_DELIMITER}|$)")
_FLAG_COLUMN = re.compile(rf"(?:^|{_DELIMITER}) ?(?:val|validation|test)(?:{_DELIMITER}|$)")
MAT_HEADER_BYTES, MAT_COMPRESSED = 128, 15  # of MATLAB's version 5 format: the header's size, and an element type


def check_split_metadata(
    listing: Listing, training: ImageSource, open_evaluation: Callable[[], list[ImageSource]] | None
) -> None:
    """Reject `training` if a metadata file assigns some of its images to an evaluation split.

    Args:
        listing: The data set that `training` was discovered in.
        training: The train split, or all images.
        open_evaluation: Returns the evaluation splits. None if there are none.
    """
    get_training_stems = cache(lambda: _collect_stems([training]))
    get_evaluation_stems = cache(lambda: _collect_stems(open_evaluation() if open_evaluation else []))

    def defines_split(file: MetadataFile) -> bool:
        path = PurePosixPath(file.name)
        if PARTITION_NAME.fullmatch(path.stem):
            if open_evaluation is None and training.split is None:
                return True
        elif _is_named_for_evaluation(path):
            stems = set(_IMAGE_NAME.findall(_read_text_sample(file)))
            stems = stems and stems - get_evaluation_stems()
            if stems and 0 < len(stems & get_training_stems()) < len(get_training_stems()):
                return True
        if open_evaluation is not None or not _has_split_field(text := _read_text_sample(file)):
            return False
        stems = set(_IMAGE_NAME.findall(text))
        present_count = len(stems and stems & get_training_stems())
        return present_count > (MIN_PRESENT_FRACTION * len(stems) if training.split else 0)

    files = sorted(set(listing.metadata), key=lambda file: (file.name.count("/"), file.name))[:MAX_METADATA_FILE_COUNT]
    if file := next(filter(defines_split, files), None):
        location = file.name if file.size is None else f"{file.name} in {file.path.name}"
        interpretation = f"{location} assigns some images to an evaluation split in an unsupported format"
        raise AmbiguousLayoutError(listing.root, interpretation, "all images are for training")


def _is_named_for_evaluation(path: PurePosixPath) -> bool:
    """Return True for birds_test.json, and for val/annotations.json."""
    directories = [name for name in map(parse_split_name, path.parent.parts) if name and not name.may_be_class]
    name = parse_split_name(path.stem) or (directories[-1] if directories else None)
    return name is not None and name.split != "train"


def _has_split_field(text: str) -> bool:
    """Return whether fields name the train split and another, or the header has a column of split ids or flags."""
    is_binary = "\0" in text
    header = text if is_binary else "" if text.startswith(("{", "[")) else text[:1024].partition("\n")[0]
    if _FLAG_COLUMN.search(header) and (is_binary or not _IMAGE_NAME.search(header)):
        return True
    has_split_column = _SPLIT_COLUMN.search(header) is not None
    if not has_split_column and not any(word in text for word in TRAIN_WORDS):  # faster than the pattern
        return False
    splits = {SPLIT_WORDS[word] for word in _SPLIT_FIELD.findall(text)}
    return has_train_and_evaluation(splits) or (has_split_column and not splits)


def _decompress_mat_file(content: bytes) -> bytes:
    """Return up to SAMPLE_BYTES of the elements of a MATLAB file, followed by the low bytes of its UTF-16 text."""
    byte_order = ">" if content[MAT_HEADER_BYTES - 2 : MAT_HEADER_BYTES] == b"MI" else "<"
    elements, offset = bytearray(), MAT_HEADER_BYTES
    while offset + 8 <= len(content) and (limit := SAMPLE_BYTES - len(elements)) > 0:
        element_type, size = struct.unpack_from(f"{byte_order}II", content, offset)
        element, offset = content[offset + 8 : offset + 8 + size], offset + 8 + size
        with suppress(zlib.error):
            elements += zlib.decompressobj().decompress(element, limit) if element_type == MAT_COMPRESSED else element
    return bytes(elements + elements[byte_order == ">" :: 2])


def _read_text_sample(file: MetadataFile) -> str:
    """Return the normalized text at both ends of `file`, or "" if it has no image file extension."""
    try:
        size = file.path.stat().st_size if file.size is None else file.size
        with file.path.open("rb") as stream:
            stream.seek(file.offset)
            content = stream.read(min(size, SAMPLE_BYTES))
            start = max(len(content), size - SAMPLE_BYTES)
            stream.seek(file.offset + start)
            content += stream.read(size - start)
    except OSError:
        return ""
    if content.startswith(b"MATLAB 5.0"):
        content = _decompress_mat_file(content)
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    text = content.decode(encoding, "replace").lower()
    return strip_accents(text) if any(suffix in text for suffix in IMAGE_SUFFIXES) else ""


def _collect_stems(sources: Iterable[ImageSource]) -> set[str]:
    """Return the file names without extensions, as `_IMAGE_NAME` finds them in a list."""
    names = (source.get_name(index).rpartition("/")[2] for source in sources for index in range(len(source)))
    return set(_IMAGE_NAME.findall(strip_accents("\n".join(names).lower())))
