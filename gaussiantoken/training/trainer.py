"""The networks of a run, and one training step. A step never synchronizes with the device."""

import copy
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from gaussiantoken.config.schema import Config
from gaussiantoken.models.output import TokenizerOutput
from gaussiantoken.models.quantizers.base import Assignments
from gaussiantoken.models.tokenizer import GaussianTokenizer
from gaussiantoken.training.ema import ModelEMA
from gaussiantoken.training.losses import Distance, Objective
from gaussiantoken.training.muon import list_weight_matrices
from gaussiantoken.training.optimizer import GuardedOptimizer
from gaussiantoken.training.performance import DTYPES, autotune_convolutions, choose_precision, should_compile
from gaussiantoken.training.schedule import Schedule, get_ema_decay, get_step_seed
from gaussiantoken.utils.distributed import DistributedContext
from gaussiantoken.utils.pixels import to_float
from vqgan_trunk.blocks import checkpoint_activations
from vqgan_trunk.discriminator import PatchDiscriminator
from vqgan_trunk.gan_losses import LeCam
from vqgan_trunk.lpips import LPIPS


class _ReconstructionPass(nn.Module):
    """DistributedDataParallel only wraps `forward`, and the tokenizer's own would update the codebook at every pass."""

    def __init__(self, tokenizer: GaussianTokenizer) -> None:
        super().__init__()
        self.tokenizer = tokenizer

    def forward(self, images: Tensor) -> TokenizerOutput:
        return self.tokenizer.reconstruct(images)


