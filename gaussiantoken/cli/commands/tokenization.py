"""The commands that convert between images and tokens: `show`, `reconstruct`, `encode` and `decode`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from gaussiantoken.cli.options import LOADING_OPTIONS, MODEL_HELP, Command, Options, parse_positive_float
from gaussiantoken.errors import InputError
from gaussiantoken.utils.filesystem import expand_path

if TYPE_CHECKING:
    from gaussiantoken.pipelines.image_files import FileEncoder


def add_show(subparsers: Any) -> None:
    examples = "cat.jpg", "cat.jpg --model small-elastic --psnr 30 --out budgets.png"
    command = Command(subparsers, "show", run_show, *examples)
    command.add("image", type=expand_path, metavar="IMAGE")
    command.add("--model", default="small", help=f"{MODEL_HELP} (default: small)")
    command.add("--out", type=expand_path, metavar="FILE", help="(default: ./<stem>-tokens.png)")
    _add_rate_options(command)


def run_show(options: Options) -> None:
    """draw an image with its Gaussians, their feature map and the reconstruction"""
    from gaussiantoken.pipelines.image_files import write_token_figure

    output_path = options.out or Path(f"{options.image.stem}-tokens.png")
    write_token_figure(_load_file_encoder(options), options.image, output_path)
    print(output_path)


def add_reconstruct(subparsers: Any) -> None:
    command = Command(subparsers, "reconstruct", run_reconstruct, "--model small --out after cat.jpg")
    command.add("--model", required=True, help=MODEL_HELP)
    command.add_output("for each image's <stem>.png")
    _add_rate_options(command)
    command.add("items", nargs="+", metavar="IMAGE")


def run_reconstruct(options: Options) -> None:
    """encode and decode image files, at their original size"""
    from gaussiantoken.pipelines.image_files import reconstruct_files

    print(*reconstruct_files(_load_file_encoder(options), map(expand_path, options.items), options.out), sep="\n")


def add_encode(subparsers: Any) -> None:
    file_example = "--model small-elastic --psnr 30 --out coded cat.jpg"
    dataset_example = "--model small-discrete --out shards --data photos"
    command = Command(subparsers, "encode", run_encode, file_example, dataset_example)
    command.add("--model", required=True, help=MODEL_HELP)
    command.add_output("for the shards, or for each image's <stem>.gtok")
    command.add_data_options()
    _add_rate_options(command)
    command.add_loading_options("train")
    command.add("--augment", choices=("flip", "ten-crop"), help="store 2 or 10 views of each image, as LlamaGen does")
    command.add("items", nargs="*", metavar="IMAGE", help="instead of --data; each is encoded at its original size")


def run_encode(options: Options) -> None:
    """encode images to entropy-coded files, or a data set to token shards"""
    has_data = any((options.data, options.train_data, options.val_data))
    if has_data == bool(options.items):
        raise InputError("encode takes either image files or --data")
    if has_data:
        if options.psnr is not None:
            raise InputError("--psnr applies only to image files: for shards, pass --budget")

        from gaussiantoken.pipelines.encode_dataset import write_token_shards

        arguments = options.get_specified(*LOADING_OPTIONS, "budget", "augment")
        write_token_shards(options.load_tokenizer(), options.get_data_spec(), options.out, **arguments)
        return
    if unused := options.get_specified(*LOADING_OPTIONS, "labels", "augment"):
        raise InputError(f"--{min(unused).replace('_', '-')} applies only to --data: image files are not cropped")

    from gaussiantoken.pipelines.image_files import encode_files

    for path in encode_files(_load_file_encoder(options), map(expand_path, options.items), options.out):
        print(f"{path}: {path.stat().st_size:,} bytes")


def add_decode(subparsers: Any) -> None:
    examples = "--model small-elastic --out after coded/cat.gtok", "--model small-discrete --out all shards"
    command = Command(subparsers, "decode", run_decode, *examples)
    command.add("--model", required=True, help=MODEL_HELP)
    command.add_output("for <stem>.png, or for numbered images")
    command.add("items", nargs="+", metavar="TOKENS", help=".gtok files or their directory, shards, or a token file")


def run_decode(options: Options) -> None:
    """decode entropy-coded files, token shards or saved tokens to images"""
    from gaussiantoken.pipelines.decode_dataset import write_decoded_images
    from gaussiantoken.pipelines.image_files import GTOK_SUFFIX, decode_files

    tokenizer, items = options.load_tokenizer(on_accelerator=True), map(expand_path, options.items)
    paths = [path for item in items for path in sorted(item.glob(f"[!.]*{GTOK_SUFFIX}")) or [item]]
    if len(paths) == 1 and (paths[0].is_dir() or paths[0].suffix == ".safetensors"):
        print(f"Wrote {write_decoded_images(tokenizer, paths[0], options.out):,} images to {options.out}")
    else:
        print(*decode_files(tokenizer, paths, options.out), sep="\n")


def _add_rate_options(command: Command) -> None:
    command.add_budget()
    command.add("--psnr", type=parse_positive_float, metavar="DB", help="use the fewest Gaussians that reach this PSNR")


def _load_file_encoder(options: Options) -> "FileEncoder":
    from gaussiantoken.pipelines.image_files import FileEncoder

    if options.budget and options.psnr:
        raise InputError("pass either --budget or --psnr, not both")
    return FileEncoder(options.load_tokenizer(on_accelerator=True), options.budget, options.psnr)
