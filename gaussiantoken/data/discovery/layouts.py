"""Detect splits from the names of directories, shards and images."""

import filecmp
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from gaussiantoken.data.discovery.split_names import (
    CLASS_WORDS,
    SPLIT_WORDS,
    STANDARD_NAMES,
    TRAIN_WORDS,
    SplitName,
    find_annotation_names,
    get_qualifiers,
    has_only_words,
    has_train_and_evaluation,
    is_auxiliary,
    is_devkit,
    is_toponym,
    parse_sibling_names,
    parse_split_name,
    split_into_words,
    strip_accents,
)
from gaussiantoken.data.discovery.tree import Node, list_images, list_shards, skip_wrappers, walk_nodes
from gaussiantoken.data.file_types import ANNOTATION_WORDS, IMAGE_WORDS
from gaussiantoken.data.omissions import Omissions, format_names
from gaussiantoken.errors import InputError

type Splits = dict[str, list[Node]]
type NamedNodes = dict[Node, SplitName]

EXPLICIT_OPTIONS = "Pass --train-data and --val-data, each with a directory, a glob or a file with one path per line"
NO_SPLIT_REASON = "outside all splits; --train-data or --val-data can select it"
ANNOTATION_REASON = "annotations, not images; --train-data or --val-data can select them"
ANNOTATION_SUFFIX = re.compile(rf"(?im)[-_.](?=[a-z])({'|'.join(sorted(ANNOTATION_WORDS))})\.\w+$")
# Directories that duplicate the same images: folds, versions and resolutions.
VARIANT_NAME = re.compile(r"(fold|split|cv|seed|v|version)[-_ ]?\d+|\d+ ?px|\d+x\d+", re.IGNORECASE)
MAX_UNASSIGNED_FRACTION = 0.25  # of the files in splits; more files outside them make the layout ambiguous


class AmbiguousLayoutError(InputError):
    """A layout has two interpretations, `first` and `second`."""

    def __init__(self, root: Path, first: str, second: str, remedy: str = "") -> None:
        super().__init__(f"the layout of {root} is ambiguous: {first}, or {second}. {remedy}{EXPLICIT_OPTIONS}")


@dataclass
class Layout:
    """The nodes of each split, and the nodes outside all splits. Without splits, every node is used."""

    splits: Splits = field(default_factory=dict)
    unused: list[Node] = field(default_factory=list)

    @property
    def evaluation_nodes(self) -> list[Node]:
        return [node for split, nodes in self.splits.items() if split != "train" for node in nodes]


def find_splits(root: Path, tree: Node, omissions: Omissions) -> Splits:
    """Return the nodes of each split of `tree`, whose paths are relative to `root`. Empty if there are no splits."""
    _remove_annotations(tree, omissions)
    layout = _find_layout(root, tree)
    for node in layout.unused:
        omissions.add_paths(NO_SPLIT_REASON, node.iterate_files())
    evaluation = layout.evaluation_nodes
    check_no_evaluation_inside(root, layout.splits.get("train", []), evaluation, has_evaluation_split=bool(evaluation))
    names = {node: name for node in tree.walk() if (name := parse_split_name(node.name))}
    if any(name.split == "train" and not name.may_be_class for name in names.values()):
        for node in walk_nodes(layout.splits.get("train", []) if layout.splits else [tree]):
            if node in names and is_toponym(node.name):
                raise AmbiguousLayoutError(root, f"{node.path} is a val split", "a class")
    if names and not layout.splits:
        omissions.add_note(f"interpreted as ordinary names, not as splits: {_format_paths(names)}")
    return layout.splits


def check_no_evaluation_inside(
    root: Path, train_nodes: Iterable[Node], evaluation_nodes: Iterable[Node], has_evaluation_split: bool
) -> None:
    """Reject the name of an evaluation split inside the train split, unless it is unambiguously a class."""
    parents = [node for node in walk_nodes(evaluation_nodes) if len(node.children) > 1]
    evaluation_classes = {child.name for node in parents for child in node.children}
    for node in walk_nodes(train_nodes):
        named_nodes, other_nodes = _classify_children(node)
        for child, name in named_nodes.items():
            is_class = (has_evaluation_split and _may_be_class(child, name)) or child.name in evaluation_classes
            if name.split != "train" and not (is_class and (other_nodes or name.may_be_class)):
                raise AmbiguousLayoutError(root, f"{child.path} is part of the train split", f"a {name.split} split")


