"""Carry what won for one task over to a similar one."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from math import log
from typing import Any

from torch_autosched.lowering.schedule.instruction import ExprRV, Handle, Instruction, handles_in, leaves, map_leaves
from torch_autosched.lowering.schedule.trace import Trace

_LEAST_OVERLAP = 0.5


def adapted(donor: Trace, spaces: Sequence[Trace]) -> Trace | None:
    """The design space that is most like `donor`, with the nearest to each of its tile sizes and settings.

    A count of blocks suits only one size, so there the space keeps its own guess.
    """
    theirs = _by_role(donor)

    def overlap(space: Trace) -> float:
        ours = _by_role(space).keys()
        return len(ours & theirs.keys()) / max(1, len(ours | theirs.keys()))

    space = max(spaces, key=overlap)
    if overlap(space) < _LEAST_OVERLAP:
        return None
    taken = {step.outputs: step.attrs["candidates"][step.decision] for _, step in _categorical(donor)}
    sampled, decisions = {step.outputs: position for position, step in _categorical(space)}, {}
    for role, step in _by_role(space).items():
        is_count = step.kind.name == "split" and step.inputs[1][-1] is None
        if is_count or role not in theirs:
            continue
        for mine, other in zip(leaves(step.inputs), leaves(theirs[role].inputs)):
            if mine in sampled:
                options = space.instructions[sampled[mine]].attrs["candidates"]
                decisions[sampled[mine]] = _nearest(options, taken.get(other, other))
    return space.with_decisions({position: n for position, n in decisions.items() if n is not None})


def _categorical(trace: Trace) -> Iterator[tuple[int, Instruction]]:
    steps = ((position, step) for position, step in enumerate(trace) if step.kind.name == "sample_categorical")
    return ((position, step) for position, step in steps if step.decision is not None)


def _by_role(trace: Trace) -> dict[Hashable, Instruction]:
    """Each step that changes the nest, keyed by its kind and by how its loops came about, whatever their sizes."""
    origins: dict[Handle, Hashable] = {}

    def origin(leaf: Any) -> Hashable:
        is_number = isinstance(leaf, (ExprRV, int))
        return "number" if is_number else origins[leaf] if isinstance(leaf, Handle) else leaf

    steps: dict[Hashable, Instruction] = {}
    for step in trace:
        role = hash((step.kind.name, *leaves(map_leaves(origin, step.inputs))))
        # From the innermost, so that a further batch loop changes no other's role.
        origins |= {handle: (role, depth) for depth, handle in enumerate(reversed(handles_in(step.outputs)))}
        if not step.kind.pure:
            steps[role] = step
    return steps


def _nearest(options: Sequence[Any], value: Any) -> int | None:
    if value in options:
        return options.index(value)
    if not all(isinstance(number, (int, float)) and number > 0 for number in (value, *options)):
        return None
    return min(range(len(options)), key=lambda n: abs(log(options[n] / value)))
