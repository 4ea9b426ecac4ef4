import pytest
import torch

from gaussiantoken import EntropyCoder, GaussianTokenizer, InputError, load_config, train
from tests.helpers import MODEL_VARIANTS, assert_same_tokens, load_real_crops, read_logged_metric

RUN = ["train.batch_size=8", "train.steps=40", "train.log_every=1", "train.trackers=[]"]


def list_overrides(variant, *overrides):
    settings = [setting for setting in MODEL_VARIANTS[variant][1] if not setting.startswith("model.codebook_size")]
    return [*settings, "model.quantizer=fsq", *overrides]


def make_tokenizer(variant="dense", *overrides):
    return GaussianTokenizer.from_config(MODEL_VARIANTS[variant][0], list_overrides(variant, *overrides)).eval()


@pytest.mark.parametrize("levels", [[2], [3, 4], [8, 5, 5, 5]])
def test_every_index_is_reachable_with_its_own_code(levels):
    quantizer = make_tokenizer("dense", f"model.quantizer_options.levels={levels}").quantizer
    quantizer.project_in.weight.data = torch.eye(4)[: len(levels)]
    quantizer.project_in.bias.data.zero_()
    features, indices, losses = quantizer(torch.randn(1, 100_000, 4))
    assert indices.unique().tolist() == list(range(quantizer.codebook_size))
    assert len(quantizer.get_codes()[0].unique(dim=0)) == quantizer.codebook_size == torch.tensor(levels).prod()
    assert torch.equal(features, quantizer.lookup(indices))
    assert not losses


def test_saturated_features_give_valid_indices():
    quantizer = make_tokenizer().quantizer
    indices = quantizer(1e30 * torch.randn(1, 1000, 4)).indices
    assert indices.min() >= 0 and indices.max() < 1000


@pytest.mark.parametrize("variant", ["dense", "query", "discrete", "elastic", "grid"])
def test_tokens_round_trip_through_files(variant, tmp_path):
    make_tokenizer(variant).save_pretrained(tmp_path)
    tokenizer, images = GaussianTokenizer.from_pretrained(tmp_path), load_real_crops()[:1]
    tokens, coder = tokenizer.encode(images), EntropyCoder(tokenizer)
    assert tokens.codebook_size == len(tokenizer.codebook) == 1000
    assert_same_tokens(coder.decompress(coder.compress(tokens)), tokens.compact())
    torch.testing.assert_close(tokenizer.decode(tokens), tokenizer(images).reconstruction.clamp(-1, 1))


def test_latents_round_trip():
    tokenizer = make_tokenizer()
    tokens = tokenizer.encode(load_real_crops())
    assert torch.equal(tokenizer.from_latents(tokenizer.to_latents(tokens)).indices, tokens.indices)


def test_token_id_depends_on_the_levels_but_not_on_the_dtype():
    tokenizer, other = make_tokenizer(), make_tokenizer("dense", "model.quantizer_options.levels=5,8,5,5")
    other.load_state_dict(tokenizer.state_dict())
    assert other.token_id != tokenizer.token_id == tokenizer.bfloat16().token_id


def test_training_reduces_the_loss_and_decoder_tuning_keeps_the_tokens(image_directory, tmp_path):
    train(
        load_config("small", list_overrides("dense", *RUN, "train.optimizer=adamw")), image_directory, tmp_path / "run"
    )
    losses = read_logged_metric(tmp_path / "run", "train/l2")
    assert losses[40] < 0.7 * losses[1]
    tuning = [f"train.init_from={tmp_path / 'run'}", "train.decoder_only=true", *RUN, "train.steps=3"]
    train(load_config("small", tuning), image_directory, tmp_path / "tuned")
    original, tuned = (GaussianTokenizer.from_pretrained(tmp_path / name) for name in ("run", "tuned"))
    assert_same_tokens(tuned.encode(load_real_crops()), original.encode(load_real_crops()))
    assert original.quantizer.usage.mean() == pytest.approx(1) and original.quantizer.usage.max() > 2


@pytest.mark.parametrize(
    ("variant", "override", "message"),
    [
        ("dense", "model.quantizer_options.levels=[1]", "quantizer_options: levels.0=1"),
        ("dense", "model.quantizer_options.levels=[1024,1025]", "at most 1,048,576"),
        ("dense", "model.rotation_trick=false", "rotation_trick has no effect"),
        ("grid", "model.codes_per_cell=2", "not residual"),
    ],
)
def test_invalid_settings_are_named(variant, override, message):
    with pytest.raises(InputError, match=message):
        make_tokenizer(variant, override)


def test_an_atlas_is_rejected():
    with pytest.raises(InputError, match="atlas needs an idempotent quantizer"):
        make_tokenizer("elastic").encode_atlas(load_real_crops())
