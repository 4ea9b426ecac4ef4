"""Run a function on an optional library's module, without being the one to import it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def call_after_import(module_name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback` with the module: now if it is imported, and otherwise as soon as it has been executed."""
    if (module := sys.modules.get(module_name)) is not None:
        callback(module)
    else:
        sys.meta_path.insert(0, _HookFinder(module_name, callback))


class _HookFinder:
    """Delegates one module to the other finders, and ignores all other modules."""

    def __init__(self, module_name: str, callback: Callable[[ModuleType], None]) -> None:
        self.module_name, self.callback = module_name, callback
        self.is_delegating = False  # another library's hook may delegate back to this one

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.module_name or self.is_delegating:
            return None
        self.is_delegating = True
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in sys.meta_path)), None)
        finally:
            self.is_delegating = False
        if spec is not None:
            spec.loader = _HookLoader(spec.loader, self.callback)  # type: ignore[assignment]
        return spec


class _HookLoader:
    def __init__(self, loader: Any, callback: Callable[[ModuleType], None]) -> None:
        self.loader, self.callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        self.callback(module)
