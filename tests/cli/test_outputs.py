"""Output protection and out-of-memory messages, for each command."""

import errno
import json
import shutil
import zipfile
import zlib

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from gaussiantoken import EntropyCoder, GaussianTokenizer, InputError
from gaussiantoken.models.storage import StoredModel
from gaussiantoken.pipelines import convert_checkpoint
from gaussiantoken.training import train
from gaussiantoken.utils.outputs import OutputDirectory, OutputFile, OutputKind
from tests.helpers import (
    make_quick_config,
    make_random_images,
    make_test_image,
    make_tiny_tokenizer,
    run_cli,
    write_test_images,
)
from tests.output_helpers import limit_file_size, read_tree

ANY_OUTPUT = OutputKind("anything", lambda path: True)
EVAL = "eval --model model --data data --metrics psnr"
REPORT = "report --model model --data data --metrics psnr --out out"
# Each command, with a file that it writes.
FILE_COMMANDS = [
    (f"{EVAL} --json out/a.json", "a.json"),
    (f"{EVAL} --plot out/a.png", "a.png"),
    (f"{EVAL} --npz out", "reference.npz"),
    (f"{EVAL} --npz out", "reconstructions.npz"),
    (REPORT, "report.json"),
    (REPORT, "report.md"),
    (REPORT, "report.png"),
    ("show data/0000.png --model model --out out/a.png", "a.png"),
    ("reconstruct --model model --out out data/0000.png", "0000.png"),
    ("encode --model model --out out data/0000.png", "0000.gtok"),
]
DIRECTORY_COMMANDS = [
    "train --config small --data data --out out",
    "encode --model model --data data --out out",
    "decode --model model --out out tokens.safetensors",
    "convert last.ckpt --out out",
    "crop --data data --size 32 --out out",
]


@pytest.fixture(autouse=True)
def output_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = make_tiny_tokenizer()
    tokenizer.save_pretrained("model")
    tokenizer.encode(make_random_images(4)).save("tokens.safetensors")
    write_test_images(tmp_path / "data", 3)
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def run_command(command):
    run_cli(*command.split())


@pytest.fixture
def forbid_inference(monkeypatch):
    for name in ("encode", "decode", "reconstruct"):
        monkeypatch.setattr(GaussianTokenizer, name, lambda *arguments: pytest.fail("the model was called"))


@pytest.mark.parametrize(("command", "name"), FILE_COMMANDS)
def test_locked_file_is_rejected_before_inference(command, name, output_directory, forbid_inference):
    with OutputFile(output_directory / name, ANY_OUTPUT).acquire(), pytest.raises(SystemExit, match="another job"):
        run_command(command)


@pytest.mark.parametrize(("command", "name"), FILE_COMMANDS)
def test_foreign_file_is_rejected_before_inference(command, name, output_directory, forbid_inference):
    (output_directory / name).write_text('{"file_bits": "foreign"}')
    with pytest.raises(SystemExit, match=f"{name} will not be overwritten"):
        run_command(command)
    assert read_tree(output_directory) == {name: b'{"file_bits": "foreign"}'}


@pytest.mark.parametrize("command", DIRECTORY_COMMANDS)
def test_locked_directory_is_rejected_before_inference(command, output_directory, forbid_inference):
    with OutputDirectory(output_directory, ANY_OUTPUT).acquire(), pytest.raises(SystemExit, match="another job"):
        run_command(command)


@pytest.mark.parametrize("command", DIRECTORY_COMMANDS)
def test_nonempty_directory_is_rejected_before_inference(command, output_directory, forbid_inference):
    (output_directory / "checkpoints").mkdir()
    for name in ("config.json", "config.yaml", "0.png", "checkpoints/step-00000001.pt"):
        (output_directory / name).write_text("foreign")
    expected = read_tree(output_directory)
    with pytest.raises(SystemExit, match="is not empty"):
        run_command(command)
    assert read_tree(output_directory) == expected


@pytest.mark.parametrize("command", [*dict(FILE_COMMANDS), *DIRECTORY_COMMANDS[1:3], DIRECTORY_COMMANDS[4]])
def test_rerun_completes_the_output_after_a_full_disk(command, output_directory):
    run_command(command)
    expected = read_tree(output_directory)
    run_command(command)
    assert read_tree(output_directory) == expected
    assert all(Image.open(path).info["Software"] == "gaussiantoken" for path in output_directory.glob("*.png"))
    shutil.rmtree(output_directory)
    with limit_file_size(max(map(len, expected.values())) - 1), pytest.raises(SystemExit, match="Free disk space"):
        run_command(command)
    assert read_tree(output_directory).items() < expected.items()
    run_command(command)
    assert read_tree(output_directory) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [("--json model/config.json", "not from an earlier"), ("--json a.png --plot ./a.png", "both name")],
)
def test_eval_rejects_a_conflicting_json_path(options, message, tmp_path, forbid_inference):
    expected = read_tree(tmp_path)
    with pytest.raises(SystemExit, match=message):
        run_command(f"{EVAL} {options}")
    assert read_tree(tmp_path) == expected


def test_report_does_not_replace_an_evaluation_result(output_directory):
    run_command(f"{EVAL},file_bits --json out/report.json")
    with pytest.raises(SystemExit, match="not from an earlier report"):
        run_command(REPORT)


def test_report_recognizes_only_its_own_legacy_plot(output_directory):
    run_command(REPORT)
    expected = read_tree(output_directory)
    Figure().savefig(output_directory / "report.png")
    with pytest.raises(SystemExit, match=r"report\.png will not be overwritten"):
        run_command(REPORT)
    Figure(figsize=(7, 4.6)).savefig(output_directory / "report.png", dpi=110)  # as version 0.2.0 wrote it
    run_command(REPORT)
    assert read_tree(output_directory) == expected


