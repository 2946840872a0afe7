"""Results that go to other places than their own: a slice of a cache, or a table's rows at given positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer, Gather, Load, accessed, substitute
from torch_autosched.lowering.ir.index import Index, Var

WRITE_REDUCERS = ("add", "mul", "max", "min")


def has_atomic(reducer: str, dtype: DType) -> bool:
    return reducer != "mul" and dtype.bits >= 32


@dataclass(frozen=True)
class Write:
    """Element `axes` of the output `source` is stored at `place`. The rest of that destination keeps its values.

    The destination is an input, or a result that an earlier kernel has filled.

    `source` has no memory of its own, but to a schedule it is an output like any other. So the loops run over what is
    written, however large the destination is, and no primitive knows of writes. Only the store's address differs.

    With a `reducer`, each element is combined with what its place holds. Elements that have one place arrive there in
    any order, unless they go `in_order`, which is that of their indices.
    """

    source: Buffer
    axes: tuple[Var, ...]
    place: Load | Gather
    reducer: str | None = None
    in_order: bool = False

    @property
    def destination(self) -> Buffer:
        return accessed(self.place).buffer

    @property
    def colliding_dims(self) -> tuple[int, ...]:
        """Those along which two of the source's elements may have one place."""
        told_apart = {index.as_var for index in accessed(self.place).indices}
        dims = (dim for dim, axis in enumerate(self.axes) if axis.extent > 1 and axis not in told_apart)
        return tuple(dims) if isinstance(self.place, Gather) else ()

    def place_of(self, element: Sequence[Index]) -> Load | Gather:
        place = substitute(self.place, dict(zip(self.axes, element)))
        assert isinstance(place, Load | Gather)
        return place
