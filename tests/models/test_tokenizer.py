"""`encode`, `decode` and `forward`, for every model variant."""

import copy
import re

import pytest
import torch

from gaussiantoken import EntropyCoder, GaussianTokenizer, InputError, Tokens
from tests.helpers import (
    MODEL_VARIANTS,
    assert_same_state,
    compute_relative_error,
    make_random_images,
    make_tiny_tokenizer,
    start_process,
    wait_for_processes,
)

parametrize_variants = pytest.mark.parametrize("variant", MODEL_VARIANTS)

# The query head's initial queries and attention biases are zero, so these weights multiply zeros at initialization.
FIRST_QUERY_LAYER_WEIGHTS = {
    f"head.rounds.0.layers.0.{name}"
    for name in ("self_attention.in_proj_weight", "self_attention.out_proj.weight", "self_attention_norm.weight")
}


@pytest.mark.parametrize(
    ("preset", "expected_millions"),
    [("cifar100", (10.53, 0.76, 13.18)), ("mini-imagenet", (48.45, 0.77, 63.52)), ("imagenet", (48.45, 0.77, 63.52))],
)
def test_parameter_counts_match_the_paper(preset, expected_millions):
    with torch.device("meta"):
        model = GaussianTokenizer.from_config(preset)
    counts = [
        sum(parameter.numel() for parameter in module.parameters())
        for module in (model.encoder, model.head, model.decoder)
    ]
    assert tuple(round(count / 1e6, 2) for count in counts) == expected_millions


@parametrize_variants
def test_decode_of_encode_equals_forward(variant):
    tokenizer, images = make_tiny_tokenizer(variant), make_random_images()
    tokens, output = tokenizer.encode(images), tokenizer(images)
    assert torch.equal(tokens.indices, output.indices)
    torch.testing.assert_close(tokenizer.decode(tokens), output.reconstruction.clamp(-1, 1), atol=1e-4, rtol=0)


@parametrize_variants
def test_images_and_parameters_get_nonzero_gradients(variant):
    tokenizer, images = make_tiny_tokenizer(variant), make_random_images().requires_grad_()
    if tokenizer.config.dct_shortcut:  # these layers start at zero
        for network in [tokenizer.decoder, *[tokenizer.encoder] * tokenizer.config.learned_encoder]:
            torch.nn.init.normal_(network.conv_out.weight, std=0.1)
    output = tokenizer(images)
    (output.reconstruction.square().mean() + output.losses.get("policy", 0)).backward()
    gradients = {"images": images.grad} | {name: parameter.grad for name, parameter in tokenizer.named_parameters()}
    assert [name for name, gradient in gradients.items() if gradient is None or not gradient.isfinite().all()] == []
    expected = FIRST_QUERY_LAYER_WEIGHTS if tokenizer.config.head == "query" else set()
    assert {name for name, gradient in gradients.items() if not gradient.any()} == expected


def test_only_forward_in_training_mode_updates_the_codebook():
    tokenizer, images = make_tiny_tokenizer("query"), make_random_images()
    initial_codebook = tokenizer.codebook
    tokenizer(images)
    tokenizer.train()
    tokenizer.encode(images)
    assert torch.equal(tokenizer.codebook, initial_codebook)
    tokenizer(images).reconstruction.sum().backward()
    assert not torch.equal(tokenizer.codebook, initial_codebook)


def test_encode_disables_dropout_temporarily():
    tokenizer, images = make_tiny_tokenizer("query").train(), make_random_images()
    assert torch.equal(tokenizer.encode(images).means, tokenizer.encode(images).means)
    assert tokenizer.head.training


