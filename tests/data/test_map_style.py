"""Map-style datasets: their items, their splits, and the recognition of a model's images in them."""

import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from gaussiantoken import InputError
from gaussiantoken.data import content_sample, fingerprints
from gaussiantoken.data.discovery import TRAINING_SPLITS, open_on_all_ranks
from gaussiantoken.data.discovery.map_style import DatasetSplits
from gaussiantoken.data.history import add_run
from gaussiantoken.data.holdout import resume_holdout, select_holdout
from gaussiantoken.data.sources.base import serialize_pixels
from gaussiantoken.evaluation.selection import select_images
from gaussiantoken.utils.distributed import DistributedContext
from tests.helpers import make_test_image, write_test_images

NORMALIZE = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


def make_images(count, first=0):
    return [make_test_image(seed, (12, 8)) for seed in range(first, first + count)]


def encode_image(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def open_training_sources(data):
    def open_sources(splits):
        return [splits.open_split(splits.choose_split(TRAINING_SPLITS)), *splits.open_evaluation_files()]

    return open_on_all_ranks(data, open_sources, DistributedContext())


def open_dataset(data):
    return open_training_sources(data)[0]


def read_pixels(source, indices=None):
    return [source.read_pixels(int(index)) for index in (range(len(source)) if indices is None else indices)]


def start_run(data, initial=None, worker_count=0):
    """Return a stub of the model of a run on `data`, with the pixels that it held out and trained on."""
    (source, *evaluation_sources), provenance = open_training_sources(data), initial.provenance if initial else {}
    holdout = select_holdout(source, provenance, evaluation_sources, worker_count)
    return SimpleNamespace(
        provenance=json.loads(json.dumps(add_run(provenance, holdout.record, holdout.provenance_entry))),
        trained=set(read_pixels(source, holdout.training)),
        held_out=set(read_pixels(source, holdout.validation)),
        state=holdout.state_dict(),
    )


def read_evaluated_pixels(model, data):
    source, indices, _ = select_images(model, data, None)
    return set(read_pixels(source, indices))


ITEM_FORMS = {
    "PIL": lambda image: image,
    "tuple": lambda image: (image, 3),
    "image and mask": lambda image: [image, image.convert("1")],
    "row": lambda image: {"label": 3, "img": image, "mask": image.convert("1")},
    "row with another key": lambda image: {"caption": "a", "photo": image},
    "bytes": encode_image,
    "undecoded row": lambda image: {"image": {"bytes": encode_image(image), "path": None}},
    "uint8 array": np.asarray,
    "negative strides": lambda image: np.asarray(image)[..., ::-1].copy()[..., ::-1],
    "uint8 tensor": transforms.PILToTensor(),
    "float tensor": lambda image: {"pixel_values": NORMALIZE(image)},
    "half tensor": lambda image: NORMALIZE(image).half(),
    "float64 array": lambda image: np.asarray(image) / 127.5 - 1,
}


@pytest.mark.parametrize("form", ITEM_FORMS)
def test_every_item_form_gives_the_same_pixels(form):
    images = make_images(3)
    source = open_dataset([ITEM_FORMS[form](image) for image in images])
    assert read_pixels(source) == list(map(serialize_pixels, images))


def test_gray_arrays_become_rgb():
    gray = make_images(1)[0].convert("L")
    source = open_dataset([gray, np.asarray(gray), np.asarray(gray)[None], np.asarray(gray)[..., None]])
    assert set(read_pixels(source)) == {serialize_pixels(gray.convert("RGB"))}


def test_exif_orientation_applies_to_an_item_and_changes_its_hash():
    (image,), exif = make_images(1), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    source = open_dataset([image, Image.open(io.BytesIO(encode_image(image, exif=exif)))])
    assert source.load_image(1).tobytes() == image.transpose(Image.Transpose.ROTATE_270).tobytes()
    assert source.hash_content(0) != source.hash_content(1)


class Stream(IterableDataset):
    def __len__(self):
        return 3

    def __iter__(self):
        return iter(make_images(3))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([torch.rand(3, 8, 8)], r"may be \[0, 1\] or \[-1, 1\]"),
        ([torch.full((3, 8, 8), -0.4)], "no value below -0.4"),
        ([torch.full((3, 8, 8), 255.0)], r"item 0 of the list must be in \[-1, 1\], but spans 255 to 255"),
        ([torch.full((3, 8, 8), torch.nan)], "spans nan"),
        ([torch.zeros(3, 8, 8, dtype=torch.int64)], "uint8, or float .* not torch.int64"),
        ([np.zeros((3, 8, 3), np.uint8)], r"may be \[C, H, W\] or \[H, W, C\]"),
        ([np.zeros((8, 8, 4), np.uint8)], r"1 or 3 channels, not uint8 \[8, 8, 4\]"),
        ([torch.zeros(3, 8, 8, device="meta")], "on the CPU, not on meta"),
        ([(3, make_images(1)[0])], "must be a PIL image, .* not int"),
        ([{"image": b"", "pixel_values": b""}], "may be 'image' or 'pixel_values'"),
        ([{"text": "a"}], r"its keys are \['text'\]"),
        ([], "the list is empty"),
        (np.zeros((8, 8, 3), np.uint8), r"\[N, C, H, W\] .* not \[8, 8, 3\]"),
        (Stream(), "map-style dataset, .* random access, not Stream"),
        (iter([]), "random access, not list_iterator"),
        (DataLoader([0]), "pass its .dataset"),
        (None, "or a path, not NoneType"),
        ({"image": [b""]}, r"its keys are \['image'\]"),
        ({"train": "photos"}, r"data\['train'\] must be a map-style dataset, .* not str"),
        ({"train": [b""], "val": [b""], "dev": [b""]}, "may be 'val' or 'dev'"),
    ],
)
def test_invalid_or_ambiguous_data_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        open_dataset(data)