def check_single_variant(root: Path, split: str, nodes: Sequence[Node]) -> None:
    """Reject sibling directories for one split, unless they are its parts, as trainA and trainB are."""
    by_parent: dict[str, list[Node]] = {}
    for node in nodes:
        if node.kind == "directory":
            by_parent.setdefault(node.path.rpartition("/")[0], []).append(node)
    for siblings in by_parent.values():
        # Parts differ in a single letter or a small number, where variants differ in a word, a year or a size.
        words = {tuple(word for word in split_into_words(node.name) if len(word.lstrip("0")) > 1) for node in siblings}
        if len(words) > 1:
            interpretation = f"{_format_paths(siblings)} are parts of the {split} split"
            raise AmbiguousLayoutError(root, interpretation, "alternatives")


def _remove_annotations(tree: Node, omissions: Omissions) -> None:
    """Remove annotation directories and files, and ImageNet's subset for its task 3."""
    for node in tree.walk():
        _remove_annotation_files(node, omissions)
        names = [child.name for child in node.children]
        reasons = dict.fromkeys(find_annotation_names(names), ANNOTATION_REASON)
        if "ILSVRC2012_img_train" in names:
            reasons["ILSVRC2012_img_train_t3"] = "a subset of ImageNet's train split"
        for child in [child for child in node.children if child.name in reasons]:
            omissions.add_paths(reasons[child.name], child.iterate_files())
            node.children.remove(child)


def _remove_annotation_files(node: Node, omissions: Omissions) -> None:
    """Remove x_mask.png beside x.jpg."""
    text = "\n".join(node.images)
    # Most stems end in a digit, which the first pattern detects faster.
    if not re.search(r"\.(?<=[A-Za-z]\.)", text) or not ANNOTATION_SUFFIX.search(text):
        return
    stems = {name.rpartition(".")[0] for name in node.images}
    matches = filter(None, map(ANNOTATION_SUFFIX.search, node.images))
    masks = {node.prefix + match.string for match in matches if match.string[: match.start()] in stems}
    omissions.add_paths(ANNOTATION_REASON, masks)
    node.images = [name for name in node.images if node.prefix + name not in masks]


def _find_layout(root: Path, node: Node) -> Layout:
    """Return the splits among the children of `node`, or else those below them."""
    named_nodes, other_nodes = _classify_children(node)
    if not named_nodes:
        return _merge_layouts(root, node)
    # A wrapper such as training/{train,val}, or a class called train among classes that each have splits.
    classes = other_nodes + [child for child, name in named_nodes.items() if name.may_be_class]
    are_parents = all(map(contains_only_splits, named_nodes))
    if are_parents and (len(node.children) == 1 or any(map(contains_only_splits, classes))):
        return _merge_layouts(root, node)
    if not all(child.is_shard for child in named_nodes):
        other_nodes = [child for child in other_nodes if not child.is_shard]  # the archive of the splits
    loose_images = [Node(node.path, "images", node.images)] * bool(node.images)
    if _has_split_pair(named_nodes.values()):
        _check_not_classes(root, named_nodes, other_nodes)
    else:
        other_nodes += loose_images * _has_significant_images(loose_images, named_nodes)
        named_nodes = _resolve_unpaired_splits(root, named_nodes, other_nodes)
    if not named_nodes:
        return _merge_layouts(root, node)
    splits = _group_by_split(named_nodes)
    used_nodes = {child for nodes in splits.values() for child in nodes}
    return Layout(splits, [child for child in node.children if child not in used_nodes] + loose_images)


