"""Decode token shards, or a file of `Tokens`, to numbered image files."""

import hashlib
from pathlib import Path

from torch.utils.data import default_collate
from tqdm import tqdm

from gaussiantoken.data.loaders import get_default_batch_size
from gaussiantoken.data.numbered_images import NumberedImages
from gaussiantoken.models.tokenizer import GaussianTokenizer
from gaussiantoken.serialization.shards import TokenShards
from gaussiantoken.tokens.batch import Tokens
from gaussiantoken.utils.tensor_files import hash_weights


def write_decoded_images(tokenizer: GaussianTokenizer, path: Path, output_directory: Path) -> int:
    """Write each image that an earlier call has not written, and return the image count.

    The file name is `<index>.png`, or `<index>-view<view>.png` for augmented shards.
    """
    stored = TokenShards(path, tokenizer) if path.is_dir() else Tokens.load(path)
    if isinstance(stored, Tokens):
        tokenizer.converter.check_tokens(stored)
        content_id, view_count = hashlib.sha256(path.read_bytes()).hexdigest(), 1
    else:
        content_id, view_count = stored.content_id, stored.view_count
    job_key = [tokenizer.token_id, hash_weights(tokenizer.decoder.state_dict()), content_id]
    output = NumberedImages(
        output_directory, len(stored), job_key, lambda index: f"-view{index % view_count}" if view_count > 1 else ""
    )
    batch_size = get_default_batch_size(max(stored.size), tokenizer.device)
    with output.acquire(), tqdm(desc="decoding", total=len(stored), unit="image", delay=1) as progress:
        for start in range(0, len(stored), batch_size):
            indices = range(start, min(start + batch_size, len(stored)))
            if not output.complete_indices.issuperset(indices):
                images = tokenizer.decode(_read_batch(tokenizer, stored, indices))
                for index, image in zip(indices, images, strict=True):
                    output.write(index, image)
            progress.update(len(indices))
    return len(stored)


def _read_batch(tokenizer: GaussianTokenizer, stored: Tokens | TokenShards, indices: range) -> Tokens:
    if isinstance(stored, Tokens):
        return stored[indices.start : indices.stop]
    batch = default_collate([stored[index] for index in indices])
    batch.pop("label", None)
    if "ids" in batch:
        return tokenizer.from_ids(batch["ids"], stored.size)
    # Every image has the full count. Without `counts`, two equal Gaussians at the end would be mistaken for padding.
    counts = None if stored.budget is None else batch["indices"].new_full((len(indices),), stored.budget)
    return tokenizer.make_tokens(**batch, size=stored.size, counts=counts)
