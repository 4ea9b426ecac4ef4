"""Label dropout, which trains the unconditional distribution that classifier-free guidance needs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Trainer


class LabelDropoutTrainer(Trainer):
    """Replaces each class id by `unconditional_id` with probability `label_dropout`, in training steps only.

    The draws are a function of the seed, the step and the rank, so they do not depend on when a run was resumed.
    """

    def __init__(self, *args: Any, label_dropout: float, unconditional_id: int | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._label_dropout, self._unconditional_id = label_dropout, unconditional_id

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        return super().training_step(
            model, {**inputs, "input_ids": self._drop_labels(inputs["input_ids"])}, *args, **kwargs
        )

    def _drop_labels(self, sequences: Tensor) -> Tensor:
        if self._unconditional_id is None:
            return sequences
        generator = np.random.default_rng([self.args.seed, self.state.global_step, self.args.process_index])
        is_dropped = torch.from_numpy(generator.random((len(sequences), 1)) < self._label_dropout)
        class_ids = sequences[:, :1].masked_fill(is_dropped.to(sequences.device), self._unconditional_id)
        return torch.cat([class_ids, sequences[:, 1:]], dim=1)