def _classify_children(node: Node) -> tuple[NamedNodes, list[Node]]:
    """Return the children that are named as splits, and the others that may be classes."""
    parsed_names = dict(zip(node.children, parse_sibling_names([child.name for child in node.children]), strict=True))
    named_nodes = {child: name for child, name in parsed_names.items() if name and not is_devkit(child.name)}
    other_nodes = [child for child, name in parsed_names.items() if not name and not is_auxiliary(child.name)]
    if not any(name.may_be_class for name in named_nodes.values()):
        return named_nodes, other_nodes
    # seg_train beside seg_test, or cats_test beside cats, is not a class.
    splits_by_qualifiers: dict[tuple[str, ...], set[str | None]] = {}
    for child, name in parsed_names.items():
        qualifiers = name.qualifiers if name else get_qualifiers(split_into_words(child.name))
        splits_by_qualifiers.setdefault(qualifiers, set()).add(name and name.split)
    for child, name in list(named_nodes.items()):
        splits = splits_by_qualifiers[name.qualifiers]
        # model_train beside model is a class, since neither would be for evaluation.
        if child.kind == "parquet" or len(splits - ({None} if name.split == "train" else set())) > 1:
            named_nodes[child] = name._replace(may_be_class=False)
    classes = [child for child, name in named_nodes.items() if name.may_be_class]
    if other_nodes or not (_has_split_pair(named_nodes.values()) or any(child.is_shard for child in classes)):
        return {child: name for child, name in named_nodes.items() if not name.may_be_class}, other_nodes + classes
    return named_nodes, other_nodes


def _has_split_pair(names: Iterable[SplitName]) -> bool:
    return has_train_and_evaluation(name.split for name in names)


def contains_only_splits(node: Node) -> bool:
    named_nodes, other_nodes = _classify_children(skip_wrappers(node))
    names = named_nodes.values()
    return _has_split_pair(names) and not other_nodes and not any(name.may_be_class for name in names)


def _is_leaf(node: Node) -> bool:
    """Return whether `node` has the structure of a class: a tar, or images without class directories."""
    if node.children and all(has_only_words(child.name, IMAGE_WORDS) for child in node.children):
        return all(map(_is_leaf, node.children))
    return node.kind != "parquet" and not node.children


def _may_be_class(node: Node, name: SplitName) -> bool:
    return _is_leaf(node) and (name.may_be_class or strip_accents(node.name).lower() in CLASS_WORDS)


def _has_significant_images(unassigned_nodes: Iterable[Node], split_nodes: Collection[Node]) -> bool:
    """Return whether `unassigned_nodes` have too many images to be illustrations of `split_nodes`."""
    if any(node.is_shard for node in walk_nodes(split_nodes)):
        return False
    file_count = sum(node.count_files() for node in split_nodes)
    return len(list_images(unassigned_nodes)) > max(1, MAX_UNASSIGNED_FRACTION * file_count)


def _check_not_classes(root: Path, named_nodes: NamedNodes, other_nodes: list[Node]) -> None:
    """Reject a train and an evaluation split that may be classes, such as bullet_train and test_tube."""
    class_count = sum(map(_is_leaf, other_nodes))
    are_ambiguous = class_count > 2 and all(map(_is_leaf, named_nodes))
    if all(_may_be_class(node, name) and not node.is_shard for node, name in named_nodes.items()):
        definite_names = [name for name in named_nodes.values() if not name.may_be_class]
        are_ambiguous = class_count > 0 or not _has_split_pair(definite_names)
    if are_ambiguous:
        raise AmbiguousLayoutError(root, f"{_format_paths(named_nodes)} are splits", "they are classes")


def _resolve_unpaired_splits(root: Path, named_nodes: NamedNodes, other_nodes: list[Node]) -> NamedNodes:
    """Return the splits if `named_nodes` are all for training or all for evaluation. Empty if they are classes."""
    is_train = next(iter(named_nodes.values())).split == "train"
    if not other_nodes:
        return named_nodes
    if is_train and all(_may_be_class(node, name) for node, name in named_nodes.items()):
        return {}  # CIFAR-100 has a class called train
    if is_train and all(node.is_shard for node in named_nodes):
        return named_nodes
    if not is_train and len(other_nodes) == 1 and re.fullmatch(r"data[-_].+", other_nodes[0].name.lower()):
        return named_nodes | {other_nodes[0]: SplitName("train", (), False)}  # Places: data_256 beside val_256
    interpretation = f"{_format_paths(named_nodes)} is a split separate from {_format_paths(other_nodes)}"
    raise AmbiguousLayoutError(root, interpretation, "all images are one set")


