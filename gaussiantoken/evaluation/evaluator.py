"""The evaluation job: select the images, create the metrics, compute them in one pass, and record the protocol."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from gaussiantoken import __version__
from gaussiantoken.data.loaders import EvaluationBatches
from gaussiantoken.data.spec import ImageData
from gaussiantoken.errors import InputError, WeightsUnavailableError
from gaussiantoken.evaluation.feature_extractors import load_feature_extractor
from gaussiantoken.evaluation.metrics import (
    METRICS,
    BitRate,
    FrechetMetric,
    Metric,
    MetricContext,
    compute_metrics,
    select_applicable_metrics,
)
from gaussiantoken.evaluation.npz_writer import NpzWriter
from gaussiantoken.evaluation.protocols import resolve_protocol
from gaussiantoken.evaluation.reconstruction_files import Reconstructions
from gaussiantoken.evaluation.result_files import ResultFiles
from gaussiantoken.evaluation.selection import ImageSelection, select_images
from gaussiantoken.evaluation.subjects import ImageFunction, create_subject
from gaussiantoken.models.tokenizer import GaussianTokenizer
from gaussiantoken.utils.distributed import DistributedContext
from gaussiantoken.utils.validation import check_size, parse_count, parse_side, parse_strings

log = logging.getLogger(__name__)

FD_NETWORK_HINT = (
    ", or measure a Fréchet distance under another name, for example with --metrics psnr,ssim --fd-network dinov2"
)


def evaluate(
    tokenizer: GaussianTokenizer | ImageFunction | Reconstructions,
    data: ImageData | ImageSelection,
    metrics: Sequence[str] | None = None,
    *,
    require_rfid: bool = False,
    split: str | None = None,
    protocol: str = "default",
    crop: str | None = None,
    size: int | None = None,
    budget: int | None = None,
    compact: bool | None = None,
    fd_networks: Sequence[str] = (),
    inception_weights: str | None = None,
    vgg_weights: str | None = None,
    npz: str | os.PathLike[str] | None = None,
    plot: str | os.PathLike[str] | None = None,
    json_file: str | os.PathLike[str] | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Compute reconstruction metrics of `tokenizer` on `data`. Under a launcher, call it on every rank.

    Args:
        tokenizer: A `GaussianTokenizer`; any callable from float32 images [B, 3, size, size] in [-1, 1], on the rank's
            device, to their reconstructions; or `Reconstructions(directory)`. A module is moved to that device.
        data: A data set's path, `cifar10` or `cifar100`; a map-style dataset; or a mapping from split names to such
            datasets. docs/data.md lists the accepted items.
        metrics: Names from rfid, psnr, ssim, lpips, utilization, perplexity and file_bits. The last three need a
            `GaussianTokenizer`. By default all that apply but file_bits are computed, and one whose network cannot be
            downloaded is None.
        require_rfid: Compute rfid or raise, whatever `metrics` is.
        split: `train`, `val`, `test` or `all`. By default the evaluation split, or else the held-out images.
        protocol: `default` or `authors`.
        crop: `adm` or `authors`, to override the default protocol's crop.
        size: The side of the square crops, in pixels. By default the model's training size, or that of the
            reconstructions. A callable requires it.
        budget: Gaussians per image, for a model with a variable count. By default its maximum.
        compact: Whether to round geometry to 16 bits before decoding, to override the default protocol.
        fd_networks: Extractors for further Fréchet distances: `dinov2`, timm model names or Inception weights files.
        inception_weights: A local copy of the standard Inception weights, for rfid.
        vgg_weights: A local copy of the VGG16 weights, for lpips.
        npz: A directory, shared by all ranks, for the two files that ADM's evaluator reads.
        plot: A PNG file for the codebook usage plot.
        json_file: A file for the result.
        batch_size: Images per batch on each rank. The default depends on `size` and the device.
        workers: Data loader processes for each rank. The default depends on the device.

    Returns:
        On every rank, a dict with `count`, each metric by name, `bits_per_image` (of a `GaussianTokenizer`),
        `unavailable` (the reason for each metric that is None) and `protocol` (the settings, data and networks).

    Raises:
        InputError: An argument is invalid, an image cannot be decoded, an output path is refused, or the network of
            an explicitly requested metric cannot be downloaded. Also if a callable returns another type, shape, device
            or range, or a reconstruction is missing, extra or of another size.
        FileNotFoundError: `data` or a weights file does not exist.
    """
    subject, distributed = create_subject(tokenizer, budget), DistributedContext()
    model, has_tokens = subject.tokenizer, subject.tokenizer is not None
    size = distributed.run_on_main_rank(subject.get_default_size) if size is None else parse_side(size)
    batch_size, workers = parse_count("batch_size", batch_size, 1), parse_count("workers", workers, 0)
    fd_networks = parse_strings("fd_networks", fd_networks)
    required_names = [*["rfid"] * require_rfid, *parse_strings("metrics", () if metrics is None else metrics)]
    default_names = select_applicable_metrics([name for name, spec in METRICS.items() if spec.is_default], has_tokens)
    names = list(dict.fromkeys(default_names if metrics is None else required_names))
    settings = resolve_protocol(protocol, crop, compact)
    _check_metrics(names, size)
    if not has_tokens:
        _check_needs_no_tokens(names, {"budget": budget, "compact (--geometry-bits)": compact, "plot": plot})
    result_files = ResultFiles(json_file, plot)
    with ExitStack() as cleanup:
        distributed.run_on_main_rank(lambda: result_files.acquire(cleanup))
        selection = data if isinstance(data, ImageSelection) else select_images(model, data, split, workers)
        source, indices, description = selection
        log.info("Evaluating on %s", description)
        if len(indices) < 2 and ("rfid" in names or fd_networks):
            alternative = "" if require_rfid else ", or only metrics such as --metrics psnr,ssim,lpips"
            raise InputError(f"a Fréchet distance needs at least 2 images, and there is 1: pass more data{alternative}")

        batches = EvaluationBatches(source, settings.crop, size, settings.decode_options)
        context = MetricContext(model, batches, indices, settings, distributed, inception_weights, vgg_weights)
        subject.prepare(context, cleanup)
        outputs: list[Metric] = [] if npz is None else [NpzWriter(npz, context, cleanup)]
        outputs += [] if plot is None else [context.codebook_usage]
        named_metrics, unavailable = _create_metrics(context, names, required_names, require_rfid)
        distances = distributed.run_on_all_ranks(lambda: [_create_distance(context, name) for name in fd_networks])
        token_bits = [BitRate("bits_per_image", lambda tokens: tokens.bits_per_image * len(tokens))] * has_tokens
        all_metrics = list(dict.fromkeys([*outputs, *named_metrics, *distances, *token_bits]))

        distributed.run_on_all_ranks(source.prepare)
        reconstruct, load_batch = subject.reconstruct, subject.get_batch_loader()
        values = compute_metrics(
            context, all_metrics, reconstruct, batch_size, workers, distributed.is_main, load_batch
        )

        names += [f"shape_{name}" for name in names if f"shape_{name}" in values]
        names += [distance.extractor.metric_name for distance in distances] + ["bits_per_image"] * has_tokens
        result: dict[str, Any] = {"count": len(indices), **{name: values.get(name) for name in names}}
        result["unavailable"] = unavailable
        result["protocol"] = _describe_protocol(context, all_metrics, description) | subject.describe()
        distributed.run_on_main_rank(lambda: result_files.write(result, context))
    return result


