"""The commands that measure models and data: `eval`, `crop`, `report` and `inspect-data`."""

from contextlib import nullcontext
from typing import Any

from gaussiantoken.cli.options import LOADING_OPTIONS, MODEL_HELP, Command, Options
from gaussiantoken.errors import InputError
from gaussiantoken.utils.environment import is_main_rank
from gaussiantoken.utils.filesystem import expand_path

METRIC_OPTIONS = (*LOADING_OPTIONS, "metrics", "fd_networks", "inception_weights", "vgg_weights")
RECONSTRUCTIONS_HELP = "another program's reconstructions of the images that `crop` writes, under the same names"


def add_eval(subparsers: Any) -> None:
    examples = "--model small --data photos --metrics psnr,ssim --plot codes.png", "--reconstructions vae --data photos"
    command = Command(subparsers, "eval", run_eval, *examples)
    subject = command.add_exclusive_group(required=True)
    subject.add_argument("--model", help=MODEL_HELP)
    subject.add_argument("--reconstructions", metavar="DIRECTORY", help=RECONSTRUCTIONS_HELP)
    _add_metric_options(command, "all available, except file_bits")
    _add_protocol(command)
    command.add("--json", dest="json_file", metavar="FILE", help="also write the metrics and the protocol to FILE")
    command.add("--plot", metavar="FILE", help="plot the codebook usage, as a PNG")
    command.add_budget()
    command.add("--geometry-bits", type=int, choices=(16, 32), help="per geometry parameter (default: the protocol's)")
    command.add("--npz", metavar="DIRECTORY", help="write reference.npz and reconstructions.npz for ADM's evaluator")


def run_eval(options: Options) -> None:
    """compute a tokenizer's reconstruction metrics on a data set"""
    from gaussiantoken.evaluation import Reconstructions, evaluate

    arguments = options.get_specified(*METRIC_OPTIONS, "protocol", "npz", "plot", "budget", "json_file")
    arguments["compact"] = None if options.geometry_bits is None else options.geometry_bits == 16
    subject = options.load_tokenizer() if options.reconstructions is None else Reconstructions(options.reconstructions)
    result = evaluate(subject, options.get_data_spec(), require_rfid=options.require_rfid, **arguments)
    if is_main_rank():
        print(_format_result(result))


def add_crop(subparsers: Any) -> None:
    command = Command(subparsers, "crop", run_crop, "--data photos --size 256 --out crops")
    command.add_data_options()
    command.add_output("for a PNG of each image")
    command.add_loading_options("val, else test", is_size_required=True)
    _add_protocol(command)


def run_crop(options: Options) -> None:
    """write the crops that `eval` compares with, for another program to reconstruct"""
    from gaussiantoken.evaluation.crop_export import write_crops

    count = write_crops(options.get_data_spec(), options.out, **options.get_specified(*LOADING_OPTIONS, "protocol"))
    print(f"Wrote {count:,} images to {options.out}")


def add_report(subparsers: Any) -> None:
    example = "--model small small-elastic --budget 32 64 --data photos --out report"
    command = Command(subparsers, "report", run_report, example)
    repeatable: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    command.add("--model", **repeatable, help=f"each is {MODEL_HELP}")
    command.add("--reconstructions", **repeatable, metavar="DIRECTORY", help=f"each has {RECONSTRUCTIONS_HELP}")
    command.add_output("for report.md, report.json and report.png")
    command.add_budget(nargs="+")
    _add_metric_options(command, "psnr,ssim,lpips")


def run_report(options: Options) -> None:
    """compare models, other programs' reconstructions, JPEG and WebP by quality and file size"""
    from gaussiantoken.evaluation import Reconstructions
    from gaussiantoken.evaluation.report import PLOT_FILE, write_report

    arguments = options.get_specified(*METRIC_OPTIONS)
    arguments["external"] = {directory: Reconstructions(directory) for directory in options.reconstructions}
    table = write_report(options.model, options.get_data_spec(), options.out, options.budget or (), **arguments)
    if is_main_rank():
        print(f"{table}\n\nThe plot is {options.out / PLOT_FILE}")


def add_inspect_data(subparsers: Any) -> None:
    examples = "--data imagenet", "--data photos --train-data '202[0-4]' --val-data 2025 --json photos.json"
    command = Command(subparsers, "inspect-data", run_inspect_data, *examples)
    command.add_data_options()
    command.add("--json", type=expand_path, metavar="FILE", help="also write the result to FILE, with every class")


def run_inspect_data(options: Options) -> None:
    """print a data set's splits, image counts and classes, and the files that are skipped"""
    from gaussiantoken.data import inspection

    output = options.json and inspection.make_inspection_output(options.json)
    with output.acquire() if output else nullcontext():
        result = inspection.inspect_data(options.get_data_spec())
        print(inspection.format_inspection(result))
        if output:
            inspection.write_inspection(output, result)
    if errors := [split["error"] for split in result["splits"].values() if "error" in split]:
        raise InputError(errors[0])


def _add_metric_options(command: Command, default_metrics: str) -> None:
    command.add_data_options()
    examples = "rfid,psnr,ssim,lpips,utilization,perplexity,file_bits"
    command.add("--metrics", type=_parse_names, help=f"metric names, such as {examples} (default: {default_metrics})")
    command.add_loading_options("val, else test")
    description = "add a Fréchet distance on dinov2 or a timm model"
    command.add("--fd-network", action="append", dest="fd_networks", metavar="NAME", help=description)
    command.add("--inception-weights", metavar="FILE", help="a local copy of the standard weights for rfid")
    command.add("--vgg-weights", metavar="FILE", help="a local copy of VGG16 for lpips")


def _add_protocol(command: Command) -> None:
    command.add("--protocol", choices=("default", "authors"), help="authors follows the GaussianToken paper's code")


def _parse_names(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def _format_result(result: dict[str, Any]) -> str:
    protocol = result["protocol"]
    rows = {"protocol": f"{protocol['name']}; comparable with {protocol['comparable_with']}"}
    rows["crop"] = f"{protocol['crop']}, {protocol['size']} x {protocol['size']}"
    if protocol.get("budget") is not None:
        rows["budget"] = str(protocol["budget"])
    for name, value in result.items():
        if value is None:
            rows[name] = f"not measured: {result['unavailable'][name]}"
        elif isinstance(value, (int, float)):
            rows[name] = f"{value:.0f}" if name == "count" or "bits" in name.split("_") else f"{value:.4f}"
        if name in protocol["networks"] and (name == "rfid" or name.startswith("fd_")):
            rows[name] += f"  (on {result['count']:,} images; comparable only at the same count)"
    return "\n".join(f"{name:<{max(map(len, rows))}}  {text}" for name, text in rows.items())
