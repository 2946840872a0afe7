"""The registry of instruction kinds, and the instructions that a trace records."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.tree import Node

Function = TypeVar("Function", bound=Callable[..., Any])
Attrs = dict[str, Any]
_NESTED = (list, tuple, range)


class Handle:
    """A name for something in a schedule, which stays valid while the nest changes around it."""

    __slots__ = ()
    prefix: str

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class BlockRV(Handle):
    __slots__ = ()
    prefix = "b"


class LoopRV(Handle):
    __slots__ = ()
    prefix = "l"


class ExprRV(Handle):
    __slots__ = ()
    prefix = "v"


class Refusal(Exception):
    """Raised by a primitive, before it changes anything, with a reason and the nodes at fault."""

    def __init__(self, reason: str, *nodes: Node) -> None:
        super().__init__(reason)
        self.nodes = nodes


@dataclass(frozen=True)
class InstructionKind:
    name: str
    apply: Callable[..., Any]
    signature: inspect.Signature  # as users call it: without the nest and the random generator
    inputs: Mapping[str, Any]
    pure: bool
    sampled: bool
    variadic: bool
    attrs_to_json: Callable[[Attrs], Any]
    attrs_from_json: Callable[[Any], Attrs]

    def __reduce__(self) -> tuple[Any, ...]:
        return instruction_kind, (self.name,)


KINDS: dict[str, InstructionKind] = {}


def instruction_kind(name: str) -> InstructionKind:
    if name not in KINDS:
        raise ScheduleError(f"unknown instruction {name!r}; the known ones are {', '.join(sorted(KINDS))}")
    return KINDS[name]


def primitive(
    *,
    inputs: Mapping[str, Any] | None = None,
    pure: bool = False,
    attrs_to_json: Callable[[Attrs], Any] = dict,
    attrs_from_json: Callable[[Any], Attrs] = dict,
) -> Callable[[Function], Function]:
    """Register `function(nest, ...)` as an instruction kind and as a method of every `Schedule`.

    `inputs` maps the leading parameters, which may be given handles, to the type that they must resolve
    to; a list is resolved item by item. The other parameters are attributes. The function returns nothing,
    or blocks, loops and values, alone or in a list. A `pure` one leaves the nest as it was.

    A function with the keyword parameters `rng` and `decision` samples: it returns its result together
    with the decision, drawn from `rng` unless one was given, that reproduces it.
    """

    def register(function: Function) -> Function:
        name, typed = function.__name__, dict(inputs or {})
        parameters = [p for p in list(inspect.signature(function).parameters.values())[1:] if p.name != "rng"]
        if name in KINDS and KINDS[name].apply.__module__ != function.__module__:  # a notebook may redefine its own
            raise ScheduleError(f"there already is a primitive named {name!r}; give this one another name")
        if [parameter.name for parameter in parameters[: len(typed)]] != list(typed):
            raise ScheduleError(f"the inputs of {name} must be its first parameters after the nest, in order")
        KINDS[name] = InstructionKind(
            name,
            function,
            inspect.Signature(parameters),
            typed,
            pure,
            sampled=any(parameter.name == "decision" for parameter in parameters),
            variadic=any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters),
            attrs_to_json=attrs_to_json,
            attrs_from_json=attrs_from_json,
        )
        return function

    return register


@dataclass(frozen=True, eq=False)
class Instruction:
    """One call of a primitive. `outputs` is None, a handle or a list of handles, as the call returned."""

    kind: InstructionKind
    inputs: list[Any]
    attrs: Attrs = field(default_factory=dict)
    decision: Any = None
    outputs: Any = None


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` throughout nested lists. Tuples become lists, as they would in JSON."""
    if isinstance(value, _NESTED):
        return [map_leaves(function, item) if isinstance(item, _NESTED) else function(item) for item in value]
    return function(value)


def leaves(value: Any) -> list[Any]:
    """All that nested lists hold, in order."""
    if not isinstance(value, _NESTED):
        return [value]
    return [leaf for item in value for leaf in (leaves(item) if isinstance(item, _NESTED) else (item,))]


def handles_in(value: Any) -> list[Handle]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Handle)]
