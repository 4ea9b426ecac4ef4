"""Splits from the names of directories, images and list files."""

import logging

import pytest

from gaussiantoken import InputError
from gaussiantoken.data.discovery import EVALUATION_SPLITS, TRAINING_SPLITS, open_source
from gaussiantoken.data.spec import DataSpec
from tests.data.builders import (
    count_omissions,
    make_images,
    make_named_images,
    make_tar,
    read_classes,
    read_splits,
    write_files,
)

SPLIT_LAYOUTS = [
    {"train": "Training/a Training/b", "test": "Testing/a Testing/b"},
    *({"train": "train", "val": name} for name in ("dev", "eval", "Validation", "hold-out", "val_blurred")),
    *({"train": "train", "test": name} for name in ("testing", "TestSet", "test_public")),
    {"train": "trainA trainB", "test": "testA testB"},
    {"train": "TRAINA TRAINB", "test": "TESTA TESTB"},
    {"train": "train_1 train_2", "val": "val_1"},
    {"train": "trainval", "test": "test"},
    {"train": "ffhqtrain", "val": "ffhqvalidation"},
    {"train": "traindir/a", "val": "valdir/a", "test": "testdir/a"},
    {"train": "trainingsamples", "test": "testsamples"},
    {"train": "cars_train", "test": "cars_test"},
    {"train": "data_256/a/arch", "val": "val_256", "test": "test_256"},
    {"train": "cats/train dogs/train", "test": "cats/test dogs/test"},
    {"train": "train/train bullet_train/train cat/train", "test": "train/test bullet_train/test cat/test"},
    {"train": "train/train train/test train/cat", "test": "test/train test/test test/cat"},
    {"train": "train/bullet_train train/test_tube", "val": "val"},
    {"train": "training/x/train/a", "val": "training/x/val/a"},
    {"train": "GTSRB/Final_Training/Images/1", "test": "GTSRB/Final_Test/Images"},
    {"train": "images/train", "val": "images/val", "unused": "masks/train masks/val"},
    {"train": "images/training", "val": "images/validation", "unused": "annotations/training annotations/validation"},
    {"train": "leftImg8bit/train/a", "val": "leftImg8bit/val/b", "unused": "gtFine/train/a gtFine/val/b"},
    {
        "train": "leftImg8bit_trainvaltest/leftImg8bit/train/a",
        "val": "leftImg8bit_trainvaltest/leftImg8bit/val/b",
        "unused": "gtFine_trainvaltest/gtFine/train/a gtFine_trainvaltest/gtFine/val/b",
    },
    {"train": "train/images", "val": "valid/images", "unused": "train/masks valid/masks"},
    {"train": "train", "val": "val", "unused": "trainannot valannot train_extra"},
    {"train": "seg_train/seg_train/a", "test": "seg_test/seg_test/a", "unused": "seg_pred/seg_pred"},
    {"train": "train", "test": "test", "unused": "docs"},
    {"train": "train2017", "val": "val2017", "unused": "unlabeled2017"},
    {"train": "imagesTr", "test": "imagesTs", "unused": "labelsTr labelsTs"},
    {"train": "DUTS-TR", "test": "DUTS-TE"},
    {"train": "tr/a tr/b", "test": "ts/a"},
    {"train": "训练集/猫 训练集/狗", "val": "验证集/猫", "test": "测试集/猫"},
    {"train": "猫狗训练集", "test": "猫狗测试集"},
    {"train": "train", "val": "验证集"},
    {"train": "学習データ", "val": "検証用", "test": "テストデータ"},
    {"train": "학습", "val": "검증", "test": "테스트"},
    {"train": "Обучение", "test": "Тест"},
    {"train": "entrenamiento", "val": "validación", "test": "prueba"},
    {"train": "datos_de_entrenamiento", "test": "datos_de_prueba"},
    {"train": "Treino/gato", "val": "Validac\u0327a\u0303o/gato", "test": "Teste/gato"},
    {"train": "Entraînement", "test": "Test"},
    {"train": "Trainingsdaten", "test": "Testdaten"},
]


