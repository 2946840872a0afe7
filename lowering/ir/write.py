"""Results that go into an input, in place: a slice of a cache, or its rows at given positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch_autosched.lowering.ir.expr import Buffer, Gather, Load, accessed, substitute
from torch_autosched.lowering.ir.index import Index, Var


@dataclass(frozen=True)
class Write:
    """Element `axes` of the output `source` is stored at `place`. The rest of that input keeps its values.

    `source` has no memory of its own, but to a schedule it is an output like any other. So the loops run over what is
    written, however large the destination is, and no primitive knows of writes. Only the store's address differs.
    Where several elements have one place, any of them may be left there.
    """

    source: Buffer
    axes: tuple[Var, ...]
    place: Load | Gather

    @property
    def destination(self) -> Buffer:
        return accessed(self.place).buffer

    def place_of(self, element: Sequence[Index]) -> Load | Gather:
        place = substitute(self.place, dict(zip(self.axes, element)))
        assert isinstance(place, Load | Gather)
        return place
