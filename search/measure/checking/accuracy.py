"""Decide whether a kernel is right, on private inputs with the task's real strides."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from torch import Tensor

from torch_autosched.lowering.build import load
from torch_autosched.lowering.codegen.lowered import Entry, Lowered
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.ir.contraction import written_factors
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.index import Size
from torch_autosched.lowering.ir.program import Compute, Program
from torch_autosched.lowering.ir.specialise import specialise
from torch_autosched.search.measure.checking import draws
from torch_autosched.search.measure.checking.bounded import roundings_per_term
from torch_autosched.search.measure.checking.expectation import Expectation
from torch_autosched.search.measure.checking.fences import POISON, Fenced, memory_for
from torch_autosched.search.measure.checking.final_values import FinalValues
from torch_autosched.search.measure.checking.places import WrittenElements
from torch_autosched.search.measure.checking.room import Room, room_for, tensor_bytes
from torch_autosched.search.measure.checking.slicing import Box, volume
from torch_autosched.search.measure.checking.thinning import boxes_to_check

STRAY_WRITE = "wrong result: it wrote outside its buffers"
_WRITE_FENCE = 0x5A  # not the poison, which a stray read could copy to a stray write unnoticed
_DECISIVE_SHARE = 0.9
_LEAST_DECISIVE_SHARE = 0.25
_LONG_SUM = 1024  # past this, one term can hide in the bound for random terms
_MOST_SEPARATE_BYTES = 64 << 20  # past this, filling the inputs again costs less than keeping fewer results
_VISIBLE_TERMS = 32  # in a sum of so few, each shows even after rounding to a half type


class _Setting(NamedTuple):
    sizes: Mapping[Size, int]
    program: Program  # at those sizes
    boxes: Sequence[Sequence[Box]]  # of each output, those to compare

    @staticmethod
    def of(program: Program, values: Sequence[int], device: str) -> _Setting:
        sizes = dict(zip(program.sizes, values))
        fixed = specialise(program, sizes)
        return _Setting(sizes, fixed, [boxes_to_check(fixed, output, device) for output in fixed.returned])

    @property
    def expected_bytes(self) -> int:
        return sum(2 * b.dtype.bytes * sum(map(volume, boxes)) for b, boxes in zip(self.program.returned, self.boxes))


class _Memory:
    """Room for a program's inputs and outputs at their largest. The cases of a large task take turns in one."""

    def __init__(self, program: Program, device: str) -> None:
        self.inputs = [memory_for(buffer, device) for buffer in program.inputs]
        self.outputs = [memory_for(buffer, device) for buffer in program.returned]
        self.filled_for: tuple[_Setting, draws.Fill] | None = None
        self.placed: list[Fenced] = []

    def filled(self, setting: _Setting, fill: draws.Fill) -> list[Fenced]:
        if self.filled_for != (setting, fill):
            self.filled_for = None
            self.placed = [Fenced(*pair, POISON) for pair in zip(setting.program.inputs, self.inputs)]
            fill(setting.program, [fenced.tensor for fenced in self.placed])
            for fenced in self.placed:
                fenced.seal()
            self.filled_for = setting, fill
        return self.placed


class Case:
    """One set of inputs, and what is `expected` of each output."""

    def __init__(self, setting: _Setting, fill: draws.Fill, memory: _Memory, room: Room) -> None:
        self._setting, self._fill, self.memory = setting, fill, memory
        self.sizes, self.program = setting.sizes, (program := setting.program)

        def reference() -> FinalValues:
            return FinalValues(program, [fenced.tensor for fenced in memory.filled(setting, fill)], room.working)

        self.expected, left = list[Expectation](), room.kept
        for output, boxes in zip(program.returned, setting.boxes):
            self.expected.append(Expectation(output, boxes, reference, left))
            left -= self.expected[-1].bytes

    def place(self) -> list[Fenced]:
        """The inputs, which are written again if another case has used their memory."""
        return self.memory.filled(self._setting, self._fill)

    def place_afresh(self) -> None:
        """After a kernel that writes to its inputs has been timed on them."""
        self.memory.filled_for = None
        self.place()

    @property
    def inputs(self) -> list[Tensor]:
        return [fenced.tensor for fenced in self.place()]

    def poisoned_outputs(self) -> list[Fenced]:
        return [Fenced(*pair, _WRITE_FENCE) for pair in zip(self._setting.program.returned, self.memory.outputs)]

    @property
    def decisive_share(self) -> float:
        """Of the least telling output, the share of elements that a wrong kernel would get visibly wrong."""
        return min(expectation.decisive_share for expectation in self.expected)


