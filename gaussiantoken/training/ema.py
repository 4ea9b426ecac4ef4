"""The exponential moving average (EMA) of a tokenizer, which is validated and saved as the model."""

import copy
from collections.abc import Mapping
from operator import attrgetter

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from gaussiantoken.models.tokenizer import GaussianTokenizer


class ModelEMA:
    def __init__(self, source: GaussianTokenizer) -> None:
        self.model = copy.deepcopy(source).eval().requires_grad_(False)
        self._source = source

    @torch.no_grad()
    def update_weights(self, decay: float, restarted_masks: Mapping[str, Tensor]) -> None:
        """Update the EMA with `decay`. Integer buffers and the quantizer's restarted codes are copied instead."""
        # Buffers are averaged too: the averaged encoder needs the codebook and the scale limit of the same steps.
        # They are looked up each time, because moving a module to a device replaces them.
        averages, sources = ([*model.parameters(), *model.buffers()] for model in (self.model, self._source))
        for average, source in zip(averages, sources, strict=True):
            if not source.is_floating_point():
                average.copy_(source)
        averages, sources = (
            [tensor for tensor in state if tensor.is_floating_point()] for state in (averages, sources)
        )
        get_ema_multi_avg_fn(decay)(averages, sources, None)
        for name, mask in restarted_masks.items():
            average, source = (attrgetter(name)(model.quantizer) for model in (self.model, self._source))
            average.copy_(torch.where(mask[:, None], source, average))
