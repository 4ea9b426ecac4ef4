"""Tokenize images as 2D Gaussians."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gaussiantoken.config.loader import load_config as load_config
    from gaussiantoken.config.registry import register_head as register_head
    from gaussiantoken.config.registry import register_loss as register_loss
    from gaussiantoken.config.registry import register_quantizer as register_quantizer
    from gaussiantoken.config.schema import Config as Config
    from gaussiantoken.errors import InputError as InputError
    from gaussiantoken.errors import QualityWarning as QualityWarning
    from gaussiantoken.evaluation import evaluate as evaluate
    from gaussiantoken.models.heads.base import Head as Head
    from gaussiantoken.models.heads.base import HeadOutput as HeadOutput
    from gaussiantoken.models.output import TokenizerOutput as TokenizerOutput
    from gaussiantoken.models.quantizers.base import Quantizer as Quantizer
    from gaussiantoken.models.quantizers.base import QuantizerOutput as QuantizerOutput
    from gaussiantoken.models.tokenizer import GaussianTokenizer as GaussianTokenizer
    from gaussiantoken.ops.splat import splat as splat
    from gaussiantoken.serialization.entropy_coder import EntropyCoder as EntropyCoder
    from gaussiantoken.serialization.shards import TokenShards as TokenShards
    from gaussiantoken.tokens.atlas import Atlas as Atlas
    from gaussiantoken.tokens.batch import Tokens as Tokens
    from gaussiantoken.tokens.geometry import Geometry as Geometry
    from gaussiantoken.tokens.layouts.base import TokenLayout as TokenLayout
    from gaussiantoken.tokens.layouts.raster import RasterLayout as RasterLayout
    from gaussiantoken.training import train as train

__version__ = "0.3.0"

_EXPORTS = {
    "config.loader": ["load_config"],
    "config.registry": ["register_head", "register_loss", "register_quantizer"],
    "config.schema": ["Config"],
    "errors": ["InputError", "QualityWarning"],
    "evaluation": ["evaluate"],
    "models.heads.base": ["Head", "HeadOutput"],
    "models.output": ["TokenizerOutput"],
    "models.quantizers.base": ["Quantizer", "QuantizerOutput"],
    "models.tokenizer": ["GaussianTokenizer"],
    "ops.splat": ["splat"],
    "serialization.entropy_coder": ["EntropyCoder"],
    "serialization.shards": ["TokenShards"],
    "tokens.atlas": ["Atlas"],
    "tokens.batch": ["Tokens"],
    "tokens.geometry": ["Geometry"],
    "tokens.layouts.base": ["TokenLayout"],
    "tokens.layouts.raster": ["RasterLayout"],
    "training": ["train"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `gaussiantoken --help` does not wait for torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