def _group_by_split(named_nodes: NamedNodes) -> Splits:
    """Group `named_nodes` by split. If two splits have STANDARD_NAMES, such directories replace the others."""
    standard_nodes = {node for node in named_nodes if node.name.lower() in STANDARD_NAMES and not node.is_shard}
    standard_splits = {named_nodes[node].split for node in standard_nodes}
    splits: Splits = {}
    for node, name in named_nodes.items():
        if node in standard_nodes or node.is_shard or name.split not in standard_splits or len(standard_splits) < 2:
            splits.setdefault(name.split, []).append(node)
    return splits


def _format_paths(nodes: Iterable[Node]) -> str:
    return format_names(node.path or "." for node in nodes)


def _split_by_file_name(node: Node) -> Layout:
    """Find splits such as train_1.jpg beside test_1.jpg, if most images of the directory have such names."""
    text = strip_accents("/".join(node.images)).lower()
    # Substring counts rule out most directories faster than parsing each name.
    counts = {word: text.count(word) for word in SPLIT_WORDS} if any(word in text for word in TRAIN_WORDS) else {}
    if not any(counts[word] for word in counts.keys() - TRAIN_WORDS) or 2 * sum(counts.values()) <= len(node.images):
        return Layout()
    names = {image: name for image in node.images if (name := parse_split_name(image.rpartition(".")[0]))}
    train_qualifiers = {name.qualifiers for name in names.values() if name.split == "train"}
    has_pair = any(name.split != "train" and name.qualifiers in train_qualifiers for name in names.values())
    if not has_pair or 2 * len(names) <= len(node.images):
        return Layout()
    layout = Layout()
    for image, name in names.items():
        layout.splits.setdefault(name.split, [Node(node.path, "images")])[0].images.append(image)
    if unnamed := [image for image in node.images if image not in names]:
        layout.unused.append(Node(node.path, "images", unnamed))
    return layout


def _merge_layouts(root: Path, node: Node) -> Layout:
    """Merge the splits found below the children of `node`, such as cats/train and dogs/train."""
    layouts = {child: _find_layout(root, child) for child in node.children}
    if node.images:
        layouts[Node(node.path, "images", node.images)] = _split_by_file_name(node)
    split_layouts = {child: layout for child, layout in layouts.items() if layout.splits}
    merged = Layout(unused=[child for child in layouts if child not in split_layouts])
    for layout in split_layouts.values():
        merged.unused += layout.unused
        for split, nodes in layout.splits.items():
            merged.splits.setdefault(split, []).extend(nodes)
    if not split_layouts:
        return Layout()

    unassigned = [child for child in layouts if child not in split_layouts and not is_auxiliary(child.name)]
    if merged.splits.keys() == {"train"} and unassigned and not any(node.is_shard for node in merged.splits["train"]):
        return Layout()  # such as vehicles/train beside animals/cat
    if _has_significant_images(unassigned, split_layouts):
        split = max(merged.splits, key=lambda split: split != "train")
        interpretation = f"{_format_paths(merged.splits[split])} is a {split} split beside {_format_paths(unassigned)}"
        raise AmbiguousLayoutError(root, interpretation, "all images are one set")
    if len(split_layouts) > 1 and _are_variants(root, split_layouts):
        interpretation = f"{_format_paths(split_layouts)} are parts of one data set"
        raise AmbiguousLayoutError(root, interpretation, "configurations of the same images")
    return merged


def _are_variants(root: Path, layouts: dict[Node, Layout]) -> bool:
    splits = [split for layout in layouts.values() for split in layout.splits]
    if len(set(splits)) == len(splits):
        return False
    if any(VARIANT_NAME.fullmatch(node.name) for node in layouts) or list_shards(layouts, "parquet"):
        return True
    # Cross-validation folds with any names: a training file of one directory is an evaluation file of another.
    first_layout, *other_layouts = layouts.values()
    evaluation = _index_by_file_name(first_layout.evaluation_nodes)
    training = _index_by_file_name([node for layout in other_layouts[:4] for node in layout.splits.get("train", [])])
    pairs = ((root / path, root / training[name]) for name, path in evaluation.items() if name in training)
    return any(file.is_file() and filecmp.cmp(file, other, shallow=False) for file, other in islice(pairs, 16))


def _index_by_file_name(nodes: Collection[Node]) -> dict[str, str]:
    return {path.rpartition("/")[2]: path for path in sorted(list_images(nodes))}
