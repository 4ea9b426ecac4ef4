import json

import pytest

from gaussiantoken import GaussianTokenizer, TokenShards
from tests.data.builders import make_images, write_files
from tests.helpers import QUICK_OVERRIDES, make_tiny_tokenizer, run_cli


def test_inspect_data_reports_the_discovered_splits(tmp_path, capsys):
    data = write_files(tmp_path / "data", make_images("train/cat", "train/dog", "val/dog") | {"train/a.heic": b""})
    for _ in range(2):  # it replaces its own file
        run_cli("inspect-data", "--data", data, "--json", tmp_path / "out.json")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1:5] == [
        "train 4 images (image files); 2 classes from directory names: cat, dog",
        "val 2 images (image files); 1 class from directory names: dog",
        "training uses train, except the held-out images",
        "evaluation uses val",
    ]
    assert lines[5].startswith("skipped 1 file, train/a.heic: HEIC is not supported")
    result = json.loads((tmp_path / "out.json").read_text())
    assert result["splits"]["val"]["classes"] == [{"label": 1, "name": "dog", "count": 2}]
    assert [(entry["count"], entry["example"]) for entry in result["left_out"]] == [(1, "train/a.heic")]


@pytest.mark.parametrize("content", ["notes", '{\n  "format": "gaussiantoken.model"\n}\n'])
def test_inspect_data_replaces_no_other_file(tmp_path, content):
    write_files(tmp_path, make_images("data") | {"config.json": content})
    with pytest.raises(SystemExit, match="not a file written by inspect-data"):
        run_cli("inspect-data", "--data", tmp_path / "data", "--json", tmp_path / "config.json")
    assert (tmp_path / "config.json").read_text() == content


def test_inspect_data_shows_the_other_splits_when_one_is_rejected(tmp_path, capsys):
    with pytest.raises(SystemExit, match="parts of the val split, or alternatives"):
        run_cli("inspect-data", "--data", write_files(tmp_path, make_images("train2017", "val2014", "val2017")))
    assert "2 images (image files); no labels" in capsys.readouterr().out


def test_every_job_accepts_the_explicit_options(tmp_path, capsys):
    images = make_images("cat", "test", count=6)
    data = write_files(tmp_path / "data", images | {"labels.txt": "".join(f"{path} {path[-5]}\n" for path in images)})
    options = ["--data", data, "--train-data", ".", "--val-data", "*/[01].png", "--labels", "labels.txt"]
    run_cli("train", "--config", "small", "--out", tmp_path / "run", *options, *QUICK_OVERRIDES)
    assert GaussianTokenizer.from_pretrained(tmp_path / "run").provenance["runs"][0]["images"] == 7
    run_cli("eval", "--model", tmp_path / "run", "--metrics", "psnr", *options)
    assert "Evaluating on 4 images" in capsys.readouterr().err
    make_tiny_tokenizer("discrete").save_pretrained(tmp_path / "model")
    run_cli("encode", "--model", tmp_path / "model", "--out", tmp_path / "shards", *options)
    assert [int(item["label"]) for item in TokenShards(tmp_path / "shards")] == [2, 2, 3, 3, 4, 4, 5, 5]


def test_a_job_without_data_names_the_options():
    with pytest.raises(SystemExit, match="pass --data, or --train-data"):
        run_cli("inspect-data")
