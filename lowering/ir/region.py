"""Which elements of a buffer an access touches while the loops around it hold still."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import NamedTuple

from torch_autosched.lowering.collector import remembered
from torch_autosched.lowering.ir.expr import Load
from torch_autosched.lowering.ir.index import ZERO, Atom, Div, Index, Mod, Var, next_power_of_two, variables


@dataclass(frozen=True)
class Access:
    """Indices over loop variables, of which the `inner` ones (outermost first) sweep the region."""

    indices: tuple[Index, ...]
    inner: tuple[Var, ...]


@dataclass(frozen=True)
class Interval:
    """Along one dimension, every access is `origin` plus its own offset in `0..extent - 1`."""

    origin: Index
    extent: int
    offsets: tuple[Index, ...]


@dataclass(frozen=True)
class Region:
    """A set of elements that covers several accesses.

    A dimension has an interval if it is a plain range. After `fuse` and `split` a tile is not a box, and
    its dimensions are `tangled`: every access then indexes them alike, through its own `tangled_vars`.
    """

    intervals: Mapping[int, Interval]
    tangled: tuple[int, ...]
    tangled_vars: tuple[tuple[Var, ...], ...]


@remembered(1 << 12)
def cover(shape: tuple[int, ...], *accesses: Access) -> Region:
    intervals: dict[int, Interval] = {}
    tangled = []
    for dim in range(len(shape)):
        if interval := _interval([access.indices[dim].separate(access.inner) for access in accesses]):
            intervals[dim] = interval
        else:
            tangled.append(dim)

    swept = []
    patterns = set()
    for access in accesses:
        indices = [access.indices[dim] for dim in tangled]
        used = variables(indices)
        swept.append(inner := tuple(var for var in access.inner if var in used))
        anonymous = {var: Var(f"#{position}", var.extent).index for position, var in enumerate(inner)}
        patterns.add((len(inner), *(index.substitute(anonymous) for index in indices)))
    if len(patterns) == 1:
        return Region(intervals, tuple(tangled), tuple(swept))

    for dim in tangled:  # nothing in common: take these dimensions whole
        intervals[dim] = Interval(ZERO, shape[dim], tuple(access.indices[dim] for access in accesses))
    return Region(dict(sorted(intervals.items())), (), ((),) * len(accesses))


def _interval(parts: list[tuple[Index, Index] | None]) -> Interval | None:
    known = [part for part in parts if part is not None]
    if len(known) < len(parts) or len({outer for outer, _ in known}) > 1:
        return None
    low, high = min(inner.lo for _, inner in known), max(inner.hi for _, inner in known)
    return Interval(known[0][0] + low, high - low + 1, tuple(inner - low for _, inner in known))


@remembered(1 << 12)
def invert(load: Load, element: tuple[Index, ...]) -> Mapping[Var, Index] | None:
    """The values of its variables at which `load` reads `element`.

    None unless the load reads each element of its buffer for exactly one value of the variables that it
    uses, as permutations and reshapes do.
    """
    digits: dict[Var, list[tuple[int, int, Index]]] = {}
    for index, size, position in zip(load.indices, load.buffer.shape, element):
        if index.constant:
            return None
        terms = [term for term in reversed(index.terms) if term[0].hi]
        expected = 1
        for atom, coefficient in terms:
            digit = as_digit(atom)
            if digit is None or coefficient != expected:
                return None
            var, weight, radix = digit
            expected *= radix
            value = position // coefficient
            digits.setdefault(var, []).append((weight, radix, value if expected == size else value % radix))
        if expected != size:
            return None

    values = dict.fromkeys((var for var in load.vars if var.extent == 1), ZERO)
    for var, parts in digits.items():
        parts.sort(key=lambda part: part[0])
        radices = [radix for _, radix, _ in parts]
        weights = [prod(radices[:count]) for count in range(len(parts) + 1)]
        if weights != [*(weight for weight, _, _ in parts), var.extent]:
            return None
        values[var] = sum((value * weight for weight, _, value in parts), ZERO)
    return values


def as_digit(atom: Atom) -> tuple[Var, int, int] | None:
    """`(v, weight, radix)` if the atom is `v // weight % radix`."""
    match atom:
        case Var():
            return atom, 1, atom.extent
        case Div(Index(((Var() as var, 1),), 0), weight) if var.extent % weight == 0:
            return var, weight, var.extent // weight
        case Mod(Index(((inner, 1),), 0), radix) if (digit := as_digit(inner)) and digit[2] % radix == 0:
            return digit[0], digit[1], radix
    return None


def is_one_to_one(index: Index, swept: Sequence[Var]) -> bool:
    """Whether `index` provably differs for any two settings of the `swept` variables."""
    steps: Mapping[Var, int] = {var: abs(index.stride(var) or 0) for var in swept}
    reach = 0
    for var in sorted(swept, key=steps.__getitem__):
        if steps[var] <= reach:
            return False
        reach += steps[var] * (var.extent - 1)
    return True


class HalfRead(NamedTuple):
    """Lanes along `var` are paired with those `distance` away. Both read the lower lane of the two, or the upper."""

    var: Var
    distance: int
    is_upper: bool

    @property
    def lane(self) -> Index:
        pair, within_half = self.var.index // (2 * self.distance), self.var.index % self.distance
        return (pair * 2 + self.is_upper) * self.distance + within_half


def half_read(store: Load, load: Load, lanes: Iterable[Var]) -> HalfRead | None:
    """If `load` reads the tile of `store` in that way, as a rotary embedding reads the halves of a head."""
    units = {var: ZERO for var in store.vars | load.vars if var.extent == 1}
    store, load = store.substitute(units), load.substitute(units)
    for var in (var for var in lanes if var.extent == next_power_of_two(var.extent)):
        for shift, is_upper in product(range(var.hi.bit_length()), (False, True)):
            read = HalfRead(var, 1 << shift, is_upper)
            if store.substitute({var: read.lane}).indices == load.indices:
                return read
    return None
