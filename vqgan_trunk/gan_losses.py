"""Adversarial losses. All take the discriminator's logits, [B, 1, h, w]."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def compute_hinge_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    return 0.5 * (F.relu(1 - real_logits).mean() + F.relu(1 + fake_logits).mean())


def compute_generator_loss(fake_logits: Tensor) -> Tensor:
    """Return the non-saturating loss on each image's mean logit."""
    return F.softplus(-fake_logits.flatten(1).mean(dim=1)).mean()


def compute_adaptive_weight(
    reconstruction_loss: Tensor, adversarial_loss: Tensor, last_weight: Tensor, scale: Tensor | float = 1.0
) -> Tensor:
    """Return the factor that equalizes the gradient norms of both losses at `last_weight` (VQGAN, equation 7).

    `scale` is the loss scale, without which fp16 gradients underflow.
    """
    reconstruction_norm, adversarial_norm = (
        torch.autograd.grad(scale * loss, last_weight, retain_graph=True)[0].norm() / scale
        for loss in (reconstruction_loss, adversarial_loss)
    )
    return (reconstruction_norm / (adversarial_norm + 1e-4)).clamp(max=1e4)


class LeCam(nn.Module):
    """LeCam regularization: anchor real and fake logits to each other's EMA (Tseng et al., 2021, arXiv 2104.03310)."""

    running_means: Tensor  # [2]: real, fake

    def __init__(self, decay: float = 0.999) -> None:
        super().__init__()
        self.decay = decay
        self.register_buffer("running_means", torch.zeros(2))

    def forward(self, real_logits: Tensor, fake_logits: Tensor) -> Tensor:
        real_mean, fake_mean = self.running_means
        return F.relu(real_logits - fake_mean).square().mean() + F.relu(real_mean - fake_logits).square().mean()

    @torch.no_grad()
    def update(self, real_mean: Tensor, fake_mean: Tensor, is_valid: Tensor) -> None:
        """Update the EMAs with one step's mean logits, if the boolean scalar `is_valid` is true."""
        updated_means = self.running_means.lerp(torch.stack([real_mean, fake_mean]), 1 - self.decay)
        self.running_means.copy_(torch.where(is_valid, updated_means, self.running_means))