def test_random_transform_is_refused(tmp_path):
    write_test_images(tmp_path / "cats", 20)
    with pytest.raises(InputError, match=r"same image on every read.*data\.flip"):
        open_dataset(ImageFolder(tmp_path, transforms.RandomHorizontalFlip()))


def test_image_folder_is_read_as_files_unless_it_has_a_transform(tmp_path):
    paths = sorted(write_test_images(tmp_path / "cats", 4).iterdir())
    source = open_dataset(ConcatDataset([Subset(ImageFolder(tmp_path), [3, 1]), paths[:1]]))
    assert [source.read(index) for index in range(3)] == [paths[index].read_bytes() for index in (3, 1, 0)]
    assert source.get_sizes(np.arange(3)).tolist() == [paths[index].stat().st_size for index in (3, 1, 0)]
    assert open_dataset(ImageFolder(tmp_path, transforms.CenterCrop(8))).load_image(0).size == (8, 8)


@pytest.mark.parametrize("output_format", [None, "torch", "numpy"])
@pytest.mark.parametrize("is_embedded", [True, False])
def test_hugging_face_image_column_is_read_as_files(datasets, tmp_path, output_format, is_embedded):
    paths = sorted(write_test_images(tmp_path, 4).iterdir())
    values = [path.read_bytes() if is_embedded else str(path) for path in paths]
    dataset = datasets.Dataset.from_dict({"photo": values, "label": [0] * 4}).cast_column("photo", datasets.Image())
    source = open_dataset(dataset.select([2, 0]).with_format(output_format))
    assert [source.read(0), source.read(1)] == [paths[2].read_bytes(), paths[0].read_bytes()]


def test_hugging_face_transform_is_applied(datasets):
    images = make_images(3)
    dataset = datasets.Dataset.from_dict({"image": images}).with_transform(
        lambda rows: {"pixel_values": [NORMALIZE(image.rotate(180)) for image in rows["image"]]}
    )
    assert read_pixels(open_dataset(dataset)) == [serialize_pixels(image.rotate(180)) for image in images]


def test_hugging_face_iterable_dataset_is_refused(datasets):
    stream = datasets.Dataset.from_dict({"image": make_images(2)}).to_iterable_dataset()
    for data in (stream, datasets.IterableDatasetDict(train=stream)):
        with pytest.raises(InputError, match="random access, not IterableDataset"):
            open_dataset(data)


def test_dataset_dict_has_splits_and_copies_of_test_images_are_not_trained_on(datasets):
    parts = {"train": make_images(30), "test": make_images(10, first=25), "unsupervised": make_images(1)}
    data = datasets.DatasetDict({key: datasets.Dataset.from_dict({"image": part}) for key, part in parts.items()})
    model, test_pixels = start_run(data), set(map(serialize_pixels, parts["test"]))
    assert len(model.trained | model.held_out) == 25 and model.trained.isdisjoint(test_pixels)
    assert read_evaluated_pixels(model, data) == test_pixels
    assert start_run({"train": data["train"], "test": parts["test"]}).trained == model.trained


