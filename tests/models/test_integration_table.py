"""Each cell of the table in docs/integration.md. The expected results are read from that page."""

import re
from dataclasses import replace

import pytest
import torch
from torch._dynamo.exc import TorchDynamoException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from benchmarks.integration import export_method, run_onnx_decoder
from gaussiantoken import InputError
from tests.graph_helpers import assert_close_trees, make_inputs
from tests.helpers import ROOT, compute_relative_error, make_random_images, make_tiny_tokenizer

# Ids need discrete geometry.
DISCRETE_VARIANTS = {"query": "query-discrete", "dense": "discrete", "elastic": "elastic-discrete"}
HEADS = ("query", "dense", "grid", "elastic", "pursuit")
METHODS = ("encode", "decode", "to_ids", "from_ids")
parametrize_heads = pytest.mark.parametrize("head", HEADS)


@pytest.fixture(autouse=True)
def shorten_query_head(monkeypatch):
    """Fewer layers reduce the tracing time."""
    for name in ("ROUND_COUNT", "LAYER_COUNT"):
        monkeypatch.setattr(f"gaussiantoken.models.heads.query.head.{name}", 1)


def read_table():
    """Return {row: {head: cell}}."""
    section = (ROOT / "docs" / "integration.md").read_text().split("## Support by head")[1].split("\n## ")[0]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"(?m)^\|.*", section))
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def is_supported(row, head):
    return {"yes": True, "no": False}[read_table()[row][head]]


def make_discrete_tokenizer(head):
    return make_tiny_tokenizer(DISCRETE_VARIANTS.get(head, head))


def assert_nonzero_gradient(gradient):
    assert gradient.isfinite().all() and gradient.abs().sum() > 0


def test_the_table_has_only_tested_cells():
    rows = ["gradients of `decode` to geometry", "gradients of `decode_latents` to geometry and features"]
    rows += ["gradients of `forward` to images", "bfloat16 and float16 weights"]
    rows += [f"{tool}: `{method}`" for tool in ("compile", "export") for method in METHODS] + ["ONNX: `decode`"]
    assert {row: tuple(cells) for row, cells in read_table().items()} == dict.fromkeys(rows, HEADS)


@parametrize_heads
def test_decode_gradients(head):
    tokenizer = make_tiny_tokenizer(head)
    tokens = tokenizer.encode(make_random_images())
    assert (tokens.geometry is not None) == is_supported("gradients of `decode` to geometry", head)
    for name in tokens.geometry._fields if tokens.geometry else ():
        tensor = getattr(tokens, name).clone().requires_grad_()
        tokenizer.decode(replace(tokens, **{name: tensor})).square().sum().backward()
        assert_nonzero_gradient(tensor.grad)


@parametrize_heads
def test_decode_latents_gradients(head):
    tokenizer = make_tiny_tokenizer(head)
    if not is_supported("gradients of `decode_latents` to geometry and features", head):
        with pytest.raises(InputError, match="latents"):
            tokenizer.decode_latents(torch.zeros(1, 64, 9))
        return
    latents = tokenizer.to_latents(tokenizer.encode(make_random_images())).requires_grad_()
    for quantize in (False, True):
        (gradient,) = torch.autograd.grad(tokenizer.decode_latents(latents, quantize).square().sum(), latents)
        for channel in gradient.unbind(-1):
            assert_nonzero_gradient(channel)


@parametrize_heads
def test_forward_gradients(head):
    images = make_random_images().requires_grad_()
    make_tiny_tokenizer(head)(images).reconstruction.square().sum().backward()
    assert is_supported("gradients of `forward` to images", head)
    assert_nonzero_gradient(images.grad)


@parametrize_heads
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(head, dtype, tmp_path):
    assert is_supported("bfloat16 and float16 weights", head)
    tokenizer, images = make_tiny_tokenizer(head), make_random_images()
    tokenizer.save_pretrained(tmp_path)
    half, tokens = tokenizer.from_pretrained(tmp_path, dtype=dtype), tokenizer.encode(images)
    assert (half.dtype, half.token_id, half.codebook.dtype) == (dtype, tokenizer.token_id, torch.float32)
    assert 0 < compute_relative_error(half.decode(tokens), tokenizer.decode(tokens)) < 8 * torch.finfo(dtype).eps
    assert (half.encode(images.to(dtype)).indices == tokens.indices).float().mean() > 0.4
    if tokens.means is not None:
        half.decode(replace(tokens, means=tokens.means.requires_grad_())).square().sum().backward()
        assert_nonzero_gradient(tokens.means.grad)


@parametrize_heads
@pytest.mark.parametrize("method", METHODS)
def test_compile(head, method):
    torch.compiler.reset()
    tokenizer = make_discrete_tokenizer(head)
    eager, inputs = getattr(tokenizer, method), make_inputs(tokenizer, method)
    compiled = torch.compile(eager, fullgraph=True, backend="eager")
    if not is_supported(f"compile: `{method}`", head):
        with pytest.raises(TorchDynamoException):
            compiled(inputs[0])
        return
    for argument, stance in zip(inputs, ("default", "default", "fail_on_recompile"), strict=True):
        with torch.compiler.set_stance(stance):
            assert_close_trees(compiled(argument), eager(argument))


@parametrize_heads
@pytest.mark.parametrize("method", METHODS)
def test_export(head, method):
    tokenizer = make_discrete_tokenizer(head)
    inputs = make_inputs(tokenizer, method)
    if not is_supported(f"export: `{method}`", head):
        with pytest.raises(GuardOnDataDependentSymNode):
            export_method(tokenizer, method, inputs[0])
        return
    exported = export_method(tokenizer, method, inputs[0]).module()
    for argument in inputs:
        assert_close_trees(exported(argument), getattr(tokenizer, method)(argument))


@parametrize_heads
def test_onnx(head):
    assert is_supported("ONNX: `decode`", head)
    tokenizer = make_tiny_tokenizer(head)
    batches = make_inputs(tokenizer, "decode")
    assert_close_trees(run_onnx_decoder(tokenizer, batches), [*map(tokenizer.decode, batches)])
