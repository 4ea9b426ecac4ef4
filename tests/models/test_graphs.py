"""Compiled and exported methods, beyond the cells of test_integration_table.py."""

import io

import pytest
import torch

from benchmarks.integration import export_method
from gaussiantoken import InputError
from gaussiantoken.utils.nearest_codes import DISTANCES_PER_CHUNK
from tests.graph_helpers import assert_close_trees, make_inputs
from tests.helpers import make_random_images, make_tiny_tokenizer


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("arguments", [("dense", "model.quantizer=fsq", "model.codebook_size=1024"), ("residual",)])
def test_round_trip_is_one_graph_in_training_mode(arguments):
    tokenizer, images = make_tiny_tokenizer(*arguments).train(), make_random_images()

    def round_trip(images):
        tokens = tokenizer.encode(images)
        return tokens, tokenizer.decode(tokens)

    assert_close_trees(torch.compile(round_trip, fullgraph=True, backend="eager")(images), round_trip(images))
    assert all(module.training for module in tokenizer.modules())


def test_compiled_methods_accept_a_second_image_size():
    tokenizer = make_tiny_tokenizer("discrete")
    encode, decode = (torch.compile(f, fullgraph=True, backend="eager") for f in (tokenizer.encode, tokenizer.decode))
    for size in ((32, 32), (41, 50)):
        images = make_random_images(size=size)
        assert_close_trees(tokens := encode(images), tokenizer.encode(images))
        assert_close_trees(decode(tokens), tokenizer.decode(tokens))


@pytest.mark.parametrize("quantize", [False, True])
def test_compiled_decode_latents_has_the_eager_gradients(quantize):
    tokenizer = make_tiny_tokenizer("discrete")
    latents = make_inputs(tokenizer, "decode_latents")[0].requires_grad_()
    (expected,) = torch.autograd.grad(tokenizer.decode_latents(latents, quantize).square().sum(), latents)
    compiled = torch.compile(tokenizer.decode_latents, fullgraph=True, backend="aot_eager")
    compiled(latents, quantize).square().sum().backward()
    assert_close_trees(latents.grad, expected)
    assert all(parameter.grad is None for parameter in tokenizer.parameters())


@pytest.mark.parametrize("method", ["encode", "decode"])
def test_export_keeps_a_dynamic_batch_across_tiles_and_chunks(method, monkeypatch):
    for name in ("ROUND_COUNT", "LAYER_COUNT"):
        monkeypatch.setattr(f"gaussiantoken.models.heads.query.head.{name}", 1)
    monkeypatch.setitem(DISTANCES_PER_CHUNK, "cpu", 64 * 10)
    monkeypatch.setattr("gaussiantoken.ops.splat.reference.WEIGHTS_PER_CHUNK", 12 * 100)
    tokenizer = make_tiny_tokenizer("query")
    inputs = make_inputs(tokenizer, method, size=(30, 50))
    exported = export_method(tokenizer, method, inputs[0]).module()
    for argument in (inputs[0][:1], inputs[-1]):
        assert_close_trees(exported(argument), getattr(tokenizer, method)(argument))


@pytest.mark.parametrize("method", ["encode", "decode", "decode_latents"])
def test_saved_program_has_no_custom_operator(method):
    tokenizer, file = make_tiny_tokenizer("discrete"), io.BytesIO()
    example, argument, _ = make_inputs(tokenizer, method)
    torch.export.save(export_method(tokenizer, method, example), file)
    file.seek(0)
    program = torch.export.load(file)
    assert "ops.gaussiantoken" not in program.graph_module.print_readable(print_output=False)
    assert_close_trees(program.module()(argument), getattr(tokenizer, method)(argument))


def test_export_validates_shapes():
    with pytest.raises(InputError, match="images must be a float tensor"):
        export_method(make_tiny_tokenizer(), "encode", torch.zeros(2, 4, 32, 32))