@pytest.mark.parametrize("layout", SPLIT_LAYOUTS, ids=lambda layout: " ".join(layout.values()))
def test_splits_are_detected_from_directory_names(tmp_path, layout):
    expected = {split: make_images(*directories.split()) for split, directories in layout.items()}
    images = {path: content for files in expected.values() for path, content in files.items()}
    unused = expected.pop("unused", {})
    assert read_splits(write_files(tmp_path, images), images) == {
        split: sorted(files) for split, files in expected.items()
    }
    assert sum(count_omissions(tmp_path).values()) == len(unused)


@pytest.mark.parametrize(
    "classes",
    [
        "bullet_train test_tube goldfish tench hen ostrich",
        "apple train",
        "train test_tube bullet_train hen",
        "n02917067_bullet_train n04409515_test_tube n01514859_hen",
        "bullet_train freight_train",
        "model model_train",
        "mask no_mask",
        "with_mask_images without_mask_images",
        "mask_photos no_mask_photos",
        "cat_photos gas_mask",
        "contest strain latest",
        "de en tr",
        "team tram",
        "验证码 训练营 猫",
        "playa entrenamiento prueba_de_manejo",
    ],
)
def test_class_names_may_contain_split_words(tmp_path, classes):
    source = open_source(write_files(tmp_path, make_images(*classes.split(), count=1)), TRAINING_SPLITS)
    assert (source.split, read_classes(source)) == (None, sorted(classes.split()))


@pytest.mark.parametrize(
    "directories",
    [
        "train test " + " ".join(f"class{index}" for index in range(20)),
        "bullet_train test_tube",
        "cat dog test",
        "gato perro prueba",
        "images imagesTs",
        "Cats Dogs Val-Blurred",
        "Cats Dogs Val-de-Cats",
        "train Notes Val-de-Chats",
        "a/train b/Val-de-Chats",
        "photos photos_test",
        "train/cat train/dog extra/cat",
        "train/cat train/dog train/val test",
        "cats/train cats/test dogs",
        "fold1/train fold1/val fold2/train fold2/val",
    ],
)
def test_ambiguous_layouts_require_explicit_options(tmp_path, directories):
    images = make_images(*directories.split())
    with pytest.raises(InputError, match=r"is ambiguous: .+, or .+--train-data"):
        open_source(write_files(tmp_path, images), TRAINING_SPLITS)
    assert read_splits(DataSpec(train=tmp_path), images) == {"train": sorted(images)}


@pytest.mark.parametrize("parent", ["", "2024/"])
@pytest.mark.parametrize("album", ["Val d'Isère", "Val d\u2019Isère 2019", "Ski - Val di Fassa", "Val-de-Marne"])
def test_a_toponym_with_val_is_not_a_split(tmp_path, parent, album):
    images = make_images(parent + album, "Paris", "Rome")
    assert read_splits(write_files(tmp_path, images), images) == {None: sorted(images)}


def test_a_toponym_is_a_split_beside_a_train_split_of_the_same_name(tmp_path):
    splits = {"train": make_images("Train de Chats"), "val": make_images("Val de Chats")}
    images = splits["train"] | splits["val"] | make_images("Notes")
    assert read_splits(write_files(tmp_path, images), images) == {split: sorted(splits[split]) for split in splits}


def test_folds_with_arbitrary_names_are_rejected(tmp_path):
    first, second = make_named_images("a.png", "b.png").values()
    files = {"x/train/a.png": first, "x/val/b.png": second, "y/train/b.png": second, "y/val/a.png": first}
    with pytest.raises(InputError, match="x, y are parts of one data set, or configurations"):
        open_source(write_files(tmp_path, files), TRAINING_SPLITS)


def test_alternatives_for_one_split_are_rejected_only_for_that_split(tmp_path):
    write_files(tmp_path, make_images("train2017", "val2014", "val2017"))
    assert len(open_source(tmp_path, TRAINING_SPLITS)) == 2
    with pytest.raises(InputError, match="val2014, val2017 are parts of the val split, or alternatives"):
        open_source(tmp_path, EVALUATION_SPLITS)


def test_splits_are_detected_from_file_names(tmp_path):
    images = make_named_images("images/Train_0.jpg", "images/Train_1.jpg", "images/Test_0.jpg")
    expected = {"train": ["images/Train_0.jpg", "images/Train_1.jpg"], "test": ["images/Test_0.jpg"]}
    assert read_splits(write_files(tmp_path, images), images) == expected


