import pytest

from gaussiantoken import InputError
from gaussiantoken.data.discovery import EVALUATION_SPLITS, TRAINING_SPLITS, open_source, open_split
from gaussiantoken.data.spec import DataSpec
from tests.data.builders import (
    make_image,
    make_image_shard,
    make_images,
    make_named_images,
    make_tar,
    read_classes,
    write_files,
)


def make_labelled_split(container, split, labels):
    """Return the files of a split whose image i has `labels[i]`."""
    images = make_named_images(*(f"{split}.{index:02d}.png" for index in range(len(labels))))
    rows = list(zip(images, labels, strict=True))
    if container == "directories":
        return {f"{split}/{label}/{name}": images[name] for name, label in rows}
    if container == "tar":
        return {f"{split}.tar": make_tar(images | {name.replace("png", "cls"): str(label) for name, label in rows})}
    if container == "parquet":
        return {f"{split}.parquet": make_image_shard(images.values(), label=labels)}
    header, separator = ("filename,label\n", ",") if container == "csv" else ("", " ")
    table = header + "".join(f"{name}{separator}{label}\n" for name, label in rows)
    return {f"images/{name}": image for name, image in images.items()} | {f"{split}.{container}": table}


CONTAINERS = ["directories", "csv", "txt", "tar", "parquet"]


@pytest.mark.parametrize("container", CONTAINERS)
def test_integers_keep_their_values(tmp_path, container):
    files = make_labelled_split(container, "train", list(range(12))) | make_labelled_split(
        container, "val", [11, 2, 40]
    )
    train, val = (open_source(write_files(tmp_path, files), splits) for splits in (TRAINING_SPLITS, EVALUATION_SPLITS))
    assert (train.labels.tolist(), val.labels.tolist(), val.class_names) == (list(range(12)), [11, 2, 40], None)


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_class_has_the_same_index_in_every_split(tmp_path, container):
    labels = {"train": ["dog", "cat", "hen"], "val": ["hen", "bee"], "test": ["ant", "bee", "dog"]}
    for split, names in labels.items():
        write_files(tmp_path, make_labelled_split(container, split, names))
    sources = [open_split(tmp_path, split) for split in labels]
    assert [source.labels.tolist() for source in sources] == [[1, 0, 2], [2, 3], [4, 3, 1]]
    assert list(map(read_classes, sources)) == list(labels.values())


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("labels", [[-1, -1], [-1, 1]])
def test_negative_labels_disable_labels(tmp_path, caplog, container, labels):
    assert (
        open_source(write_files(tmp_path, make_labelled_split(container, "train", labels)), TRAINING_SPLITS).labels
        is None
    )
    assert ("1 of 2 are negative" in caplog.text) == (1 in labels)


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        ("train/train/cat train/train/dog test/test/cat", ["cat", "dog"]),
        ("train/train test/test", None),
        ("a/arch a/attic b/barn b/bay/indoor", ["arch", "attic", "barn", "bay/indoor"]),
        ("cats/train dogs/train cats/test", ["cats", "dogs"]),
        ("train/n01/images train/n02/images val/images", ["n01", "n02"]),
        ("cat/2023 cat/2024 dog/2023", ["cat", "cat", "dog"]),
        ("cat cat/kittens dog", ["cat", "cat", "dog"]),
        ("2023 2024", ["2023", "2024"]),
        ("animals/cat animals/dog plants/oak", None),
        ("trainA trainB testA", None),
        ("cars_train/cars_train cars_test/cars_test", None),
    ],
)
def test_classes_are_derived_from_directories(tmp_path, directories, expected):
    source = open_source(write_files(tmp_path, make_images(*directories.split(), count=1)), TRAINING_SPLITS)
    assert read_classes(source) == expected


