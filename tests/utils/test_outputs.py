"""The guarantees for outputs, tested on the output classes and on the `save` methods."""

import os
from functools import partial
from itertools import count

import pytest
import torch

from gaussiantoken import InputError, Tokens
from gaussiantoken.data.numbered_images import NumberedImages
from gaussiantoken.utils.outputs import OutputDirectory, OutputFile, OutputGroup, OutputKind
from tests.helpers import assert_same_tokens, make_random_images, make_tiny_tokenizer
from tests.output_helpers import limit_file_size, read_tree, run_until_killed

TEXT_KIND = OutputKind("a text output", lambda path: path.read_bytes().startswith(b"output"))


def write_file(path, content=b"output"):
    output = OutputFile(path, TEXT_KIND)
    with output.acquire():
        output.write(content)


def write_numbered_images(directory, job="a"):
    output = NumberedImages(directory, 3, job)
    with output.acquire():
        for index in range(3):
            output.write(index, torch.full((3, 4, 4), index / 3))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("unrelated", "is not a text output"),
        ("link", "is a symbolic link"),
        ("dangling", "is a symbolic link"),
        ("read-only", "is read-only"),
        ("directory", "is a directory"),
        ("unrelated/below", "is a file or a dangling link"),
        ("dangling/below/deeper", "is a file or a dangling link"),
    ],
)
def test_claim_rejects_a_path_that_is_not_an_earlier_output(tmp_path, name, message):
    (tmp_path / "unrelated").write_text("user data")
    (tmp_path / "output").write_text("output")
    (tmp_path / "link").symlink_to("output")
    (tmp_path / "dangling").symlink_to("absent")
    (tmp_path / "read-only").write_text("output")
    (tmp_path / "read-only").chmod(0o444)
    (tmp_path / "directory").mkdir()
    expected = read_tree(tmp_path)
    with pytest.raises(InputError, match=message), OutputFile(tmp_path / name, TEXT_KIND).acquire():
        pytest.fail("the work started")
    assert read_tree(tmp_path) == expected


def test_a_pipe_is_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="device, pipe or socket"):
        write_file(tmp_path / "pipe")


@pytest.mark.parametrize("name", ["empty", "linked/new", "x" * 255], ids=["empty", "linked", "long"])
def test_an_empty_file_a_linked_directory_or_a_long_name_is_written(tmp_path, name):
    (tmp_path / "empty").touch()
    (tmp_path / "real").mkdir()
    (tmp_path / "linked").symlink_to("real")
    write_file(tmp_path / name)
    assert (tmp_path / name).read_bytes() == b"output" and (tmp_path / "linked").is_symlink()


def test_a_file_created_after_the_claim_is_not_overwritten(tmp_path):
    file, group = OutputFile(tmp_path / "a", TEXT_KIND), OutputGroup(tmp_path, {"b": TEXT_KIND, "c": TEXT_KIND})
    with file.acquire(), group.acquire():
        for name in "ac":
            (tmp_path / name).write_text("user data")
        for write in (partial(file.write, b"output"), partial(group.write, {"b": b"output", "c": b"output"})):
            with pytest.raises(InputError, match="will not be overwritten"):
                write()
    assert read_tree(tmp_path) == {"a": b"user data", "c": b"user data"}


def test_a_claim_excludes_only_the_same_output(tmp_path):
    with OutputGroup(tmp_path, {"a": TEXT_KIND, "b": TEXT_KIND}).acquire():
        for _ in range(2):  # a rejected job must not release the lock
            with pytest.raises(InputError, match="another job is writing to"):
                write_file(tmp_path / "b")
        write_file(tmp_path / "c")
    write_file(tmp_path / "b")
    assert read_tree(tmp_path) == {"b": b"output", "c": b"output"}


def test_a_failed_job_removes_only_the_directories_that_it_created(tmp_path):
    (tmp_path / "existing").mkdir()
    with pytest.raises(KeyboardInterrupt), OutputGroup(tmp_path / "existing" / "a" / "b", {"c": TEXT_KIND}).acquire():
        raise KeyboardInterrupt
    assert read_tree(tmp_path) == {"existing": True}


def test_a_directory_with_only_logs_or_hidden_files_counts_as_empty(tmp_path):
    output = OutputDirectory(tmp_path, OutputKind("an output directory", lambda path: False))
    for name in ("slurm-1.out", ".lock", ".download.partial"):
        (tmp_path / name).write_text("user data")
    output.check()
    assert list(read_tree(tmp_path).values()) == [b"user data"] * 3
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match=r"has notes\.txt\) and is not an output directory"):
        output.check()


@pytest.mark.parametrize("write", [lambda path: write_file(path / "a"), write_numbered_images], ids=["file", "images"])
def test_a_repeated_call_completes_the_output_after_sigkill(tmp_path, write):
    write(tmp_path / "uninterrupted")
    expected = read_tree(tmp_path / "uninterrupted")
    for step in count():
        directory = tmp_path / str(step)
        was_killed = run_until_killed(partial(write, directory), step)
        assert all(expected[name] == content for name, content in read_tree(directory).items() if name[0] != ".")
        write(directory)
        assert read_tree(directory) == expected
        if not was_killed:
            break
    assert step > 3


def test_numbered_images_rewrite_only_a_truncated_file(tmp_path):
    write_numbered_images(tmp_path)
    (tmp_path / "notes.txt").write_text("user data")
    expected, inode = read_tree(tmp_path), (tmp_path / "0.png").stat().st_ino
    os.truncate(tmp_path / "1.png", len(expected["1.png"]) - 15)
    write_numbered_images(tmp_path)
    assert read_tree(tmp_path) == expected and (tmp_path / "0.png").stat().st_ino == inode


def test_numbered_images_reject_files_of_another_origin(tmp_path):
    write_numbered_images(tmp_path)
    with pytest.raises(InputError, match="is not an output of the same command"):
        write_numbered_images(tmp_path, job="b")
    (tmp_path / "0.png").unlink()
    (tmp_path / "2.png").write_text("user data")
    with pytest.raises(InputError, match=r"2\.png will not be overwritten"):
        write_numbered_images(tmp_path)
    assert not (tmp_path / "0.png").exists()


def test_tensor_files_overwrite_only_tensor_files(tmp_path):
    tokenizer = make_tiny_tokenizer("elastic")
    tokenizer.save_pretrained(tmp_path)
    expected, atlas = read_tree(tmp_path), tokenizer.encode_atlas(make_random_images())
    for value in (atlas, atlas.full):
        for name in expected:
            with pytest.raises(InputError, match="is not a token file or an atlas"):
                value.save(tmp_path / name)
        value.save(tmp_path / "tokens")
    with limit_file_size(100), pytest.raises(OSError, match=r"File too large: .*tokens"):
        atlas.save(tmp_path / "tokens")
    assert_same_tokens(Tokens.load(tmp_path / "tokens"), atlas.full)
    assert read_tree(tmp_path).keys() == {*expected, "tokens"}
