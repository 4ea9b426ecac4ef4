"""Argument types, options that several commands share, and their conversion to job arguments."""

import math
from argparse import ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from gaussiantoken.data.spec import DataSpec
from gaussiantoken.errors import InputError
from gaussiantoken.utils.filesystem import expand_path

if TYPE_CHECKING:
    from gaussiantoken.models.tokenizer import GaussianTokenizer

MODEL_HELP = (
    "small, small-discrete, small-elastic, a model or run directory, or a Hub id as owner/name[/subfolder][@revision]"
)
LOADING_OPTIONS = ("split", "crop", "size", "batch_size", "workers")


class Options(Namespace):
    """The parsed command line."""

    def get_specified(self, *names: str) -> dict[str, Any]:
        """Return the options in `names` that are not None."""
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def get_data_spec(self) -> DataSpec:
        for name in ("data", "train_data", "val_data", "labels"):
            if getattr(self, name) == "":  # as from an unset shell variable
                raise InputError(f"--{name.replace('_', '-')} has no value")
        return DataSpec(self.data, self.train_data, self.val_data, self.labels)

    def load_tokenizer(self, *, on_accelerator: bool = False) -> "GaussianTokenizer":
        """Load `--model`. Distributed jobs take it on the CPU, and move it to their rank's device."""
        import torch

        from gaussiantoken.models.tokenizer import GaussianTokenizer
        from gaussiantoken.utils.allocator import configure_allocator

        configure_allocator()
        device = torch.accelerator.current_accelerator(check_available=True) if on_accelerator else None
        return GaussianTokenizer.from_pretrained(self.model).to(device or "cpu")


class Command:
    """Adds the command `name` to argparse's `subparsers`. Its help is the docstring of `handler`."""

    def __init__(self, subparsers: Any, name: str, handler: Callable[[Options], None], *examples: str) -> None:
        epilog = "example:" + "".join(f"\n  gaussiantoken {name} {example}" for example in examples)
        parser = subparsers.add_parser(name, help=handler.__doc__, description=handler.__doc__, epilog=epilog)
        parser.formatter_class = RawDescriptionHelpFormatter
        parser.set_defaults(command=name, handler=handler)
        self.add, self.add_exclusive_group = parser.add_argument, parser.add_mutually_exclusive_group

    def add_output(self, description: str, metavar: str = "DIRECTORY") -> None:
        self.add("--out", required=True, type=expand_path, metavar=metavar, help=description)

    def add_budget(self, nargs: str | None = None) -> None:
        description = "Gaussians per image, for a model with a variable count, such as small-elastic (default: maximum)"
        self.add("--budget", type=parse_positive_int, nargs=nargs, metavar="K", help=description)

    def add_data_options(self) -> None:
        self.add("--data", help="a data set's directory or file, or cifar10 or cifar100 to download")
        self.add("--train-data", metavar="PATH", help="an explicit train split: directory, glob or list file")
        self.add("--val-data", metavar="PATH", help="the same for the val split, which is never trained on")
        self.add("--labels", metavar="FILE", help="a CSV or text file of image names and labels")

    def add_loading_options(self, default_split: str, *, is_size_required: bool = False) -> None:
        self.add("--split", help=f"train, val, test, or all if there are no splits (default: {default_split})")
        self.add("--crop", choices=("adm", "authors"), help="the authors' crop does not resize (default: adm)")
        size_help = "the side of the crops" + ("" if is_size_required else " (default: the model's)")
        self.add("--size", type=parse_positive_int, required=is_size_required, help=size_help)
        self.add("--batch-size", type=parse_positive_int, help="images per batch on each rank")
        self.add("--workers", type=parse_nonnegative_int, help="data loader processes for each rank")


def parse_nonnegative_int(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"expected a non-negative integer, not {text!r}")
    return int(text)


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def parse_positive_float(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"expected a positive finite number, not {text!r}")
