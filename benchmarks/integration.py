"""Measure gradient descent on latents, and the error of compiled, exported and ONNX graphs against eager calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gaussiantoken import GaussianTokenizer, Tokens
from gaussiantoken.data.discovery import EVALUATION_SPLITS, open_source
from gaussiantoken.data.loaders import EvaluationBatches
from gaussiantoken.utils.pixels import compute_psnr, to_float, to_pixels

FIT_STEPS, FIT_LEARNING_RATE = 1000, 0.2
BATCH_SIZES = (2, 5)


class MethodModule(nn.Module):
    def __init__(self, tokenizer: GaussianTokenizer, method: str) -> None:
        super().__init__()
        self.tokenizer, self.method = tokenizer, method

    def forward(self, argument: Any) -> Any:
        return getattr(self.tokenizer, self.method)(argument)


def measure_latent_fit(model: str, data: str, image_count: int | str = 16) -> dict[str, Any]:
    """Compare the PSNR of latents that are fitted from noise with the PSNR of `encode`, image by image."""
    torch.manual_seed(0)
    tokenizer = GaussianTokenizer.from_pretrained(model)
    pixels = load_pixels(tokenizer, data, int(image_count))
    images = to_float(pixels)
    encoded = compute_psnr(pixels, to_pixels(tokenizer.decode(tokenizer.encode(images))))
    fitted = compute_psnr(pixels, to_pixels(tokenizer.decode_latents(fit_latents(tokenizer, images, FIT_STEPS))))
    results = {"encoded": encoded.mean(), "fitted": fitted.mean(), "smallest gain": (fitted - encoded).min()}
    return {"count": len(images), **{name: round(float(psnr), 2) for name, psnr in results.items()}}


def fit_latents(tokenizer: GaussianTokenizer, images: Tensor, steps: int) -> Tensor:
    """Minimize the squared error of `decode_latents` with Adam. `encode` provides only the shape."""
    latents = torch.randn(tokenizer.to_latents(tokenizer.encode(images)).shape, requires_grad=True)
    optimizer = torch.optim.Adam([latents], FIT_LEARNING_RATE)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        (tokenizer.decode_latents(latents) - images).square().sum().backward()
        optimizer.step()
        scheduler.step()
    return latents.detach()


def measure_graph_errors(model: str, data: str) -> dict[str, Any]:
    """Measure the largest absolute error of Inductor, torch.export and onnxruntime, at two batch sizes."""
    tokenizer, results = GaussianTokenizer.from_pretrained(model), {}
    batches = to_float(load_pixels(tokenizer, data, sum(BATCH_SIZES))).contiguous().split(BATCH_SIZES)
    for method in ("encode", "decode", "to_ids", "from_ids")[: 4 if tokenizer.is_discrete else 2]:
        eager, inputs = getattr(tokenizer, method), [convert_to_argument(tokenizer, method, x) for x in batches]
        outputs = {
            "compile": [*map(torch.compile(eager, fullgraph=True), inputs)],
            "export": [*map(export_method(tokenizer, method, inputs[0]).module(), inputs)],
        }
        if method == "decode":
            outputs["onnx"] = run_onnx_decoder(tokenizer, inputs)
        expected = tree_leaves([*map(eager, inputs)])
        results[method] = {
            name: max(float((a - b).abs().max()) for a, b in zip(tree_leaves(actual), expected, strict=True))
            for name, actual in outputs.items()
        }
    return results


def load_pixels(tokenizer: GaussianTokenizer, data: str, count: int) -> Tensor:
    """Return `count` evaluation crops, at equal intervals of the data set."""
    source = open_source(data, EVALUATION_SPLITS)
    indices = [index * len(source) // count for index in range(count)]
    return EvaluationBatches(source, "adm", tokenizer.config.image_size)(indices)


def convert_to_argument(tokenizer: GaussianTokenizer, method: str, images: Tensor) -> Any:
    if method == "encode":
        return images
    tokens = tokenizer.encode(images)
    convert = {"from_ids": tokenizer.to_ids, "decode_latents": tokenizer.to_latents}.get(method)
    return tokens if convert is None else convert(tokens)


def export_method(tokenizer: GaussianTokenizer, method: str, example: Any) -> torch.export.ExportedProgram:
    """Export with a dynamic batch size."""
    shapes = torch.export.AdditionalInputs()  # it infers which dimensions differ between its examples
    shapes.add((example,))
    shapes.add((example[[0] * (len(example) + 1)],))
    return torch.export.export(MethodModule(tokenizer, method).eval(), (example,), dynamic_shapes=shapes)


def run_onnx_decoder(tokenizer: GaussianTokenizer, batches: Sequence[Tokens]) -> list[Tensor]:
    """Export `decode` for the first of `batches`, and run all of them under onnxruntime."""
    import onnxruntime

    model = torch.onnx.export(export_method(tokenizer, "decode", batches[0]), verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    names = [argument.name for argument in session.get_inputs()]
    feeds = ({name: leaf.numpy() for name, leaf in zip(names, tree_leaves(tokens), strict=True)} for tokens in batches)
    return [torch.from_numpy(session.run(None, feed)[0]) for feed in feeds]