def test_report_rejects_an_edited_table(output_directory):
    run_command(REPORT)
    path = output_directory / "report.md"
    path.write_bytes(path.read_bytes() + b"An added line\n")
    with pytest.raises(SystemExit, match="or was edited"):
        run_command(REPORT)


def test_legacy_npz_files_are_replaced_only_as_a_pair_of_the_same_shape(output_directory):
    np.savez(output_directory / "reference.npz", np.zeros((3, 32, 32, 3), np.uint8))
    with pytest.raises(SystemExit, match="will not be overwritten"):
        run_command(f"{EVAL} --npz out")
    shutil.copy(output_directory / "reference.npz", output_directory / "reconstructions.npz")
    with pytest.raises(SystemExit, match="will not be overwritten"):
        run_command(f"{EVAL} --npz out --size 16")
    run_command(f"{EVAL} --npz out")
    assert np.array_equal(np.load(output_directory / "reference.npz")["arr_0"][1], make_test_image(1))
    run_command(f"{EVAL} --npz out --size 16")
    with zipfile.ZipFile(output_directory / "reconstructions.npz") as archive:
        assert np.load(archive.open("arr_0.npy")).shape == (3, 16, 16, 3)


def test_encode_replaces_the_same_tokens_in_an_older_format(output_directory):
    run_command(FILE_COMMANDS[-1][0])
    path = output_directory / "0000.gtok"
    expected, fingerprint = (
        path.read_bytes(),
        EntropyCoder(GaussianTokenizer.from_pretrained("model")).model_fingerprint,
    )
    body = b"GT\x01" + fingerprint + expected[7:-4]
    path.write_bytes(body + zlib.crc32(body).to_bytes(4, "little"))
    run_command(FILE_COMMANDS[-1][0])
    assert path.read_bytes() == expected


def test_decode_rejects_a_directory_decoded_from_other_tokens(output_directory):
    run_command(DIRECTORY_COMMANDS[2])
    GaussianTokenizer.from_pretrained("model").encode(make_random_images(4)).save("tokens.safetensors")
    with pytest.raises(SystemExit, match="is not an output of the same command"):
        run_command(DIRECTORY_COMMANDS[2])


def test_convert_replaces_only_the_same_model(output_directory, monkeypatch):
    def set_checkpoint(tokenizer):
        provenance = {"converted_from": "last.ckpt", "weights": "averaged"}
        stored = StoredModel(tokenizer.config, tokenizer.state_dict(), provenance)
        monkeypatch.setattr(convert_checkpoint, "read_checkpoint", lambda *arguments: stored)

    set_checkpoint(make_tiny_tokenizer())
    run_command(DIRECTORY_COMMANDS[3])
    expected = read_tree(output_directory)
    (output_directory / "README.md").unlink()
    run_command(DIRECTORY_COMMANDS[3])
    set_checkpoint(make_tiny_tokenizer())
    with pytest.raises(SystemExit, match="holds another model"):
        run_command(DIRECTORY_COMMANDS[3])
    assert read_tree(output_directory) == expected


def test_resume_rejects_a_foreign_model_file(image_directory, output_directory):
    train(make_quick_config("train.steps=1"), image_directory, output_directory)
    (output_directory / "best" / "config.json").write_text(json.dumps({"foreign": 1}))
    expected = read_tree(output_directory)
    with pytest.raises(InputError, match=r"config\.json will not be overwritten"):
        train(make_quick_config("train.steps=2"), image_directory, output_directory)
    assert read_tree(output_directory) == expected


def raise_allocation_error(*arguments, **kwargs):
    torch.empty(1 << 60, dtype=torch.uint8)


def test_out_of_memory_does_not_mark_a_checkpoint_as_damaged(image_directory, output_directory, monkeypatch):
    train(make_quick_config("train.steps=1"), image_directory, output_directory)
    monkeypatch.setattr(torch, "load", raise_allocation_error)
    with pytest.raises(RuntimeError, match="allocate"):
        train(make_quick_config("train.steps=2"), image_directory, output_directory)
    assert [path.name for path in (output_directory / "checkpoints").iterdir()] == ["step-00000001.pt"]


@pytest.mark.parametrize(
    ("command", "hint"),
    [
        ("train --config small --data data --out out train.trackers=[]", r"train\.batch_size"),
        (EVAL, "--batch-size"),
        (REPORT, "--batch-size"),
        ("show data/0000.png", "downscale the image"),
        ("reconstruct --model model --out out data/0000.png", "downscale the images"),
        (DIRECTORY_COMMANDS[1], "--batch-size"),
        (DIRECTORY_COMMANDS[2], "--size"),
    ],
)
def test_out_of_memory_message_names_the_setting_to_lower(command, hint, monkeypatch):
    monkeypatch.setattr(torch.nn.Conv2d, "forward", raise_allocation_error)
    with pytest.raises(SystemExit, match=f"^error: out of memory: .*{hint}"):
        run_command(command)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (MemoryError(), SystemExit),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), SystemExit),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), SystemExit),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), SystemExit),
        (RuntimeError("a bug"), RuntimeError),
    ],
)
def test_only_memory_errors_are_reported_as_out_of_memory(error, expected, monkeypatch):
    def raise_error(*arguments):
        raise error

    monkeypatch.setattr(GaussianTokenizer, "encode", raise_error)
    with pytest.raises(expected, match=r"lower --batch-size|a bug"):
        run_command(EVAL)
