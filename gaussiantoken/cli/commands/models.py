"""The commands that create a tokenizer: `train` and `convert`."""

from typing import Any

from gaussiantoken.cli.options import Command, Options
from gaussiantoken.utils.filesystem import expand_path


def add_train(subparsers: Any) -> None:
    command = Command(subparsers, "train", run_train, "--config small --data photos --out runs/a train.steps=2000")
    command.add("--config", required=True, help="a preset's name, such as small, cifar100 or imagenet, or a YAML file")
    command.add_data_options()
    command.add_output("the run directory", "RUN")
    command.add("items", nargs="*", metavar="key=value", help="overrides of the config")


def run_train(options: Options) -> None:
    """train a tokenizer, or resume a run"""
    from gaussiantoken.training import train

    train(options.config, options.get_data_spec(), options.out, overrides=options.items)


def add_convert(subparsers: Any) -> None:
    command = Command(subparsers, "convert", run_convert, "last.ckpt --out models/paper")
    command.add("checkpoint", type=expand_path, help="a file or its directory, with config.yaml beside or above it")
    command.add_output("a new directory", "MODEL")
    command.add("--weights", default="averaged", choices=("averaged", "trained"), help="default: averaged (the EMA)")


def run_convert(options: Options) -> None:
    """convert a checkpoint of the paper's authors to a model directory"""
    from gaussiantoken.pipelines.convert_checkpoint import convert_checkpoint

    tokenizer = convert_checkpoint(options.checkpoint, options.out, use_ema=options.weights == "averaged")
    print(f"Wrote the {tokenizer.provenance['weights']} weights to {options.out}")
