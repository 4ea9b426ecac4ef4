"""Property tests on seeded random layouts: no leak into training, no unreported file, no false rejection."""

import random
from typing import NamedTuple

import pytest

from gaussiantoken import InputError
from gaussiantoken.data.discovery import DiscoveredData
from tests.data.builders import make_image, make_image_shard, make_tar, read_classes, read_contents, write_files

WORDS = {
    "train": ["train", "training"],
    "val": ["val", "valid", "validation", "dev", "eval"],
    "test": ["test", "testing"],
}
PATTERNS = ["{}", "{}", "{}", "{}2017", "{}_set", "{}-images", "ILSVRC2012_img_{}", "cars_{}", "{}_256"]
ORDINARY_CLASSES = ["cat", "dog", "n01440764", "sea lion", "élan", "contest", "strain"]
SPLIT_WORD_CLASSES = ["train", "bullet_train", "test_tube", "train station"]
AMBIGUOUS_CLASSES = ["test", "valid", "dev", "training"]
CONTAINERS = [
    "directories",
    "flat",
    "per class",
    "lists",
    "one tar",
    "tar shards",
    "tar of tars",
    "parquet",
    "no splits",
]
UNRELATED_FILES = {
    "cover.png": make_image("cover"),
    "docs/figure.png": make_image("figure"),
    "x.heic": b"",
    "more.zip": b"",
}


# The fields 0 and 1 are the class and the file name.
PATH_PATTERNS = {
    "directories": "{split}/{0}/{1}",
    "one tar": "{split}/{0}/{1}",
    "flat": "{split}/{1}",
    "per class": "{0}/{split}/{1}",
    "no splits": "{0}/{1}",
}


class Sample(NamedTuple):
    split: str | None
    class_name: str
    name: str
    content: bytes


def make_container_files(container, samples, names, classes):
    """Return the content of each file by path. `names` holds the directory or file name of each split."""

    def select_files(make_path, split="any"):
        return {make_path(sample): sample.content for sample in samples if split in ("any", sample.split)}

    def get_class_path(sample):
        return f"{sample.class_name}/{sample.name}"

    if pattern := PATH_PATTERNS.get(container):
        files = select_files(lambda sample: pattern.format(*sample[1:3], split=names.get(sample.split)))
        return {"data.tar": make_tar(files)} if container == "one tar" else files
    files = {}
    for split, name in names.items():
        members = select_files(get_class_path, split)
        labels = [path.partition("/")[0] for path in members]
        if container == "lists":
            files |= {f"images/{path}": image for path, image in members.items()} | {f"{name}.txt": "\n".join(members)}
        elif container == "parquet":
            files[f"{name}-00000-of-00001.parquet"] = make_image_shard(members.values(), label=labels)
        elif container == "tar shards":
            images = select_files(lambda sample: sample.name, split)
            label_members = {path.replace("png", "cls"): label for path, label in zip(images, labels, strict=True)}
            files[f"{name}-000.tar"] = make_tar(images | label_members)
        elif container == "tar of tars":
            by_class = {
                class_name: {sample.name: sample.content for sample in samples if sample[:2] == (split, class_name)}
                for class_name in classes
            }
            files[f"{name}.tar"] = make_tar(
                {f"{class_name}.tar": make_tar(images) for class_name, images in by_class.items()}
            )
    return files


def generate_layout(generator, is_ordinary):
    """Return the files of a data set, its samples, its container and the number of unrelated files in it."""
    container, pattern = generator.choice(CONTAINERS), generator.choice(PATTERNS)
    change_case = generator.choice([str, str, str.upper, str.title])
    splits = (
        [None] if container == "no splits" else ["train", *generator.sample(["val", "test"], generator.randint(1, 2))]
    )
    names = {split: change_case(pattern.format(generator.choice(WORDS[split]))) for split in splits if split}
    classes = generator.sample(ORDINARY_CLASSES, generator.randint(2 * is_ordinary, 3))
    classes += generator.sample(SPLIT_WORD_CLASSES, generator.randint(not classes, 2))
    classes += generator.sample(AMBIGUOUS_CLASSES, 0 if is_ordinary else generator.randint(0, 2))
    keys = [(split, name) for split in splits for name in classes for _ in range(generator.randint(2, 3))]
    samples = [Sample(*key, f"{index}.png", make_image(index)) for index, key in enumerate(keys)]

    files = make_container_files(container, samples, names, classes)
    prefix = "".join(generator.choices(["data/", "My Set/", "v1/", "images/"], k=generator.randint(0, 3)))
    unrelated_files = (
        dict(generator.sample(sorted(UNRELATED_FILES.items()), generator.randint(0, 2))) if splits != [None] else {}
    )
    return (
        {prefix + path: content for path, content in files.items()} | unrelated_files,
        samples,
        container,
        len(unrelated_files),
    )


@pytest.mark.parametrize("is_ordinary", [True, False])
@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_random_layouts_never_leak_or_lose_images(tmp_path, first_seed, is_ordinary):
    accepted_count = 0
    for seed in range(first_seed, first_seed + 100):
        files, samples, container, unrelated_count = generate_layout(random.Random(seed), is_ordinary)
        context = f"seed {seed}: {sorted(files)}"
        try:
            discovered = DiscoveredData(write_files(tmp_path / str(seed), files))
            sources = {split: discovered.open_split(split) for split in discovered.splits}
        except InputError as error:
            assert not is_ordinary and "--train-data" in str(error), f"{context}: {error}"
            continue
        accepted_count += 1
        by_content = {sample.content: sample for sample in samples}
        samples_by_split = {
            split: [by_content.get(content) for content in read_contents(source)] for split, source in sources.items()
        }
        trained = samples_by_split.get("train") or samples_by_split.get(None) or []
        assert all(sample.split in ("train", None) for sample in trained if sample), context
        reported_count = sum(omission.count for omission in discovered.omissions.by_reason.values())
        assert sum(map(len, samples_by_split.values())) + reported_count == len(samples) + unrelated_count, context
        if is_ordinary:
            for split in {sample.split for sample in samples}:
                assert set(samples_by_split[split]) == {sample for sample in samples if sample.split == split}, context
                expected = None if container == "flat" else [sample.class_name for sample in samples_by_split[split]]
                assert read_classes(sources[split]) == expected, context
    assert accepted_count > 50
