"""Kernels that read only frozen inputs are set apart, to run once for each set of weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch_autosched.lowering.codegen.order import require_filled_destinations, require_reads_before_writes
from torch_autosched.lowering.codegen.plan import KernelPlan, plan
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.expr import Buffer, free_vars, gathers, loads
from torch_autosched.lowering.ir.index import Size
from torch_autosched.lowering.ir.nest import Nest


@dataclass(frozen=True)
class Stage:
    """Kernels that run at the same call. `outputs` are new tensors."""

    name: str
    kernels: list[KernelPlan]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    sizes: tuple[Size, ...]
    runs_once: bool = False  # for each set of weights

    def workspaces(self, stored: Iterable[Buffer]) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in dict.fromkeys(stored) if buffer not in self.outputs + self.inputs)

    @property
    def written_inputs(self) -> tuple[Buffer, ...]:
        destinations = (s.destination for kernel in self.kernels for s in kernel.statements if s.place)
        return tuple(buffer for buffer in dict.fromkeys(destinations) if buffer in self.inputs)

    @property
    def launches(self) -> list[list[KernelPlan]]:
        """Its kernels, with those together that `join_launch` has joined."""
        launches: list[list[KernelPlan]] = []
        for kernel in self.kernels:
            partners = {statement.block.launched_with for statement in kernel.statements} - {None}
            earlier = launches[-1] if launches and partners else []
            if partners - {s.block.name for other in earlier for s in other.statements} or not _are_apart(
                earlier, kernel
            ):
                raise LoweringError(f"{kernel.source} no longer fits the launch that it joined; use join_launch later")
            if earlier:
                earlier.append(kernel)
            else:
                launches.append([kernel])
        return launches


def _are_apart(earlier: Sequence[KernelPlan], kernel: KernelPlan) -> bool:
    """Whether neither side touches what the other writes."""
    sides = [[s for plan in plans for s in plan.statements] for plans in (earlier, [kernel])]
    written = [{statement.destination for statement in side} for side in sides]
    touched = [{access.buffer for statement in side for access in statement.accesses} for side in sides]
    return written[0].isdisjoint(touched[1]) and written[1].isdisjoint(touched[0])


def stages(nest: Nest) -> tuple[Stage | None, Stage]:
    """The preparation, if there is any, and the rest."""
    program, kernels = nest.program, plan(nest)
    constant = {buffer for buffer in program.inputs if buffer.name in program.frozen}
    whole = Stage(program.name, kernels, program.inputs, program.results, program.sizes)
    if program.writes:
        require_filled_destinations(whole.launches)
        require_reads_before_writes(whole.launches, program.contested_inputs)
    if not constant:
        return None, whole
    early = []
    for kernel in kernels:
        written = _written([kernel])
        if _read([kernel]) <= constant.union(written) and _is_self_contained(kernel, program.outputs):
            constant.update(written)
            early.append(kernel)
    late = [kernel for kernel in kernels if kernel not in early]
    prepared = tuple(buffer for buffer in _written(early) if buffer in _read(late)) if early else ()
    if not prepared or _read(early).isdisjoint(program.inputs):
        return None, whole
    sources, rest = (tuple(b for b in program.inputs if b in _read(group)) for group in (early, late))
    return (
        Stage("preparation", early, sources, prepared, (), runs_once=True),
        Stage(program.name, late, rest + prepared, program.results, program.sizes),
    )


def _is_self_contained(kernel: KernelPlan, outputs: tuple[Buffer, ...]) -> bool:
    """Whether it finishes what it starts, gives the caller nothing, and needs no run-time size."""
    return not any(buffer.run_time for buffer in _read([kernel]).union(_written([kernel]))) and all(
        statement.block.role == "whole"
        and statement.store.buffer not in outputs
        and not any(isinstance(var, Size) for var in free_vars(statement.value))
        and not any(isinstance(var, Size) for guard in statement.term_guards for var in guard.index.vars)
        for statement in kernel.statements
    )


def _read(kernels: Iterable[KernelPlan]) -> set[Buffer]:
    """With the inputs that they write to, which they must be given as well."""
    values = [value for kernel in kernels for s in kernel.statements for value in filter(None, (s.value, s.place))]
    return {load.buffer for value in values for load in (*loads(value), *(g.table for g in gathers(value)))}


def _written(kernels: Iterable[KernelPlan]) -> list[Buffer]:
    return list(dict.fromkeys(statement.store.buffer for kernel in kernels for statement in kernel.statements))
