import io
import json

import numpy as np
import pytest
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from tests.helpers import make_tiny_tokenizer, run_cli, write_test_images

SPECIAL_NAME = r"_a|<b>$\x$"  # markup in both Markdown and Matplotlib


@pytest.fixture(scope="module")
def directory(tmp_path_factory, vgg_file):
    """A directory with three images, two models, their report and the .gtok files of one model."""
    path = tmp_path_factory.mktemp("report")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path)
        patch.setenv("GAUSSIANTOKEN_CACHE", str(path / "cache"))
        images = sorted(write_test_images(path / "data", 3).iterdir())
        make_tiny_tokenizer("discrete").save_pretrained(SPECIAL_NAME)
        make_tiny_tokenizer("grid").save_pretrained("grid")
        run_cli("report", "--model", SPECIAL_NAME, "grid", "--data", "data", "--out", ".", "--vgg-weights", vgg_file)
        run_cli("encode", "--model", SPECIAL_NAME, "--out", "encoded", *images)
    return path


def read_rows(directory):
    return {row["name"]: row for row in json.loads((directory / "report.json").read_text())}


def test_model_rows_have_the_token_bits(directory):
    assert [read_rows(directory)[name]["bits_per_image"] for name in (SPECIAL_NAME, "grid")] == [64 * 11, 64 * 6]


def test_file_bits_equal_the_mean_gtok_size(directory):
    expected = np.mean([8 * path.stat().st_size for path in directory.glob("encoded/*")])
    assert read_rows(directory)[SPECIAL_NAME]["file_bits"] == pytest.approx(expected)


def test_codec_row_equals_a_direct_computation(directory):
    bits, psnr = [], []
    for image in map(Image.open, directory.glob("data/*")):
        image.save(file := io.BytesIO(), "WebP", quality=50, method=6)
        bits.append(8 * file.tell())
        psnr.append(peak_signal_noise_ratio(np.asarray(image), np.asarray(Image.open(file))))
    row = read_rows(directory)["WebP, quality 50"]
    assert [row["file_bits"], row["psnr"]] == pytest.approx(np.mean([bits, psnr], 1), 1e-5)


def test_model_names_are_escaped_in_markdown(directory):
    assert r"| \_a\|\<b\>\$\\x\$ | 704 |" in (directory / "report.md").read_text()


def test_plot_has_a_panel_for_each_metric(directory):
    assert Image.open(directory / "report.png").width == pytest.approx(3 * 4.2 * 110, abs=1)


def test_models_of_different_sizes_require_the_size_option(tmp_path, image_directory):
    for size in (16, 32):
        make_tiny_tokenizer("dense", f"model.image_size={size}").save_pretrained(tmp_path / str(size))
    with pytest.raises(SystemExit, match="--size"):
        run_cli(
            "report",
            "--model",
            tmp_path / "16",
            "--model",
            tmp_path / "32",
            "--data",
            image_directory,
            "--out",
            tmp_path,
        )


def test_foreign_report_is_not_replaced(tmp_path, image_directory):
    (tmp_path / "report.md").write_text("user content")
    with pytest.raises(SystemExit, match="not from an earlier report"):
        run_cli("report", "--model", "any", "--data", image_directory, "--out", tmp_path)
