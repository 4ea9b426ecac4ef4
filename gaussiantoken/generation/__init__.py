"""A class-conditional generator: an unmodified `transformers` Llama on token ids."""

from importlib.util import find_spec

from gaussiantoken.errors import InputError


class MissingExtraError(ModuleNotFoundError, InputError):
    """An optional dependency is not installed. As an `InputError`, the commands print it without a traceback."""


if find_spec("transformers") is None:
    raise MissingExtraError("the generator needs transformers: install gaussiantoken with its `generate` extra")
