"""The commands of the class-conditional generator: `train-generator` and `sample`."""

from typing import Any

from gaussiantoken.cli.options import Command, Options, parse_nonnegative_int, parse_positive_float, parse_positive_int
from gaussiantoken.utils.environment import is_main_rank


def add_train_generator(subparsers: Any) -> None:
    example = "--model small-discrete --shards shards --out runs/generator"
    command = Command(subparsers, "train-generator", run_train_generator, example)
    command.add("--model", required=True, help="the tokenizer that encoded the shards")
    command.add("--shards", required=True, help="from `gaussiantoken encode --data`")
    command.add_output("the generator's directory", "GENERATOR")
    command.add("--steps", type=parse_positive_int, default=2000, help="(default: %(default)s)")
    command.add("--batch-size", type=parse_positive_int, default=16, help="over all ranks (default: %(default)s)")
    command.add("--width", type=parse_positive_int, default=128, help="(default: %(default)s)")
    command.add("--layers", type=parse_positive_int, default=3, help="(default: %(default)s)")
    command.add("--learning-rate", type=parse_positive_float, default=3e-3, help="(default: %(default)s)")
    command.add(
        "--label-dropout",
        type=float,
        metavar="P",
        help="the probability of dropping a label, which guidance needs (default: 0.1, or a resumed run's)",
    )


def run_train_generator(options: Options) -> None:
    """train a class-conditional language model on token shards, or resume"""
    from gaussiantoken.generation.training import train_generator

    hyperparameters = options.get_specified("steps", "batch_size", "width", "layers", "learning_rate", "label_dropout")
    bits = train_generator(options.load_tokenizer(), options.shards, options.out, **hyperparameters)
    if is_main_rank():
        print(f"The generator is in {options.out}. Its held-out cross-entropy is {bits:,.1f} bits per image")


def add_sample(subparsers: Any) -> None:
    example = "--model small-discrete --generator runs/generator --out samples --count 16"
    command = Command(subparsers, "sample", run_sample, example)
    command.add("--model", required=True, help="the tokenizer whose ids the generator was trained on")
    command.add("--generator", required=True, help="from `gaussiantoken train-generator`")
    command.add_output("a new directory, for <index>-class<label>.png")
    command.add("--count", type=parse_positive_int, default=64, help="total number of images (default: %(default)s)")
    command.add("--labels", type=parse_nonnegative_int, nargs="+", help="the classes to cycle through (default: all)")
    command.add("--temperature", type=parse_positive_float, default=1.0, help="(default: %(default)s)")
    command.add("--guidance-scale", type=float, metavar="S", help="of classifier-free guidance (default: 1, none)")
    command.add("--top-k", type=int, metavar="K", help="sample from the K most probable ids (default: 0, all)")
    command.add(
        "--top-p", type=float, metavar="P", help="sample from the top ids with this total probability (default: 1)"
    )
    command.add("--budget", type=parse_positive_int, help="stop after this many Gaussians, for a pursuit model")
    command.add("--seed", type=parse_nonnegative_int, default=0, help="(default: %(default)s)")


def run_sample(options: Options) -> None:
    """sample images from a generator"""
    from gaussiantoken.generation.sampling import write_samples

    arguments = options.get_specified(
        "count", "labels", "temperature", "seed", "budget", "guidance_scale", "top_k", "top_p"
    )
    write_samples(options.load_tokenizer(on_accelerator=True), options.generator, options.out, **arguments)
    print(f"Wrote {options.count:,} images to {options.out}")
