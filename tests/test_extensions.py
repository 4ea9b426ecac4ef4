import json
import shutil

import pytest
import torch

from gaussiantoken import (
    EntropyCoder,
    GaussianTokenizer,
    Head,
    InputError,
    QualityWarning,
    Tokens,
    evaluate,
    load_config,
    register_head,
    register_loss,
    register_quantizer,
    train,
)
from tests import plugin_components
from tests.helpers import (
    assert_same_state,
    assert_same_tokens,
    load_last_checkpoint,
    load_real_crops,
    measure_psnr,
    read_logged_metric,
    start_process,
    wait_for_processes,
)

MODEL = ["model.width=8", "model.head_width=8", "model.feature_dim=4", "model.quantizer=sign"]
RUN = ["train.batch_size=4", "train.steps=6", "train.checkpoint_every=3", "train.log_every=1", "train.trackers=[]"]
PLUGINS = [
    "model.head_options.kernel_size=3",
    "model.quantizer_options.magnitude=0.5",
    "loss.extra.edges=0.25",
    "loss.extra.pooled=2",
    "loss.options.pooled.window=4",
]


@pytest.mark.parametrize("geometry", [[], ["model.shape_codebook_size=16"]], ids=["continuous", "discrete"])
@pytest.mark.parametrize("head", ["convolution", "top-k"])
def test_external_components_support_the_whole_workflow(image_directory, tmp_path, head, geometry):
    config = load_config("small", [f"model.head={head}", *MODEL, *RUN, *PLUGINS, *geometry])
    train(config, image_directory, tmp_path / "run")
    metrics = {
        name: read_logged_metric(tmp_path / "run", f"train/{name}")[1] for name in ("l2", "edges", "pooled", "offset")
    }
    expected_total = 4 * metrics["l2"] + 0.25 * metrics["edges"] + 2 * metrics["pooled"] + 0.5 * metrics["offset"]
    expected_total += 0.25 * read_logged_metric(tmp_path / "run", "train/shape_commitment").get(1, 0)
    assert read_logged_metric(tmp_path / "run", "train/total")[1] == pytest.approx(expected_total, rel=1e-4)

    shutil.copytree(tmp_path / "run", tmp_path / "resumed")
    max((tmp_path / "resumed" / "checkpoints").glob("*.pt")).unlink()
    assert load_last_checkpoint(tmp_path / "resumed")["step"] == 3
    train(config, image_directory, tmp_path / "resumed")
    assert_same_state(*(load_last_checkpoint(tmp_path / name)["trainer"] for name in ("resumed", "run")))

    trained = GaussianTokenizer.from_pretrained(tmp_path / "run")
    assert trained.head.norm.num_batches_tracked == 6
    assert not torch.equal(trained.quantizer.gain, torch.full((4,), 0.5))
    trained.save_pretrained(tmp_path / "model")
    tokenizer, images = GaussianTokenizer.from_pretrained(tmp_path / "model"), load_real_crops()[:2, :, :, :27]
    assert tokenizer.config == config.model
    tokens = tokenizer.encode(images)
    assert_same_tokens(tokens, trained.encode(images))
    torch.testing.assert_close(tokenizer.decode(tokens), tokenizer(images).reconstruction.clamp(-1, 1))

    tokens.compact().save(tmp_path / "tokens.safetensors")
    assert_same_tokens(Tokens.load(tmp_path / "tokens.safetensors"), tokens.compact())
    (tmp_path / "image.gtok").write_bytes(EntropyCoder(tokenizer).compress(tokens[0]))
    assert_same_tokens(EntropyCoder(trained).decompress((tmp_path / "image.gtok").read_bytes()), tokens[0].compact())

    result = evaluate(tokenizer, image_directory, ["psnr", "utilization", "file_bits"], split="all")
    assert result["psnr"] > 5
    assert result["utilization"] in [count / 16 for count in range(1, 17)]
    assert result["file_bits"] > 0


def test_commands_find_components_through_entry_points(image_directory, tmp_path):
    metadata = tmp_path / "site" / "example-1.0.dist-info"
    metadata.mkdir(parents=True)
    shutil.copy(plugin_components.__file__, metadata.parent / "example.py")
    (metadata.parent / "undecorated.py").write_text("def loss(images, output):\n    return output.features.std()\n")
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: example\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[gaussiantoken.heads]\nconvolution = example:ConvolutionHead\n"
        "[gaussiantoken.quantizers]\nsign = example\n"
        "[gaussiantoken.losses]\ndeviation = undecorated:loss\n"
    )
    script = "import sys; sys.path.append(sys.argv[1]); from gaussiantoken.cli import main; main(sys.argv[2:])"
    run, settings = tmp_path / "run", ["model.head=convolution", *MODEL, *RUN, "loss.extra.deviation=0.1"]
    for arguments in (
        ["train", "--config", "small", "--data", image_directory, "--out", run, *settings],
        ["encode", "--model", run, "--out", tmp_path / "coded", image_directory / "0000.png"],
    ):
        wait_for_processes(start_process(["-c", script, metadata.parent, *arguments]))
    assert len(read_logged_metric(run, "train/deviation")) == 6
    tokens = EntropyCoder(GaussianTokenizer.from_pretrained(run)).decompress(
        (tmp_path / "coded" / "0000.gtok").read_bytes()
    )
    assert tokens.indices.shape == (1, 64)


