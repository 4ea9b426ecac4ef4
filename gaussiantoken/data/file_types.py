"""Classify the files of a data set by name."""

import re

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", ".list", ".flist")
UNSUPPORTED_LIST_SUFFIXES = (".json", ".jsonl", ".yaml", ".yml", ".mat", ".pkl", ".npy", ".xlsx")
IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpegimages", "leftimgbit", "rgb", "photos"})
ANNOTATION_WORDS = frozenset({"annot", "annotation", "annotations", "label", "labels", "mask", "masks", "trimaps"}) | {
    *("anno", "annos", "depth", "gt", "gtfine", "gtcoarse", "groundtruth"),
    *("seg", "segmentation", "segmentations", "segmentationclass", "segmentationobject"),
}

HEIC_REASON = "HEIC is not supported; convert to JPEG, for example with `mogrify -format jpg *.HEIC`"
IMAGE_FORMAT_REASON = "this image format is not supported; convert to PNG or JPEG"
COMPRESSED_TAR_REASON = "a compressed tar is not supported; unpack it with `tar xf FILE`, or decompress it to a .tar"
ARCHIVE_REASON = "this archive format is not supported; unpack it, for example with `unzip FILE` or `7z x FILE`"
CONTAINER_REASON = "this container format is not supported; export its images as files, tar shards or Parquet"

_UNSUPPORTED_SUFFIXES = {
    HEIC_REASON: r"hei[cf]s?|hif",
    IMAGE_FORMAT_REASON: r"jxl|jp2|j2k|jpx|jpe|jif|jxr|mpo|apng|pbm|pnm|pfm|tga|pcx|dds|qoi|exr|hdr|psd|svg|dcm|dicom"
    r"|dng|cr[23w]|nef|arw|orf|raf|rw2|raw|(jpe?g|png|tiff?|bmp|p[pg]m)\.(gz|bz2|xz|zst)",
    COMPRESSED_TAR_REASON: r"tar\.(gz|bz2|xz|zstd?|lz4|lzma|z)|tgz|tbz2?|txz|tzst",
    ARCHIVE_REASON: r"zip|7z|rar|z\d\d|(tar|tgz|zip|7z)\.[\w.-]+(?<!md5)(?<!json)(?<!idx)(?<!txt)(?<!sha256)",
    CONTAINER_REASON: r"arrow|tfrecords?(-\d+-of-\d+)?|h5|hdf5|mdb|beton|rec",
}
_UNSUPPORTED_PATTERNS = {reason: re.compile(rf"\.({suffixes})$") for reason, suffixes in _UNSUPPORTED_SUFFIXES.items()}


def is_metadata(name: str) -> bool:
    """Return True for a list, a table or a serialized object, and for a file name without an extension."""
    return "." not in name or name.lower().endswith(LIST_SUFFIXES + UNSUPPORTED_LIST_SUFFIXES)


def get_unsupported_reason(name: str) -> str | None:
    """Return why an image or container file is unsupported, and how to convert it. Return None for other files."""
    name = name.lower()
    if name.endswith((".json", ".txt", ".xml", ".cls")):  # fast path for common sidecar files
        return None
    return next((reason for reason, pattern in _UNSUPPORTED_PATTERNS.items() if pattern.search(name)), None)


def is_hidden(name: str) -> bool:
    """Return True for .DS_Store, ._x.jpg, .ipynb_checkpoints, and directories of archivers and file servers."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")
