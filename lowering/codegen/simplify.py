"""Simpler forms of a statement's indices, which show that a tile read through a reshape is the one that was written.

They are no part of an index's canonical form, as a task's identity depends on that.
"""

from __future__ import annotations

from collections.abc import Collection
from math import inf

from torch_autosched.lowering.collector import remembered
from torch_autosched.lowering.ir.index import ZERO, Atom, Div, Guard, Index, Mod


def assuming(index: Index, guards: Collection[Guard]) -> Index:
    """Without the divisions that do nothing wherever these guards hold."""
    bounds = {guard.index: guard.bound for guard in guards}
    for atom, coefficient in index.terms:
        if isinstance(atom, Div | Mod) and bounds.get(atom.operand, inf) <= atom.divisor:
            simpler = atom.operand if isinstance(atom, Mod) else ZERO
            return assuming(index + (simpler - _alone(atom)) * coefficient, guards)
    return index


@remembered(1 << 12)
def rejoined(index: Index) -> Index:
    """With `x // c * c + x % c` as `x`, even where splitting and fusing have written the two halves in unlike ways."""
    for atom, coefficient in index.terms:
        if isinstance(atom, Mod):
            quotient = _with_single_divisions(atom.operand // atom.divisor)
            remainder = atom.operand - quotient * atom.divisor
            joined = _with_single_divisions(index - _alone(atom) * coefficient) + remainder * coefficient
            if _divisions(joined) < _divisions(index) - 1:
                return rejoined(joined)
    return index


def _with_single_divisions(index: Index) -> Index:
    """`(a + x // m) // c` is `(a * m + x) // (m * c)`."""
    for outer, coefficient in index.terms:
        if isinstance(outer, Div):
            dividend, divisor = outer.operand, outer.divisor
            while inner := next((atom for atom, n in dividend.terms if isinstance(atom, Div) and n == 1), None):
                dividend = (dividend - _alone(inner)) * inner.divisor + inner.operand
                divisor *= inner.divisor
            index += (dividend // divisor - _alone(outer)) * coefficient
    return index


def _divisions(index: Index) -> int:
    return sum(1 + _divisions(atom.operand) for atom, _ in index.terms if isinstance(atom, Div | Mod))


def _alone(atom: Atom) -> Index:
    return Index(((atom, 1),), 0)
