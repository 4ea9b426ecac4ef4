"""Wrappers for private library APIs that have no public equivalent. Check them after each upgrade of a library."""

import json
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils.data._utils.collate import default_collate_fn_map

from gaussiantoken.utils.import_hooks import call_after_import


def is_functorch_active() -> bool:
    """Return whether a `torch.func` transform, such as `vmap` or `grad`, is running."""
    return torch._C._are_functorch_transforms_active()


def is_functorch_differentiating() -> bool:
    """Whether the caller runs under `torch.func.grad`, `jvp` or a transform that builds on them."""
    if torch.compiler.is_compiling() or not is_functorch_active():
        return False
    functorch = torch._C._functorch
    return any(level.key() != functorch.TransformType.Vmap for level in functorch.get_interpreter_stack())


def unwrap_compiled(model: Any) -> Any:
    """Return the module that `torch.compile` wrapped as `model`, or else `model`."""
    return getattr(model, "_orig_mod", model)


def register_pytree(
    cls: type, name: str, flatten: Callable[..., Any], unflatten: Callable[..., Any], parse: Callable[[str], Any]
) -> None:
    """Register a pytree node. Its context starts with the children's names, and `parse` reads it back from JSON."""

    def flatten_with_keys(node: Any) -> tuple[list[Any], Any]:
        children, context = flatten(node)
        return [(pytree.GetAttrKey(key), child) for key, child in zip(context[0], children, strict=True)], context

    pytree.register_pytree_node(
        cls,
        flatten,
        unflatten,
        serialized_type_name=name,
        to_dumpable_context=json.dumps,
        from_dumpable_context=parse,
        flatten_with_keys_fn=flatten_with_keys,
    )


def register_collate_function(cls: type, collate: Callable[[Any], Any]) -> None:
    """Make a default `DataLoader` collate instances of `cls` with `collate`."""
    default_collate_fn_map[cls] = lambda batch, collate_fn_map=None: collate(batch)


def register_diffusers_component(class_name: str) -> None:
    """Let diffusers' pipelines save and load `gaussiantoken.<class_name>`. They drop a class that is not listed."""

    def add_class(loading_utils: ModuleType) -> None:
        methods = {class_name: ["save_pretrained", "from_pretrained"]}
        # If a release renames a table, importing diffusers must still succeed.
        getattr(loading_utils, "LOADABLE_CLASSES", {})["gaussiantoken"] = methods
        getattr(loading_utils, "ALL_IMPORTABLE_CLASSES", {}).update(methods)

    call_after_import("diffusers.pipelines.pipeline_loading_utils", add_class)


def kill_loader_workers(iterator: Any) -> None:
    """Shut down the iterator of a multi-process `DataLoader`, and send SIGKILL to the workers that remain."""
    iterator._shutdown_workers()
    for worker in iterator._workers:
        worker.kill()


def step_fused_optimizer(optimizer: Any, accept: torch.Tensor) -> None:
    """Step if the bool scalar `accept` is true, through the flag by which GradScaler disables a fused kernel."""
    optimizer.found_inf = (~accept).float()
    if accept.is_cuda or accept.is_cpu or accept:  # the kernels of other devices may ignore the flag
        optimizer.step()
