"""The record of a schedule: replayable, printable as Python, and stored as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.schedule.instruction import (
    BlockRV,
    ExprRV,
    Handle,
    Instruction,
    LoopRV,
    handles_in,
    instruction_kind,
    map_leaves,
)

_HANDLE_TYPES = {kind.prefix: kind for kind in (BlockRV, LoopRV, ExprRV)}


class _Replays(Protocol):
    """What a trace needs of a `Schedule`."""

    @property
    def is_blank(self) -> bool: ...

    def repeat(self, trace: Trace) -> None: ...


AnySchedule = TypeVar("AnySchedule", bound=_Replays)


class Trace:
    """An immutable sequence of instructions, with the decisions that the sampling ones took."""

    def __init__(self, instructions: Iterable[Instruction] = ()) -> None:
        self.instructions = tuple(instructions)

    def __iter__(self) -> Iterator[Instruction]:
        return iter(self.instructions)

    def __len__(self) -> int:
        return len(self.instructions)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and self.as_json() == other.as_json()

    def __hash__(self) -> int:
        return hash(self.as_python())

    def __repr__(self) -> str:
        return self.as_python()

    @property
    def decisions(self) -> dict[int, Any]:
        """The decision of each sampling instruction, by its position."""
        return {position: step.decision for position, step in enumerate(self) if step.kind.sampled}

    def with_decision(self, instruction: Instruction | int, decision: Any) -> Trace:
        """A copy in which one instruction, given itself or by position, decides otherwise.

        A decision of None is sampled afresh at each replay.
        """
        if isinstance(instruction, Instruction):
            if instruction not in self.instructions:
                raise ScheduleError("that instruction is not part of this trace")
            instruction = self.instructions.index(instruction)
        return self.with_decisions({instruction: decision})

    def with_decisions(self, decisions: Mapping[int, Any]) -> Trace:
        steps = list(self.instructions)
        for position, decision in decisions.items():
            if not (0 <= position < len(steps) and steps[position].kind.sampled):
                raise ScheduleError(f"instruction {position} takes no decision; {list(self.decisions)} do")
            step = steps[position]
            steps[position] = Instruction(step.kind, step.inputs, step.attrs, decision, step.outputs)
        return Trace(steps)

    def has_same_steps(self, other: Trace) -> bool:
        """Whether `with_decisions` made one of the two from the other."""
        pairs = zip(self.instructions, other.instructions)
        return len(self) == len(other) and all(a.inputs is b.inputs and a.attrs is b.attrs for a, b in pairs)

    def without_postproc(self) -> Trace:
        """The searchable part: everything before `enter_postproc`."""
        names = [step.kind.name for step in self.instructions]
        return Trace(self.instructions[: names.index("enter_postproc")]) if "enter_postproc" in names else self

    def simplified(self, remove_postproc: bool = False) -> Trace:
        """The trace without the pure instructions whose outputs nothing uses."""
        needed: set[Handle] = set()
        kept = []
        for step in reversed((self.without_postproc() if remove_postproc else self).instructions):
            if not step.kind.pure or needed.intersection(handles_in(step.outputs)):
                needed.update(handles_in(step.inputs))
                kept.append(step)
        return Trace(reversed(kept))

    def apply(self, schedule: AnySchedule) -> AnySchedule:
        """Replay onto `schedule`, and return it. If a step is refused, the ones before it stay applied."""
        if not hasattr(schedule, "repeat"):
            raise ScheduleError(f"a trace applies to a schedule, such as tas.Schedule(task), not {schedule!r}")
        schedule.repeat(self if schedule.is_blank else self._with_new_handles())
        return schedule

    def _with_new_handles(self) -> Trace:
        """For a schedule that may already use these, as it does when a trace is applied twice."""
        renamed = {handle: type(handle)() for handle in self._names()}
        rename = partial(map_leaves, lambda leaf: renamed[leaf] if isinstance(leaf, Handle) else leaf)
        return Trace(replace(step, inputs=rename(step.inputs), outputs=rename(step.outputs)) for step in self)

    def _names(self) -> dict[Handle, str]:
        handles = (handle for step in self for handle in handles_in(step.outputs))
        return {handle: f"{handle.prefix}{number}" for number, handle in enumerate(handles)}

    def as_python(self) -> str:
        """Lines of Python that repeat the trace on a schedule named `sch`."""
        names = self._names()

        def text(value: Any) -> str:
            if isinstance(value, list):
                return f"[{', '.join(map(text, value))}]"
            return names[value] if isinstance(value, Handle) else repr(value)

        lines = []
        for step in self:
            arguments = [text(value) for value in (step.inputs[0] if step.kind.variadic else step.inputs)]
            arguments += [f"{name}={value!r}" for name, value in step.attrs.items()]
            if step.decision is not None:
                arguments.append(f"decision={step.decision!r}")
            targets = ", ".join(names[handle] for handle in handles_in(step.outputs))
            if isinstance(step.outputs, list) and len(step.outputs) == 1:
                targets = f"({targets},)"
            lines.append(f"{targets + ' = ' if targets else ''}sch.{step.kind.name}({', '.join(arguments)})")
        return "\n".join(lines)

    def as_json(self) -> list[dict[str, Any]]:
        """One JSON-ready object for each instruction. Among inputs, a bare string names a handle."""
        names = self._names()

        def encode(leaf: Any) -> Any:
            if isinstance(leaf, Handle):
                return names[leaf]
            return {"text": leaf} if isinstance(leaf, str) else leaf

        entries = []
        for step in self:
            entry = {
                "kind": step.kind.name,
                "inputs": map_leaves(encode, step.inputs),
                "attrs": step.kind.attrs_to_json(step.attrs),
                "decision": step.decision,
                "outputs": map_leaves(encode, step.outputs),
            }
            entries.append({key: value for key, value in entry.items() if value is not None})
        return entries

    @staticmethod
    def from_json(data: list[dict[str, Any]] | str | bytes) -> Trace:
        """The inverse of `as_json`, from its result or from that result as JSON text."""
        handles: dict[str, Handle] = {}

        def use(leaf: Any) -> Any:
            if isinstance(leaf, str) and leaf not in handles:
                raise ScheduleError(f"the trace uses {leaf!r} before any instruction defines it")
            return handles[leaf] if isinstance(leaf, str) else leaf["text"] if isinstance(leaf, dict) else leaf

        def define(name: str | None) -> Handle | None:
            if name is not None:
                handles[name] = _HANDLE_TYPES[name[0]]()
            return None if name is None else handles[name]

        steps = []
        try:
            entries = json.loads(data) if isinstance(data, (str, bytes)) else data
            if not isinstance(entries, list):
                raise TypeError(f"expected a list of instructions, not {type(entries).__name__}")
            for entry in entries:
                kind = instruction_kind(entry["kind"])
                inputs, attrs = map_leaves(use, entry["inputs"]), kind.attrs_from_json(entry["attrs"])
                if len(inputs) != len(kind.inputs):
                    raise TypeError(f"{kind.name} takes {len(kind.inputs)} inputs, not {len(inputs)}")
                bound = kind.signature.bind(*inputs, **attrs).arguments
                attrs = {name: attrs[name] for name in bound if name in attrs} | attrs  # whatever a file's order
                outputs = map_leaves(define, entry.get("outputs"))
                steps.append(Instruction(kind, inputs, attrs, entry.get("decision"), outputs))
        except (ValueError, TypeError, LookupError, RecursionError) as error:
            raise ScheduleError(f"not a trace: at instruction {len(steps)}, {error!r}") from error
        return Trace(steps)
