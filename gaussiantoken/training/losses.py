"""The losses of the tokenizer and the discriminator for one forward pass."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gaussiantoken.config.registry import LOSSES
from gaussiantoken.config.schema import Config, LossConfig
from gaussiantoken.errors import InputError
from gaussiantoken.models.output import TokenizerOutput
from gaussiantoken.training.schedule import Phase
from gaussiantoken.utils.pixels import MSE_FLOOR
from gaussiantoken.utils.validation import describe_value
from vqgan_trunk.gan_losses import LeCam, compute_adaptive_weight, compute_generator_loss, compute_hinge_loss

Distance = Callable[[Tensor, Tensor], Tensor]  # between two batches of images, [B]
ExtraLoss = Callable[[Tensor, TokenizerOutput], Tensor]
BUILT_IN_TERMS = ("l1", "l2", "log_l2", "lpips", "commitment", "shape_commitment", "rounds", "policy")


class PassLosses(NamedTuple):
    tokenizer: Tensor
    discriminator: Tensor | None
    metrics: dict[str, Tensor]  # every unweighted term, for the log


class Objective:
    def __init__(
        self,
        config: Config,
        lpips: Distance | None,
        discriminator: nn.Module | None,
        lecam: LeCam,
        device: torch.device,
    ) -> None:
        self.config, self.lpips, self.discriminator, self.lecam = config.loss, lpips, discriminator, lecam
        auxiliary_weights = config.auxiliary_loss_weights
        self.weights = (
            auxiliary_weights | {name: getattr(config.loss, name) for name in BUILT_IN_TERMS} | config.loss.extra
        )
        registered = [name for name, weight in config.loss.extra.items() if weight and name not in auxiliary_weights]
        self.extra_losses = {name: _build_loss(name, config.loss, device) for name in registered}

    def __call__(
        self, images: Tensor, output: TokenizerOutput, phase: Phase, last_weight: Tensor, loss_scale: Tensor
    ) -> PassLosses:
        """LPIPS runs once, and the discriminator once on each batch: both networks' losses use the same logits."""
        config, reconstruction = self.config, output.reconstruction
        metrics = {"l1": F.l1_loss(reconstruction, images)}
        if config.l2:
            metrics["l2"] = F.mse_loss(reconstruction, images)
        if config.log_l2:
            metrics["log_l2"] = ((reconstruction - images).square().mean(dim=(1, 2, 3)) + MSE_FLOOR).log().mean()
        if self.lpips is not None and phase.is_perceptual:
            metrics["lpips"] = self.lpips(reconstruction, images).mean()
        metrics |= {name: compute_loss(images, output) for name, compute_loss in self.extra_losses.items()}
        distortion = self._sum_weighted(metrics)
        total = distortion + self._sum_weighted(output.losses) if output.losses else distortion
        metrics |= output.losses
        if self.discriminator is None or not phase.is_perceptual:
            return PassLosses(total, None, metrics | {"total": total})

        real = self.discriminator(images).float()
        fake = self.discriminator(reconstruction if phase.is_adversarial else reconstruction.detach()).float()
        metrics |= {
            "hinge": compute_hinge_loss(real, fake),
            "lecam": self.lecam(real, fake),
            "gan": compute_generator_loss(fake),
        }
        discriminator = metrics["hinge"] + config.lecam * metrics["lecam"]
        if phase.is_adversarial:
            gan = metrics["gan"]
            if config.adaptive_gan:
                with torch.autocast(images.device.type, enabled=False):
                    gan = gan * compute_adaptive_weight(distortion, gan, last_weight, loss_scale)
            total = total + config.gan * gan
        metrics |= {
            "total": total,
            "discriminator": discriminator,
            "real_logit": real.mean(),
            "fake_logit": fake.mean(),
        }
        return PassLosses(total, discriminator, metrics)

    def _sum_weighted(self, terms: Mapping[str, Tensor]) -> Tensor:
        for name, term in terms.items():
            if not isinstance(term, Tensor) or term.ndim:
                raise InputError(f"the loss {name!r} must be a scalar tensor, got {describe_value(term)}")
        return torch.stack([self.weights.get(name, 1.0) * term for name, term in terms.items()]).sum()


def _build_loss(name: str, config: LossConfig, device: torch.device) -> ExtraLoss:
    loss = LOSSES.get_component(name)
    if isinstance(loss, type):
        loss = loss(config.parse_options(name)) if hasattr(loss, "options_class") else loss()
    return loss.to(device).eval().requires_grad_(False) if isinstance(loss, nn.Module) else loss
