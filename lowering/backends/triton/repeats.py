"""Tiles in which neighbours share an element of memory, as 4-bit weights do a byte, and a group of them its scale.

Triton would load each lane on its own. So the distinct elements are loaded as they lie in memory, in whole vectors, and
are then spread over the tile. To find them, each dimension of the tile is taken apart into its binary digits.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from torch_autosched.lowering.ir.index import ZERO, Guard, Index, Var, substitute_guards, weighted_sum

# A join keeps its copies in the thread that has loaded the element, which then hands whole vectors to a dot. After a
# broadcast any thread may get them, which suits a plain sum better.
_MOST_JOINED_COPIES = 8
DOUBLED = "@triton.jit\ndef doubled(x):\n    return tl.join(x, x)\n"


class _Run(NamedTuple):
    """Digits that count together. A step of the `lowest` moves the offset, then each guard, by `steps`."""

    lowest: Var
    extent: int
    steps: tuple[int, ...]


class Repeats(NamedTuple):
    """The elements at `offset`, over `dims`, where the `guards` hold."""

    dims: tuple[Var, ...]
    offset: Index
    guards: tuple[Guard, ...]
    in_the_tile: list[_Run]  # outermost first, as are
    in_memory: list[_Run]  # those that move

    def spread(self, text: str, shape: tuple[int, ...], is_for_a_dot: bool) -> str:
        """The loaded tensor as a tile of that shape."""
        copies = [run for run in self.in_the_tile if run not in self.in_memory]
        is_in_registers = is_for_a_dot and prod(_extents(copies)) <= _MOST_JOINED_COPIES
        held = self.in_memory + copies if is_in_registers else self.in_memory
        for _ in range(prod(_extents(copies)).bit_length() - 1 if is_in_registers else 0):
            text = f"doubled({text})"
        text += f".reshape({_extents(held)})"
        order = tuple(held.index(run) for run in self.in_the_tile if run in held)
        if order != tuple(sorted(order)):
            text += f".permute({order})"
        if not is_in_registers:
            text += f"[{', '.join(':' if run in held else 'None' for run in self.in_the_tile)}]"
            text += f".broadcast_to({_extents(self.in_the_tile)})"
        return f"{text}.reshape({shape})"


def _extents(runs: Sequence[_Run]) -> tuple[int, ...]:
    return tuple(run.extent for run in runs)


def as_repeats(offset: Index, guards: Sequence[Guard], tile: Sequence[Var]) -> Repeats | None:
    """None unless some lanes read the same, and all digits take fixed steps."""
    if all(offset.stride(var) is not None for var in tile):
        return None
    digits = {var: [Var(f"{var.name}#{n}", 2) for n in range(var.extent.bit_length() - 1)] for var in tile}
    in_binary = {var: weighted_sum(tuple((d.index, 1 << n) for n, d in enumerate(digits[var]))) for var in tile}
    guards = substitute_guards(guards, in_binary)
    indices = [offset.substitute(in_binary), *(guard.index for guard in guards)]
    every = [digit for var in tile for digit in digits[var]]
    if any(index.stride(digit) is None for index in indices for digit in every):
        return None

    def run_of(digit: Var) -> _Run:
        return _Run(digit, 2, tuple(index.stride(digit) or 0 for index in indices))

    in_the_tile = [run for var in tile for run in _joined([*map(run_of, reversed(digits[var]))])]
    in_memory = sorted((run for run in in_the_tile if any(run.steps)), key=lambda run: -run.steps[0])
    if len(in_memory) in (0, len(in_the_tile)):
        return None
    dims = {run.lowest: Var(f"distinct_{run.extent}_{n}", run.extent) for n, run in enumerate(_joined(in_memory))}
    values = dict.fromkeys(every, ZERO) | {digit: dim.index for digit, dim in dims.items()}
    guards = tuple(Guard(guard.index.substitute(values), guard.bound) for guard in guards)
    return Repeats(tuple(dims.values()), indices[0].substitute(values), guards, in_the_tile, in_memory)


def _joined(runs: Sequence[_Run]) -> list[_Run]:
    """With each that goes on where the next one ends made one with it."""
    joined: list[_Run] = []
    for run in runs:
        if joined and joined[-1].steps == tuple(step * run.extent for step in run.steps):
            run = run._replace(extent=run.extent * joined.pop().extent)
        joined.append(run)
    return joined
