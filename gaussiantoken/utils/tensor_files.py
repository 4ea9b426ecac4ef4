"""The container of token files and atlases: safetensors, with a JSON header in its metadata."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialize
from torch import Tensor

from gaussiantoken.errors import InputError
from gaussiantoken.utils.filesystem import check_format, expand_path, parse_json, read_prefix
from gaussiantoken.utils.outputs import SAVE_TIMEOUT, OutputFile, OutputKind

HEADER_OFFSET = 8  # a safetensors file starts with the length of its header
SIGNATURE = b'{"__metadata__":{"gaussiantoken":'
TENSOR_FILE = OutputKind(
    "a token file or an atlas", lambda path: read_prefix(path, HEADER_OFFSET + len(SIGNATURE)).endswith(SIGNATURE)
)


def write_tensors(path: str | os.PathLike[str], tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    copies = {name: tensors[name].detach().cpu().clone(memory_format=torch.contiguous_format) for name in tensors}
    output = OutputFile(path, TENSOR_FILE)
    with output.acquire(SAVE_TIMEOUT):
        output.write(serialize(copies, metadata={"gaussiantoken": json.dumps(header)}))


@contextmanager
def read_tensors(
    path: str | os.PathLike[str], format_name: str, version: int, kind: str
) -> Iterator[tuple[dict[str, Tensor], dict[str, Any]]]:
    """Yield the tensors and the header. Lookup and type errors in the caller are reported as a damaged file."""
    path = expand_path(path)
    if not path.is_file():
        raise FileNotFoundError(f"no {kind} at {path}")
    try:
        with safe_open(path, framework="pt") as file:
            header = parse_json((file.metadata() or {}).get("gaussiantoken", "{}"), path)
            check_format(header, format_name, version, path)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        yield tensors, header
    except (SafetensorError, zlib.error, LookupError, TypeError, RuntimeError) as error:
        raise InputError(f"{path} is damaged or is not a {kind}: {error}") from error


def hash_weights(weights: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the tensors' names and bytes, which is independent of the file format."""
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
