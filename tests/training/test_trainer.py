"""Single training steps, run in the test process."""

import copy
from itertools import product

import pytest
import torch

from gaussiantoken import GaussianTokenizer
from gaussiantoken.config.loader import load_config
from gaussiantoken.evaluation.pretrained import load_lpips
from gaussiantoken.images.image_io import stack_pixels
from gaussiantoken.training.performance import choose_precision, should_compile
from gaussiantoken.training.schedule import Schedule, get_ema_decay
from gaussiantoken.training.trainer import Trainer
from gaussiantoken.utils.distributed import DistributedContext
from tests.helpers import (
    GAN_OVERRIDES,
    MODEL_VARIANTS,
    assert_same_state,
    compute_relative_error,
    flatten_tensors,
    forbid_host_reads,
    make_quick_config,
    make_test_image,
)

PIXELS = stack_pixels([make_test_image(seed) for seed in range(8)])


def make_trainer(config, lpips=None):
    torch.manual_seed(0)
    return Trainer(
        config,
        Schedule.from_config(config, image_count=100),
        GaussianTokenizer(config.model),
        lpips,
        DistributedContext(),
    )


def record_gradients(optimizer):
    """Return a list to which each step of `optimizer` appends the flattened gradient."""
    gradients = []
    optimizer.adam.register_step_pre_hook(
        lambda *_: gradients.append(torch.cat([parameter.grad.flatten() for parameter in optimizer.parameters]))
    )
    return gradients


def test_paper_preset_schedule_has_the_published_step_counts():
    schedule = Schedule.from_config(load_config("cifar100"), image_count=384 * 100)
    assert schedule == Schedule(steps=3000, warmup_steps=100, gan_start=500)


def test_default_learning_rate_is_a_warmup_then_a_cosine_decay():
    schedule = Schedule(steps=3000, warmup_steps=100, gan_start=500)
    config = load_config("cifar100", ["train.schedule=default"]).train
    learning_rates = [schedule.get_learning_rate(step, config) for step in (0, 100, 1550, 3000)]
    assert learning_rates == pytest.approx([1e-6, 2e-4, 1e-4, 0])


def test_ema_decay_increases_to_its_maximum():
    assert (get_ema_decay(0, 0.999), get_ema_decay(10**5, 0.999)) == (0.1, 0.999)


def test_configured_precision_overrides_the_launcher(monkeypatch):
    cpu = torch.device("cpu")
    assert choose_precision("auto", cpu) == "fp32"
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    assert (choose_precision("auto", cpu), choose_precision("bf16", cpu)) == ("fp16", "bf16")


@pytest.mark.parametrize("variant", MODEL_VARIANTS)
def test_steps_update_every_parameter(variant, vgg_file):
    preset, overrides = MODEL_VARIANTS[variant]
    loss_overrides = [
        "loss.lpips=1",
        "loss.gan=0.1",
        "loss.gan_start=0",
        "loss.adaptive_gan=true",
        "loss.discriminator_width=4",
    ]
    trainer = make_trainer(
        load_config(preset, [*overrides, *loss_overrides, "train.steps=3", "train.weight_decay=0"]),
        load_lpips(vgg_file, ""),
    )
    initial_parameters = copy.deepcopy(dict(trainer.tokenizer.named_parameters()))
    for step in range(3):
        metrics, accepted = trainer.step(step, PIXELS[:2])
        assert accepted and {"l1", "lpips", "commitment", "gan", "hinge", "lecam"} <= metrics.keys()
    assert [
        name
        for name, parameter in trainer.tokenizer.named_parameters()
        if torch.equal(parameter, initial_parameters[name])
    ] == []


def record_accumulated_steps(gan_weight):
    """Run two steps with an accumulation of 4. Return the encoder's pass count and both networks' gradients."""
    trainer = make_trainer(make_quick_config(f"loss.gan={gan_weight}", "loss.gan_start=0", "train.accumulation=4"))
    passes = []
    trainer.tokenizer.encoder.register_forward_hook(lambda *_: passes.append(1))
    gradients = record_gradients(trainer.optimizer), record_gradients(trainer.discriminator_optimizer)
    for step in range(2):
        trainer.step(step, PIXELS)
    return len(passes), *gradients


def test_accumulation_updates_each_network_once_per_step():
    pass_count, tokenizer_gradients, discriminator_gradients = record_accumulated_steps(0.1)
    assert (pass_count, len(tokenizer_gradients), len(discriminator_gradients)) == (8, 2, 2)


