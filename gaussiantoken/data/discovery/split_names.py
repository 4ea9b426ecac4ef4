"""Parse the words that mark splits in file and directory names."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from gaussiantoken.data.file_types import ANNOTATION_WORDS, IMAGE_WORDS

# Words that also occur in class names, such as bullet_train and test_tube. All words are lowercase, without accents.
CLASS_WORDS = {
    **dict.fromkeys(("train", "training", "entrenamiento", "treino", "treinamento", "entrainement"), "train"),
    **dict.fromkeys(("apprentissage", "addestramento", "обучение", "训练", "訓練", "学習", "학습", "훈련"), "train"),
    **dict.fromkeys(("test", "testing", "prueba", "teste", "тест", "测试", "測試", "テスト", "테스트"), "test"),
}
SPLIT_WORDS = CLASS_WORDS | {
    **{"trainval": "train", "trn": "train", "tests": "test", "tst": "test", "pruebas": "test", "testes": "test"},
    **dict.fromkeys(("val", "valid", "validation", "validate", "minival", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("holdout", "heldout", "validacion", "validacao", "validazione", "validierung"), "val"),
    **dict.fromkeys(("evaluacion", "avaliacao", "валидация", "验证", "驗證", "评估", "検証", "評価", "검증"), "val"),
}
TRAIN_WORDS = tuple(word for word, split in SPLIT_WORDS.items() if split == "train")
# These count only next to an image or annotation word, as in imagesTr, or in pairs, as DUTS-TR beside DUTS-TE.
ABBREVIATIONS = {"tr": "train", "ts": "test", "te": "test"}
# Of two directories for one split, the one with such a name is used: train, not train_extra; val, not dev.
STANDARD_NAMES = ("train", "training", "val", "valid", "validation", "test")
GENERIC_WORDS = IMAGE_WORDS | {
    *("data", "dataset", "set", "split", "list", "files", "filelist", "ids", "names", "part", "shard", "of"),
    *("final", "full", "public", "private", "daten", "datos", "dados", "donnees"),
}
# Directories and archives that accompany a data set and are neither a class nor a split.
AUXILIARY_WORDS = ANNOTATION_WORDS | {
    *("assets", "backup", "doc", "docs", "example", "examples", "fig", "figs", "figures", "old", "output", "outputs"),
    *("pred", "predictions", "preview", "previews", "results", "sample", "samples", "thumbnails", "unlabeled"),
}
DEVKIT_WORDS = frozenset({"devkit", "bbox"})  # ImageNet's other archives
# Files that assign all splits in a custom format: CUB's train_test_split.txt, Oxford Flowers' setid.mat.
PARTITION_NAME = re.compile(
    r"split|.*splits|setid|train[-_]?(val[-_]?)?test|.*train.*(test|val).*split.*|.*partition.*", re.IGNORECASE
)

_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_SPLIT_SUFFIX = "(?:(set|data|images?|imgs?|list|annot|[ab])|s?daten|集|数据集?|資料集?|用?データ|用|데이터|용)?"
_SPLIT_WORD_PATTERN = re.compile(f"({'|'.join(sorted(SPLIT_WORDS, key=len)[::-1])}){_SPLIT_SUFFIX}")
_JOINED_WORDS = re.compile(f"({'|'.join(SPLIT_WORDS)})+")  # as in gtFine_trainvaltest
_PARTICLE = r"d(?:e|es|u|i|el|ella|o|a)?[-_ '\u2019]"
_INNER_PARTICLE = re.compile(rf"(?<=[-_ ]){_PARTICLE}(?=[A-Z][a-z])")
_TOPONYM = re.compile(rf"\bVal[-_ ]{_PARTICLE}[A-Z][a-z]")  # as in Val d'Isere
_TWO_WORD_NAMES = re.compile(r"(train)[-_ ]?(?:and[-_ ]?)?(val)(?:id|idation)?(?![a-z])|(h[eo]ld)[-_ ](out)", re.I)


class SplitName(NamedTuple):
    split: str  # "train", "val" or "test"
    qualifiers: tuple[str, ...]  # the other words, except numbers, single letters and generic words
    may_be_class: bool  # True for a name such as bullet_train


def strip_accents(text: str) -> str:
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text)))


def split_into_words(name: str) -> list[str]:
    """Return the lowercase words and numbers of `name`: trainA gives train and a."""
    name = _INNER_PARTICLE.sub("", strip_accents(name))
    name = _TWO_WORD_NAMES.sub(lambda match: "".join(filter(None, match.groups())).lower(), name)
    words: list[str] = []
    for token in re.findall(r"[A-Za-z]+|\d+|[^\W\d_A-Za-z]+", name):
        # Letter case separates words only where the whole token is not a split word already.
        for word in [token] if _SPLIT_WORD_PATTERN.fullmatch(token.lower()) else _WORD_PATTERN.findall(token):
            match = _SPLIT_WORD_PATTERN.fullmatch(word.lower())
            words += filter(None, match.groups()) if match else [word.lower()]
    if IMAGE_WORDS.isdisjoint(words) and ANNOTATION_WORDS.isdisjoint(words):
        return words
    return [ABBREVIATIONS.get(word, word) for word in words]


def get_qualifiers(words: Sequence[str]) -> tuple[str, ...]:
    return tuple(word for word in words if len(word) > 1 and word.isalpha() and word not in GENERIC_WORDS)


def parse_split_name(name: str) -> SplitName | None:
    """Return the last split word of `name` with its qualifiers, or None if it has none."""
    words = split_into_words(name)
    index = max((index for index, word in enumerate(words) if word in SPLIT_WORDS), default=None)
    if index is None:
        return None
    word, following_words = words[index], words[index + 1 :]
    qualifiers = get_qualifiers(words[:index] + following_words)
    is_technical = any(other_word in GENERIC_WORDS for other_word in words) or "".join(following_words[:1]).isdecimal()
    is_ordinary_word = word in CLASS_WORDS or (word == "val" and is_toponym(name))
    return SplitName(SPLIT_WORDS[word], qualifiers, is_ordinary_word and bool(qualifiers) and not is_technical)


def parse_sibling_names(names: Sequence[str]) -> list[SplitName | None]:
    """Parse the names in one directory. A shared affix needs no separator: ffhqtrain beside ffhqval."""
    parsed_names = [parse_split_name(name) for name in names]
    indices = {strip_accents(name).lower(): index for index, name in enumerate(names) if parsed_names[index] is None}
    partitions = (name.rpartition(word) for name in indices for word in (*TRAIN_WORDS, "tr") if word in name)
    for prefix, train_word, suffix in partitions:
        vocabulary = SPLIT_WORDS if train_word != "tr" else {} if suffix[:1].isalpha() else SPLIT_WORDS | ABBREVIATIONS
        siblings = {prefix + word + suffix: split for word, split in vocabulary.items()}
        splits = {indices[name]: split for name, split in siblings.items() if name in indices}
        if has_train_and_evaluation(splits.values()):
            for index, split in splits.items():
                parsed_names[index] = SplitName(split, (prefix + suffix,), may_be_class=False)
    return parsed_names


def has_train_and_evaluation(splits: Iterable[str]) -> bool:
    return set(splits) > {"train"}


def find_mixed_splits(values: Iterable[str]) -> list[str]:
    """Return the splits in the `values` of a split column if they include train and another, or else an empty list."""
    splits = {name.split for name in map(parse_split_name, set(values)) if name}
    return sorted(splits) if has_train_and_evaluation(splits) else []


@lru_cache(maxsize=4096)
def has_only_words(name: str, vocabulary: frozenset[str], ignored_words: frozenset[str] = frozenset()) -> bool:
    """Return whether `name` has a word of `vocabulary`, and otherwise only split, generic and `ignored_words`."""
    words = [word for word in split_into_words(name) if not (word in ignored_words or _JOINED_WORDS.fullmatch(word))]
    if "".join(filter(str.isalpha, words)) in vocabulary:
        return True
    return not vocabulary.isdisjoint(words) and vocabulary.issuperset(get_qualifiers(words))


def find_annotation_names(names: Sequence[str]) -> set[str]:
    """Return the siblings that annotate another: masks beside images, CelebA-mask beside CelebA-img, or trainannot."""
    annotations = {name for name in names if has_only_words(name, ANNOTATION_WORDS)}
    if not (annotations and any(has_only_words(name, IMAGE_WORDS) for name in names)):
        has_splits = bool(annotations) and any(parse_split_name(name) for name in names if name not in annotations)
        annotations = set(filter(parse_split_name, annotations)) if has_splits else set()
    # The qualifiers of an image directory identify the data set, and its annotations repeat them.
    candidates = {name: words for name in names if not ANNOTATION_WORDS.isdisjoint(words := split_into_words(name))}
    image_words = (words for words in map(split_into_words, names) if candidates and not IMAGE_WORDS.isdisjoint(words))
    for qualifiers in {frozenset(get_qualifiers(words)).difference(SPLIT_WORDS) for words in image_words}:
        related_names = (name for name, words in candidates.items() if qualifiers and qualifiers.issubset(words))
        annotations.update(name for name in related_names if has_only_words(name, ANNOTATION_WORDS, qualifiers))
    return annotations if len(annotations) < len(names) else set()


def is_toponym(name: str) -> bool:
    return _TOPONYM.search(strip_accents(name)) is not None


def is_auxiliary(name: str) -> bool:
    return has_only_words(name, AUXILIARY_WORDS) or is_devkit(name)


def is_devkit(name: str) -> bool:
    return not DEVKIT_WORDS.isdisjoint(split_into_words(name))