def test_directories_in_shards_are_classes_unless_they_name_the_shard(tmp_path):
    classes = write_files(tmp_path / "a", {"data.tar": make_tar(make_images("x/cat", "x/dog", count=1))})
    assert read_classes(open_source(classes, TRAINING_SPLITS)) == ["cat", "dog"]
    shards = write_files(
        tmp_path / "b", {f"{index}.tar": make_tar(make_images(f"batch-a{index}")) for index in range(2)}
    )
    assert read_classes(open_source(shards, TRAINING_SPLITS)) is None


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.csv", "\ufeffLabel;FileName\r\n10.0;a.png\r\n2.0;b.png\r\n5;absent.png\r\n"),
        ("labels.txt", "b 2\na 10\n"),
    ],
)
def test_a_labels_file_replaces_the_directories(tmp_path, name, content):
    write_files(tmp_path, make_named_images("x/a.png", "y/b.png") | {name: content})
    assert open_source(DataSpec(tmp_path, labels=name), TRAINING_SPLITS).labels.tolist() == [10, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x/a.png 1", "no label for y/a.png"),
        ("a.png 1", "may be .*x/a.png or .*y/a.png"),
        ("x/a.png 1\ny/a.png 1\nx/a.png 2", "two labels: 1 and 2"),
        ("other.png 1", "names none of the images"),
        ("x/a.png\ny/a.png", "has no labels"),
    ],
)
def test_an_invalid_labels_file_is_rejected(tmp_path, content, message):
    write_files(tmp_path, {"x/a.png": make_image(0), "y/a.png": make_image(1), "labels.txt": content})
    with pytest.raises(InputError, match=message):
        open_source(DataSpec(tmp_path, labels="labels.txt"), TRAINING_SPLITS)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [("00000/00999.png 01000/01000.png", None), ("0/0.png 1/1.png", [0, 1]), ("100/1.png 200/2.png", [100, 200])],
)
def test_ranges_of_file_numbers_are_not_classes(tmp_path, paths, expected):
    assert (
        read_classes(open_source(write_files(tmp_path, make_named_images(*paths.split())), TRAINING_SPLITS)) == expected
    )


@pytest.mark.parametrize(("second_label", "expected"), [(1, [1, 2]), (3, None)])
def test_duplicate_rows_give_one_image(tmp_path, second_label, expected):
    table = f"Path,ClassId\na.png,1\nb.png,2\na.png,{second_label}"
    source = open_source(
        write_files(tmp_path, make_named_images("a.png", "b.png") | {"train.csv": table}), TRAINING_SPLITS
    )
    assert (len(source), read_classes(source)) == (2, expected)


@pytest.mark.parametrize("is_explicit", [False, True])
@pytest.mark.parametrize(
    ("train_paths", "val_paths", "expected"),
    [
        ("faces/a.png faces/b.png", "faces/c.png", [None, None]),
        ("faces/a.png faces/old/b.png", "more/c.png", [None, None]),
        ("7/a.png 7/b.png", "7/c.png", [None, None]),
        ("cat/a.png dog/b.png", "unsorted/c.png", [["cat", "dog"], None]),
        ("cat/a.png dog/b.png", "dog/c.png", [["cat", "dog"], ["dog"]]),
        ("3/a.png 7/b.png", "7/c.png", [[3, 7], [7]]),
    ],
)
def test_the_only_directory_of_a_list_must_be_a_known_class(tmp_path, train_paths, val_paths, expected, is_explicit):
    lists = {"train.txt": train_paths.replace(" ", "\n"), "val.txt": val_paths}
    write_files(tmp_path, make_named_images(*train_paths.split(), val_paths) | lists)
    data = DataSpec(tmp_path, *lists) if is_explicit else tmp_path
    assert [read_classes(open_split(data, split)) for split in ("train", "val")] == expected


def test_lists_with_different_labels_are_reported(tmp_path, caplog):
    lists = {"images_family_train.txt": "a 707", "images_variant_train.txt": "a 707-320"}
    assert read_classes(open_source(write_files(tmp_path, make_named_images("a.png") | lists), TRAINING_SPLITS)) == [
        707
    ]
    assert "images_family_train.txt, images_variant_train.txt give different labels" in caplog.text


@pytest.mark.parametrize("labels", ["labels", "labels/*.txt"])
def test_labels_must_be_one_file(tmp_path, labels):
    write_files(tmp_path, make_images("") | {"labels/a.txt": "0.png 1", "labels/b.txt": "1.png 1"})
    with pytest.raises(InputError, match="must name one list file"):
        open_source(DataSpec(tmp_path, labels=labels), TRAINING_SPLITS)
