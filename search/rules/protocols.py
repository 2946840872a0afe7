"""What a rule and a post-processor are, and the order in which rules run."""

from __future__ import annotations

from enum import Enum
from typing import Protocol

from torch_autosched.lowering.schedule.instruction import BlockRV
from torch_autosched.lowering.schedule.schedule import Schedule


class Rule(Protocol):
    def apply(self, sch: Schedule, block: BlockRV) -> list[Schedule]:
        """The ways to schedule an untouched block, likeliest first; `[sch]` if the rule does not apply."""


class Postproc(Protocol):
    def apply(self, sch: Schedule) -> bool:
        """Finish the schedule, with any primitives, and return whether it is worth measuring."""


class Phase(Enum):
    """A target has at most one rule for each. They run in this order, and each gets the blocks that are left."""

    LAYERS = "layers that the search of a graph has put into one task"
    CHAINS = "products that feed each other, as in attention"
    INLINING = "elementwise blocks that need not be stored"
    TRANSFORMS = "products that another algorithm does with less arithmetic"
    CONTRACTIONS = "matrix products, and whatever is shaped like one"
    WINDOWS = "small sliding windows that mix no channels"
    LONG_REDUCTIONS = "reductions with too few results to fill the machine"
    ROWS = "the other reductions, with what follows them row by row"
    SEQUENCES = "scans, and writes whose elements may have one place"
    ELEMENTWISE = "blocks that reduce nothing"

    @property
    def visits_consumers_first(self) -> bool:
        """Inlining a consumer may leave its producer with a single reader."""
        return self is Phase.INLINING
