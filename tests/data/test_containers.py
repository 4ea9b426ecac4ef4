"""Archives, shards, and the report of unused files."""

import gzip

import pytest

from gaussiantoken import InputError
from gaussiantoken.data.discovery import EVALUATION_SPLITS, TRAINING_SPLITS, listing, open_source
from gaussiantoken.data.png import encode_png
from gaussiantoken.data.spec import DataSpec
from tests.data.builders import (
    count_omissions,
    make_image,
    make_image_shard,
    make_images,
    make_named_images,
    make_parquet,
    make_tar,
    read_contents,
    read_splits,
    write_files,
)
from tests.helpers import make_test_image

SYNSETS = ["n01440764", "n01443537", "n01484850"]
CLASS_IMAGES = {synset: make_named_images(f"{synset}_1.JPEG", f"{synset}_2.JPEG") for synset in SYNSETS}
CLASS_TARS = {f"{synset}.tar": make_tar(images) for synset, images in CLASS_IMAGES.items()}
VAL_IMAGES = make_named_images("ILSVRC2012_val_00000001.JPEG", "ILSVRC2012_val_00000002.JPEG")
LABEL_FILES = {
    "LOC_val_solution.csv": "ImageId,PredictionString\nILSVRC2012_val_00000002,n01443537 1 2 3 4 n01443537 5 6 7 8 \n"
    "ILSVRC2012_val_00000001,n01484850 85 1 499 272 \nILSVRC2012_val_00000003,n01440764 1 1 2 2 \n",
    "ImageNet_val_label.txt": "ILSVRC2012_val_00000001.JPEG n01484850\r\nILSVRC2012_val_00000002.JPEG n01443537\r\n",
}


def add_prefix(prefix, files):
    return {prefix + path: content for path, content in files.items()}


UNPACKED = {f"train/{synset}/{name}": image for synset in SYNSETS for name, image in CLASS_IMAGES[synset].items()}
UNPACKED |= add_prefix("val/", VAL_IMAGES)
PACKED = {"ILSVRC2012_img_train.tar": make_tar(CLASS_TARS), "ILSVRC2012_img_val.tar": make_tar(VAL_IMAGES)}
IMAGENET_LAYOUTS = {
    "tar of tars": PACKED
    | {"ILSVRC2012_img_train_t3.tar": make_tar(dict([*CLASS_TARS.items()][:1])), "ILSVRC2012_devkit_t12.tar.gz": ""},
    "class tars": add_prefix("train/", CLASS_TARS) | add_prefix("val/", VAL_IMAGES),
    "class tars beside the archives": add_prefix("train/", CLASS_TARS) | PACKED,
    "unpacked beside the archives": UNPACKED | PACKED,
    "unpacked beside the class tars": UNPACKED | add_prefix("train/", CLASS_TARS),
    "Kaggle": add_prefix("ILSVRC/Data/CLS-LOC/", UNPACKED | make_named_images("test/ILSVRC2012_test_00000001.JPEG"))
    | {
        "ILSVRC/Annotations/CLS-LOC/val/ILSVRC2012_val_00000001.xml": "",
        "ILSVRC/ImageSets/CLS-LOC/val.txt": "ILSVRC2012_val_00000001 1\nILSVRC2012_val_00000002 2\n",
        "ILSVRC/ImageSets/CLS-LOC/train_loc.txt": "n01440764/n01440764_1 1\n",
        "LOC_train_solution.csv": "ImageId,PredictionString\nn01440764_1,n01440764 1 2 3 4\n",
    },
}


@pytest.mark.parametrize("label_file", LABEL_FILES)
@pytest.mark.parametrize("layout", IMAGENET_LAYOUTS)
def test_imagenet_distributions_give_the_same_images_and_labels(tmp_path, layout, label_file):
    write_files(tmp_path, IMAGENET_LAYOUTS[layout] | {label_file: LABEL_FILES[label_file]})
    train, val = open_source(tmp_path, TRAINING_SPLITS), open_source(tmp_path, EVALUATION_SPLITS)
    assert read_contents(train) == [image for images in CLASS_IMAGES.values() for image in images.values()]
    assert (train.labels.tolist(), train.class_names) == ([0, 0, 1, 1, 2, 2], SYNSETS)
    assert (read_contents(val), val.labels.tolist(), val.class_names) == ([*VAL_IMAGES.values()], [2, 1], SYNSETS)


