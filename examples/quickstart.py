"""Train `small` on photographs that scikit-image ships, then evaluate it on two others and reconstruct those.

python examples/quickstart.py [key=value ...]
"""

import os
import sys
import tempfile
from importlib.resources import files
from itertools import product
from pathlib import Path

from PIL import Image, ImageOps

from gaussiantoken.cli import main as run_cli

OUTPUT_DIRECTORY = Path("runs/quickstart")
PHOTOGRAPHS = {
    "train": ["astronaut.png", "rocket.jpg", "motorcycle_left.png", "ihc.png", "hubble_deep_field.jpg", "color.png"],
    "test": ["chelsea.png", "coffee.png"],
}
PATCH_SIZES = {"train": 64, "test": 32}  # training takes random 32-pixel crops of its patches
PANEL_WIDTH, PANEL_HEIGHT, PANEL_GAP = 448, 300, 4


def load_photograph(name: str) -> Image.Image:
    with (files("skimage") / "data" / name).open("rb") as file:
        return Image.open(file).convert("RGB")


def check_replaceable(path: Path, top_left: Image.Image) -> None:
    """Exit unless `path` is absent or is from an earlier run of this script: an image that starts with `top_left`."""
    if not os.path.lexists(path):
        return
    try:
        with Image.open(path) as stored:
            if not path.is_symlink() and stored.crop((0, 0, *top_left.size)).tobytes() == top_left.tobytes():
                return
    except OSError:  # not an image
        pass
    sys.exit(f"error: {path} already exists, and the quickstart did not write it: move it")


def save_png(path: Path, image: Image.Image) -> None:
    """Write atomically, so that an interrupted run leaves no truncated image."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, "image.partial")
        image.save(temporary_path, "PNG", compress_level=1)
        temporary_path.replace(path)


def write_input_image(path: Path, image: Image.Image) -> None:
    check_replaceable(path, image)
    if not path.exists():
        save_png(path, image)


def write_patches(split: str, directory: Path) -> None:
    """Cut each photograph of `split` into square patches, at three scales."""
    size = PATCH_SIZES[split]
    for name, max_side in product(PHOTOGRAPHS[split], (512, 256, 128)):
        image = ImageOps.contain(load_photograph(name), (max_side, max_side), Image.Resampling.LANCZOS)
        for x, y in product(range(0, image.width - size + 1, 32), range(0, image.height - size + 1, 32)):
            patch = image.crop((x, y, x + size, y + size))
            write_input_image(directory / f"{Path(name).stem}-{max_side}-{x}-{y}.png", patch)


def make_comparison(names: list[str]) -> Image.Image:
    """Return a grid with one row for each of `names`: the original, then its reconstruction."""
    column_stride, row_stride = PANEL_WIDTH + PANEL_GAP, PANEL_HEIGHT + PANEL_GAP
    grid = Image.new("RGB", (2 * column_stride - PANEL_GAP, len(names) * row_stride - PANEL_GAP), "white")
    for row, name in enumerate(names):
        for column, directory in enumerate([OUTPUT_DIRECTORY, OUTPUT_DIRECTORY / "after"]):
            with Image.open(directory / name) as panel:
                grid.paste(panel, (column * column_stride, row * row_stride))
    return grid


def main() -> None:
    data, run, names = str(OUTPUT_DIRECTORY / "data"), str(OUTPUT_DIRECTORY / "run"), PHOTOGRAPHS["test"]
    panel_size, comparison_path = (PANEL_WIDTH, PANEL_HEIGHT), OUTPUT_DIRECTORY / "before-and-after.png"
    originals = [ImageOps.fit(load_photograph(name), panel_size, Image.Resampling.LANCZOS) for name in names]
    check_replaceable(comparison_path, originals[0])
    for name, image in zip(names, originals, strict=True):
        write_input_image(OUTPUT_DIRECTORY / name, image)
    for split in PHOTOGRAPHS:
        write_patches(split, Path(data, split))

    overrides = ["train.steps=1600", "data.crop=random", *sys.argv[1:]]
    run_cli(["train", "--config", "small", "--data", data, "--out", run, *overrides])
    # These metrics need no pretrained network.
    run_cli(["eval", "--model", run, "--data", data, "--metrics", "psnr,ssim,utilization,perplexity"])
    original_paths = [str(OUTPUT_DIRECTORY / name) for name in names]
    run_cli(["reconstruct", "--model", run, "--out", str(OUTPUT_DIRECTORY / "after"), *original_paths])

    check_replaceable(comparison_path, originals[0])
    save_png(comparison_path, make_comparison(names))
    print(f"Originals on the left, reconstructions on the right: {comparison_path}")


if __name__ == "__main__":
    main()
