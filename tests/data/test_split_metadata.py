"""Metadata that defines splits in an unsupported format."""

import io
import pickle
import struct

import numpy as np
import pytest
from scipy.io import savemat

from gaussiantoken import InputError
from gaussiantoken.data.discovery import TRAINING_SPLITS, open_source
from gaussiantoken.data.spec import DataSpec
from tests.data.builders import make_image_shard, make_named_images, make_tar, write_files

IMAGES = make_named_images("images/a.jpg", "images/b.jpg", "images/caf\u00e9.jpg")


def make_mat_file(flag_name, is_compressed):
    """Return annotations with the structure of Stanford Cars' cars_annos.mat."""
    rows = [("images/a.jpg", 1, 0), ("images/b.jpg", 2, 1)]
    annotations = np.array(rows, dtype=[(name, object) for name in ("relative_im_path", "class", flag_name)])
    file = io.BytesIO()
    savemat(file, {"class_names": ["a car"] * 200, "annotations": annotations}, do_compression=is_compressed)
    return file.getvalue()


def make_utf16_mat_file():
    """Return the strings of such a file as MATLAB writes them, with 16 bits per character."""
    element = b"\0test\0\0\0" + "images/b.jpg".encode("utf-16-le") + bytes(8)
    return b"MATLAB 5.0".ljust(126) + b"IM" + struct.pack("<II", 14, len(element)) + element


SPLIT_METADATA = [
    pytest.param("cars_annos.mat", make_mat_file("test", is_compressed=True), id="compressed MAT"),
    pytest.param("cars_annos.mat", make_mat_file("is_train", is_compressed=False), id="uncompressed MAT"),
    pytest.param("cars_annos.mat", make_utf16_mat_file(), id="UTF-16 MAT"),
    pytest.param("index.pkl", pickle.dumps({"a.jpg": "train", "b.jpg": "val"}), id="pickle"),
    ("labels.csv", "filename,label,test\na.jpg,cat,0\nb.jpg,cat,1"),
    ("labels.csv", "archivo,fase\na.jpg,entrenamiento\nb.jpg,validación"),
    ("metadata.jsonl", '{"file_name": "a.jpg", "split": "train"}\n{"file_name": "b.jpg", "split": "test"}'),
    ("labels.csv", "Image Index,phase\na.jpg,train\nb.jpg,val"),
    ("labels.csv", "fname,labels,is_valid\na.jpg,cat,False\nb.jpg,cat,True"),
    ("labels.csv", "filename,split\na.jpg,0\nb.jpg,2"),
    ("labels.csv", "filename,label,split\na.jpg,\u00e9,train\nb.jpg,\u00e9,test".encode("latin-1")),
    ("all.csv", "TRAIN,a.jpg,cat\nTEST,b.jpg,cat"),
    ("list.txt", "a.jpg train\nb.jpg test"),
    ("train_test.txt", "a.jpg train\nb.jpg test"),
    ("list_eval_partition.csv", "image_id,partition\na.jpg,0\nb.jpg,2"),
    ("setid.mat", "MATLAB"),
    ("birds_test.txt", "1 7 images/b.jpg"),
    ("birds_test.txt", "B.PNG"),
    ("birds_test.txt", "cafe\u0301.jpg"),
    ("birds_test.txt", "b.jpg".encode("utf-16")),
    ("lists/val", "b.jpg"),
    ("annotations/val/coco.json", '["b.jpg"]'),
]


@pytest.mark.parametrize("container", ["files", "inside a tar", "beside a tar"])
@pytest.mark.parametrize(("name", "content"), SPLIT_METADATA)
def test_splits_in_unsupported_metadata_are_rejected(tmp_path, container, name, content):
    files = {
        "files": IMAGES | {name: content},
        "inside a tar": {"data.tar": make_tar(IMAGES | {name: content})},
        "beside a tar": {"data.tar": make_tar(IMAGES), name: content},
    }[container]
    with pytest.raises(InputError, match=f"{name}.*--train-data"):
        open_source(write_files(tmp_path, files), TRAINING_SPLITS)
    assert len(open_source(DataSpec(train=tmp_path), TRAINING_SPLITS)) == len(IMAGES)


def test_an_unsupported_val_list_beside_split_directories_is_rejected(tmp_path):
    images = make_named_images("train_val2018/a.jpg", "train_val2018/b.jpg", "test2018/c.jpg")
    with pytest.raises(InputError, match=r"val2018\.json assigns some images to an evaluation split"):
        open_source(write_files(tmp_path, images | {"val2018.json": '["train_val2018/b.jpg"]'}), TRAINING_SPLITS)


@pytest.mark.parametrize(
    ("paths", "name", "content"),
    [
        ("train/a.jpg train/b.jpg val/a.jpg", "val.json", '["a.jpg"]'),
        ("train/a.jpg train/b.jpg val/c.jpg", "labels.csv", "path,is_valid\na.jpg,False\nc.jpg,True"),
        ("train/a.jpg train/b.jpg", "labels.csv", "path,phase\na.jpg,train\nb.jpg,train\nc.jpg,test"),
        ("a.jpg b.jpg", "labels.csv", "filename,label\na.jpg,train\nb.jpg,test tube"),
        ("a.jpg b.jpg", "captions.json", '{"a.jpg": "a train", "b.jpg": "a test of the split"}'),
        ("a.jpg b.jpg", "index.json", '{"split": null, "files": ["a.jpg", "b.jpg"]}'),
        ("a.jpg b.jpg", "labels.csv", "a.jpg,test\nb.jpg,cat"),
        pytest.param("a.jpg b.jpg", "annos.mat", make_mat_file("bbox", is_compressed=True), id="MAT"),
        pytest.param(
            "a.jpg b.jpg", "annos.mat", make_mat_file("bbox", is_compressed=True)[:150] + bytes(99), id="damaged MAT"
        ),
        ("a.jpg b.jpg", "eval_scores.json", '{"a.jpg": 1, "b.jpg": 2}'),
    ],
)
def test_metadata_without_further_splits_is_accepted(tmp_path, paths, name, content):
    assert (
        len(open_source(write_files(tmp_path, make_named_images(*paths.split()) | {name: content}), TRAINING_SPLITS))
        == 2
    )


def test_a_split_column_in_parquet_shards_is_rejected(tmp_path):
    write_files(tmp_path, {"train-0.parquet": make_image_shard(IMAGES.values(), split=["train", "train", "test"])})
    with pytest.raises(InputError, match="assigns rows to the splits test, train"):
        open_source(tmp_path, TRAINING_SPLITS)
    assert len(open_source(DataSpec(train=tmp_path), TRAINING_SPLITS)) == len(IMAGES)


def test_a_table_with_several_splits_is_not_one_list(tmp_path, caplog):
    table = write_files(tmp_path, IMAGES | {"all.csv": "filename,split\na.jpg,train\nb.jpg,test"}) / "all.csv"
    with pytest.raises(InputError, match="splits test, train: pass its directory as --data"):
        open_source(table, TRAINING_SPLITS)
    assert len(open_source(tmp_path, TRAINING_SPLITS)) == 1
    assert len(open_source(DataSpec(train=table), TRAINING_SPLITS)) == 2
    assert "every row of all.csv is used" in caplog.text
