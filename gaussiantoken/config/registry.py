"""The heads, quantizers and losses that a config can name."""

import re
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any

from pydantic import BaseModel

from gaussiantoken.config.section import Section, validate_settings
from gaussiantoken.errors import InputError


class Registry:
    """Maps names to components. A name selects among built-in, registered and installed code, and is never a path.

    Args:
        kind: What the components are called in error messages.
        entry_point_group: The group under which installed packages declare components.
        base_class: "module:name" of the class that components must inherit from, or None for any callable.
        built_in: "module:name" of our own components. They lie in higher layers, so they load on first use.
    """

    def __init__(self, kind: str, entry_point_group: str, base_class: str | None, built_in: Mapping[str, str]) -> None:
        self.kind, self.entry_point_group, self.base_class = kind, entry_point_group, base_class
        self._built_in = built_in
        self._components: dict[str, Any] = {}

    def register[T](self, name: str) -> Callable[[T], T]:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]*", name):
            raise InputError(f'register_{self.kind} expects a name such as "my_{self.kind}", got {name!r:.80}')

        def add_component(component: T) -> T:
            if self.base_class is None and not callable(component):
                raise InputError(f"{self.kind} {name!r} must be a function or a class, got {component!r:.80}")
            base = self.base_class and resolve_name(self.base_class)
            if base and not (isinstance(component, type) and issubclass(component, base)):
                raise InputError(f"{self.kind} {name!r} must be a subclass of {base.__name__}, got {component!r:.80}")
            # The same definition may run again, as in a notebook.
            owner = self._built_in.get(name) or _get_path(self._components.get(name, component))
            if owner != _get_path(component):
                raise InputError(f"{self.kind} {name!r} is already registered by {owner}")
            self._components[name] = component
            return component

        return add_component

    def get_component(self, name: str) -> Any:
        if name not in self._components and name in self._built_in:
            self._components[name] = resolve_name(self._built_in[name])
        if name not in self._components:
            installed = entry_points(group=self.entry_point_group)
            if name not in installed.names:
                known = ", ".join(sorted({*self._built_in, *self._components, *installed.names})) or "none"
                raise InputError(
                    f"unknown {self.kind} {name!r:.80} (known: {known}). Import the module that registers it, or "
                    f"install a package with an entry point in {self.entry_point_group}"
                )
            component = installed[name].load()
            if name not in self._components:  # unless the import registered it
                self.register(name)(component)
        return self._components[name]

    def parse_options(self, name: str, values: Mapping[str, Any], key: str) -> BaseModel:
        """Validate `values` with the component's `options_class`. Errors name `key`."""
        options_class = getattr(self.get_component(name), "options_class", Section)
        if unknown := [option for option in values if option not in options_class.model_fields]:
            known = ", ".join(options_class.model_fields) or "none"
            raise InputError(f"{self.kind} {name!r} has no option {unknown[0]!r} (its options: {known})")
        return validate_settings(options_class, values, key)


def _get_path(component: Any) -> str:
    return f"{component.__module__}:{getattr(component, '__qualname__', repr(component))}"


HEADS = Registry(
    "head",
    "gaussiantoken.heads",
    "gaussiantoken.models.heads.base:Head",
    {
        "dense": "gaussiantoken.models.heads.dense:DenseHead",
        "elastic": "gaussiantoken.models.heads.elastic.head:ElasticHead",
        "grid": "gaussiantoken.models.heads.grid:GridHead",
        "pursuit": "gaussiantoken.models.heads.pursuit:PursuitHead",
        "query": "gaussiantoken.models.heads.query.head:QueryHead",
    },
)
QUANTIZERS = Registry(
    "quantizer",
    "gaussiantoken.quantizers",
    "gaussiantoken.models.quantizers.base:Quantizer",
    {
        "fsq": "gaussiantoken.models.quantizers.finite_scalar:FiniteScalarQuantizer",
        "vq": "gaussiantoken.models.quantizers.vector:VectorQuantizer",
    },
)
LOSSES = Registry("loss", "gaussiantoken.losses", None, {})


def register_head[T](name: str) -> Callable[[T], T]:
    """Make a `Head` subclass available as `model.head: <name>`.

    Args:
        name: Letters, digits, "_" and "-". Saved models store it, and `token_id` depends on it.

    Returns:
        A class decorator.

    Raises:
        InputError: If the name is malformed or taken, or the class is not a `Head`.
    """
    return HEADS.register(name)


def register_quantizer[T](name: str) -> Callable[[T], T]:
    """Make a `Quantizer` subclass available as `model.quantizer: <name>`.

    Args:
        name: Letters, digits, "_" and "-". Saved models store it, and `token_id` depends on it.

    Returns:
        A class decorator.

    Raises:
        InputError: If the name is malformed or taken, or the class is not a `Quantizer`.
    """
    return QUANTIZERS.register(name)


def register_loss[T](name: str) -> Callable[[T], T]:
    """Make a loss available as `loss.extra: {<name>: <weight>}`.

    The loss is a function `(images, output) -> scalar`, where `output` is a `TokenizerOutput`, or a class whose
    instances are. A class with an `options_class` receives the validated `loss.options.<name>` as its one argument.

    Args:
        name: Letters, digits, "_" and "-". The loss is logged as `train/<name>`.

    Returns:
        A decorator.

    Raises:
        InputError: If the name is malformed or taken, or the loss is not callable.
    """
    return LOSSES.register(name)
