"""Integer index arithmetic in a canonical, simplified form.

An index is `constant + sum(coefficient * atom)`, and an atom is a variable, `index // c` or `index % c`.
Variables range over `0 <= v < extent`, so every index knows its bounds. The operand of a division or
remainder is never negative, which makes C's, Triton's and Python's integer division agree.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from math import gcd

from torch_autosched.lowering.collector import remembered
from torch_autosched.lowering.ir.interning import Interned, Symbolic


@dataclass(eq=False)
class Var(Interned):
    name: str
    extent: int

    def __post_init__(self) -> None:
        self.lo, self.hi = 0, self.extent - 1
        self.text = self.name

    @property
    def vars(self) -> frozenset[Var]:
        return frozenset((self,))

    @property
    def index(self) -> Index:
        return Index(((self, 1),), 0)


@dataclass(eq=False)
class Size(Var):
    """A size or stride that a kernel is given at run time. Loops and buffers are laid out for its largest value."""

    multiple: int  # a power of two that always divides it


Extent = int | Size


def largest(extent: Extent) -> int:
    return extent if isinstance(extent, int) else extent.hi


@dataclass(eq=False)
class Div(Interned):
    operand: Index
    divisor: int

    def __post_init__(self) -> None:
        self.lo, self.hi = self.operand.lo // self.divisor, self.operand.hi // self.divisor
        self.vars: frozenset[Var] = self.operand.vars
        self.text = f"({self.operand})//{self.divisor}"


@dataclass(eq=False)
class Mod(Interned):
    operand: Index
    divisor: int

    def __post_init__(self) -> None:
        self.lo, self.hi = 0, self.divisor - 1
        self.vars: frozenset[Var] = self.operand.vars
        self.text = f"({self.operand})%{self.divisor}"


@dataclass(eq=False)
class Scaled(Interned):
    """An index times a run-time stride. It occurs only in offsets, which are never divided."""

    operand: Index
    stride: Size

    def __post_init__(self) -> None:
        self.lo, self.hi = min(0, self.operand.lo * self.stride.hi), max(0, self.operand.hi * self.stride.hi)
        self.vars: frozenset[Var] = self.operand.vars | {self.stride}
        self.text = f"({self.operand})*{self.stride.name}"


Atom = Var | Div | Mod | Scaled
Term = tuple[Atom, int]


@dataclass(eq=False, repr=False)
class Index(Symbolic):
    terms: tuple[Term, ...]
    constant: int

    def __post_init__(self) -> None:
        self.lo = self.hi = self.constant
        self.vars: frozenset[Var] = frozenset()
        for atom, coefficient in self.terms:
            self.lo += coefficient * (atom.lo if coefficient > 0 else atom.hi)
            self.hi += coefficient * (atom.hi if coefficient > 0 else atom.lo)
            self.vars |= atom.vars

    def __add__(self, other: Index | int) -> Index:
        return weighted_sum(((self, 1), (as_index(other), 1)))

    __radd__ = __add__

    def __sub__(self, other: Index | int) -> Index:
        return weighted_sum(((self, 1), (as_index(other), -1)))

    def __rsub__(self, other: int) -> Index:
        return as_index(other) - self

    def __mul__(self, factor: Extent) -> Index:
        if not isinstance(factor, Size):
            return weighted_sum(((self, factor),))
        return Index(((Scaled(self, factor), 1),), 0) if self.terms else factor.index * self.constant

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Index:
        return _divide(self, divisor)

    def __mod__(self, divisor: int) -> Index:
        return _remainder(self, divisor)

    def __repr__(self) -> str:
        return self.format()

    @property
    def as_var(self) -> Var | None:
        """The variable that this index is, if it is nothing more."""
        match self.terms, self.constant:
            case ((Var() as var, 1),), 0:
                return var
        return None

    def stride(self, var: Var) -> int | None:
        """How far the index moves for each step of `var`; None if that is not a constant."""
        step = 0
        for atom, coefficient in self.terms:
            if atom is var:
                step = coefficient
            elif not isinstance(atom, Var) and var in atom.vars:
                return None
        return step

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        if self.vars.isdisjoint(values):
            return self
        return _substitute(self, tuple([(var, values[var]) for var in self.vars if var in values]))

    def separate(self, inner: Collection[Var]) -> tuple[Index, Index] | None:
        """Write the index as a part free of `inner` plus a part in `inner` alone, with the constant."""
        outside: list[Term] = []
        inside: list[Term] = []
        for term in self.terms:
            membership = {var in inner for var in term[0].vars}
            if len(membership) > 1:
                return None
            (inside if membership.pop() else outside).append(term)
        return Index(tuple(outside), 0), Index(tuple(inside), self.constant)

    def format(self, name: Callable[[Var], str] = lambda var: var.name, divide: str = "//") -> str:
        """The index as Python, or as C with `divide="/"`."""
        pieces = []
        for atom, coefficient in self.terms:
            if isinstance(atom, Var):
                text = name(atom)
            else:
                operand = atom.operand.format(name, divide)
                operand = operand if atom.operand.as_var else f"({operand})"
                if isinstance(atom, Scaled):
                    text = f"{operand} * {name(atom.stride)}"
                else:
                    text = f"{operand} {divide if isinstance(atom, Div) else '%'} {atom.divisor}"
                text = text if coefficient == 1 else f"({text})"
            pieces.append((coefficient, text if abs(coefficient) == 1 else f"{text} * {abs(coefficient)}"))
        if self.constant or not pieces:
            pieces.append((self.constant, str(abs(self.constant))))
        text = " ".join(f"{'-' if sign < 0 else '+'} {piece}" for sign, piece in pieces)
        return text[2:] if text[0] == "+" else "-" + text[2:]


def as_index(value: Index | Extent) -> Index:
    return value if isinstance(value, Index) else value.index if isinstance(value, Size) else Index((), value)


ZERO = as_index(0)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def variables(indices: Iterable[Index]) -> frozenset[Var]:
    return _variables(*indices)


@remembered(1 << 14)
def _variables(*indices: Index) -> frozenset[Var]:
    return frozenset().union(*(index.vars for index in indices))


@remembered(1 << 16)
def weighted_sum(parts: tuple[tuple[Index, int], ...]) -> Index:
    coefficients: dict[Atom, int] = {}
    constant = 0
    for index, weight in parts:
        constant += index.constant * weight
        for atom, coefficient in index.terms:
            coefficients[atom] = coefficients.get(atom, 0) + coefficient * weight
    terms = sorted((term for term in coefficients.items() if term[1]), key=lambda t: (-t[1], t[0].text))
    total = Index(tuple(terms), constant)

    for atom, k in terms:
        if isinstance(atom, Mod):
            x, c, remainder = atom.operand, atom.divisor, Index(((atom, 1),), 0)
            if all(coefficients.get(a) == n * k * c for a, n in (x // c).terms):  # x // c * c + x % c = x
                return weighted_sum(((total, 1), (x // c, -k * c), (remainder, -k), (x, k)))
            # y % a * c + x % c = (y * c + x % c) % (a * c), which is simpler if y holds x // c
            for high in (a for a, n in terms if isinstance(a, Mod) and n == k * c):
                if atom not in dict((joined := high.operand * c + remainder).terms):
                    digits = Index(((high, c), (atom, 1)), 0)
                    return weighted_sum(((total, 1), (digits, -k), (joined % (high.divisor * c), k)))
    return total


@remembered(1 << 16)
def _substitute(index: Index, changes: tuple[tuple[Var, Index], ...]) -> Index:
    values = dict(changes)
    parts = [(as_index(index.constant), 1)]
    for atom, coefficient in index.terms:
        if isinstance(atom, Var):
            value = values.get(atom, atom.index)
        elif isinstance(atom, Scaled):
            value = atom.operand.substitute(values) * atom.stride
        elif isinstance(atom, Div):
            value = atom.operand.substitute(values) // atom.divisor
        else:
            value = atom.operand.substitute(values) % atom.divisor
        parts.append((value, coefficient))
    return weighted_sum(tuple(parts))


def _factor(index: Index, factor: int) -> tuple[Index, Index]:
    """`(q, r)` with `index = q * factor + r`, where r is never negative and has no term that divides."""
    whole = tuple((atom, c // factor) for atom, c in index.terms if c % factor == 0)
    rest = Index(tuple(term for term in index.terms if term[1] % factor), index.constant)
    shift = rest.lo // factor
    return Index(whole, shift), Index(rest.terms, rest.constant - shift * factor)


def _shared_digit(index: Index, divisor: int) -> tuple[int, Index, Index] | None:
    """`(g, q, r)` with `index = q * g + r` and `0 <= r < g`, for some g > 1 that divides `divisor`."""
    for g in sorted({gcd(coefficient, divisor) for _, coefficient in index.terms} - {1}, reverse=True):
        high, low = _factor(index, g)
        if low.hi < g:
            return g, high, low
    return None


@remembered(1 << 16)
def _divide(index: Index, divisor: int) -> Index:
    whole, rest = _factor(index, divisor)
    if rest.hi < divisor:
        return whole
    if digit := _shared_digit(rest, divisor):  # (g * q + r) // (g * c) = q // c
        return whole + digit[1] // (divisor // digit[0])
    match rest.terms, rest.constant:
        case ((Div(operand, inner), 1),), 0:  # x // a // c = x // (a * c)
            return whole + operand // (inner * divisor)
        case ((Mod(operand, inner), 1),), 0 if inner % divisor == 0:  # x % (a * c) // c = x // c % a
            return whole + operand // divisor % (inner // divisor)
    return whole + Index(((Div(rest, divisor), 1),), 0)


@remembered(1 << 16)
def _remainder(index: Index, divisor: int) -> Index:
    _, rest = _factor(index, divisor)
    if rest.hi < divisor:
        return rest
    if digit := _shared_digit(rest, divisor):  # (g * q + r) % (g * c) = g * (q % c) + r
        g, high, low = digit
        return high % (divisor // g) * g + low
    match rest.terms, rest.constant:
        case ((Mod(operand, inner), 1),), 0 if inner % divisor == 0:  # x % (a * c) % c = x % c
            return operand % divisor
    return Index(((Mod(rest, divisor), 1),), 0)


@dataclass(eq=False)
class Guard(Interned):
    """The condition `index < bound`. Build it with `less_than`, so that equal conditions are one object."""

    index: Index
    bound: int

    def __str__(self) -> str:
        return f"{self.index} < {self.bound}"


@remembered(1 << 16)
def less_than(index: Index, bound: int) -> tuple[Guard, ...]:
    """The guard for `index < bound`, or none where the bounds already prove it."""
    if index.hi < bound:
        return ()
    index, bound = Index(index.terms, 0), bound - index.constant
    for atom, coefficient in index.terms:
        if isinstance(atom, Div) and coefficient == 1 and not any(isinstance(a, Mod) for a, _ in index.terms):
            others = index - Index(((atom, 1),), 0)  # a + x // c < n  when  a * c + x < n * c
            return less_than(others * atom.divisor + atom.operand, bound * atom.divisor)
    if bound > 0 and (digit := _shared_digit(index, bound)):  # g * q + r < g * n  when  q < n
        return less_than(digit[1], bound // digit[0])
    return (Guard(index, bound),)


def within(index: Index, size: Extent) -> tuple[Guard, ...]:
    """The guards for `0 <= index < size`."""
    upper = less_than(index - size.index, 0) if isinstance(size, Size) else less_than(index, size)
    return upper + (less_than(index * -1, 1) if index.lo < 0 else ())


def substitute_guards(guards: Iterable[Guard], values: Mapping[Var, Index]) -> tuple[Guard, ...]:
    kept = (new for guard in guards for new in less_than(guard.index.substitute(values), guard.bound))
    return tuple(dict.fromkeys(kept))