def test_non_english_splits_are_detected_from_file_names(tmp_path):
    images = make_named_images("treino_0.jpg", "teste_0.jpg")
    assert read_splits(write_files(tmp_path, images), images) == {"train": ["treino_0.jpg"], "test": ["teste_0.jpg"]}


def test_class_names_in_file_names_are_not_splits(tmp_path):
    images = make_named_images("n1_bullet_train.jpg", "n2_test_tube.jpg", "n3_hen.jpg")
    assert read_splits(write_files(tmp_path, images), images) == {None: sorted(images)}


LISTED = make_named_images("images/cat/a 1.jpg", "images/dog/b.jpg", "images/cat/c.jpg")
LISTED_SPLITS = {"train": ["images/cat/a 1.jpg", "images/dog/b.jpg"], "test": ["images/cat/c.jpg"]}


@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": "images/cat/a 1.jpg\nimages/dog/b.jpg", "test.txt": "images/cat/c.jpg"},
        {"Train.TXT": '\ufeff"cat\\a 1.jpg"\r\n\r\ndog\\b.jpg \r\n', "Test.TXT": "\ufeff# test\r\n./cat/c.jpg\r\n"},
        {"meta/train.txt": "cat/a 1.jpg\ndog/b", "meta/test.txt": "cat/c", "meta/test.json": '["cat/c"]'},
        {"train_list.txt": "a 1.jpg 0\nb.jpg 1", "test_list.txt": "c.jpg\t0"},
        {"ffhqtrain.txt": "a 1.jpg\nb.jpg", "ffhqtest.txt": "c.jpg"},
        {"train.lst": "/old/images/cat/a 1.jpg\n/old/images/dog/b.jpg", "test.lst": "/old/images/cat/c.jpg"},
        {"test.txt": "c.jpg"},
        {"entraînement.txt": "a 1.jpg\nb.jpg", "测试集.txt": "c.jpg"},
        {"lista.csv": "filename,split\na 1.jpg,treino\nb.jpg,treino\nc.jpg,teste"},
        {"trainval.txt": "a 1.jpg\nb.jpg\nc.jpg", "test.txt": "c.jpg"},
        {"metadata.csv": "file_name,split\ncat/a 1.jpg,train\ndog/b.jpg,Training\ncat/c.jpg,test"},
    ],
    ids=lambda lists: next(iter(lists)),
)
def test_list_files_define_splits(tmp_path, lists):
    assert read_splits(write_files(tmp_path, LISTED | lists), LISTED) == LISTED_SPLITS


def test_images_in_no_list_are_reported(tmp_path, caplog):
    write_files(tmp_path, LISTED | {"train.txt": "b.jpg", "test.txt": "c.jpg"})
    assert len(open_source(tmp_path, TRAINING_SPLITS)) == 1
    assert "1 file, images/cat/a 1.jpg: in none of the list files" in caplog.text


