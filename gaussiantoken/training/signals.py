"""Defer SIGTERM and SIGINT until all ranks can stop at the same step."""

import signal
import threading
from types import FrameType
from typing import Any, Self

import torch

from gaussiantoken.utils.distributed import DistributedContext


class StopSignalHandler:
    def __init__(self, distributed: DistributedContext) -> None:
        self._distributed = distributed
        self._signal_number = 0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[signal_number] = signal.signal(signal_number, self._handle_signal)
        return self

    def __exit__(self, *exception_info: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def synchronize_signal(self) -> int:
        """Return the number of a signal that any rank has received, or 0. Call on all ranks."""
        if self._distributed.world_size == 1:
            return self._signal_number
        is_signaled = self._distributed.all_reduce_sum(torch.tensor(self._signal_number))
        return max(self._distributed.gather_objects(self._signal_number)) if is_signaled else 0

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        self._signal_number = signal_number
