"""A rate-distortion table and plot of several models, with JPEG and WebP as baselines."""

import io
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from gaussiantoken.data.loaders import EvaluationBatches
from gaussiantoken.data.png import PNG_FILE, read_png_info
from gaussiantoken.data.spec import ImageData
from gaussiantoken.errors import InputError
from gaussiantoken.evaluation.evaluator import evaluate
from gaussiantoken.evaluation.metrics import METRICS, BitRate, MetricContext, compute_metrics, select_applicable_metrics
from gaussiantoken.evaluation.protocols import resolve_protocol
from gaussiantoken.evaluation.reconstruction import ReconstructedBatch
from gaussiantoken.evaluation.reconstruction_files import Reconstructions
from gaussiantoken.evaluation.result_files import is_evaluation_result
from gaussiantoken.evaluation.selection import ImageSelection, select_images
from gaussiantoken.evaluation.subjects import ImageFunction, create_subject
from gaussiantoken.images.image_io import stack_pixels, to_pillow
from gaussiantoken.models.tokenizer import GaussianTokenizer
from gaussiantoken.utils.distributed import DistributedContext
from gaussiantoken.utils.filesystem import read_json
from gaussiantoken.utils.outputs import OutputGroup, OutputKind
from gaussiantoken.visualization.plots import PLOT_DPI, RATE_DISTORTION_HEIGHT_INCHES, plot_rate_distortion

Row = dict[str, Any]

DEFAULT_METRICS = ("psnr", "ssim", "lpips")
CODEC_OPTIONS: dict[str, dict[str, Any]] = {"JPEG": {"optimize": True}, "WebP": {"method": 6}}
CODEC_QUALITIES = (5, 25, 50, 75, 90)
JSON_FILE, TABLE_FILE, PLOT_FILE = "report.json", "report.md", "report.png"


def write_report(
    models: Sequence[str],
    data: ImageData,
    output_directory: Path,
    budgets: Sequence[int] = (),
    metrics: Sequence[str] = (),
    external: Mapping[str, ImageFunction | Reconstructions] | None = None,
    **options: Any,
) -> str:
    """Write report.json, report.md and report.png as a unit, and return the table.

    `external` has further rows by name, which are evaluated on the same crops. `options` are `evaluate`'s.
    """
    kinds = {
        JSON_FILE: OutputKind("from an earlier report", lambda path: bool(_read_rows(path))),
        TABLE_FILE: OutputKind("from an earlier report, or was edited", _is_report_table),
        PLOT_FILE: OutputKind("from an earlier report", _is_report_plot),
    }
    output, distributed = OutputGroup(output_directory, kinds), DistributedContext()
    distributed.run_on_main_rank(output.check)
    if not (models or external):
        raise InputError("a report needs --model or --reconstructions, and has neither")
    external = external or {}
    tokenizers = {name: GaussianTokenizer.from_pretrained(name) for name in models}
    names = ["psnr", *metrics] if metrics else DEFAULT_METRICS
    with ExitStack() as cleanup:
        distributed.run_on_main_rank(lambda: cleanup.enter_context(output.acquire()))
        size = options.pop("size", None) or distributed.run_on_main_rank(lambda: _choose_size(tokenizers, external))
        selection = _select_shared_images(list(tokenizers.values()), data, options.get("split"), options.get("workers"))
        model_entries = _expand_budgets(tokenizers, budgets, size)
        evaluate_row: Callable[..., dict[str, Any]] = partial(evaluate, data=selection, size=size, **options)
        # These come first, so that a missing file is reported before any model runs.
        external_rows = [
            {"name": name, **evaluate_row(subject, metrics=select_applicable_metrics(names, has_tokens=False))}
            for name, subject in external.items()
        ]
        rows = [
            {"name": name, **evaluate_row(tokenizer, metrics=[*names, "file_bits"], budget=budget)}
            for name, (tokenizer, budget) in model_entries.items()
        ]
        rows += external_rows
        rows += _evaluate_codecs(_create_codec_context(selection, size, distributed, options), names)
        distributed.run_on_main_rank(lambda: output.write(_encode_files(rows)))
    return _format_table(rows)


def _choose_size(tokenizers: Mapping[str, GaussianTokenizer], external: Mapping[str, object]) -> int:
    """Return the size of the reconstruction directories, which is fixed, or else the models' training size."""
    directories: list[object] = [subject for subject in external.values() if isinstance(subject, Reconstructions)]
    subjects = directories or [*tokenizers.values()] or [*external.values()]
    sizes = {create_subject(subject, None).get_default_size() for subject in subjects}
    if len(sizes) > 1 and directories:
        raise InputError(f"the reconstructions must have one size, not {sorted(sizes)}")
    if len(sizes) > 1:
        raise InputError(f"the models were trained at different sizes, {sorted(sizes)}: pass --size")
    return sizes.pop()


def _select_shared_images(
    tokenizers: Sequence[GaussianTokenizer], data: ImageData, split: str | None, workers: int | None
) -> ImageSelection:
    """Return the images of every row, after checking that all models select the same."""
    selectors: Sequence[GaussianTokenizer | None] = tokenizers if tokenizers else [None]
    first, *others = (select_images(tokenizer, data, split, workers) for tokenizer in selectors)
    if not all(np.array_equal(first.indices, other.indices) for other in others):
        raise InputError(
            f"the models held out different images of the {first.source.description}: use another data set"
        )
    return first


