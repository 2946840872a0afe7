"""A package's kernels and their runs, to JSON and back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from torch_autosched.lowering.codegen.lowered import Descriptor, Launch, Lowered
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.index import Size
from torch_autosched.lowering.ir.serialize import buffer_from_json, buffer_to_json
from torch_autosched.lowering.ir.target import Target
from torch_autosched.lowering.runtime.launcher import Call, Plan, SizePositions

Json = dict[str, Any]
_GROUPS = ("inputs", "outputs", "workspaces", "written")


def kernel_to_json(part: Lowered) -> Json:
    """Of a preparation, or of a kernel without one."""
    return {
        "source": part.source,
        "sizes": list(map(_size_to_json, part.sizes)),
        **{group: list(map(buffer_to_json, getattr(part, group))) for group in _GROUPS},
        "launches": list(map(_launch_to_json, part.launches)),
    }


def kernel_from_json(data: Json, target: Target, native: Mapping[str, bytes]) -> Lowered:
    sizes = tuple(Size(*size) for size in data["sizes"])
    buffers: dict[str, Any] = {group: tuple(_buffer(one, sizes) for one in data[group]) for group in _GROUPS}
    launches = tuple(_launch_from_json(launch, sizes) for launch in data["launches"])
    return Lowered(target, data["source"], sizes=sizes, launches=launches, native=native, **buffers)


def plan_to_json(plan: Plan, number_of: Callable[[Lowered], int]) -> Json:
    return {
        "arguments": [[buffer_to_json(buffer), _positions_to_json(sizes)] for buffer, sizes in plan.arguments],
        "calls": [[number_of(c.lowered), c.inputs, _positions_to_json(c.sizes), c.name] for c in plan.calls],
        "results": list(plan.results),
        "layouts": [[value, buffer_to_json(buffer)] for value, buffer in plan.layouts.items() if value in plan.results],
        "unguarded": list(plan.unguarded),
    }


def plan_from_json(data: Json, kernels: Sequence[Lowered]) -> Plan:
    arguments = [(_buffer(buffer, sizes := _positions(where)), sizes) for buffer, where in data["arguments"]]
    calls = [Call(kernels[kernel], inputs, _positions(where), name) for kernel, inputs, where, name in data["calls"]]
    makers = [None] * len(arguments) + [call for call in calls for _ in call.lowered.outputs]
    layouts = {value: _buffer(buffer, makers[value].sizes) for value, buffer in data["layouts"]}  # type: ignore[union-attr]
    return Plan(arguments, calls, data["results"], layouts, data["unguarded"])


def _size_to_json(size: Size) -> list[Any]:
    return [size.name, size.extent, size.multiple]


def _positions_to_json(positions: SizePositions) -> list[Any]:
    return [[*_size_to_json(size), position] for size, position in positions.items()]


def _positions(data: list[Any]) -> SizePositions:
    return {Size(*size): position for *size, position in data}


def _buffer(data: Json, sizes: Iterable[Size]) -> Buffer:
    return buffer_from_json(data, {size.name: size for size in sizes})


def _launch_to_json(launch: Launch) -> Json:
    descriptors = [[position, buffer_to_json(one.view), one.block] for position, one in launch.descriptors]
    return asdict(replace(launch, descriptors=())) | {"descriptors": descriptors}


def _launch_from_json(data: Json, sizes: Sequence[Size]) -> Launch:
    values = {field.name: data[field.name] for field in fields(Launch) if field.name in data}
    descriptors = ((n, Descriptor(_buffer(view, sizes), tuple(block))) for n, view, block in data["descriptors"])
    values.update(arguments=tuple(data["arguments"]), grid=tuple(data["grid"]), descriptors=tuple(descriptors))
    return Launch(**values)
