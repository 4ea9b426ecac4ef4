"""AdamW and Muon, which skip a non-finite step without a host synchronization."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gaussiantoken.config.schema import TrainConfig
from gaussiantoken.training.muon import GuardedMuon
from gaussiantoken.utils.compat import step_fused_optimizer


class GuardedOptimizer:
    """One network's optimizer, with its own loss scale under fp16. Muon updates `muon_parameters`, AdamW the others."""

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        config: TrainConfig,
        scale_loss: bool,
        muon_parameters: Iterable[Tensor] = (),
    ) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.clip_norm = config.clip_norm
        muon_weights = dict.fromkeys(parameter for parameter in muon_parameters if parameter.requires_grad)
        self.muon = GuardedMuon([*muon_weights], {"weight_decay": config.weight_decay}) if muon_weights else None
        adam_parameters = [parameter for parameter in self.parameters if parameter not in muon_weights]
        self.adam = torch.optim.AdamW(adam_parameters, betas=config.betas, weight_decay=config.weight_decay, fused=True)
        self.scaler = torch.GradScaler(self.parameters[0].device.type, init_scale=2.0**12, enabled=scale_loss)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        """Accumulate gradients in this network's parameters only."""
        self.scaler.scale(loss).backward(inputs=self.parameters, retain_graph=retain_graph)

    def step(self, learning_rate: float, loss_is_finite: Tensor) -> tuple[Tensor, Tensor]:
        """Update and clear the gradients. Returns whether the update was applied, and the gradient norm."""
        optimizers = [self.adam] if self.muon is None else [self.adam, self.muon]
        for optimizer in optimizers:
            self.scaler.unscale_(optimizer)
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None], foreach=None)
        accept = loss_is_finite & norm.isfinite()
        if self.clip_norm is not None:
            nn.utils.clip_grads_with_norm_(self.parameters, self.clip_norm, norm)
        self.adam.param_groups[0]["lr"] = learning_rate
        step_fused_optimizer(self.adam, accept)
        if self.muon is not None:
            self.muon.apply_update(learning_rate, accept)
        self.scaler.update()
        for optimizer in optimizers:
            optimizer.zero_grad()
        return accept, norm

    def state_dict(self) -> dict[str, Any]:
        state = {"adam": self.adam.state_dict(), "scaler": self.scaler.state_dict()}
        return state if self.muon is None else state | {"muon": self.muon.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adam.load_state_dict(state["adam"])
        if self.muon is not None:
            self.muon.load_state_dict(state["muon"])
        if state["scaler"]:  # empty unless the run was in fp16
            self.scaler.load_state_dict(state["scaler"])
