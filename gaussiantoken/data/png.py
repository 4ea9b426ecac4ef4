"""PNG output. A text chunk identifies the files, so that they may be overwritten and are not read as data."""

import io
import os
import zlib
from pathlib import Path
from typing import Any

from PIL import Image
from PIL.PngImagePlugin import PngImageFile, PngInfo
from torch import Tensor

from gaussiantoken.errors import InputError
from gaussiantoken.images.image_io import to_pillow
from gaussiantoken.utils.outputs import OutputFile, OutputKind, check_output_file
from gaussiantoken.utils.pixels import to_pixels

SOFTWARE = "gaussiantoken"
PNG_FILE = OutputKind("a PNG that gaussiantoken wrote", lambda path: read_png_info(path).get("Software") == SOFTWARE)


def to_png(image: Tensor, **text: str) -> bytes:
    """Encode one image, float [3, H, W] in [-1, 1]."""
    return encode_png(to_pillow(to_pixels(image)), **text)


def encode_png(image: Image.Image, **text: str) -> bytes:
    """Encode `image` with the Software text chunk, and one more for each item of `text`."""
    file, chunks = io.BytesIO(), PngInfo()
    for key, value in {"Software": SOFTWARE, **text}.items():
        chunks.add_text(key, value)
    # Level 6 is slower than the `small` model. Run-length matching makes photographs a third smaller at level 1.
    image.save(file, "PNG", pnginfo=chunks, compress_level=1, compress_type=zlib.Z_RLE)
    return file.getvalue()


def check_replaceable(path: Path) -> None:
    """Reject `path` unless it has the suffix .png, and is new or a file that `encode_png` encoded."""
    if path.suffix.lower() != ".png":
        raise InputError(f"the output image must be a .png file, not {path}")
    check_output_file(path, PNG_FILE)


def make_png_output(path: str | os.PathLike[str]) -> OutputFile:
    output = OutputFile(path, PNG_FILE)
    check_replaceable(output.path)
    return output


def read_png_info(path: Path) -> dict[Any, Any]:
    """Return the metadata before the pixels and the image's "size", or {} if `path` is not a readable PNG."""
    try:
        with PngImageFile(path) as image:
            return image.info | {"size": image.size}
    except (OSError, SyntaxError, ValueError):  # Pillow's errors for another format and for an oversized chunk
        return {}
