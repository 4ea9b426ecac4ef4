"""What `evaluate` measures: a tokenizer, a function from images to images, or a directory of reconstructions."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from gaussiantoken.errors import InputError
from gaussiantoken.evaluation.function_outputs import check_function_output
from gaussiantoken.evaluation.metrics import MetricContext
from gaussiantoken.evaluation.reconstruction import ReconstructedBatch, convert_reconstructions, reconstruct_batch
from gaussiantoken.evaluation.reconstruction_files import Reconstructions, load_reconstructions, match_files
from gaussiantoken.models.tokenizer import GaussianTokenizer
from gaussiantoken.utils.compat import unwrap_compiled
from gaussiantoken.utils.pixels import to_float

type ImageFunction = Callable[[Tensor], Tensor]


class Subject(ABC):
    """`get_default_size` may be called at any time, and the other methods only after `prepare`."""

    tokenizer: GaussianTokenizer | None = None
    context: MetricContext

    @abstractmethod
    def get_default_size(self) -> int:
        """Return the side of the crops, if the caller specifies none."""

    def prepare(self, context: MetricContext, cleanup: ExitStack) -> None:
        """Get ready for the images of `context`, until `cleanup` exits. Call on all ranks."""
        self.context = context

    def get_batch_loader(self) -> Callable[[Sequence[int]], Any]:
        """Return the function that data workers run for the indices of a batch."""
        return self.context.batches

    @abstractmethod
    def reconstruct(self, batch: Any) -> ReconstructedBatch:
        """Return the images and reconstructions of a loaded batch, on the rank's device."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return the subject's fields of the result's `protocol`."""


def create_subject(tokenizer: object, budget: int | None) -> Subject:
    if isinstance(model := unwrap_compiled(tokenizer), GaussianTokenizer):
        return TokenizerSubject(model, budget)
    if isinstance(tokenizer, Reconstructions):
        return DirectorySubject(tokenizer)
    if callable(tokenizer) and not isinstance(tokenizer, type):
        return FunctionSubject(tokenizer)
    hint = ": load a model with `from_pretrained`, or pass Reconstructions(directory)"
    raise InputError(
        "tokenizer must be a GaussianTokenizer, a callable from images to images, or Reconstructions, not "
        f"{tokenizer!r:.80}{hint * isinstance(tokenizer, str | os.PathLike)}"
    )


class TokenizerSubject(Subject):
    tokenizer: GaussianTokenizer

    def __init__(self, tokenizer: GaussianTokenizer, budget: int | None) -> None:
        self.tokenizer, self._budget = tokenizer, budget

    def get_default_size(self) -> int:
        return self.tokenizer.config.image_size

    def prepare(self, context: MetricContext, cleanup: ExitStack) -> None:
        super().prepare(context, cleanup)
        self._budget = self.tokenizer.converter.resolve_budget((context.batches.size,) * 2, self._budget)
        self.tokenizer.to(context.distributed.device)

    def reconstruct(self, batch: Tensor) -> ReconstructedBatch:
        return reconstruct_batch(self.tokenizer, batch, self.context.protocol, self._budget)

    def describe(self) -> dict[str, Any]:
        geometry_bits = None if self.tokenizer.is_discrete else 16 if self.context.protocol.compact else 32
        return {"budget": self._budget, "geometry_bits": geometry_bits, "token_id": self.tokenizer.token_id}


class FunctionSubject(Subject):
    def __init__(self, function: ImageFunction) -> None:
        self._function = function

    def get_default_size(self) -> int:
        raise InputError(
            "size must be the side of the crops in pixels, such as 256, not None: a callable has no default"
        )

    def prepare(self, context: MetricContext, cleanup: ExitStack) -> None:
        super().prepare(context, cleanup)
        if isinstance(self._function, nn.Module):
            for module in self._function.modules():
                cleanup.callback(setattr, module, "training", module.training)
            self._function.to(context.distributed.device).eval()

    def reconstruct(self, batch: Tensor) -> ReconstructedBatch:
        pixels = batch.to(self.context.distributed.device, non_blocking=True)
        # Loaded batches are channels-last, on which `view` fails. The function may also modify its input in place.
        output = self._function(to_float(pixels).contiguous())
        check_function_output(output, to_float(pixels))
        return ReconstructedBatch(pixels, None, convert_reconstructions(output.float(), self.context.protocol))

    def describe(self) -> dict[str, Any]:
        name = getattr(self._function, "__name__", type(self._function).__name__)
        return {"reconstructions": f"the callable {name}"}


class DirectorySubject(Subject):
    def __init__(self, reconstructions: Reconstructions) -> None:
        self._reconstructions = reconstructions

    def get_default_size(self) -> int:
        return self._reconstructions.read_size()

    def prepare(self, context: MetricContext, cleanup: ExitStack) -> None:
        super().prepare(context, cleanup)
        self._files = context.distributed.run_on_main_rank(
            lambda: match_files(self._reconstructions, context.batches.source, context.indices)
        )

    def get_batch_loader(self) -> Callable[[Sequence[int]], Any]:
        return partial(load_reconstructions, self._files, self.context.batches)

    def reconstruct(self, batch: Sequence[Tensor]) -> ReconstructedBatch:
        pixels, reconstructed = (part.to(self.context.distributed.device, non_blocking=True) for part in batch)
        return ReconstructedBatch(pixels, None, reconstructed)

    def describe(self) -> dict[str, Any]:
        return {"reconstructions": f"the files in {self._reconstructions.directory}"}
