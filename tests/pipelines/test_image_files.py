from pathlib import Path

import pytest
from PIL import Image

from tests.helpers import make_test_image, make_tiny_tokenizer, run_cli


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_test_image(0, (45, 71)).save("a.b é.JPG")


def test_reconstruct_keeps_the_image_size():
    run_cli("reconstruct", "--model", "small", "--out", "out", "a.b é.JPG")
    assert Image.open("out/a.b é.png").size == (45, 71)


def test_reconstruct_continues_after_an_unreadable_file(tmp_path):
    (tmp_path / "empty.png").touch()
    with pytest.raises(SystemExit, match=r"wrote 1 of 2 images: .*empty.png is empty"):
        run_cli("reconstruct", "--model", "small", "--out", "out", "empty.png", "a.b é.JPG")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["a.b é.png"]


def test_reconstruct_continues_after_a_permission_error(monkeypatch):
    make_test_image(1).save("denied.png")
    read_bytes = Path.read_bytes

    def deny_one_file(path):
        if path.name == "denied.png":
            raise PermissionError(13, "Permission denied")
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", deny_one_file)
    with pytest.raises(SystemExit, match=r"wrote 1 of 2 images: denied.png cannot be read: Permission denied"):
        run_cli("reconstruct", "--model", "small", "--out", "out", "denied.png", "a.b é.JPG")


def test_a_tilde_without_a_user_is_a_plain_path():
    with pytest.raises(SystemExit, match="no model directory at ~no-such-user/model"):
        run_cli("reconstruct", "--model", "~no-such-user/model", "--out", "out", "a.b é.JPG")


def test_reconstruct_rejects_nan_output():
    tokenizer = make_tiny_tokenizer()
    tokenizer.decoder.conv_out.bias.data.fill_(float("nan"))
    tokenizer.save_pretrained("model")
    with pytest.raises(SystemExit, match="NaN"):
        run_cli("reconstruct", "--model", "model", "--out", "out", "a.b é.JPG")


def test_show_names_its_output_after_the_input():
    run_cli("show", "a.b é.JPG")
    assert Image.open("a.b é-tokens.png").width == 1292


def test_show_does_not_replace_its_input():
    run_cli("show", "a.b é.JPG", "--out", "figure.png")
    with pytest.raises(SystemExit, match="will not be overwritten"):
        run_cli("show", "figure.png", "--out", "figure.png")


def test_plot_replaces_an_earlier_figure(image_directory):
    run_cli("show", "a.b é.JPG", "--out", "figure.png")
    run_cli("eval", "--model", "small-discrete", "--data", image_directory, "--metrics", "psnr", "--plot", "figure.png")
    assert Image.open("figure.png").width == 770


@pytest.mark.parametrize("command", ["show {data}/0000.png --out", "eval --model small --data {data} --plot"])
def test_foreign_png_is_not_replaced(command, image_directory):
    make_test_image(1).save("foreign.png")
    with pytest.raises(SystemExit, match="will not be overwritten"):
        run_cli(*(argument.format(data=image_directory) for argument in command.split()), "foreign.png")
    assert Image.open("foreign.png").size == (32, 32)