def _create_codec_context(
    selection: ImageSelection, size: int, distributed: DistributedContext, options: dict[str, Any]
) -> MetricContext:
    protocol = resolve_protocol("default", options.get("crop"))
    batches = EvaluationBatches(selection.source, protocol.crop, size, protocol.decode_options)
    return MetricContext(
        None, batches, selection.indices, protocol, distributed, vgg_weights=options.get("vgg_weights")
    )


def _expand_budgets(
    tokenizers: dict[str, GaussianTokenizer], budgets: Sequence[int], size: int
) -> dict[str, tuple[GaussianTokenizer, int | None]]:
    """Return the model and budget of each row, by row name. A model with a variable count has a row per budget."""
    if budgets and not any(tokenizer.head.has_variable_count for tokenizer in tokenizers.values()):
        raise InputError(
            "all models have a fixed count: --budget needs a model with a variable count, such as small-elastic"
        )
    entries: dict[str, tuple[GaussianTokenizer, int | None]] = {}
    for name, tokenizer in tokenizers.items():
        if budgets and tokenizer.head.has_variable_count:
            entries |= {
                f"{name}, K = {k}": (tokenizer, tokenizer.converter.resolve_budget((size, size), k)) for k in budgets
            }
        else:
            entries[name] = (tokenizer, None)
    return entries


def _evaluate_codecs(context: MetricContext, names: Sequence[str]) -> Iterator[Row]:
    """Yield a row for each codec and quality."""
    metrics = [spec.create(context) for name, spec in METRICS.items() if name in names and spec.axis_label]
    distributed, settings = context.distributed, list(product(CODEC_OPTIONS, CODEC_QUALITIES))
    distributed.run_on_all_ranks(context.batches.source.prepare)
    for codec, quality in tqdm(settings, "JPEG and WebP", disable=not distributed.is_main, delay=1):
        file_bits = BitRate("file_bits", lambda files: 8 * sum(map(len, files)))
        reconstruct = partial(_reconstruct_with_codec, codec, quality, distributed.device)
        values = compute_metrics(context, [file_bits, *metrics], reconstruct)
        yield {"name": f"{codec}, quality {quality}", "codec": codec, **values}


def _reconstruct_with_codec(codec: str, quality: int, device: torch.device, pixels: torch.Tensor) -> ReconstructedBatch:
    files = []
    for image in pixels:
        buffer = io.BytesIO()
        to_pillow(image).save(buffer, codec, quality=quality, **CODEC_OPTIONS[codec])
        files.append(buffer.getvalue())
    decoded = stack_pixels([Image.open(io.BytesIO(file)).convert("RGB") for file in files])
    return ReconstructedBatch(pixels.to(device), files, decoded.to(device))


def _encode_files(rows: list[Row]) -> dict[str, bytes]:
    count, size = rows[0]["count"], rows[0]["protocol"]["size"]
    axis_labels = {name: spec.axis_label for name, spec in METRICS.items() if name in rows[0] and spec.axis_label}
    return {
        JSON_FILE: f"{json.dumps(rows, indent=2)}\n".encode(),
        TABLE_FILE: _encode_markdown(rows),
        PLOT_FILE: plot_rate_distortion(rows, axis_labels, f"{count:,} images of {size} x {size} pixels"),
    }


def _encode_markdown(rows: list[Row]) -> bytes:
    data, size = (rows[0]["protocol"][name] for name in ("data", "size"))
    return f"{_escape_markdown(data)}, at {size} x {size} pixels.\n\n{_format_table(rows)}\n".encode()


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.encode(errors="replace").decode().splitlines()))


def _format_table(rows: list[Row]) -> str:
    metric_names = dict.fromkeys(name for row in rows for name, value in row.items() if isinstance(value, float))
    formats = dict.fromkeys(["bits_per_image", "file_bits"], ",.0f")
    formats |= {name: ".4g" for name in metric_names if "bits" not in name}
    lines = [["", *formats], ["---"] * (1 + len(formats))]
    for row in rows:
        cells = [format(row[name], spec) if name in row else "" for name, spec in formats.items()]
        lines.append([_escape_markdown(row["name"]), *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _read_rows(path: Path) -> list[Row]:
    """Return the rows of a report's JSON file, or an empty list if `path` contains other JSON."""
    match rows := read_json(path):
        case [first, *_, {"codec": str()}] if is_evaluation_result(first):
            return rows
    return []


def _is_report_table(path: Path) -> bool:
    rows = _read_rows(path.with_name(JSON_FILE))
    return bool(rows) and path.read_bytes().replace(b"\r\n", b"\n") == _encode_markdown(rows)


def _is_report_plot(path: Path) -> bool:
    """Version 0.2.0 wrote Matplotlib's Software chunk. Such a plot is recognized by its height and its JSON file."""
    info = read_png_info(path)
    return PNG_FILE.matches(path) or (
        info.get("Software", "").startswith("Matplotlib")
        and abs(info["size"][1] - RATE_DISTORTION_HEIGHT_INCHES * PLOT_DPI) <= 1
        and bool(_read_rows(path.with_name(JSON_FILE)))
    )