def test_a_variable_count_head_gets_budgets():
    tokenizer, images = (
        GaussianTokenizer.from_config("small", ["model.head=top-k", *MODEL]).eval(),
        load_real_crops()[:2],
    )
    tokens = tokenizer.encode(images, budget=[5, 9])
    assert tokenizer.budget_range() == range(1, 65)
    assert (tokens.counts.tolist(), tokens.indices.shape) == ([5, 9], (2, 9))
    torch.testing.assert_close(
        tokenizer.decode(tokens)[:1], tokenizer(images[:1], budget=5).reconstruction.clamp(-1, 1)
    )


def test_the_default_psnr_search_finds_the_threshold_count():
    bundled = GaussianTokenizer.from_pretrained("small")

    @register_head("dense-prefix")
    class PrefixHead(type(bundled.head)):
        has_variable_count = True
        get_layout = plugin_components.TopKHead.get_layout

        def forward(self, encoded, counts=None):
            return bundled.head(encoded)._replace(counts=counts)

    tokenizer, images = (
        GaussianTokenizer.from_config("small", ["model.head=dense-prefix"]).eval(),
        load_real_crops()[:3],
    )
    tokenizer.load_state_dict(bundled.state_dict())
    counts = tokenizer.encode(images, psnr=20).counts
    assert (measure_psnr(tokenizer, tokenizer.encode(images, budget=counts), images) >= 20).all()
    assert (measure_psnr(tokenizer, tokenizer.encode(images, budget=counts - 1), images) < 20.01).all()
    with pytest.warns(QualityWarning, match="3 of 3 images") as caught:
        assert tokenizer.encode(images, psnr=90).counts.tolist() == [64] * 3
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.head=missing"], r"unknown head 'missing' \(known: .*dense.*top-k"),
        (["model.quantizer=os.path"], r"unknown quantizer 'os.path' \(known: fsq, sign, vq\)"),
        (["loss.extra.missing=1"], r"unknown loss 'missing' \(known: .*edges"),
        (["model.head=convolution", "model.head_options.kernel=3"], r"no option 'kernel' \(its options: kernel_size\)"),
        (
            ["model.head=convolution", "model.head_options.kernel_size=0"],
            "model: head_options: kernel_size=0: it should",
        ),
        (["model.head_options.kernel_size=3"], "head 'dense' has no option 'kernel_size'"),
        (["model.head=convolution", "model.gaussians_per_cell=2"], "gaussians_per_cell has no effect"),
        (["model.quantizer=sign", "model.codebook_size=64"], "codebook_size has no effect"),
        (["loss.extra.pooled=1", "loss.options.pooled.window=0"], "loss.options.pooled: window=0: it should"),
        (["loss.extra.edges=1", "loss.options.edges.window=2"], "loss 'edges' has no option 'window'"),
        (["loss.options.pooled.window=2"], "without a weight in extra.pooled"),
        (["loss.extra.edges=-1"], "loss.extra.edges=-1"),
        (["loss.extra.total=1"], "name of a built-in loss or metric"),
    ],
)
def test_invalid_component_settings_are_named(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config("small", overrides)


def test_an_auxiliary_loss_weight_can_be_overridden(image_directory, tmp_path):
    train(
        load_config("small", ["model.head=convolution", *MODEL, *RUN, "loss.extra.offset=0"]), image_directory, tmp_path
    )
    l2, total = (read_logged_metric(tmp_path, f"train/{name}")[1] for name in ("l2", "total"))
    assert total == pytest.approx(4 * l2, rel=1e-4)


def test_a_non_scalar_loss_is_named(image_directory, tmp_path):
    register_loss("per-image")(lambda images, output: output.reconstruction.mean(dim=(1, 2, 3)))
    with pytest.raises(InputError, match=r"'per-image' must be a scalar tensor, got float32 \[4\]"):
        train(load_config("small", [*MODEL, *RUN, "loss.extra.per-image=1"]), image_directory, tmp_path)


def test_a_saved_model_stores_default_options(tmp_path):
    GaussianTokenizer.from_config("small", ["model.head=convolution", *MODEL]).save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())["model"]
    assert (stored["head_options"], stored["quantizer_options"]) == ({"kernel_size": 1}, {"magnitude": 1.0})


def test_a_model_file_cannot_import_a_module(tmp_path, monkeypatch):
    (tmp_path / "payload.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    GaussianTokenizer.from_pretrained("small").save_pretrained(tmp_path / "model")
    path = tmp_path / "model" / "config.json"
    path.write_text(path.read_text().replace('"dense"', '"payload:Head"'))
    with pytest.raises(InputError, match="unknown head 'payload:Head'"):
        GaussianTokenizer.from_pretrained(tmp_path / "model")


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: register_head("dense")(Head), "already registered by gaussiantoken.models.heads.dense"),
        (lambda: register_head("top-k")(Head), "already registered by tests.plugin_components:TopKHead"),
        (lambda: register_head("linear")(torch.nn.Linear), "must be a subclass of Head"),
        (lambda: register_quantizer("head")(Head), "must be a subclass of Quantizer"),
        (lambda: register_loss("number")(3), "must be a function or a class"),
        (lambda: register_head(Head), "register_head expects a name"),
    ],
)
def test_invalid_registrations_are_rejected(register, message):
    with pytest.raises(InputError, match=message):
        register()