def test_kaggle_labels_are_found_in_a_parent_directory(tmp_path):
    write_files(tmp_path, IMAGENET_LAYOUTS["Kaggle"] | LABEL_FILES)
    assert open_source(tmp_path / "ILSVRC/Data/CLS-LOC", EVALUATION_SPLITS).labels.tolist() == [2, 1]


@pytest.mark.parametrize("name", ["data.tar", "trainval.tar"])
def test_splits_are_detected_inside_one_tar(tmp_path, name):
    images = make_images("data/train/cat", "data/train/dog", "data/val/dog", count=1)
    write_files(tmp_path, {name: make_tar(images)})
    expected = {"train": ["data/train/cat/0.png", "data/train/dog/0.png"], "val": ["data/val/dog/0.png"]}
    assert read_splits(tmp_path / name, images) == read_splits(tmp_path, images) == expected
    assert open_source(tmp_path, EVALUATION_SPLITS).labels.tolist() == [1]


def test_an_evaluation_split_inside_a_train_shard_is_rejected(tmp_path):
    files = {"train.tar": make_tar(make_images("train", "val")), "test.tar": make_tar(make_images(""))}
    with pytest.raises(InputError, match="val is part of the train split, or a val split"):
        open_source(write_files(tmp_path, files), TRAINING_SPLITS)


@pytest.mark.parametrize(
    "files",
    [
        {"train/n01440764.tar": CLASS_TARS["n01440764.tar"], **make_images("train/n01443537", "val")},
        {"n01440764.tar": CLASS_TARS["n01440764.tar"], **make_images("n01443537", count=20)},
        {"photos.tar": make_tar(make_images("photos", count=9)), **make_images("photos", count=2)},
        {"all.tar": make_tar(make_images("train", "val", count=9)), **make_images("train", "val", count=4)},
    ],
    ids=range(4),
)
def test_a_partly_unpacked_data_set_is_rejected(tmp_path, files):
    with pytest.raises(InputError, match="Finish unpacking the tar files"):
        open_source(write_files(tmp_path, files), TRAINING_SPLITS)


@pytest.mark.parametrize("count", [1, 30])
def test_unpacked_files_take_precedence_over_their_archive(tmp_path, count):
    images = make_images("photos/a", "photos/b", count=count)
    source = open_source(write_files(tmp_path, images | {"photos.tar": make_tar(images)}), TRAINING_SPLITS)
    assert (source.kind, len(source), source.get_name(0), source.class_names) == (
        "image files",
        2 * count,
        "a/0.png",
        ["a", "b"],
    )