def _check_metrics(names: list[str], size: int) -> None:
    check_size((size, size))
    for name in names:
        if name not in METRICS:
            raise InputError(f"unknown metric {name!r}: choose from {', '.join(METRICS)}")
        if size < METRICS[name].min_image_size:
            raise InputError(f"{name} needs a size of at least {METRICS[name].min_image_size} pixels, not {size}")


def _check_needs_no_tokens(names: list[str], arguments: dict[str, object]) -> None:
    """Reject the metrics in `names`, and the specified `arguments`, that apply only to a `GaussianTokenizer`."""
    rejected = [f"the metric {name}" for name in names if METRICS[name].needs_tokens]
    rejected += [name for name, value in arguments.items() if value is not None]
    if rejected:
        raise InputError(
            f"{rejected[0]} needs the tokens of a GaussianTokenizer, but a callable or a directory of reconstructions "
            "gives only images"
        )


def _create_metrics(
    context: MetricContext, names: list[str], required_names: list[str], require_rfid: bool
) -> tuple[list[Metric], dict[str, str]]:
    """Return the metrics, and by name the reason for each optional one whose network cannot be downloaded."""
    metrics, unavailable = [], {}
    for name in [name for name in METRICS if name in names]:
        try:
            metrics.append(context.distributed.run_on_all_ranks(partial(METRICS[name].create, context)))
        except WeightsUnavailableError as error:
            unavailable[name] = f"{error}{FD_NETWORK_HINT if name == 'rfid' and not require_rfid else ''}"
            if name in required_names:
                raise WeightsUnavailableError(unavailable[name]) from error
    return metrics, unavailable


def _create_distance(context: MetricContext, name: str) -> FrechetMetric:
    return FrechetMetric(
        context, load_feature_extractor(name, context.distributed.device, context.protocol.inception_resize)
    )


def _describe_protocol(context: MetricContext, metrics: list[Metric], data: str) -> dict[str, Any]:
    """Return the result's `protocol`. Its networks list the Fréchet distances first."""
    metrics = sorted(metrics, key=lambda metric: not isinstance(metric, FrechetMetric))
    return context.protocol.to_json() | {
        "data": data,
        "size": context.batches.size,
        "count": len(context.indices),
        "networks": {name: network for metric in metrics for name, network in metric.describe_networks().items()},
        "gaussiantoken": __version__,
    }
