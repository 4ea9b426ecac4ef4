"""The Muon optimizer (Jordan et al., 2024)."""

import torch
from torch import Tensor, nn

NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5
MUON_MOMENTUM = 0.95
MUON_UPDATE_RMS = 0.2  # about that of AdamW, so that both take one learning rate (arXiv 2502.16982)


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` close to 1 with a Newton-Schulz iteration."""
    is_tall, (a, b, c) = matrix.shape[0] > matrix.shape[1], NEWTON_SCHULZ_COEFFICIENTS
    x = (matrix.T if is_tall else matrix) / matrix.norm().clamp(min=1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x


class GuardedMuon(torch.optim.Optimizer):
    """Muon with Nesterov momentum. Unlike `torch.optim.Muon`, it takes convolutions and can skip a step."""

    @torch.no_grad()
    def apply_update(self, learning_rate: float, accept: Tensor) -> None:
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is None:
                continue
            gradient = torch.where(accept, parameter.grad, 0)
            momentum = self.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))
            momentum.copy_(torch.where(accept, momentum.lerp(gradient, 1 - MUON_MOMENTUM), momentum))
            direction = orthogonalize_matrix(gradient.lerp(momentum, MUON_MOMENTUM).flatten(1))
            update = MUON_UPDATE_RMS * max(direction.shape) ** 0.5 * direction.reshape(parameter.shape)
            parameter.sub_(
                update.add_(parameter, alpha=self.defaults["weight_decay"]).mul_(accept), alpha=learning_rate
            )


def list_weight_matrices(model: nn.Module) -> list[Tensor]:
    """Return the weights that Muon updates: those of all convolutions and linear layers.

    The first and last layers gain the most, because the correlations among pixels make their gradients ill-conditioned.
    """
    return [layer.weight for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
