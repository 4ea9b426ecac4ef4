"""The process group of a job launched by accelerate or torchrun, and its collectives."""

import atexit
import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gaussiantoken.errors import InputError, TrainingError
from gaussiantoken.utils.allocator import configure_allocator
from gaussiantoken.utils.environment import get_world_size

# Ranks wait this long while one lists or unpacks a data set. A crashed rank closes its sockets and is detected.
TIMEOUT = timedelta(hours=2)


class DistributedContext:
    def __init__(self) -> None:
        launched_process_count = get_world_size()
        # Under torchrun without a GPU, accelerate would initialize each process with a world size of 1.
        use_cpu = launched_process_count > 1 and not torch.accelerator.is_available()
        # Unlike `Accelerator`, this leaves the process-wide mixed precision for the caller to choose.
        state = PartialState(cpu=use_cpu or parse_flag_from_env("ACCELERATE_USE_CPU"), timeout=TIMEOUT)
        self.world_size, self.rank = state.num_processes, state.process_index
        if self.world_size < launched_process_count:
            raise InputError(
                f"WORLD_SIZE is {launched_process_count}, but accelerate initialized {self.world_size} ranks"
            )
        self.device = torch.device("cpu") if state.device.type == "cpu" else state.device
        if self.device.type == "cpu":
            configure_allocator()
        # CPU collectives use a separate Gloo process group, so that they do not synchronize with the CUDA stream.
        self._get_cpu_group: Any = _create_cpu_group() if self.world_size > 1 else None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def run_on_main_rank[T](self, function: Callable[[], T]) -> T:
        """Run `function` on rank 0 only. Every rank gets its result, or raises its error."""
        if self.world_size == 1:
            return function()
        result_and_error: list[Any] = [None, None]
        if self.is_main:
            try:
                result_and_error[0] = function()
            except (InputError, TrainingError, OSError) as error:
                result_and_error[1] = error
        dist.broadcast_object_list(result_and_error, src=0, group=self._get_cpu_group())
        if result_and_error[1] is not None:
            raise result_and_error[1]
        return result_and_error[0]

    def run_on_all_ranks[T](self, function: Callable[[], T]) -> T:
        """Run `function`, which must not use collectives, on every rank. If it fails on one, all raise that error."""
        local_error = None
        try:
            result = function()
        except (InputError, OSError) as error:
            local_error = error
        for rank_error in self.gather_objects(local_error):
            if rank_error is not None:
                raise rank_error
        return result

    def gather_objects[T](self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, group=self._get_cpu_group())
        return values

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor, group=self._get_cpu_group() if tensor.device.type == "cpu" else None)
        return tensor

    def wrap_data_parallel(self, network: nn.Module) -> nn.Module:
        """Average the gradients of `network`, which is on this rank's device, over the ranks."""
        if self.world_size == 1:
            return network
        device_ids = None if self.device.type == "cpu" else [self.device]
        return DistributedDataParallel(network, device_ids, gradient_as_bucket_view=True)

    def get_rank_slice(self, item_count: int) -> slice:
        """Return this rank's contiguous slice of `item_count` items."""
        return slice(item_count * self.rank // self.world_size, item_count * (self.rank + 1) // self.world_size)


@cache
def _create_cpu_group() -> Callable[[], Any]:
    """Return a weak reference to a Gloo group. Threads that outlive the interpreter can abort a finished job."""
    group = weakref.ref(dist.new_group(backend="gloo", timeout=TIMEOUT))

    @atexit.register
    def destroy_group() -> None:
        if dist.is_initialized() and group() is not None:
            dist.destroy_process_group(group())

    return group
