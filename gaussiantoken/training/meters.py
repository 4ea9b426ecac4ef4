"""Accumulate training metrics on the device between log entries."""

import time

import torch
from torch import Tensor


class MetricAccumulator:
    def __init__(self, device: torch.device) -> None:
        self.consecutive_nonfinite_steps = torch.zeros((), dtype=torch.int64, device=device)
        self.max_consecutive_nonfinite_steps = self.consecutive_nonfinite_steps.clone()
        self._sums = torch.zeros((), device=device)  # broadcasts to the count of finite steps, then each metric's sum
        self._skipped_count = torch.zeros((), dtype=torch.int64, device=device)  # of the tokenizer's updates
        self._names: list[str] = []
        self._step_count, self._start_time = 0, time.perf_counter()

    def add_step(self, metrics: dict[str, Tensor], is_finite: Tensor) -> None:
        """Add the results of `Trainer.step`. `is_finite` is false if either network's update was skipped."""
        row = torch.stack([torch.ones_like(metrics["total"]), *metrics.values()])
        self._sums = self._sums + torch.where(is_finite, row, 0)
        self._skipped_count += ~(metrics["total"].isfinite() & metrics["gradient_norm"].isfinite())
        self._names, self._step_count = list(metrics), self._step_count + 1
        self.consecutive_nonfinite_steps = count = torch.where(is_finite, 0, self.consecutive_nonfinite_steps + 1)
        self.max_consecutive_nonfinite_steps = self.max_consecutive_nonfinite_steps.maximum(count)

    def pop_metrics(self) -> dict[str, float]:
        """Return the means over the finite steps and the step counts, then reset them. Synchronizes with the device."""
        finite_count, *sums = self._sums.tolist()
        metrics = {name: total / finite_count for name, total in zip(self._names, sums, strict=True) if finite_count}
        metrics["skipped_steps"] = int(self._skipped_count)
        metrics["discriminator_only_skips"] = self._step_count - int(finite_count) - metrics["skipped_steps"]
        metrics["steps_per_second"] = self._step_count / (time.perf_counter() - self._start_time)
        self._sums, self._step_count, self._start_time = self._sums.new_zeros(()), 0, time.perf_counter()
        self._skipped_count.zero_()
        return metrics
