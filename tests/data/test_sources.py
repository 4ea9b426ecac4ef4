import hashlib
import io
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gaussiantoken import InputError
from gaussiantoken.config.schema import DataConfig
from gaussiantoken.data.discovery import EVALUATION_SPLITS, TRAINING_SPLITS, open_source
from gaussiantoken.data.loaders import TrainingBatches
from gaussiantoken.data.sources import cifar, parquet
from tests.data.builders import make_tar, write_files
from tests.helpers import MaliciousPickle, get_real_data_path, make_test_image, write_test_images


def make_png(seed):
    file = io.BytesIO()
    make_test_image(seed).save(file, "PNG")
    return file.getvalue()


def write_seeded_files(root, files):
    """Write `files`, where an integer is the seed of a PNG image."""
    return write_files(root, {path: make_png(data) if isinstance(data, int) else data for path, data in files.items()})


def make_seeded_shard(seeds, **columns):
    file = io.BytesIO()
    images = [{"bytes": make_png(seed), "path": None} for seed in seeds]
    pq.write_table(pa.table({"img": images, **columns}), file, row_group_size=2)
    return file.getvalue()


def assert_split_contains(data, requested_splits, seeds, labels=None):
    source = pickle.loads(pickle.dumps(open_source(data, requested_splits)))  # as ranks and workers get it
    assert [source.load_image(index).tobytes() for index in range(len(source))] == [
        make_test_image(seed).tobytes() for seed in seeds
    ]
    assert (None if source.labels is None else source.labels.tolist()) == labels


def test_non_image_files_in_a_directory_are_ignored(tmp_path):
    ignored_files = dict.fromkeys(
        [".DS_Store", "._a.jpg", "notes.txt", "__MACOSX/a.jpg", ".git/b.png", "old.tar"], b"junk"
    )
    images = {"a é.JPEG": 0, "my photos/b.PnG": 1, "my photos/Zürich/c.webp": 2, "d.jpg": 3, "e.jpg": 4}
    write_seeded_files(tmp_path, ignored_files | images | {"run/.gaussiantoken-run": b"", "run/sample.png": 9})
    (tmp_path / "my photos" / "loop").symlink_to(tmp_path)
    assert_split_contains(tmp_path, TRAINING_SPLITS, range(5))


@pytest.mark.parametrize("wrapper", ["", "ILSVRC/Data/CLS-LOC/"])
def test_imagenet_val_may_be_flat_or_nested(tmp_path, wrapper):
    train = {"train/n02/n02_1.JPEG": 1, "train/n01/n01_1.JPEG": 0, "test/t.JPEG": 9}
    for name, val, labels in [
        ("flat", {"val/v1.JPEG": 5, "val/v2.JPEG": 6}, None),
        ("nested", {"val/n02/v1.JPEG": 5, "val/n01/v2.JPEG": 6}, [1, 0]),
    ]:
        root = write_seeded_files(
            tmp_path / name, {wrapper + key: seed for key, seed in (train | val).items()} | {"kit/a.txt": b""}
        )
        assert_split_contains(root, TRAINING_SPLITS, [0, 1], [0, 1])
        assert_split_contains(root, EVALUATION_SPLITS, [5, 6], labels)


def test_a_class_called_train_is_not_a_split(tmp_path):
    assert_split_contains(
        write_seeded_files(tmp_path, {"apple/a.png": 0, "train/b.png": 1}), TRAINING_SPLITS, [0, 1], [0, 1]
    )


def test_a_test_split_is_never_used_for_training(tmp_path):
    with pytest.raises(InputError, match="no train split, only test"):
        open_source(write_seeded_files(tmp_path, {"test/a.png": 0}), TRAINING_SPLITS)


@pytest.mark.parametrize("names", [("train2017", "val2017"), ("train", "ILSVRC2012_img_val")])
def test_split_names_may_have_affixes(tmp_path, names):
    write_seeded_files(
        tmp_path, {f"{names[0]}/a.png": make_png(0), f"{names[1]}/b.png": make_png(1), "annotations/val.json": b"{}"}
    )
    assert_split_contains(tmp_path, TRAINING_SPLITS, [0])
    assert_split_contains(tmp_path, EVALUATION_SPLITS, [1])
    write_seeded_files(tmp_path, {"train_extra/c.png": make_png(2)})
    with pytest.raises(InputError, match="parts of the train split, or alternatives"):
        open_source(tmp_path, TRAINING_SPLITS)


def test_a_split_beside_its_archive_is_still_a_split(tmp_path):
    write_seeded_files(tmp_path, {"val/a.png": make_png(0), "ILSVRC2012_img_val.tar": make_tar({"a.png": make_png(0)})})
    with pytest.raises(InputError, match="no train split"):
        open_source(tmp_path, TRAINING_SPLITS)


