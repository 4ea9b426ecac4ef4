"""Parse the command line, run the command, and report expected errors without a traceback."""

import errno
import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from gaussiantoken import __version__
from gaussiantoken.cli.commands import evaluation, generation, models, tokenization
from gaussiantoken.cli.options import Options
from gaussiantoken.errors import InputError, TrainingError
from gaussiantoken.utils.environment import is_main_rank
from gaussiantoken.utils.out_of_memory import is_out_of_memory

COMMANDS = (
    *(models.add_train, evaluation.add_eval, evaluation.add_crop, evaluation.add_report, evaluation.add_inspect_data),
    *(tokenization.add_show, tokenization.add_reconstruct, tokenization.add_encode, tokenization.add_decode),
    *(generation.add_train_generator, generation.add_sample, models.add_convert),
)
NO_SPACE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
DEFAULT_MEMORY_HINT = "free memory, or use a machine with more memory"
MEMORY_HINTS = {
    "train": "lower train.batch_size or data.workers. To keep the batch size, increase train.accumulation or set "
    "train.activation_checkpointing=true",
    "eval": "lower --batch-size, --workers or --size",
    "crop": "lower --batch-size, --workers or --size",
    "report": "lower --batch-size, --workers or --size",
    "show": "downscale the image, or for a model with a variable count lower --budget",
    "reconstruct": "downscale the images, or for a model with a variable count lower --budget",
    "encode": "with --data, lower --batch-size, --workers or --size. Downscale image files, or lower --budget",
    "decode": "free some memory, or encode again at a lower --size or resolution",
    "train-generator": "lower --batch-size, --width or --layers, with another --out",
    "sample": "lower --count to under 128, the sampling batch size",
}


def build_parser() -> ArgumentParser:
    parser = ArgumentParser("gaussiantoken", description="Tokenize images as 2D Gaussians.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add_command in COMMANDS:
        add_command(subparsers)
    return parser


def main(arguments: Sequence[str] | None = None, *, eval_requires_rfid: bool = False) -> None:
    parser = build_parser()
    parser.set_defaults(require_rfid=eval_requires_rfid)
    options, unparsed = parser.parse_known_args(arguments, Options())
    # argparse consumes only one contiguous group of positional arguments, and more may follow a flag.
    if unparsed and (not hasattr(options, "items") or any(argument.startswith("-") for argument in unparsed)):
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
    options.items = [*getattr(options, "items", []), *unparsed]
    _configure_logging()
    try:
        options.handler(options)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if is_out_of_memory(error):
            cause = "a DataLoader worker was killed, so the job is probably " * ("DataLoader worker" in str(error))
            sys.exit(f"error: {cause}out of memory: {MEMORY_HINTS.get(options.command, DEFAULT_MEMORY_HINT)}")
        if isinstance(error, OSError) and error.errno in NO_SPACE_ERRORS:
            sys.exit(f"error: {error}. Free disk space, then rerun the command to finish the job")
        if isinstance(error, (InputError, TrainingError, OSError)):
            sys.exit(f"error: {error}")
        raise


def _configure_logging() -> None:
    import logging  # after parsing, so that `--help` does not import it

    log = logging.getLogger("gaussiantoken")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO if is_main_rank() else logging.ERROR)