def test_declared_evaluation_split_is_not_trained_on(datasets, tmp_path):
    test_set = TensorDataset(torch.zeros(4, 3, 8, 8, dtype=torch.uint8))
    test_set.train = False
    write_test_images(tmp_path / "train", 2), write_test_images(tmp_path / "test", 2, first=2)
    validation_set = datasets.Dataset.from_dict({"image": make_images(2)}, split=datasets.Split.VALIDATION)
    for data in (
        Subset(test_set, [0, 1]),
        ConcatDataset([make_images(2), test_set]),
        ImageFolder(tmp_path),
        validation_set,
    ):
        with pytest.raises(InputError, match=r'no train split, only (val|test); .*"train": dataset'):
            open_dataset(data)
        assert len(open_dataset({"train": data})) == len(data)


def test_both_halves_of_train_test_split_have_no_splits(datasets):
    halves = datasets.Dataset.from_dict({"image": make_images(4)}, split="train").train_test_split(0.5)
    assert [DatasetSplits(half).splits for half in halves.values()] == [[None], [None]]


def test_copies_of_held_out_images_are_not_trained_on():
    images = make_images(30)
    model = start_run(images + [np.asarray(image) for image in images])
    assert model.held_out and len(model.held_out | model.trained) == 30 and model.trained.isdisjoint(model.held_out)


@pytest.mark.parametrize("evaluation_form", ["path", "files", "decoded"])
@pytest.mark.parametrize("training_form", ["path", "files", "decoded"])
def test_held_out_images_are_recognized_in_every_form(tmp_path, training_form, evaluation_form):
    write_test_images(tmp_path / "cats", 40)
    forms = {"path": tmp_path, "files": ImageFolder(tmp_path), "decoded": ImageFolder(tmp_path, NORMALIZE)}
    model = start_run(forms[training_form])
    assert read_evaluated_pixels(model, forms[evaluation_form]) == model.held_out
    assert start_run(forms[evaluation_form], initial=model).held_out == model.held_out


def test_unrelated_dataset_is_evaluated_in_full():
    assert len(read_evaluated_pixels(start_run(make_images(20)), make_images(7, first=20))) == 7


def test_model_without_pixel_fingerprints_warns_on_decoded_images(tmp_path, caplog):
    model = start_run(write_test_images(tmp_path, 20))
    del model.provenance["images"][0]["held_out_pixels"]
    assert len(read_evaluated_pixels(model, make_images(5))) == 5 and "cannot be recognized" in caplog.text


def test_workers_give_the_same_fingerprints_for_images_that_are_not_yet_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "DECODING_BATCH_SIZE", 16)
    paths = sorted(write_test_images(tmp_path, 90, size=(300, 300)).iterdir())
    model, expected = (start_run(list(map(Image.open, paths)), worker_count=count) for count in (2, 0))
    assert model.provenance == expected.provenance and model.trained == expected.trained


@pytest.mark.parametrize(
    ("change_images", "message"),
    [
        (lambda images: images[:-1], "it had 120 images, and data has 119"),
        (lambda images: [images[1], images[0], *images[2:]], "2 of 120 compared images differ, such as item 0"),
        (lambda images: [*images[:7], images[7].rotate(180), *images[8:]], "1 of 120 .* item 7"),
    ],
)
def test_resume_detects_a_changed_dataset(change_images, message):
    images = make_images(120)
    with pytest.raises(InputError, match=message):
        resume_holdout(open_dataset(change_images(images)), start_run(images).state, 0)


def test_resume_compares_a_sample_of_a_large_dataset(monkeypatch):
    monkeypatch.setattr(fingerprints, "MAX_SCAN_COUNT", 50)
    monkeypatch.setattr(content_sample, "MAX_SAMPLE_COUNT", 10)
    images = make_images(100)
    state = start_run(images).state
    assert len(resume_holdout(open_dataset(images), state, 0).validation) == 8
    with pytest.raises(InputError, match="10 of 10 compared images differ"):
        resume_holdout(open_dataset(images[::-1]), state, 0)


def test_run_on_a_path_does_not_resume_on_a_dataset(tmp_path):
    state = start_run(write_test_images(tmp_path, 10)).state
    with pytest.raises(InputError, match="it read a path, and data is a dataset"):
        resume_holdout(open_dataset(sorted(tmp_path.iterdir())), state, 0)