def test_generator_loss_does_not_reach_the_discriminator_gradient():
    _, tokenizer_gradients, discriminator_gradients = zip(*map(record_accumulated_steps, (0.1, 100)), strict=True)
    assert not torch.equal(tokenizer_gradients[0][0], tokenizer_gradients[1][0])
    assert torch.equal(discriminator_gradients[0][0], discriminator_gradients[1][0])


def test_gan_loss_does_not_update_the_tokenizer_before_gan_start():
    without_gan, with_gan = (
        make_trainer(make_quick_config()),
        make_trainer(make_quick_config("loss.gan=0.1", "loss.gan_start=0.5")),
    )
    for step in range(4):
        for trainer in (without_gan, with_gan):
            trainer.step(step, PIXELS)
        assert torch.equal(
            without_gan.tokenizer.decoder.conv_out.weight, with_gan.tokenizer.decoder.conv_out.weight
        ) == (step < 3)


def test_accumulation_with_activation_checkpointing_preserves_the_gradient():
    gradients = []
    for overrides in ([], ["train.accumulation=4", "train.activation_checkpointing=true"]):
        trainer = make_trainer(make_quick_config(*overrides))
        gradients.append(record_gradients(trainer.optimizer))
        trainer.step(0, PIXELS)
    assert compute_relative_error(gradients[1][0], gradients[0][0]) < 1e-3


def test_commitment_gradient_is_linear_in_its_weight():
    encoder_gradients = []
    for weight in (0, 1, 2):
        trainer = make_trainer(make_quick_config(f"loss.commitment={weight}", "train.clip_norm=null"))
        gradients, encoder_parameter_count = (
            record_gradients(trainer.optimizer),
            sum(map(torch.numel, trainer.tokenizer.encoder.parameters())),
        )
        trainer.step(0, PIXELS)
        encoder_gradients.append(gradients[0][:encoder_parameter_count])
    assert (encoder_gradients[1] - encoder_gradients[0]).norm() > 1e-3 and compute_relative_error(
        encoder_gradients[2] - encoder_gradients[0], 2 * (encoder_gradients[1] - encoder_gradients[0])
    ) < 1e-3


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("is_adaptive", [False, True])
def test_gan_start_causes_no_overflow_or_collapse(precision, is_adaptive):
    overrides = [
        f"train.precision={precision}",
        f"loss.adaptive_gan={is_adaptive}",
        "loss.gan=0.1",
        "loss.gan_start=0.6",
        "train.optimizer=adamw",  # the paper's
    ]
    trainer, errors, accepted_count = make_trainer(make_quick_config(*overrides, "train.steps=200", "loss.l1=1")), [], 0
    for step in range(200):
        metrics, accepted = trainer.step(step, PIXELS[:2])
        assert all(metrics[name].isfinite() for name in ("total", "discriminator"))
        errors.append(float(metrics["l1"]))
        accepted_count += int(accepted)
    # A collapsed decoder outputs a constant image, and the best constant image has this L1 error.
    collapse_error = float((PIXELS[0] / 127.5 - PIXELS[1] / 127.5).abs().mean() / 2)
    assert accepted_count > 190 and max(errors[120:]) < collapse_error and errors[-1] < collapse_error / 2


@pytest.mark.parametrize("nan_source", ["encoder", "decoder", "gradient"])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_non_finite_step_leaves_the_state_unchanged(nan_source, optimizer):
    trainer = make_trainer(make_quick_config(*GAN_OVERRIDES, "train.average_decay=0", f"train.optimizer={optimizer}"))
    for step in range(3):
        trainer.step(step, PIXELS)
    expected = copy.deepcopy(trainer.state_dict())
    if nan_source == "gradient":  # the discriminator's gradient stays finite, so it steps
        hook = trainer.tokenizer.decoder.conv_in.weight.register_hook(lambda gradient: gradient * torch.inf)
        expected = {name: expected[name] for name in ("tokenizer", "average", "optimizer")}
    else:
        hook = getattr(trainer.tokenizer, nan_source).register_forward_hook(
            lambda module, inputs, output: output * torch.nan
        )
    assert not trainer.step(3, PIXELS)[1]
    assert_same_state({name: trainer.state_dict()[name] for name in expected}, expected)
    hook.remove()
    assert trainer.step(4, PIXELS)[1]
    assert all(tensor.isfinite().all() for tensor in flatten_tensors(trainer.state_dict()).values())


