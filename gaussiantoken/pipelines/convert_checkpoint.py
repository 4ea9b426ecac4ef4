"""Convert a checkpoint of the paper's authors to a model directory."""

from pathlib import Path

from gaussiantoken.errors import InputError
from gaussiantoken.models.convert import read_checkpoint
from gaussiantoken.models.storage import WEIGHTS_FILE, read_model
from gaussiantoken.models.tokenizer import GaussianTokenizer
from gaussiantoken.utils.outputs import OutputDirectory, OutputKind
from gaussiantoken.utils.tensor_files import hash_weights


def convert_checkpoint(checkpoint: Path, output_directory: Path, use_ema: bool) -> GaussianTokenizer:
    """Save the converted model in a directory that is new, empty, or has the result of the same call."""
    kind = OutputKind("a converted checkpoint", lambda path: "converted_from" in read_model(path).provenance)
    output = OutputDirectory(output_directory, kind)
    with output.acquire():
        tokenizer = GaussianTokenizer.from_stored(read_checkpoint(checkpoint, use_ema), checkpoint)
        if (output.path / WEIGHTS_FILE).exists():
            existing = read_model(output.path)
            has_same_weights = hash_weights(existing.weights) == hash_weights(tokenizer.state_dict())
            if existing.config != tokenizer.config or not has_same_weights:
                raise InputError(f"{output.path} is not empty: it holds another model. Choose a new or empty directory")
        tokenizer.save_pretrained(output.path)
    return tokenizer
