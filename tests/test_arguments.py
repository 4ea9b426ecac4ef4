"""Arguments and calling contexts that the public functions must accept, or refuse by name."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from gaussiantoken import GaussianTokenizer, InputError, evaluate, train
from gaussiantoken.evaluation import Reconstructions
from tests.helpers import QUICK_OVERRIDES, make_random_images, make_test_image, make_tiny_tokenizer

IMAGES = [make_test_image(seed) for seed in range(12)]


@pytest.mark.parametrize(
    ("name", "value"),
    [("metrics", "psnr"), ("fd_networks", "dinov2"), ("size", (32, 48)), ("batch_size", 0), ("workers", "4")],
)
def test_evaluate_names_an_invalid_argument(name, value):
    with pytest.raises(InputError) as error:
        evaluate(make_tiny_tokenizer(), IMAGES, **{"metrics": ["psnr"], name: value})
    assert str(error.value).startswith(f"{name} must be") and repr(value) in str(error.value)


@pytest.mark.parametrize("overrides", ["train.steps=2", {"train.steps": 2}, [2]])
def test_train_names_invalid_overrides(overrides, tmp_path):
    with pytest.raises(InputError, match="overrides must be a list of strings"):
        train("small", IMAGES, tmp_path, overrides)


def test_tokenizer_and_tokens_name_invalid_arguments():
    tokenizer = make_tiny_tokenizer("discrete")
    tokens = tokenizer.encode(make_random_images())
    for call, argument, message in [
        (tokens.to, torch.float16, "device must be"),
        (tokens.to, "gpu", "device must be"),
        (tokenizer.allowed_ids, None, "position must be"),
        (tokenizer.save_pretrained, None, "path must be"),
        (GaussianTokenizer.from_pretrained, None, "path must be"),
        (tokenizer.preprocess, Image.fromarray(np.full((8, 8), 200, np.int32)), "32-bit samples"),
    ]:
        with pytest.raises(InputError, match=message):
            call(argument)
    assert torch.equal(tokens.to("cpu", non_blocking=True).indices, tokens.indices)


def test_a_numpy_size_and_a_compiled_tokenizer_give_the_same_results():
    tokenizer = make_tiny_tokenizer()
    assert torch.equal(tokenizer.preprocess(IMAGES, np.int64(16)), tokenizer.preprocess(IMAGES, 16))
    actual = evaluate(torch.compile(tokenizer, backend="eager"), IMAGES, ["psnr"], size=np.int64(16))
    assert actual == evaluate(tokenizer, IMAGES, ["psnr"], size=16)


@pytest.mark.parametrize("digit_count", [1, 5])
def test_reconstructions_of_a_dataset_match_with_any_zero_padding(digit_count, tmp_path):
    for index, image in enumerate(IMAGES):
        image.save(tmp_path / f"{index:0{digit_count}d}.png")
    assert evaluate(Reconstructions(tmp_path), IMAGES, ["psnr"])["psnr"] == 100


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_train_enables_gradients(context, tmp_path):
    train("small", IMAGES, tmp_path / "expected", QUICK_OVERRIDES)
    with context():
        train("small", IMAGES, tmp_path / "actual", QUICK_OVERRIDES)
    assert len({GaussianTokenizer.from_pretrained(tmp_path / name).token_id for name in ("expected", "actual")}) == 1


def test_tokens_from_inference_mode_take_gradients():
    tokenizer = make_tiny_tokenizer()
    with torch.inference_mode():
        tokens = tokenizer.encode(make_random_images())
    means = tokens.means.clone().requires_grad_()
    tokenizer.decode(replace(tokens, means=means)).sum().backward()
    assert means.grad.abs().sum() > 0


def test_torch_func_differentiates_decode_latents():
    tokenizer = make_tiny_tokenizer()
    latents = tokenizer.to_latents(tokenizer.encode(make_random_images()))
    gradient = torch.func.grad(lambda latents: tokenizer.decode_latents(latents).sum())(latents)
    _, tangent = torch.func.jvp(tokenizer.decode_latents, (latents,), (gradient,))
    (expected,) = torch.autograd.grad(tokenizer.decode_latents(latents.requires_grad_()).sum(), latents)
    torch.testing.assert_close(gradient, expected, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(tangent.sum(), gradient.square().sum(), atol=0, rtol=1e-3)
