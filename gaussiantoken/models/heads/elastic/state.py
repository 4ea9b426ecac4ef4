"""The values that pass between the rounds of the elastic head."""

from typing import NamedTuple

from torch import Tensor

# The first slot is occupied from the start in one cell of each 2 x 2 block. The policy fills the others.
ADDITIONS_PER_CELL = 4
SLOT_COUNT = 1 + ADDITIONS_PER_CELL
EMPTY = 1 << 30  # the insertion order of a slot without a Gaussian


class SlotState(NamedTuple):
    """Every slot of every encoder cell. Empty slots hold zeros."""

    logits: Tensor  # [B, h, w, SLOT_COUNT, 5]: the summed updates of x, y, scale, anisotropy and rotation
    features: Tensor  # [B, h, w, SLOT_COUNT, D]: set when a Gaussian is added
    insertion_order: Tensor  # int32 [B, h, w, SLOT_COUNT]: how many Gaussians were added before this one

    @property
    def grid_size(self) -> tuple[int, int]:
        return self.logits.shape[1], self.logits.shape[2]

    @property
    def occupied_mask(self) -> Tensor:
        return self.insertion_order < EMPTY

    @property
    def counts(self) -> Tensor:
        return self.occupied_mask.sum(dim=(1, 2, 3))

    def select_images(self, selection: Tensor) -> "SlotState":
        return SlotState(*(part[selection] for part in self))

    def crop_cells(self, rows: slice, columns: slice) -> "SlotState":
        return SlotState(*(part[:, rows, columns] for part in self))


class DensificationProposal(NamedTuple):
    """The part of a round that does not depend on how many Gaussians it adds."""

    state: SlotState
    hidden: Tensor  # [B, h, w, E]
    predicted_gains: Tensor  # [B, h, w, ADDITIONS_PER_CELL]
    priorities: Tensor  # [B, h, w, ADDITIONS_PER_CELL]

    def select_images(self, selection: Tensor) -> "DensificationProposal":
        return DensificationProposal(self.state.select_images(selection), *(part[selection] for part in self[1:]))