SHARD = make_tar(make_images(""))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"train_0.tar.gz": gzip.compress(SHARD)},
            "train_0.tar.gz: a compressed tar is not supported; unpack it with `tar",
        ),
        ({"0.tar": SHARD, "1.tgz": gzip.compress(SHARD)}, "compressed: 1.tgz"),
        ({"train-0.tar": SHARD, "train-1.tar.zst": b""}, "compressed: train-1.tar.zst"),
        ({"0.tar": gzip.compress(SHARD)}, "0.tar is damaged or compressed"),
        ({"all.tar": make_tar({"n1.tar.gz": b""})}, "all.tar, n1.tar.gz: a compressed tar"),
        ({"all.tar": make_tar({"n1.tar": SHARD[:1024]})}, "damaged"),
        ({"train.zip": b"", **make_images("val")}, "no train split.*train.zip.*unzip"),
        (
            {"a.HEIC": b"", "b.heic": b"", "c.jpg": make_image(0)},
            "2 files, such as a.HEIC: HEIC is not supported; convert",
        ),
    ],
    ids=range(8),
)
def test_unsupported_containers_are_rejected_with_conversion_advice(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        open_source(write_files(tmp_path, files), TRAINING_SPLITS)


def test_every_unused_file_is_reported_with_its_count(tmp_path, caplog):
    unsupported = dict.fromkeys(["a/x.heic", "a/y.HEIF", "b/z.jxl", "more.zip", "more.tar.xz"], b"")
    write_files(tmp_path, make_images("a", "b") | unsupported | {"old.tar": SHARD, "a/notes.md": ""})
    (tmp_path / "c").symlink_to(tmp_path / "unmounted")
    (tmp_path / "a/dangling.png").symlink_to("nowhere.png")
    assert len(open_source(tmp_path, TRAINING_SPLITS)) == 4
    assert sorted(record.getMessage().partition(":")[0] for record in caplog.records) == [
        "Skipped 1 file, b/z.jxl",
        "Skipped 1 file, more.tar.xz",
        "Skipped 1 file, more.zip",
        "Skipped 1 file, old.tar",
        "Skipped 2 files, such as a/dangling.png",
        "Skipped 2 files, such as a/x.heic",
    ]


@pytest.mark.parametrize("max_checked", [0, 100])
def test_generated_pngs_are_skipped_unless_no_other_images_exist(tmp_path, monkeypatch, max_checked):
    monkeypatch.setattr(listing, "MAX_FULL_SCAN_PNG_COUNT", max_checked)
    images = make_images("") | make_named_images("trip/a.jpg")
    outputs = dict.fromkeys(
        ["after/0.png", "after/1.png", "1-tokens.png", "trip/a.png"], encode_png(make_test_image(0))
    )
    assert read_splits(write_files(tmp_path, images | outputs), images) == {None: sorted(images)}
    assert count_omissions(tmp_path) == {"an output of gaussiantoken, not an original": 4}
    assert len(open_source(tmp_path / "after", TRAINING_SPLITS)) == 2


@pytest.mark.parametrize("output_format", ["webdataset", "files", "parquet"])
def test_img2dataset_output_gives_the_downloaded_images(tmp_path, output_format):
    files, expected = {}, []
    for shard in ("00000", "00001"):
        images = make_named_images(f"{shard}0000.jpg", f"{shard}0002.jpg")
        samples = images | {name.replace("jpg", suffix): "{}" for name in images for suffix in ("json", "txt")}
        metadata = {"status": ["success", "failed_to_download", "success"], "error_message": [None, "404", None]}
        first, second = images.values()
        if output_format == "parquet":
            metadata["jpg"] = [first, None, second]
        else:
            files |= (
                {f"{shard}.tar": make_tar(samples)}
                if output_format == "webdataset"
                else add_prefix(f"{shard}/", samples)
            )
        files |= {f"{shard}.parquet": make_parquet(**metadata), f"{shard}_stats.json": "{}"}
        expected += [first, second]
    source = open_source(write_files(tmp_path, files), TRAINING_SPLITS)
    assert (read_contents(source), source.labels) == (expected, None)


def test_a_webdataset_sample_gives_one_image(tmp_path):
    images = make_named_images("x.seg.png", "x.jpg", "y.depth_map.png", "y.rgb.png", "z.jpg", "z.png")
    write_files(tmp_path, {"0.tar": make_tar(images | {"x.cls": "4", "y.cls": "5", "z.cls": "6"})})
    assert read_splits(tmp_path, images) == {None: ["x.jpg", "y.rgb.png", "z.jpg"]}
    assert open_source(tmp_path, TRAINING_SPLITS).labels.tolist() == [4, 5, 6]
    assert sum(count_omissions(tmp_path).values()) == 3


def test_parquet_with_paths_is_a_list_of_files(tmp_path):
    images = make_images("photos", count=3)
    rows = [{"bytes": None, "path": path} for path in images]
    tables = {"train.parquet": make_parquet(image=rows[:2], label=[7, 3]), "test.parquet": make_parquet(image=rows[2:])}
    with pytest.raises(InputError, match="only paths"):
        open_source(write_files(tmp_path, tables), TRAINING_SPLITS)
    splits = read_splits(write_files(tmp_path, images), images)
    assert splits == {"train": ["photos/0.png", "photos/1.png"], "test": ["photos/2.png"]}
    assert open_source(tmp_path, TRAINING_SPLITS).labels.tolist() == [7, 3]


def test_parquet_with_paths_for_some_rows_is_rejected(tmp_path):
    rows = [{"bytes": make_image(0), "path": "a.png"}, {"bytes": None, "path": "b.png"}]
    with pytest.raises(InputError, match=r"only the path of b\.png"):
        open_source(write_files(tmp_path, {"0.parquet": make_parquet(image=rows)}), TRAINING_SPLITS).prepare()


@pytest.mark.parametrize(
    "pattern",
    ["{}/train-00000.parquet", "{}/train/0.parquet", "train/{}/0.parquet", "{}-train-0.parquet", "{}/0.parquet"],
)
def test_parquet_configurations_are_not_joined(tmp_path, pattern):
    shard = make_image_shard(make_images("").values())
    write_files(tmp_path, {pattern.format(name): shard for name in ("small", "full_size")})
    with pytest.raises(InputError, match="configurations of the same images"):
        open_source(tmp_path, TRAINING_SPLITS)
    assert len(open_source(DataSpec(tmp_path, pattern.format("small")), TRAINING_SPLITS)) == 2
