"""Read the image files behind torchvision's and Hugging Face's datasets, without decoding them.

Their images then have the same fingerprints as under a path, and a run starts without decoding every image.
"""

import sys
from pathlib import Path
from typing import Any

import pyarrow as pa
from torch.utils.data import ConcatDataset, Subset

from gaussiantoken.data.sources.dataset_items import IMAGE_KEYS


def unwrap_files(dataset: Any) -> Any:
    """Return a dataset of the files that `dataset` decodes, or `dataset` itself if it may also transform them."""
    if _inherits_getitem(dataset, Subset):
        return Subset(unwrap_files(dataset.dataset), dataset.indices)
    if _inherits_getitem(dataset, ConcatDataset):
        return ConcatDataset([unwrap_files(part) for part in dataset.datasets])
    # If a library has not been imported, `dataset` is not one of its classes.
    folder_module, arrow_datasets = (
        sys.modules.get("torchvision.datasets.folder"),
        sys.modules.get("datasets.arrow_dataset"),
    )
    if folder_module and _inherits_getitem(dataset, folder_module.DatasetFolder):
        is_plain = dataset.transform is None and dataset.loader in (
            folder_module.default_loader,
            folder_module.pil_loader,
        )
        return dataset.samples if is_plain else dataset
    if arrow_datasets and _inherits_getitem(dataset, arrow_datasets.Dataset):
        return _unwrap_image_column(dataset, sys.modules["datasets"].Image)
    return dataset


def _inherits_getitem(dataset: object, base_class: Any) -> bool:
    """Return whether `dataset` is an instance of `base_class` that does not override `__getitem__`."""
    return isinstance(dataset, base_class) and type(dataset).__getitem__ is base_class.__getitem__


class _ArrowImageColumn:
    """The undecoded values of an `Image` column. Bytes are not copied, so taking their size reads no file."""

    def __init__(self, dataset: Any, column: str) -> None:
        self._rows = dataset.select_columns([column]).with_format("arrow")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> pa.Buffer | str:
        value = self._rows[int(index)].column(0)[0]
        if not value.is_valid:
            return pa.py_buffer(b"")
        return value["bytes"].as_buffer() if value["bytes"].is_valid else value["path"].as_py()


def _unwrap_image_column(dataset: Any, feature_class: type) -> Any:
    features = {name: dataset.features[name] for name in dataset.format["columns"]}
    columns = [name for name, feature in features.items() if isinstance(feature, feature_class)]
    columns = [name for name in columns if name in IMAGE_KEYS] or columns
    if dataset.format["type"] == "custom" or len(columns) != 1 or features[columns[0]].mode not in (None, "RGB"):
        return dataset
    files = _ArrowImageColumn(dataset, columns[0])
    is_remote = len(files) and isinstance(path := files[0], str) and not Path(path).is_file()  # such as zip:// or hf://
    return dataset if is_remote else files
