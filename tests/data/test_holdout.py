"""Holdout selection by content, and recognition of a model's images in other data."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from gaussiantoken import InputError
from gaussiantoken.data import fingerprints, holdout
from gaussiantoken.data.discovery import TRAINING_SPLITS, DiscoveredData, open_source
from gaussiantoken.data.history import add_run
from gaussiantoken.data.holdout import resume_holdout, select_holdout
from gaussiantoken.evaluation.selection import select_images
from tests.data.builders import make_image, make_image_shard, make_images, make_tar, write_files


def start_run(data, initial=None):
    """Return a stub of the model of a run on `data`, with the contents that it and its ancestors trained on."""
    discovered, provenance = DiscoveredData(data), initial.provenance if initial else {}
    source = discovered.open_split(discovered.choose_split(TRAINING_SPLITS))
    selected = select_holdout(source, provenance, discovered.open_evaluation_files())
    return SimpleNamespace(
        provenance=json.loads(json.dumps(add_run(provenance, selected.record, selected.provenance_entry))),
        trained=set(map(source.read, selected.training)) | (initial.trained if initial else set()),
        held_out=set(map(source.read, selected.validation)),
        holdout=selected,
    )


def list_evaluated_images(model, data):
    source, indices, _ = select_images(model, data, None)
    return sorted(map(source.read, indices))


def write_renamed_copies(directory, contents):
    return write_files(directory, {f"x/copy{index}.png": content for index, content in enumerate(sorted(contents))})


@pytest.fixture(params=["complete", "sampled"])
def record_kind(request, monkeypatch):
    """Run a test as for a small data set, and as for one that is too large to record or to read in full."""
    if request.param == "sampled":
        monkeypatch.setattr(holdout, "MAX_RECORDED_COUNT", 30)
        monkeypatch.setattr(fingerprints, "MAX_SCAN_COUNT", 0)
    return request.param


@pytest.mark.parametrize("kind", ["link", "renamed", "tar", "parquet"])
def test_no_copy_of_a_held_out_image_is_trained_on(tmp_path, record_kind, kind):
    images = make_images("2026", count=60)
    if kind == "tar":
        write_files(tmp_path, dict.fromkeys(["0.tar", "1.tar"], make_tar(images)))
    elif kind == "parquet":
        write_files(tmp_path, dict.fromkeys(["0.parquet", "1.parquet"], make_image_shard(images.values())))
    elif kind == "link":
        (write_files(tmp_path, images) / "latest").symlink_to("2026")
    else:
        write_renamed_copies(write_files(tmp_path, images), images.values())
    model = start_run(tmp_path)
    assert model.trained == set(images.values()) - model.held_out
    assert len(model.held_out) == len(model.holdout.validation) == len(model.holdout.excluded) >= 7
    assert list_evaluated_images(model, tmp_path) == sorted(model.held_out)
    resumed = resume_holdout(open_source(tmp_path, TRAINING_SPLITS), model.holdout.state_dict(), 0)
    assert np.array_equal(resumed.training, model.holdout.training)
    assert np.array_equal(resumed.validation, model.holdout.validation)


def test_copies_stay_excluded_when_a_run_resumes_without_a_damaged_file(tmp_path):
    images = make_images("a", count=30)
    model = start_run(write_renamed_copies(write_files(tmp_path, images | {"0.jpg": b""}), images.values()))
    (tmp_path / "0.jpg").unlink()
    source = open_source(tmp_path, TRAINING_SPLITS)
    resumed = resume_holdout(source, model.holdout.state_dict(), 1)
    assert set(map(source.read, resumed.training)) == model.trained - {b""}


def test_a_heavily_duplicated_image_is_not_held_out(tmp_path):
    model = start_run(
        write_files(tmp_path, make_images("a", count=30) | {f"{index}.png": make_image(0) for index in range(70)})
    )
    assert make_image(0) in model.trained and model.held_out.isdisjoint(model.trained)


def test_a_data_set_of_identical_images_is_rejected(tmp_path):
    with pytest.raises(InputError, match="no training images remain"):
        start_run(write_files(tmp_path / "same", {f"{index}.png": make_image(0) for index in range(9)}))


def test_copies_of_evaluation_images_are_not_trained_on(tmp_path):
    images = make_images("train", "val", "test", count=20)
    write_files(tmp_path, images | {"train/copy.png": images["val/3.png"]})
    (tmp_path / "train/more").symlink_to(tmp_path / "test")
    model = start_run(tmp_path)
    assert model.trained | model.held_out == set(make_images("train", count=20).values())


def test_held_out_images_are_recognized_by_content(tmp_path, record_kind):
    images = make_images("", count=100)
    model = start_run(write_files(tmp_path / "photos", images))
    moved = write_files(write_renamed_copies(tmp_path / "moved", images.values()), make_images("new", count=3))
    assert list_evaluated_images(model, moved) == sorted(model.held_out) and len(model.held_out) == 8
    other_images = {name: make_image(f"other {name}") for name in images}
    assert list_evaluated_images(model, write_files(tmp_path / "same names", other_images)) == sorted(
        other_images.values()
    )


def test_training_images_are_excluded_from_a_partial_copy(tmp_path, record_kind):
    model = start_run(write_files(tmp_path / "photos", make_images("", count=100)))
    trained, held_out, new = sorted(model.trained)[:25], sorted(model.held_out)[:2], [make_image("new")]
    expected = held_out + new * (record_kind == "complete")  # a sampled record cannot verify the new image
    assert list_evaluated_images(model, write_renamed_copies(tmp_path / "part", trained + held_out + new)) == sorted(
        expected
    )
    with pytest.raises(InputError, match="--split all"):
        select_images(model, write_renamed_copies(tmp_path / "trained", trained), None)
    assert len(select_images(model, tmp_path / "trained", "all")[1]) == 25


def test_training_images_in_an_evaluation_split_only_cause_a_warning(tmp_path, caplog):
    model = start_run(write_files(tmp_path / "photos", make_images("", count=20)))
    write_files(tmp_path / "later", make_images("train", "val") | {"val/x.png": min(model.trained)})
    assert len(list_evaluated_images(model, tmp_path / "later")) == 3
    assert "trained on at least 1 of the 3 images" in caplog.text


@pytest.mark.parametrize(
    "directories", [("photos/a", "photos"), ("photos", "photos/a"), ("photos/a", "photos/b", "photos")]
)
def test_fine_tuning_never_mixes_held_out_and_training_images(tmp_path, record_kind, directories):
    write_files(tmp_path, make_images("photos/a", "photos/b", count=100))
    model, held_out = None, set()
    for directory in directories:
        model = start_run(tmp_path / directory, model)
        held_out |= model.held_out
    assert held_out.isdisjoint(model.trained)
    for directory in ("photos", "photos/a"):
        evaluated = list_evaluated_images(model, tmp_path / directory)
        assert evaluated and held_out.issuperset(evaluated)


def test_fine_tuning_only_on_training_images_leaves_no_evaluation_images(tmp_path, caplog):
    base = start_run(write_files(tmp_path / "photos", make_images("", count=50)))
    fine_tuned = start_run(write_renamed_copies(tmp_path / "part", base.trained), base)
    assert "validation may be biased" in caplog.text
    with pytest.raises(InputError, match="none there is known to be held out"):
        select_images(fine_tuned, tmp_path / "part", None)


def test_provenance_without_training_fingerprints_is_supported(tmp_path, record_kind):
    photos = write_files(tmp_path / "photos", make_images("a", count=100))
    base = start_run(photos)
    del base.provenance["images"]
    moved = write_files(shutil.copytree(photos, tmp_path / "moved"), make_images("b", count=100))
    assert list_evaluated_images(base, moved) == sorted(base.held_out)
    fine_tuned = start_run(moved, base)
    assert base.held_out.isdisjoint(fine_tuned.trained) and list_evaluated_images(fine_tuned, moved) == sorted(
        base.held_out
    )


def test_the_stored_record_does_not_grow_with_the_data_set(tmp_path):
    shard = make_image_shard(make_image(index) for index in range(5000))
    images = start_run(write_files(tmp_path, {"0.parquet": shard})).provenance["images"][0]
    assert (images["training_count"], images["is_complete"], len(images["training"])) == (4900, False, 43692)
