"""Jobs on single image files, each at its original size: encode, decode, reconstruct and draw."""

import logging
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from gaussiantoken.data.png import PNG_FILE, encode_png, make_png_output, to_png
from gaussiantoken.errors import InputError, QualityWarning
from gaussiantoken.images.image_io import decode_image, stack_pixels
from gaussiantoken.models.tokenizer import GaussianTokenizer
from gaussiantoken.serialization.entropy_coder import MAGIC, EntropyCoder
from gaussiantoken.tokens.batch import Tokens
from gaussiantoken.utils.filesystem import check_file, check_not_same_file, read_prefix
from gaussiantoken.utils.locks import UnwritableOutputError
from gaussiantoken.utils.outputs import OutputFile, OutputKind, check_output_file
from gaussiantoken.utils.pixels import to_float
from gaussiantoken.visualization.token_figure import draw_token_figure

log = logging.getLogger(__name__)

GTOK_SUFFIX = ".gtok"
PSNR_MARGIN = 0.02  # in dB, added to a PSNR target to cover the rounding of geometry to 16 bits
OUTPUT_KINDS = {
    ".png": PNG_FILE,
    GTOK_SUFFIX: OutputKind("a .gtok file", lambda path: read_prefix(path, len(MAGIC)) == MAGIC),
}


class FileEncoder:
    """Encodes image files. `budget` or `psnr` sets their token count, for a model with a variable count."""

    def __init__(self, tokenizer: GaussianTokenizer, budget: int | None = None, psnr: float | None = None) -> None:
        if budget is not None or psnr is not None:
            tokenizer.budget_range()  # raises InputError for a fixed-count model, before any file is read
        self.tokenizer, self.budget, self.psnr = tokenizer, budget, psnr

    def encode_file(self, path: Path) -> tuple[Tensor, Tokens]:
        """Return the image as uint8 [1, 3, H, W], and its compact tokens."""
        pixels = stack_pixels([decode_image(_read_input(path), str(path))])
        try:
            with warnings.catch_warnings(record=True, action="always", category=QualityWarning) as caught_warnings:
                tokens = self.tokenizer.encode(to_float(pixels), self.budget, self.psnr and self.psnr + PSNR_MARGIN)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        if any(warning.category is QualityWarning for warning in caught_warnings or ()):
            log.warning("%s cannot reach %g dB, even with the maximum budget of %d", path, self.psnr, tokens.live.sum())
        return pixels, tokens.compact()

    def reconstruct_file(self, path: Path) -> bytes:
        """Return the reconstruction as a PNG."""
        return to_png(self.tokenizer.decode(self.encode_file(path)[1])[0])


def write_token_figure(encoder: FileEncoder, path: Path, output_path: Path) -> None:
    """Write the `show` figure of the image at `path`."""
    check_file(path)
    check_not_same_file(output_path, path)
    output = make_png_output(output_path)
    with output.acquire():
        output.write(encode_png(draw_token_figure(encoder.tokenizer, *encoder.encode_file(path))))


def reconstruct_files(encoder: FileEncoder, paths: Iterable[Path], output_directory: Path) -> list[Path]:
    """Write `output_directory/<stem>.png` for each image."""
    return _convert_files(paths, output_directory, ".png", encoder.reconstruct_file)


def encode_files(encoder: FileEncoder, paths: Iterable[Path], output_directory: Path) -> list[Path]:
    """Write `output_directory/<stem>.gtok` for each image."""
    coder = EntropyCoder(encoder.tokenizer)

    def compress_file(path: Path) -> bytes:
        content, output_path = (
            coder.compress(encoder.encode_file(path)[1]),
            output_directory / f"{path.stem}{GTOK_SUFFIX}",
        )
        existing_content = output_path.read_bytes() if output_path.exists() else b""
        # The existing file may be the only copy of its image.
        if existing_content not in (b"", content) and _recompress_tokens(coder, existing_content) != content:
            raise InputError(
                f"{output_path} contains tokens that differ from those of {path}: choose another --out directory"
            )
        return content

    return _convert_files(paths, output_directory, GTOK_SUFFIX, compress_file)


def _recompress_tokens(coder: EntropyCoder, content: bytes) -> bytes | None:
    """Return a .gtok file's `content` in the current format version, or None if `coder` cannot read it."""
    try:
        return coder.compress(coder.decompress(content))
    except InputError:
        return None


def decode_files(tokenizer: GaussianTokenizer, paths: Iterable[Path], output_directory: Path) -> list[Path]:
    """Write `output_directory/<stem>.png` for each file that `encode_files` wrote."""
    coder = EntropyCoder(tokenizer)

    def decompress_file(path: Path) -> bytes:
        return to_png(tokenizer.decode(coder.decompress(_read_input(path), str(path)))[0])

    return _convert_files(paths, output_directory, ".png", decompress_file)


def _read_input(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from error


def _convert_files(
    paths: Iterable[Path], output_directory: Path, suffix: str, convert_file: Callable[[Path], bytes]
) -> list[Path]:
    """Convert every file that can be converted, then raise one error that lists the failures."""
    input_paths, errors = _map_output_paths(paths, output_directory, suffix), []
    for output_path, path in tqdm(input_paths.items(), unit="image", delay=1):
        # A lock for each file, so that jobs on different inputs can share a directory.
        output = OutputFile(output_path, OUTPUT_KINDS[suffix])
        try:
            with output.acquire():
                output.write(convert_file(path))
        except UnwritableOutputError:  # it would fail for every other file too
            raise
        except InputError as error:
            errors.append(str(error))
    if errors:
        raise InputError(f"wrote {len(input_paths) - len(errors)} of {len(input_paths)} images: {'; '.join(errors)}")
    return list(input_paths)


def _map_output_paths(paths: Iterable[Path], output_directory: Path, suffix: str) -> dict[Path, Path]:
    """Map each output path to its input. Raise if an output would replace an input or another output."""
    paths_by_stem: dict[str, Path] = {}
    for path in paths:
        check_file(path)
        first_path = paths_by_stem.setdefault(path.stem.casefold(), path)  # some file systems ignore case
        if not first_path.samefile(path):
            raise InputError(f"{first_path} and {path} would both be written to {output_directory / path.stem}{suffix}")
    input_paths = {output_directory / f"{path.stem}{suffix}": path for path in paths_by_stem.values()}
    for output_path, path in input_paths.items():
        check_not_same_file(output_path, path)
        check_output_file(output_path, OUTPUT_KINDS[suffix])
    return input_paths