def test_an_evaluation_list_removes_its_images_from_the_train_split(tmp_path):
    images = make_images("train", "test")
    expected = {"train": ["train/0.png"], "val": ["train/1.png"], "test": ["test/0.png", "test/1.png"]}
    assert read_splits(write_files(tmp_path, images | {"val.txt": "1.png", "test.txt": "0.png"}), images) == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train_test_split.txt": "1 0\n2 1"}, "train_test_split.txt define splits in an unsupported format"),
        ({"list_eval_partition.txt": "b.jpg 0\nc.jpg 2"}, "is ambiguous"),
        ({"splits.json": '{"test": ["c.jpg"]}'}, "is ambiguous"),
        ({"test.json": '["c.jpg"]'}, "is ambiguous"),
        ({"train.txt": "17\n18", "test.txt": "19"}, "is ambiguous"),
        ({"train1.txt": "b.jpg", "train2.txt": "c.jpg"}, "train1.txt, train2.txt are parts of the train split"),
        ({"test.txt": "missing.jpg"}, "names files that are not in .*: missing.jpg"),
        ({"test.txt": "c.jpg".encode("utf-16")}, "not UTF-8"),
        ({"train.txt": "b.jpg 1\nc.jpg"}, "line 2: the label is missing"),
    ],
)
def test_invalid_or_unsupported_lists_are_rejected(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        open_source(write_files(tmp_path, LISTED | files), TRAINING_SPLITS)


def test_lists_beside_or_inside_a_tar_are_rejected(tmp_path):
    beside = write_files(tmp_path / "beside", {"data.tar": make_tar(LISTED), "test.txt": "c.jpg"})
    inside = write_files(tmp_path / "inside", {"data.tar": make_tar(LISTED | {"test.txt": "c.jpg"})})
    for root in (beside, inside):
        with pytest.raises(InputError, match=r"test\.txt.*--train-data"):
            open_source(root, TRAINING_SPLITS)


def test_unrelated_text_files_are_not_split_lists(tmp_path, caplog):
    caplog.set_level(logging.WARNING)
    images = make_named_images("a.jpg", "test_1.jpg")
    write_files(tmp_path, images | {"test_1.txt": "a", "training_notes.txt": "lower the rate", "scores.csv": "x,y"})
    assert read_splits(tmp_path, images) == {None: sorted(images)}


@pytest.mark.parametrize(
    ("train", "validation"),
    [("old", "new"), ("old/*.png", "**/n*/*"), ("old.txt", "new.csv"), (".", "new"), (None, "new"), (".", "new.csv")],
)
def test_explicit_options_select_the_splits(tmp_path, train, validation):
    images = make_images("old", "new")
    write_files(tmp_path, images | {"old.txt": "old/0.png\nold/1", "new.csv": "filename\nnew/0.png\nnew/1.png"})
    expected = {"train": ["old/0.png", "old/1.png"], "val": ["new/0.png", "new/1.png"]}
    assert read_splits(DataSpec(tmp_path, train, validation), images) == expected
    if train:
        assert read_splits(DataSpec(None, tmp_path / train, tmp_path / validation), images) == expected


def test_targets_of_explicit_val_links_are_excluded_from_training(tmp_path):
    images = make_images("all", count=3)
    write_files(tmp_path, images | {"selected/notes": ""})
    (tmp_path / "selected/x.png").symlink_to(tmp_path / "all/1.png")
    splits = read_splits(DataSpec(tmp_path, "all", "selected"), images)
    assert splits == {"train": ["all/0.png", "all/2.png"], "val": ["all/1.png"]}


def test_an_explicit_val_list_combines_with_discovered_lists(tmp_path):
    write_files(tmp_path, LISTED | {"test.txt": "c.jpg"})
    splits = read_splits(DataSpec(tmp_path, validation="test.txt"), LISTED)
    assert splits == LISTED_SPLITS | {"val": LISTED_SPLITS["test"]}


def test_explicit_options_select_shards(tmp_path):
    images = make_named_images("a.png", "b.png", "c.png")
    write_files(tmp_path, {f"{index}.tar": make_tar({name: images[name]}) for index, name in enumerate(images)})
    assert read_splits(DataSpec(tmp_path, "*.tar", "2.tar"), images) == {"train": ["a.png", "b.png"], "val": ["c.png"]}


def test_a_glob_without_matches_names_its_option(tmp_path):
    with pytest.raises(InputError, match=r"--val-data \*\.jpg matches no file"):
        open_source(DataSpec(tmp_path, validation="*.jpg"), TRAINING_SPLITS)


@pytest.mark.parametrize("train", ["*/train.txt", "."])
def test_a_glob_selects_several_list_files(tmp_path, train):
    images = make_images("clipart", "real")
    lists = {f"{domain}/train.txt": "0.png 7" for domain in ("clipart", "real")}
    lists |= {f"{domain}_test.txt": f"{domain}/1.png {label}" for label, domain in enumerate(("clipart", "real"))}
    spec = DataSpec(write_files(tmp_path, images | lists), train, "*_test.txt")
    expected = {"train": ["clipart/0.png", "real/0.png"], "val": ["clipart/1.png", "real/1.png"]}
    assert read_splits(spec, images) == expected
    assert read_classes(open_source(DataSpec(tmp_path, "*/train.txt", "*_test.txt"), EVALUATION_SPLITS)) == [0, 1]


def test_an_explicit_val_split_without_images_stops_training(tmp_path):
    write_files(tmp_path, LISTED | {"held.json": '["c.jpg"]'})
    with pytest.raises(InputError, match=r"--val-data held\.json selects no images"):
        open_source(DataSpec(tmp_path, "images", "held.json"), TRAINING_SPLITS)


def test_a_replaced_val_split_is_reported(tmp_path, caplog):
    write_files(tmp_path, make_images("train", "val", "selected"))
    assert len(open_source(DataSpec(tmp_path, validation="selected"), TRAINING_SPLITS)) == 2
    assert "--val-data replaces the discovered val split" in caplog.text


@pytest.mark.parametrize(
    ("image_directory", "mask_directory"), [("images", "annotations/trimaps"), ("JPEGImages", "SegmentationClass")]
)
@pytest.mark.parametrize("lists", [(None, None), ("sets/trainval.txt", "sets/val.txt")])
def test_a_list_entry_resolves_to_the_image_instead_of_its_mask(tmp_path, image_directory, mask_directory, lists):
    images = make_named_images(f"{image_directory}/a.jpg", f"{image_directory}/b.jpg")
    masks = make_named_images(f"{mask_directory}/a.png", f"{mask_directory}/b.png")
    write_files(tmp_path, images | masks | {"sets/trainval.txt": "a", "sets/val.txt": "b"})
    expected = {"train": [f"{image_directory}/a.jpg"], "val": [f"{image_directory}/b.jpg"]}
    assert read_splits(DataSpec(tmp_path, *lists), images | masks) == expected


@pytest.mark.parametrize(
    ("image_directory", "mask_directory"),
    [("CelebA-HQ-img", "CelebAMask-HQ-mask-anno/0"), ("DUTS-Image", "DUTS-Mask"), ("kvasir_images", "kvasir_gt")],
)
def test_annotations_that_repeat_the_data_set_name_are_skipped(tmp_path, image_directory, mask_directory):
    images = make_images(image_directory, mask_directory)
    assert read_splits(write_files(tmp_path, images), images) == {None: sorted(make_images(image_directory))}
    assert list(count_omissions(tmp_path).values()) == [2]


def test_a_mask_beside_its_image_is_skipped(tmp_path):
    images = make_named_images("a.jpg", "a_seg.png", "b.rf.1.jpg", "b.rf.1_Mask.png", "gas_mask.jpg")
    assert read_splits(write_files(tmp_path, images), images) == {None: ["a.jpg", "b.rf.1.jpg", "gas_mask.jpg"]}
    assert list(count_omissions(tmp_path).values()) == [2]


def test_system_directories_are_not_searched(tmp_path):
    images = make_images("a", "a/@eaDir/0.png", "$RECYCLE.BIN", count=1)
    assert read_splits(write_files(tmp_path, images), images) == {None: ["a/0.png"]}
    assert list(count_omissions(tmp_path).values()) == [2]


def test_a_class_called_mask_keeps_a_list_entry_ambiguous(tmp_path):
    write_files(tmp_path, make_images("images/mask", "images/no_mask") | {"val.txt": "0.png"})
    with pytest.raises(InputError, match=r"may be images/mask/0\.png or images/no_mask/0\.png"):
        open_source(DataSpec(tmp_path, "images", "val.txt"), TRAINING_SPLITS)


def test_a_cycle_of_links_is_reported_as_dangling(tmp_path):
    (write_files(tmp_path, make_images("a")) / "x.png").symlink_to("x.png")
    assert count_omissions(tmp_path) == {"a dangling link; restore its target or delete it": 1}


def test_links_to_explicit_val_images_are_not_in_the_train_split(tmp_path):
    images = make_images("all")
    write_files(tmp_path, images | {"links/notes": "", "selected.txt": "all/1.png"})
    for index, path in enumerate(images):
        (tmp_path / f"links/{index}.png").symlink_to(tmp_path / path)
    assert read_splits(DataSpec(tmp_path, "links", "selected.txt"), images) == {
        "train": ["all/0.png"],
        "val": ["all/1.png"],
    }