def test_a_damaged_parquet_page_names_its_shard(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"image": [make_png(0)]}), path)
    path.write_bytes(b"PAR1" + bytes(20) + path.read_bytes()[24:])
    with pytest.raises(InputError, match=r"a\.parquet is damaged"):
        open_source(path, TRAINING_SPLITS).prepare()


CSV = "filename,label\nb.jpg,n02\na.jpg,n01\n"


@pytest.mark.parametrize(
    "content",
    [
        CSV.encode(),
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace("\n", "\r").encode(),
        CSV.replace(",", ";").encode(),
        CSV.replace(",", "\t").encode(),
        CSV.replace(",", " , ").encode(),
        f"My split\n\n{CSV},\n\n".encode(),
        b',Label,"FileName"\n0,n02,"b.jpg"\n1,n01,a.jpg',
    ],
)
def test_csv_dialects_give_the_same_split(tmp_path, content):
    write_seeded_files(tmp_path, {f"images/{name}.jpg": seed for seed, name in enumerate("abcd")})
    write_seeded_files(
        tmp_path, {"val.csv": content, "train.csv": b"filename,label\nc.jpg,x\n", "test.csv": b"filename\nd.jpg"}
    )
    assert_split_contains(tmp_path, EVALUATION_SPLITS, [1, 0], [1, 0])
    assert_split_contains(tmp_path, TRAINING_SPLITS, [2], [0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{CSV}missing.jpg,n01\nlost.jpg,n01".encode(), "not in .*images: missing.jpg, lost.jpg"),
        (b"b.jpg,n02\n", "no header"),
        (f"{CSV}a.jpg".encode(), "line 4: the label is missing"),
        (CSV.encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_csv_errors_name_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        open_source(
            write_seeded_files(tmp_path, {"images/a.jpg": 0, "images/b.jpg": 1, "train.csv": content}), TRAINING_SPLITS
        )


@pytest.mark.parametrize("pattern", ["{}-0000{}-of-00002.parquet", "data/{}-{}.parquet", "default/{}/{}.parquet"])
@pytest.mark.parametrize("in_memory", [True, False])
def test_parquet_shards_give_images_with_labels(tmp_path, pattern, in_memory, monkeypatch):
    monkeypatch.setattr(parquet, "IN_MEMORY_BYTES", 1 << 29 if in_memory else 0)
    files = {
        ("train", 0): make_seeded_shard([0, 1, 2], fine_label=[7, 8, 9]),
        ("train", 1): make_seeded_shard([3], fine_label=[1]),
    }
    files |= {("validation", 0): make_seeded_shard([4], label=[-1]), ("test", 0): make_seeded_shard([5])}
    write_seeded_files(tmp_path, {pattern.format(*key): content for key, content in files.items()} | {"card.png": 9})
    assert_split_contains(tmp_path, TRAINING_SPLITS, range(4), [7, 8, 9, 1])
    assert_split_contains(tmp_path, EVALUATION_SPLITS, [4])
    write_seeded_files(tmp_path, {pattern.format("validation", 0): make_seeded_shard([6])})
    assert_split_contains(tmp_path, EVALUATION_SPLITS, [6])


def test_webdataset_shards_give_images_with_labels(tmp_path):
    first = make_tar(
        {"./a.jpg": make_png(0), "./a.cls": b"3\n", "./._a.jpg": b"junk", "./b.cls": b"1", "./b.png": make_png(1)}
    )
    write_seeded_files(
        tmp_path, {"in1k-train-00.tar": first, "in1k-train-01.tar": make_tar({"a.jpg": make_png(2), "a.cls": b"0"})}
    )
    write_seeded_files(tmp_path, {"in1k-validation-00.tar": make_tar({"a.webp": make_png(3), "a.json": b"{}"})})
    assert_split_contains(tmp_path, TRAINING_SPLITS, range(3), [3, 1, 0])
    assert_split_contains(tmp_path, EVALUATION_SPLITS, [3])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", make_seeded_shard([0])[:-9], "damaged"),
        ("a.tar", make_tar({"a.png": make_png(0)})[:700], "damaged"),
        ("a.tar", make_tar({"a.png": bytes(512), "b.png": make_png(0)})[:1024], "truncated"),
        ("notes.txt", b"", "no images found"),
    ],
    ids=range(4),
)
def test_damaged_or_empty_data_is_rejected(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        open_source(write_seeded_files(tmp_path, {name: content}), TRAINING_SPLITS)


def make_cifar_files(class_count, version):
    """Image n has label n. The test batch holds image 5."""

    def encode_batch(seeds):
        rows = np.stack([np.asarray(make_test_image(seed)).transpose(2, 0, 1).flatten() for seed in seeds])
        if version == "binary":
            coarse = [19] * (class_count == 100)
            return b"".join(bytes([*coarse, seed]) + row.tobytes() for seed, row in zip(seeds, rows, strict=True))
        return pickle.dumps(
            {b"data": rows, b"labels" if class_count == 10 else b"fine_labels": list(seeds)}, protocol=2
        )

    if class_count == 10:
        directory = "cifar-10-batches-" + ("bin" if version == "binary" else "py")
        batches = {f"data_batch_{index + 1}": encode_batch([index]) for index in range(5)} | {
            "test_batch": encode_batch([5])
        }
        metadata_name = "batches.meta.txt" if version == "binary" else "batches.meta"
    else:
        directory, batches = f"cifar-100-{version}", {"train": encode_batch(range(5)), "test": encode_batch([5])}
        metadata_name = "fine_label_names.txt" if version == "binary" else "meta"
    suffix = ".bin" * (version == "binary")
    return {f"{directory}/{name}{suffix}": content for name, content in batches.items()} | {
        f"{directory}/{metadata_name}": b""
    }


@pytest.mark.parametrize("class_count", [10, 100])
@pytest.mark.parametrize("version", ["python", "binary"])
def test_every_cifar_distribution_is_read(tmp_path, class_count, version):
    files, archive = make_cifar_files(class_count, version), f"cifar-{class_count}-{version}.tar.gz"
    unpacked, packed = (
        write_seeded_files(tmp_path / "a", files),
        write_seeded_files(tmp_path / "b", {archive: make_tar(files, "w:gz")}),
    )
    for path in (unpacked, next(unpacked.iterdir()), packed, packed / archive):
        assert_split_contains(path, TRAINING_SPLITS, range(5), list(range(5)))
        assert_split_contains(path, EVALUATION_SPLITS, [5], [5])


def test_a_cifar_download_is_cached_only_with_the_expected_hash(tmp_path, monkeypatch):
    content = make_tar(make_cifar_files(100, "python"), "w:gz")
    archive = write_seeded_files(tmp_path, {"cifar-100-python.tar.gz": content}) / "cifar-100-python.tar.gz"
    monkeypatch.setitem(cifar.DOWNLOADS, "cifar100", (archive.as_uri(), "0" * 32))
    with pytest.raises(InputError, match="damaged"):
        open_source("cifar100", TRAINING_SPLITS)
    monkeypatch.setitem(cifar.DOWNLOADS, "cifar100", (archive.as_uri(), hashlib.md5(content).hexdigest()))
    assert_split_contains("cifar100", EVALUATION_SPLITS, [5], [5])
    archive.unlink()
    assert_split_contains("CIFAR-100", EVALUATION_SPLITS, [5], [5])


def test_cifar_pickles_run_no_code(tmp_path):
    write_seeded_files(
        tmp_path,
        make_cifar_files(100, "python") | {"cifar-100-python/train": pickle.dumps(MaliciousPickle(tmp_path / "ran"))},
    )
    with pytest.raises(InputError, match="is not allowed"):
        open_source(tmp_path, TRAINING_SPLITS)
    assert not (tmp_path / "ran").exists()


def test_real_data_sets_are_read():
    assert len(open_source(get_real_data_path("cifar100"), EVALUATION_SPLITS).labels) == 5000
    source = open_source(get_real_data_path("imagenet-sample"), EVALUATION_SPLITS)
    assert [source.load_image(index).mode for index in range(len(source))] == ["RGB"] * 150


def load_batches(directory, part, config):
    batches = TrainingBatches(
        open_source(directory, TRAINING_SPLITS), np.arange(10), config, 32, 0, batch_size=4, rank_offsets=part
    )
    return np.stack([batches(step).pixels.numpy() for step in range(5)])


def test_each_epoch_is_a_new_permutation(tmp_path):
    batches = load_batches(write_test_images(tmp_path, 10), range(4), DataConfig())
    images = [image.tobytes() for image in batches.reshape(20, -1)]
    assert len(set(images[:10])) == len(set(images[10:])) == 10 and images[:10] != images[10:]


def test_rank_slices_concatenate_to_the_global_batch(tmp_path):
    directory, config = write_test_images(tmp_path, 10), DataConfig(crop="random_resized", flip=True)
    slices = [load_batches(directory, part, config) for part in (range(2), range(2, 4))]
    assert np.array_equal(load_batches(directory, range(4), config), np.hstack(slices))
