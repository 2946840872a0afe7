"""Changes to a task's computations that keep their results and let them be scheduled better."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from torch_autosched.lowering.ir.expr import Buffer, Expr, Load, Op, factors, free_vars, substitute
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.names import Names
from torch_autosched.search.space.analysis import is_product


def only_needed(computes: Sequence[Compute], outputs: Collection[Buffer]) -> list[Compute]:
    needed, live = set(outputs), []
    for compute in reversed(computes):
        if compute.output in needed:
            needed.update(compute.reads)
            live.append(compute)
    return live[::-1]


def products_last(computes: Sequence[Compute]) -> list[Compute]:
    """What does not depend on a product goes before it, to be ready for its epilogue."""
    late: set[Buffer] = set()
    for compute in computes:
        if is_product(compute) or late.intersection(compute.reads):
            late.add(compute.output)
    return sorted(computes, key=lambda compute: compute.output in late)


def scaling_last(computes: Sequence[Compute], names: Names) -> Iterator[Compute]:
    """`sum(w * scale * v)` as `sum(w * v) * scale`, so that a softmax need not be finished before its product."""
    elementwise = {compute.output: compute for compute in computes if not compute.reducer}
    for compute in computes:
        pair = factors(compute.body) if is_product(compute) else None
        match pair and _definition_of(pair[0], elementwise):
            case Op("mul", (weight, scale)) if pair and free_vars(scale).isdisjoint(compute.reduce_axes):
                name = names.fresh(f"{compute.name}_unscaled")
                output = Buffer.dense(name, compute.output.extents, compute.body.dtype)
                yield (unscaled := replace(compute, output=output, body=weight * pair[1]))
                yield Compute(
                    names.fresh(f"{compute.name}_scale"), compute.output, compute.axes, unscaled.store * scale
                )
            case _:
                yield compute


def _definition_of(value: Expr, elementwise: Mapping[Buffer, Compute]) -> Expr:
    while isinstance(value, Load) and (producer := elementwise.get(value.buffer)):
        value = substitute(producer.body, dict(zip(producer.axes, value.indices))).to(value.dtype)
    return value