def test_ema_copies_only_restarted_codes():
    trainer = make_trainer(make_quick_config())
    trainer.step(0, PIXELS)
    codebook = trainer.tokenizer.quantizer.levels[0]
    codebook.codes[5], codebook.usage[5] = 1000, 0
    trainer.step(1, PIXELS)
    ema_codes = trainer.ema.model.codebook
    assert torch.equal(ema_codes[5], codebook.codes[5]) and not torch.equal(ema_codes, codebook.codes)


@pytest.mark.parametrize("variant", MODEL_VARIANTS)
def test_step_does_not_read_tensor_values_on_the_host(variant):
    preset, overrides = MODEL_VARIANTS[variant]
    loss_overrides = ["loss.lpips=0", "loss.gan=0.1", "loss.gan_start=0", "loss.discriminator_width=4"]
    trainer = make_trainer(load_config(preset, [*overrides, *loss_overrides, "train.steps=3"]))
    for step in range(2):  # a codebook reads `usage` until it has observed its k-means initialization
        trainer.step(step, PIXELS[:2])
    with forbid_host_reads():
        _, accepted = trainer.step(2, PIXELS[:2])
    assert accepted


HOST_READS = {
    "item": lambda values: values[0].item(),
    "bool": lambda values: bool(values[0]),
    "tolist": lambda values: values.tolist(),
    "cpu": lambda values: values.cpu(),
    "boolean_index": lambda values: values[values > 0],
    "boolean_assignment": lambda values: values.index_put((values > 0,), torch.ones(3)),
    "unique": lambda values: torch.unique(values),
    "nonzero": lambda values: torch.nonzero(values),
    "bincount": lambda values: values.long().bincount(),
    "equal": lambda values: torch.equal(values, values),
}


@pytest.mark.parametrize("operation", HOST_READS)
def test_forbid_host_reads_detects_the_operation(operation):
    with pytest.raises(AssertionError, match="host read"), forbid_host_reads():
        HOST_READS[operation](torch.arange(4.0))


def test_compilation_is_the_default_only_on_a_bf16_gpu(monkeypatch):
    pytest.importorskip("triton")
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    cases = [([], gpu), (["train.compile=true"], cpu), ([], cpu), (["loss.adaptive_gan=true"], gpu)]
    actual = [should_compile(load_config("cifar100", overrides), device) for overrides, device in cases]
    assert actual == [True, True, False, False]


@pytest.mark.parametrize("variant", ["dense", "query"])
def test_compiled_step_has_two_full_graphs_without_recompilation(variant, vgg_file, monkeypatch):
    preset, overrides = MODEL_VARIANTS[variant]
    all_overrides = [*overrides, *GAN_OVERRIDES, "loss.lpips=1", "loss.discriminator_width=4", "train.steps=4"]
    graphs, original_compile = [], torch.compile

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(
        torch,
        "compile",
        lambda module, **options: original_compile(module, backend=record_graph, fullgraph=True, **options),
    )
    total_losses = []
    for compiled in (False, True):  # the three steps cross gan_start
        trainer = make_trainer(
            load_config(preset, [*all_overrides, f"train.compile={compiled}"]), load_lpips(vgg_file, "")
        )
        total_losses.append([float(trainer.step(step, PIXELS[:2])[0]["total"]) for step in range(3)])
    assert len(graphs) == 2 and total_losses[1] == pytest.approx(total_losses[0], rel=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("variant", "precision", "compiled"), [*product(MODEL_VARIANTS, ["bf16", "fp16"], [False]), ("dense", "bf16", True)]
)
def test_cuda_step_does_not_synchronize(variant, precision, compiled, vgg_file):
    preset, overrides = MODEL_VARIANTS[variant]
    performance_overrides = [f"train.precision={precision}", f"train.compile={compiled}"]
    config = load_config(
        preset, [*overrides, *performance_overrides, "loss.lpips=1", "loss.gan=0.1", "loss.gan_start=0"]
    )
    trainer, pixels = make_trainer(config, load_lpips(vgg_file, "")), PIXELS.cuda()
    trainer.tokenizer.head.backend = "triton"  # only the pursuit head reads it
    for step in range(10):
        trainer.step(step, pixels)
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics, _ = trainer.step(10, pixels)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics["total"].isfinite()