@parametrize_variants
@pytest.mark.parametrize("size", [(1, 1), (5, 70), (64, 64), (50, 67)])
def test_any_image_size_decodes_independently_of_the_batch(variant, size):
    tokenizer, images = make_tiny_tokenizer(variant), make_random_images(2, size)
    decoded = tokenizer.decode(tokenizer.encode(images).compact())
    assert decoded.shape == images.shape and decoded.abs().max() <= 1
    single_image = tokenizer.decode(tokenizer.encode(images[1:]).compact())
    assert compute_relative_error(single_image, decoded[1:]) < 1e-2


@parametrize_variants
def test_empty_batch_round_trips(variant):
    tokenizer = make_tiny_tokenizer(variant)
    assert tokenizer.decode(tokenizer.encode(make_random_images(0))).shape == (0, 3, 32, 32)


@pytest.mark.parametrize(
    ("images", "hint"),
    [
        (torch.zeros(1, 3, 32, 32, dtype=torch.uint8), "127.5"),
        (torch.full((1, 3, 32, 32), 200.0), "127.5"),
        (torch.zeros(1, 32, 32, 3), "channels last"),
        (torch.zeros(3, 32, 32), "batch axis"),
        (torch.zeros(1, 1, 32, 32), "not float32 [1, 1, 32, 32]"),
        (torch.zeros(1, 3, 32, 32).numpy(), "not ndarray"),
    ],
)
def test_invalid_images_error_names_the_expected_format(images, hint):
    tokenizer = make_tiny_tokenizer()
    for run_model in (tokenizer.encode, tokenizer):
        with pytest.raises(InputError, match=re.escape("[B, 3, H, W] with values in [-1, 1]") + ".*" + re.escape(hint)):
            run_model(images)


def test_encode_rejects_nan_images():
    with pytest.raises(InputError, match="NaN"):
        make_tiny_tokenizer().encode(torch.full((1, 3, 8, 8), torch.nan))


def test_encode_rejects_images_above_the_pixel_limit():
    with pytest.raises(InputError, match="limit of 50,000,000"):
        make_tiny_tokenizer().encode(torch.zeros(()).expand(1, 3, 10_000, 10_000))


@pytest.mark.parametrize("variant", ["dense", "query"])
@pytest.mark.parametrize("cast_weights", [False, True])
def test_bf16_does_not_round_codes_or_geometry(variant, cast_weights):
    tokenizer = make_tiny_tokenizer(variant, "model.codebook_size=16384", "model.feature_dim=8")
    token_id = tokenizer.token_id
    if cast_weights:
        tokenizer.bfloat16()
    with torch.autocast("cpu", torch.bfloat16, enabled=not cast_weights):
        tokens = tokenizer.encode(make_random_images())
        assert tokenizer.decode(tokens).dtype == torch.float32
        assert torch.equal(tokenizer.quantizer.assign_codes(tokenizer.codebook[None]).flatten(), torch.arange(16384))
    assert {tensor.dtype for tensor in tokens.geometry} == {torch.float32} and tokens.model_id == token_id
    assert not torch.equal(tokens.means, tokens.means.bfloat16().float())


# The elastic head calls autograd inside its forward pass.
@pytest.mark.parametrize("variant", [variant for variant in MODEL_VARIANTS if "elastic" not in variant])
def test_forward_compiles_to_one_graph(variant):
    torch.compiler.reset()
    tokenizer, images = make_tiny_tokenizer(variant), make_random_images()
    compiled = torch.compile(tokenizer, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(images).reconstruction, tokenizer(images).reconstruction)


def test_decode_rejects_tokens_of_another_model():
    tokens = make_tiny_tokenizer().encode(make_random_images())
    with pytest.raises(InputError, match="another model"):
        make_tiny_tokenizer().decode(tokens)


def test_decode_rejects_an_index_tensor():
    with pytest.raises(InputError, match="geometry"):
        make_tiny_tokenizer().decode(torch.zeros(2, 64, dtype=torch.int64))