class Trainer:
    def __init__(
        self,
        config: Config,
        schedule: Schedule,
        tokenizer: GaussianTokenizer,
        lpips: LPIPS | None,
        distributed: DistributedContext,
    ) -> None:
        self.config, self.schedule, self.distributed = config.train, schedule, distributed
        self.precision = choose_precision(config.train.precision, distributed.device)
        self.compiled = should_compile(config, distributed.device)
        self.tokenizer = tokenizer.to(distributed.device).train()
        self.ema = ModelEMA(tokenizer)
        if config.train.decoder_only:
            for module in (tokenizer.encoder, tokenizer.head, tokenizer.quantizer):
                module.requires_grad_(False).eval()
        if config.train.activation_checkpointing:
            checkpoint_activations(tokenizer)

        scale_loss = self.precision == "fp16"
        muon_weights = list_weight_matrices(tokenizer) if config.train.optimizer == "muon" else []
        self.optimizer = GuardedOptimizer(tokenizer.parameters(), config.train, scale_loss, muon_weights)
        self.lecam = LeCam().to(distributed.device)
        self._stateful: dict[str, Any] = {
            "tokenizer": tokenizer,
            "average": self.ema.model,
            "optimizer": self.optimizer,
        }
        reconstruction = _ReconstructionPass(tokenizer)
        if lpips is not None and self.precision != "fp32":
            # Autocast would cast these frozen weights again at every call. Validation keeps the float32 ones.
            lpips = copy.deepcopy(lpips.to(distributed.device))
            lpips.features.to(DTYPES[self.precision])
        distance: Distance | None = None if lpips is None else lpips.to(distributed.device)
        if self.compiled:
            # Validation calls the modules themselves, so its other shapes compile nothing. The discriminator stays
            # eager, because both losses backpropagate through one pass of it.
            reconstruction.compile(dynamic=False)
            distance = None if lpips is None else torch.compile(lpips, dynamic=False)
        self._networks = [distributed.wrap_data_parallel(reconstruction)]
        parallel_discriminator = None
        if config.loss.gan:
            self.discriminator = PatchDiscriminator(config.loss.discriminator_width)
            self.discriminator.to(distributed.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            self.discriminator_optimizer = GuardedOptimizer(self.discriminator.parameters(), config.train, scale_loss)
            self._stateful |= {"discriminator": self.discriminator, "lecam": self.lecam}
            self._stateful["discriminator_optimizer"] = self.discriminator_optimizer
            parallel_discriminator = distributed.wrap_data_parallel(self.discriminator)
            self._networks.append(parallel_discriminator)
        self.objective = Objective(config, distance, parallel_discriminator, self.lecam, distributed.device)

    def step(self, step: int, pixels: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Update everything once from this rank's uint8 images.

        Returns the metrics, equal on all ranks, and whether both optimizers applied their update.
        """
        self._seed_generators(step)
        uses_authors_schedule = self.config.schedule == "authors"
        if not (self.config.decoder_only or uses_authors_schedule):
            self.tokenizer.head.anneal(step / self.schedule.steps)
        metrics, assignments = self._accumulate_gradients(
            step, to_float(pixels.to(self.distributed.device, non_blocking=True))
        )

        learning_rate = self.schedule.get_learning_rate(step, self.config)
        accepted, metrics["gradient_norm"] = self.optimizer.step(learning_rate, metrics["total"].isfinite())
        restarted_masks = {}
        if not self.config.decoder_only:
            restarted_masks = self.tokenizer.quantizer.update_state(assignments, accepted)
            self.tokenizer.head.update_state(assignments, accepted)
            if restarted_masks:
                metrics["restart_rate"] = torch.cat([*restarted_masks.values()]).float().mean()
            if uses_authors_schedule and "mean_scale" in metrics:
                self.tokenizer.head.adapt_max_scale(metrics["mean_scale"], accepted)
        self.ema.update_weights(get_ema_decay(step, self.config.average_decay), restarted_masks)
        if "discriminator" in metrics:
            discriminator_stepped, _ = self.discriminator_optimizer.step(
                learning_rate, (metrics["discriminator"] + metrics["total"]).isfinite()
            )
            self.lecam.update(metrics["real_logit"], metrics["fake_logit"], discriminator_stepped)
            accepted = accepted & discriminator_stepped
        return metrics, accepted

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in self._stateful.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._stateful.items():
            part.load_state_dict(state[name])

    def load_discriminator(self, state: dict[str, Any]) -> None:
        """Load the discriminator and LeCam from another run's `state_dict`. Their optimizer keeps its own state."""
        self.discriminator.load_state_dict(state["discriminator"])
        self.lecam.load_state_dict(state["lecam"])

    def _accumulate_gradients(self, step: int, images: Tensor) -> tuple[dict[str, Tensor], Assignments]:
        """Return the metrics' means over all ranks, and this rank's code assignments."""
        pass_count, phase = self.config.accumulation, self.schedule.get_phase(step)
        last_weight = self.tokenizer.decoder.conv_out.weight
        loss_scale = self.optimizer.scaler.scale(images.new_ones(()))
        metric_rows, assignments = [], []
        for pass_number, micro_batch in enumerate(images.chunk(pass_count), start=1):
            with ExitStack() as stack:
                if pass_number < pass_count:  # ranks exchange gradients only after the last pass
                    for network in self._networks:
                        if isinstance(network, nn.parallel.DistributedDataParallel):
                            stack.enter_context(network.no_sync())
                stack.enter_context(autotune_convolutions())
                with torch.autocast(images.device.type, DTYPES[self.precision], enabled=self.precision != "fp32"):
                    output = self._networks[0](micro_batch)
                    losses = self.objective(micro_batch, output, phase, last_weight, loss_scale)
                if losses.discriminator is not None:
                    self.discriminator_optimizer.backward(
                        losses.discriminator / pass_count, retain_graph=phase.is_adversarial
                    )
                self.optimizer.backward(losses.tokenizer / pass_count)
            if output.geometry is not None:
                losses.metrics["mean_scale"] = output.geometry.scales.mean()
            metric_rows.append(torch.stack(list(losses.metrics.values())).detach())
            assignments.append(output.assignments)
        means = self.distributed.all_reduce_sum(torch.stack(metric_rows).mean(dim=0)) / self.distributed.world_size
        return dict(zip(losses.metrics, means, strict=True)), Assignments.concatenate(assignments)

    def _seed_generators(self, step: int) -> None:
        seed, device = get_step_seed(self.config.seed, step, self.distributed.rank), self.distributed.device
        # `torch.manual_seed` would also queue a call, with a traceback, for each kind of device that is not in use.
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(seed)
