"""The baseline for a step's speed: this library's modules in a training step structured like the paper's code."""

import copy

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.splatting import wrap_per_image
from benchmarks.timing import Workload
from gaussiantoken import GaussianTokenizer, splat
from gaussiantoken.config.schema import Config
from gaussiantoken.models.quantizers.base import Assignments
from gaussiantoken.utils.pixels import to_float
from vqgan_trunk.discriminator import PatchDiscriminator
from vqgan_trunk.gan_losses import LeCam, compute_generator_loss, compute_hinge_loss
from vqgan_trunk.lpips import LPIPS


def make_reference_step(config: Config, pixels: Tensor, device: torch.device) -> Workload:
    """Return an eager, channels-first fp16 step: a splat per image, LPIPS for both optimizers, a per-tensor EMA.

    It uses this library's splat kernel and quantizer. On a CPU, where fp16 is slow, it runs in float32.
    """
    model, lpips, discriminator, lecam = GaussianTokenizer(config.model), LPIPS(None), PatchDiscriminator(), LeCam()
    for network in (model, lpips, discriminator, lecam):
        network.to(device, memory_format=torch.contiguous_format)
    ema_model = copy.deepcopy(model)
    optimizers = [
        torch.optim.AdamW(network.parameters(), config.train.learning_rate) for network in (model, discriminator)
    ]
    use_fp16 = device.type == "cuda"
    scaler, loss_weights = torch.GradScaler(device.type, enabled=use_fp16), config.loss

    def step_optimizer(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    def run_step() -> None:
        images = to_float(pixels.to(device, non_blocking=True)).contiguous()
        with torch.autocast(device.type, torch.float16, enabled=use_fp16):
            features, geometry, *_ = model.head(model.encoder(images))
            with torch.autocast(device.type, enabled=False):
                quantized, indices, losses = model.quantizer(features.float())
                assignments = Assignments(features.detach().float(), indices)
                model.quantizer.update_state(assignments, accept=features.isfinite().all())
            reconstruction = model.decoder(wrap_per_image(splat)(*geometry, quantized, (config.model.map_size,) * 2))
            loss = F.l1_loss(reconstruction, images) + lpips(reconstruction, images).mean()
            loss = (
                loss
                + loss_weights.commitment * losses["commitment"]
                + loss_weights.gan * compute_generator_loss(discriminator(reconstruction))
            )
        step_optimizer(optimizers[0], loss)
        with torch.autocast(device.type, torch.float16, enabled=use_fp16):
            lpips(reconstruction, images)
            real_logits, fake_logits = discriminator(images), discriminator(reconstruction.detach())
            loss = compute_hinge_loss(real_logits, fake_logits) + loss_weights.lecam * lecam(real_logits, fake_logits)
        step_optimizer(optimizers[1], loss)
        with torch.no_grad():
            for ema_parameter, parameter in zip(ema_model.parameters(), model.parameters(), strict=True):
                ema_parameter.sub_(0.001 * (ema_parameter - parameter))

    return run_step
