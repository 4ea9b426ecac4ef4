"""Complete runs on map-style datasets."""

import pytest
from torchvision.datasets import ImageFolder

from gaussiantoken import GaussianTokenizer, InputError, evaluate, train
from tests.helpers import (
    assert_same_state,
    load_last_checkpoint,
    make_quick_config,
    make_test_image,
    read_logged_metric,
    start_ranks,
    wait_for_processes,
    write_test_images,
)
from tests.training.test_runs import train_until_step


@pytest.mark.parametrize("library", ["list", "datasets"])
def test_resumed_run_with_workers_equals_an_uninterrupted_one(tmp_path, library):
    data = [{"image": make_test_image(seed, (40, 36))} for seed in range(20)]
    data = data if library == "list" else pytest.importorskip("datasets").Dataset.from_list(data)
    overrides = ["data.crop=random", "data.flip=true"]
    train(make_quick_config(*overrides), data, tmp_path / "uninterrupted")
    for last_step, workers in ((2, 2), (4, 0)):
        train_until_step(last_step, make_quick_config(*overrides, f"data.workers={workers}"), data, tmp_path / "run")
    with pytest.raises(InputError, match="not the same as when the run in this directory started"):
        train(make_quick_config(*overrides), list(data)[::-1], tmp_path / "run")
    train(make_quick_config(*overrides, "data.workers=1"), data, tmp_path / "run")
    assert_same_state(load_last_checkpoint(tmp_path / "run"), load_last_checkpoint(tmp_path / "uninterrupted"))

    result = evaluate(GaussianTokenizer.from_pretrained(tmp_path / "run"), data, ["psnr"], workers=1)
    assert result["count"] == 4
    assert result["psnr"] == pytest.approx(read_logged_metric(tmp_path / "run", "validation/psnr")[6], abs=1e-3)


@pytest.mark.parametrize("transform", [None, lambda image: image.rotate(90)])
def test_unreadable_item_is_skipped_in_training_and_fails_an_evaluation(tmp_path, transform):
    (write_test_images(tmp_path / "data" / "cats", 15) / "0003.png").write_bytes(b"")
    data = ImageFolder(tmp_path / "data", transform)
    train(make_quick_config(), data, tmp_path / "run")
    assert read_logged_metric(tmp_path / "run", "train/unreadable_images") == {6: 1}
    with pytest.raises(InputError, match=r"0003\.png"):
        evaluate(lambda images: images, data, ["psnr"], size=32)


RANKS_SCRIPT = """
import os, sys
from gaussiantoken import GaussianTokenizer, InputError, evaluate, train
from gaussiantoken.evaluation import Reconstructions
from tests.helpers import make_quick_config, make_test_image

class UnpicklableDataset:
    def __init__(self, first):
        self.load = lambda index: make_test_image(first + index)
    def __len__(self):
        return 20
    def __getitem__(self, index):
        return self.load(index), 0

run, photos = sys.argv[1:]
try:
    train(make_quick_config(), UnpicklableDataset(int(os.environ["RANK"])), run)
except InputError as error:
    print(error)
train(make_quick_config("data.workers=1"), UnpicklableDataset(0), run)
print("count", evaluate(GaussianTokenizer.from_pretrained(run), UnpicklableDataset(0), ["psnr"])["count"])
print("psnr", evaluate(Reconstructions(photos), photos, ["psnr"])["psnr"])
"""


def test_ranks_open_their_own_dataset_and_must_have_the_same(tmp_path, image_directory):
    output = wait_for_processes(*start_ranks(["-c", RANKS_SCRIPT, tmp_path, image_directory], 2))
    expected_lines = ("rank 1 has other images than rank 0", "count 4", "psnr 100.0")
    assert [output.count(line) for line in expected_lines] == [2, 2, 2]