def test_saved_tokens_decode_identically_in_another_process(tmp_path):
    expected = {}
    for variant in MODEL_VARIANTS:
        tokenizer = make_tiny_tokenizer(variant)
        tokenizer.save_pretrained(tmp_path / variant)
        tokens = tokenizer.encode(make_random_images(2, (32, 45))).compact()
        tokens.save(tmp_path / variant / "tokens.safetensors")
        expected[variant] = tokenizer.decode(tokens)
    script = """
import pathlib, sys, torch
from gaussiantoken import GaussianTokenizer, Tokens
for directory in pathlib.Path(sys.argv[1]).iterdir():
    images = GaussianTokenizer.from_pretrained(directory).decode(Tokens.load(directory / "tokens.safetensors"))
    torch.save(images, directory / "images.pt")
"""
    wait_for_processes(start_process(["-c", script, tmp_path], OMP_NUM_THREADS=torch.get_num_threads()))
    for variant, images in expected.items():
        assert torch.equal(torch.load(tmp_path / variant / "images.pt"), images)


@pytest.mark.cuda
@parametrize_variants
def test_cuda_matches_the_cpu(variant, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    tokenizer, images = make_tiny_tokenizer(variant), make_random_images(2, (32, 45))
    tokens = tokenizer.encode(images)
    expected = tokenizer.decode(tokens)
    assert compute_relative_error(tokenizer.cuda().decode(tokens), expected) < 1e-3
    assert (tokenizer.encode(images).indices.cpu() == tokens.indices).float().mean() > 0.95


@pytest.mark.parametrize("variant", ["discrete", "elastic"])
@pytest.mark.parametrize("mode", ["frozen", "frozen encoder", "no_grad", "inference_mode"])
def test_frozen_or_no_grad_forward_does_not_update_the_codebooks(variant, mode):
    tokenizer = make_tiny_tokenizer(variant)
    expected = copy.deepcopy(tokenizer.quantizer.state_dict())
    tokenizer.requires_grad_("frozen" not in mode).decoder.requires_grad_(mode != "frozen")
    with getattr(torch, mode, torch.enable_grad)():
        torch.nn.Sequential(tokenizer).train()(make_random_images().requires_grad_())
    assert_same_state(tokenizer.quantizer.state_dict(), expected)


def run_entry_points(variant, directory, images):
    torch.manual_seed(0)
    untrained = make_tiny_tokenizer(variant)
    tokenizer = GaussianTokenizer.from_pretrained(directory)
    tokens = tokenizer.encode(images)
    tokens.compact().save(directory / "tokens")
    results = {"untrained": untrained.state_dict(), "loaded": tokenizer.state_dict(), "tokens": vars(tokens)}
    results["decoded"] = tokenizer.decode(Tokens.load(directory / "tokens"))
    results["forward"] = tokenizer(images).reconstruction
    results["gtok"] = vars(EntropyCoder(tokenizer).decompress(EntropyCoder(tokenizer).compress(tokens)))
    if "elastic" in variant:
        tokenizer.encode_atlas(images).at(len(tokens.indices[0]) - 9).save(directory / "gated")
        results["gated"] = vars(Tokens.load(directory / "gated"))
    elif tokens.geometry is not None and tokens.counts is None:
        results["latents"] = vars(tokenizer.from_latents(tokenizer.to_latents(tokens), tokens.size))
    return results


@parametrize_variants
def test_results_are_independent_of_the_default_dtype(variant, tmp_path):
    # bfloat16 cannot represent the center of a cell with an index above 127.
    images = make_random_images(1, (4, 560 if MODEL_VARIANTS[variant][0].startswith("small") else 40))
    make_tiny_tokenizer(variant).save_pretrained(tmp_path)
    expected = run_entry_points(variant, tmp_path, images)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        torch.set_default_dtype(dtype)
        try:
            actual = run_entry_points(variant, tmp_path, images)
            assert torch.get_default_dtype() == dtype
        finally:
            torch.set_default_dtype(torch.float32)
        assert_same_state(actual, expected)
