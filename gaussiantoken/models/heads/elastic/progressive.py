"""Inference of the elastic head: run rounds up to a count, or up to a PSNR."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from gaussiantoken.models.heads.base import HeadOutput
from gaussiantoken.models.heads.elastic.refinement import IterativeRefiner
from gaussiantoken.models.heads.elastic.state import DensificationProposal, SlotState
from gaussiantoken.models.rate_control import compute_decoded_psnr

# PSNR is not monotonic in the count, so a search ends only after this many consecutive counts miss the target.
MAX_CONSECUTIVE_MISSES = 3


def truncate_budgets(budgets: list[int], count: int) -> list[int]:
    """Return the count after each of the rounds that lead to `count`."""
    last_budget = min(budget for budget in budgets if budget >= count)
    return [min(budget, count) for budget in budgets if budget <= last_budget]


class RoundGroup(NamedTuple):
    """The rounds that lead to any count in (`start_count`, `max_count`]. Only the first adds Gaussians."""

    start_count: int
    max_count: int
    round_count: int


class ProgressiveEncoder:
    """Encodes a batch by running the rounds in order of increasing count. It computes no parameter gradients."""

    def __init__(self, refiner: IterativeRefiner, state: SlotState, images: Tensor, budgets: list[int]) -> None:
        self.refiner, self.images, self.min_count = refiner, images, budgets[0]
        round_counts = Counter(budgets)
        self.groups = [RoundGroup(start, stop, round_counts[stop]) for start, stop in pairwise(round_counts)]
        self.state = self._refine_at_fixed_count(state, images, self.min_count, round_counts[self.min_count] - 1)

    def refine_to_counts(self, counts: Tensor | None) -> Iterator[None]:
        """Bring the images to `counts` [B], or to the largest count. Yields initially and after each group."""
        yield
        for group in self.groups:
            targets = torch.full_like(self.state.counts, group.max_count) if counts is None else counts
            if len(indices := (targets > group.start_count).nonzero()[:, 0]):
                self._refine_group(group, indices, targets[indices].clamp(max=group.max_count))
                yield

    def refine_to_psnr(self, psnr: float) -> Tensor:
        """Give each image the fewest Gaussians that reach `psnr`. Returns the mask of the images that stay below."""
        below_target = self._measure_psnr(self.state, self.images) < psnr
        for group in self.groups:
            if len(indices := below_target.nonzero()[:, 0]):
                below_target[indices] = self._search_group(group, indices, psnr)
        return below_target

    def gather_tokens(self) -> tuple[HeadOutput, Tensor]:
        """Return the current tokens and their insertion order [B, K]."""
        head, state = self.refiner.head, self.state
        slots, parameters = head.gather_active_slots(state, max(state.counts.tolist(), default=self.min_count))
        return head.to_tokens(state, slots, parameters), state.insertion_order.flatten(1).gather(1, slots).long()

    def _refine_group(self, group: RoundGroup, indices: Tensor, counts: Tensor) -> None:
        """Bring the images at `indices` to `counts`. Returning frees the proposal before the next group allocates."""
        proposal = self._propose_additions(group, indices)
        self._store_rows(indices, self._densify_state(group, proposal, self.images[indices], counts))

    def _search_group(self, group: RoundGroup, indices: Tensor, psnr: float) -> Tensor:
        """Try the group's largest count. For the images that reach `psnr`, bisect, and then probe lower counts."""
        proposal, images = self._propose_additions(group, indices), self.images[indices]

        def try_counts(rows: Tensor, counts: Tensor) -> Tensor:
            state = self._densify_state(group, proposal.select_images(rows), images[rows], counts)
            reached = self._measure_psnr(state, images[rows]) >= psnr
            accepted = reached | (counts == group.max_count)
            self._store_rows(indices[rows][accepted], state.select_images(accepted))
            return reached

        low, high = torch.full_like(indices, group.start_count), torch.full_like(indices, group.max_count)
        below_target = ~try_counts(torch.arange(len(indices), device=indices.device), high)
        miss_counts = torch.ones_like(indices)  # after the bisection: the counts directly below `high` that miss
        while True:
            is_bisecting = high > low + 1
            counts = torch.where(is_bisecting, (low + high) // 2, high - miss_counts - 1)
            is_active = is_bisecting | (miss_counts < MAX_CONSECUTIVE_MISSES)
            rows = (~below_target & (counts > group.start_count) & is_active).nonzero()[:, 0]
            if not len(rows):
                return below_target
            reached = torch.zeros_like(below_target).index_put((rows,), try_counts(rows, counts[rows]))
            missed = torch.zeros_like(below_target).index_put((rows,), ~reached[rows])
            high = torch.where(reached, counts, high)
            low = torch.where(missed & is_bisecting, counts, low)
            miss_counts = torch.where(reached & ~is_bisecting, 0, miss_counts + (missed & ~is_bisecting))

    def _propose_additions(self, group: RoundGroup, indices: Tensor) -> DensificationProposal:
        state = self.state.select_images(indices)
        return self.refiner.render_and_propose(state, self.images[indices], group.start_count)

    def _densify_state(
        self, group: RoundGroup, proposal: DensificationProposal, images: Tensor, counts: Tensor
    ) -> SlotState:
        max_count = int(counts.max())
        state = self.refiner.update_slots(proposal, counts, max_count)
        return self._refine_at_fixed_count(state, images, max_count, group.round_count - 1)

    def _refine_at_fixed_count(self, state: SlotState, images: Tensor, max_count: int, round_count: int) -> SlotState:
        for _ in range(round_count):
            state = self.refiner.update_slots(
                self.refiner.render_and_propose(state, images, max_count), state.counts, max_count
            )
        return state

    def _store_rows(self, indices: Tensor, state: SlotState) -> None:
        for destination, source in zip(self.state, state, strict=True):
            destination[indices] = source

    def _measure_psnr(self, state: SlotState, images: Tensor) -> Tensor:
        max_count = max(state.counts.tolist(), default=1)
        rendered = self.refiner.render_state(state, images, max_count, needs_gradients=False)
        return compute_decoded_psnr(rendered.output.reconstruction, images)
