"""A loop nest together with the handles into it and the trace of what was done to it."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable
from dataclasses import replace
from types import GenericAlias
from typing import Any, Protocol

import numpy as np

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.program import Program
from torch_autosched.lowering.ir.signature import Signature
from torch_autosched.lowering.ir.target import Target
from torch_autosched.lowering.ir.tree import Block, Loop
from torch_autosched.lowering.ir.verify import verify
from torch_autosched.lowering.schedule.instruction import (
    KINDS,
    Attrs,
    BlockRV,
    ExprRV,
    Handle,
    Instruction,
    InstructionKind,
    LoopRV,
    Refusal,
    handles_in,
    leaves,
    map_leaves,
)
from torch_autosched.lowering.schedule.trace import Trace

ERROR_LEVELS = ("detail", "fast", "none")


class Workload(Protocol):
    """What a schedule needs to know of a task."""

    @property
    def program(self) -> Program: ...
    @property
    def target(self) -> Target: ...
    @property
    def signature(self) -> Signature: ...


class Schedule:
    """Transforms one task's loop nest. Every registered primitive is a method.

    `traced=False` records no trace. `debug=True` verifies the nest after each step. `error_render_level`
    is "detail" (the reason, and the nest with the culprit underlined), "fast" (the reason) or "none".
    """

    def __init__(
        self,
        task: Workload,
        seed: int | None = 0,
        *,
        traced: bool = True,
        debug: bool = False,
        error_render_level: str = "detail",
    ) -> None:
        if not isinstance(getattr(task, "program", None), Program):
            raise ScheduleError(f"a schedule needs one task from extract_tasks, not {type(task).__name__}")
        if error_render_level not in ERROR_LEVELS:
            raise ScheduleError(f"error_render_level must be one of {ERROR_LEVELS}")
        self.task = task
        self._nest = Nest(task.program, task.target)
        self._instructions: list[Instruction] | None = [] if traced else None
        self._values: dict[Handle, Any] = {}
        self._random = random.Random(seed)
        self.called: tuple[Instruction, ...] = ()  # the steps that were not replayed from a trace
        self.is_design_space = False  # it stands for other schedules too, as one that has sampled does
        self._debug = debug
        self._error_level = error_render_level

    @property
    def mod(self) -> Nest:
        """The loop nest, which prints as readable text."""
        return self._nest

    @property
    def state(self) -> Nest:
        """The same nest, to inspect: `.root`, `.blocks`, `.producers(block)`, `.consumers(block)`."""
        return self._nest

    @property
    def trace(self) -> Trace | None:
        """What has been done so far; None for an untraced schedule."""
        return None if self._instructions is None else Trace(self._instructions)

    def seed(self, seed: int) -> None:
        self._random.seed(seed)

    def fork_seed(self) -> int:
        """A new seed, drawn from this schedule's own stream."""
        return self._random.getrandbits(31)

    def copy(self) -> Schedule:
        """An independent schedule, with a forked seed, in which the existing handles work too."""
        twin = copy.copy(self)
        twin._nest, nodes = self._nest.copy()
        twin._values = {
            handle: value if isinstance(handle, ExprRV) else nodes.get(value, value)
            for handle, value in self._values.items()
        }
        twin._instructions = copy.copy(self._instructions)
        twin._random = random.Random(self.fork_seed())
        return twin

    def get(self, handle: Handle) -> Any:
        """The block, loop or value that `handle` stands for."""
        if not isinstance(handle, Handle):
            raise ScheduleError(f"expected a block, loop or value handle, not {handle!r}")
        if handle not in self._values:
            raise ScheduleError("this handle was removed, or belongs to another schedule")
        value = self._values[handle]
        if isinstance(value, (Block, Loop)) and value not in self._nest:
            raise ScheduleError(
                f"stale handle: an earlier primitive replaced or removed {value}; "
                "use the handles that it returned, or query the nest again"
            )
        return value

    def get_sref(self, handle: Handle) -> Block | Loop:
        """The node of the nest that `handle` stands for. Its `.parent` leads outwards."""
        if isinstance(handle, ExprRV):
            raise ScheduleError("a value has no place in the nest; read it with get")
        return self.get(handle)

    def remove_rv(self, handle: Handle) -> None:
        """Forget `handle`. The nest and the trace do not change."""
        if handle not in self._values:
            raise ScheduleError("this handle was removed, or belongs to another schedule")
        del self._values[handle]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in KINDS:
            raise AttributeError(f"Schedule has no attribute or primitive {name!r}")
        kind = KINDS[name]

        def method(*args: Any, **kwargs: Any) -> Any:
            try:
                call = kind.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise ScheduleError(f"{name}({', '.join(kind.signature.parameters)}): {error}") from None
            attrs = {key: map_leaves(_plain, value) for key, value in call.arguments.items()}
            inputs = [attrs.pop(key, []) for key in kind.inputs]
            return self.execute(kind, inputs, attrs, attrs.pop("decision", None))

        method.__name__, method.__doc__ = name, kind.apply.__doc__
        return method

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *KINDS]

    def execute(self, kind: InstructionKind, inputs: list[Any], attrs: Attrs, decision: Any = None) -> Any:
        """Apply one instruction and record it."""
        result, decision = self._apply(kind, inputs, attrs, decision)
        outputs = None if result is None else map_leaves(self._new_handle, result)
        self._record(step := Instruction(kind, inputs, attrs, decision, outputs))
        self.called += (step,)
        return copy.copy(outputs) if isinstance(outputs, list) else outputs

    @property
    def is_blank(self) -> bool:
        """Whether it has given out no handle."""
        return not self._values and not self._instructions

    def repeat(self, trace: Trace) -> None:
        """What `Trace.apply` does. The trace's handles, and its very instructions, become this schedule's too."""
        for step in trace.instructions:
            result, decision = self._apply(step.kind, step.inputs, step.attrs, step.decision)
            if result is not None or step.outputs is not None:
                handles, values = handles_in(step.outputs), [] if result is None else leaves(result)
                if len(handles) != len(values):
                    raise ScheduleError(
                        f"{step.kind.name} gave {len(values)} results where the trace has {len(handles)}: "
                        "the trace was recorded on a different computation"
                    )
                self._values.update(zip(handles, values))
            self._record(step if decision is step.decision else replace(step, decision=decision))

    def _apply(self, kind: InstructionKind, inputs: list[Any], attrs: Attrs, decision: Any) -> tuple[Any, Any]:
        """Its result and its decision. Every primitive call and every replay comes through here."""
        if not kind.pure:
            self._nest.analyses.clear()
        try:
            arguments = [self._resolve(value, kind, *typed) for value, typed in zip(inputs, kind.inputs.items())]
            arguments = arguments[0] if kind.variadic else arguments
            if kind.sampled:
                return kind.apply(self._nest, *arguments, **attrs, rng=self._random, decision=decision)
            return kind.apply(self._nest, *arguments, **attrs), decision
        except Refusal as refusal:
            raise ScheduleError(self._explain(kind, refusal)) from None

    def _record(self, instruction: Instruction) -> None:
        if self._instructions is not None:
            self._instructions.append(instruction)
        self.is_design_space |= instruction.kind.sampled
        if self._debug:
            verify(self._nest)

    def _resolve(self, value: Any, kind: InstructionKind, name: str, expected: Any) -> Any:
        if isinstance(expected, GenericAlias):
            if not isinstance(value, list):
                raise Refusal(f"{name} must be a list, not {value!r}")
            return [self._resolve(item, kind, name, expected.__args__[0]) for item in value]
        found = self.get(value) if isinstance(value, Handle) else value
        if found is value and isinstance(found, (Block, Loop)):
            raise Refusal(f"{name} must be a handle, not the node that get returned for it")
        if not isinstance(found, expected):
            kinds = " or ".join(option.__name__ for option in getattr(expected, "__args__", (expected,)))
            raise Refusal(f"{name} must be a {kinds.lower().replace('nonetype', 'None')}, not {found!r}")
        if found is self._nest.root and not kind.pure:
            raise Refusal("the root only lists blocks; pass it to get_child_blocks")
        return found

    def _new_handle(self, value: Any) -> Handle:
        handle = BlockRV() if isinstance(value, Block) else LoopRV() if isinstance(value, Loop) else ExprRV()
        self._values[handle] = value
        return handle

    def _explain(self, kind: InstructionKind, refusal: Refusal) -> str:
        if self._error_level == "none":
            return f"{kind.name} was refused"
        reason = f"{kind.name}: {refusal}"
        if self._error_level == "fast" or not refusal.nodes:
            return reason
        return f"{reason}\n\n{self._nest.format(refusal.nodes)}"


def _plain(leaf: Any) -> Any:
    """NumPy's numbers and arrays as Python's, so that the trace prints and serialises."""
    return leaf.tolist() if isinstance(leaf, (np.ndarray, np.generic)) else leaf
