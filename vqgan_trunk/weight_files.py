"""Read PyTorch weight files without executing pickled code.

The published LPIPS, VGG16 and Inception weights use the legacy format, which `torch.load` reads only with
`weights_only=False`. It has five pickles (three of the header, the tensors, and the storage keys), then the storages.
"""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor


def _rebuild_tensor(
    storage: Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *flags: object
) -> Tensor:
    return storage.as_strided(size, stride, offset)


ALLOWED_GLOBALS = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *flags: tensor,
    "torch.nn.parameter.Parameter": torch.nn.Parameter,
    "torch.HalfStorage": torch.float16,
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.LongStorage": torch.int64,
}


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, storages: dict[str, Tensor]) -> None:
        super().__init__(file, encoding="utf-8")
        self.storages = storages

    def find_class(self, module: str, name: str) -> Any:
        return ALLOWED_GLOBALS[f"{module.removesuffix('.cuda')}.{name}"]

    def persistent_load(self, description: tuple[Any, ...]) -> Tensor:
        _, dtype, key, _device, count, *_ = description
        return self.storages.setdefault(key, torch.empty(count, dtype=dtype))


def load_weights(path: Path) -> Any:
    """Return the content of the file at `path`, with its tensors on the CPU."""
    if zipfile.is_zipfile(path):
        return torch.load(path, map_location="cpu", weights_only=True)
    storages: dict[str, Tensor] = {}
    with path.open("rb") as file:
        *_, weights, keys = (_TensorUnpickler(file, storages).load() for _ in range(5))
        for key in keys:
            storage = storages.pop(key)
            element_count = int.from_bytes(file.read(8), "little")
            if element_count != len(storage) or file.readinto(storage.numpy()) < storage.nbytes:
                raise EOFError("a tensor is truncated")
    if storages:
        raise EOFError("a tensor has no bytes")
    return weights