def make_cases(
    program: Program, device: str, given: Sequence[Tensor] | None = None, example_sizes: Sequence[int] = ()
) -> list[Case]:
    """The inputs to check on. The first case is also the one to time, and has the largest sizes."""
    distinct = dict.fromkeys([tuple(size.hi for size in program.sizes), *filter(None, [tuple(example_sizes)])])
    settings = [_Setting.of(program, values, device) for values in distinct]
    count = sum(1 + len(_draws_for_long_sums(setting.program)) for setting in settings)

    room = room_for(program, device)
    separate_bytes = (count - 1) * tensor_bytes(program)
    shared = _Memory(program, device) if separate_bytes > min(room.kept // 2, _MOST_SEPARATE_BYTES) else None
    room = room._replace(kept=room.kept if shared else room.kept - separate_bytes)
    room = room.keeping_only(count * max(setting.expected_bytes for setting in settings), device)
    room = room._replace(kept=room.kept // count)

    cases = []
    for setting in settings:
        fills = list(map(draws.drawing, draws.DOMAINS)) if given is None else [draws.copying(given)]
        cases.append(_most_decisive(setting, fills, shared or _Memory(setting.program, device), room))
        for draw in _draws_for_long_sums(setting.program):
            cases.append(Case(setting, draws.drawing(draw), shared or _Memory(setting.program, device), room))
    return cases


def _most_decisive(setting: _Setting, fills: Sequence[draws.Fill], memory: _Memory, room: Room) -> Case:
    """Only one is alive at a time, so the best may have to be made twice."""
    shares = []
    for fill in fills:
        case = Case(setting, fill, memory, room)
        if case.decisive_share >= _DECISIVE_SHARE:
            return case
        shares.append(case.decisive_share)
        del case
    if max(shares) < _LEAST_DECISIVE_SHARE:
        raise AutoschedError(
            "its results are mostly NaN on the inputs tried; give real ones with tas.tune(task.with_inputs(...))"
        )
    return Case(setting, fills[shares.index(max(shares))], memory, room)


def _draws_for_long_sums(program: Program) -> list[draws.Draw]:
    """On small integers a sum must be exact, and on terms with a large mean its roundings must not pile up.

    Where its terms come of an earlier reduction, as attention's weights do, they are never exact, so it is also given
    so few terms that each one shows.
    """
    long_sums = [compute for compute in program.computes if compute.reducer == "add" and _terms(compute) > _LONG_SUM]
    if not long_sums:
        return []
    reduced = set[Buffer]()
    for compute in program.computes:
        if compute.reducer or reduced.intersection(compute.reads):
            reduced.add(compute.output)
    weighted = [
        c for c in long_sums if written_factors(c.body) and 0 < len(reduced.intersection(c.reads)) < len(c.reads)
    ]
    found: list[draws.Draw] = [draws.small_integers]
    if weighted:
        found.append(draws.mostly_zeros(_VISIBLE_TERMS / max(map(_terms, weighted))))
    if any(c.body.dtype.is_float and roundings_per_term(c, program.precision) < _terms(c) for c in long_sums):
        found.append(draws.large_mean)
    return found


def _terms(compute: Compute) -> int:
    return prod(axis.extent for axis in compute.reduce_axes)


def check(lowered: Lowered, entry: Entry, case: Case) -> str | None:
    """Run the kernel once, after its preparation. Returns what it did wrong, if anything."""
    program = case.program
    in_place = [write for write in program.writes if write.destination in program.inputs]
    if in_place:
        case.place_afresh()
    device, values = case.inputs[0].device, case.inputs
    outputs = dict(zip(program.returned, case.poisoned_outputs()))
    places = {write.source: WrittenElements(write, dict(zip(program.inputs, values))) for write in in_place}

    def fresh(buffer: Buffer) -> Fenced:
        fixed = buffer.at(case.sizes)
        return Fenced(fixed, memory_for(fixed, str(device)), _WRITE_FENCE)

    for part in lowered.parts:
        written = [outputs[b] for b in program.results] if part is lowered else [fresh(b) for b in part.outputs]
        written += map(fresh, part.workspaces)
        addresses = [tensor.data_ptr() for tensor in (*part.select(values), *(fenced.tensor for fenced in written))]
        (entry if part is lowered else load(part))([*addresses, *(case.sizes[size] for size in part.sizes)], device)
        for source in places if part is lowered else ():
            places[source].move_to(outputs[source].tensor)
        if not all(fenced.is_intact() for fenced in (*written, *case.place())):
            return STRAY_WRITE
        values += [fenced.tensor for fenced in written[: len(part.outputs)]]
    del written  # its workspaces, before the reference needs room
    for (buffer, fenced), expected in zip(outputs.items(), case.expected):
        if problem := expected.difference(fenced.tensor, places[buffer].contested if buffer in places else None):
            return f"wrong result in {buffer.name}: {problem}"
    return None


def compare(actual: Tensor, expected: Expectation) -> str | None:
    return expected.difference(actual)
