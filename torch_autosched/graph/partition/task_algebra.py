"""Changes to a task's computations that keep their results and let them be scheduled better."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from torch_autosched.lowering.ir.contraction import is_product, written_factors
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer, Const, Expr, IndexValue, Load, Op, free_vars, substitute
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.names import Names


def only_needed(computes: Sequence[Compute], outputs: Collection[Buffer]) -> list[Compute]:
    needed, live = set(outputs), []
    for compute in reversed(computes):
        if compute.output in needed:
            needed.update(compute.reads)
            live.append(compute)
    return live[::-1]


def products_last(computes: Sequence[Compute]) -> list[Compute]:
    """What does not depend on a product goes before it, to be ready for its epilogue."""
    late = _following(computes, is_product)
    return sorted(computes, key=lambda compute: compute.output in late)


def _following(computes: Sequence[Compute], is_start: Callable[[Compute], object]) -> set[Buffer]:
    """The results of some computations, and all that depends on them."""
    late: set[Buffer] = set()
    for compute in computes:
        if is_start(compute) or late.intersection(compute.reads):
            late.add(compute.output)
    return late


def scaling_last(computes: Sequence[Compute], names: Names) -> Iterator[Compute]:
    """`sum(exp(x) * scale * v)` as `sum(exp(x) * v) * scale`, so that a softmax need not end before its product.

    A softmax that is rounded to a half type has its exponentials rounded in its place, as in flash attention.
    """
    elementwise = {compute.output: compute for compute in computes if not compute.reducer}
    for compute in computes:
        pair = written_factors(compute.body) if is_product(compute) else None
        match pair and _definition_of(pair[0], elementwise):
            case Op("mul", (weight, scale)), casts if (
                pair and free_vars(scale).isdisjoint(compute.reduce_axes) and _is_softmax(weight, scale, elementwise)
            ):
                name = names.fresh(f"{compute.name}_unscaled")
                output = Buffer.dense(name, compute.output.extents, compute.body.dtype)
                rounded = reduce(Expr.to, reversed(casts), weight)
                yield (unscaled := replace(compute, output=output, body=rounded * pair[1]))
                scaled = unscaled.store * scale.to(output.dtype)
                yield Compute(names.fresh(f"{compute.name}_scale"), compute.output, compute.axes, scaled)
            case _:
                yield compute


def _is_softmax(weight: Expr, scale: Expr, elementwise: Mapping[Buffer, Compute]) -> bool:
    """Other factors might overflow without their scale."""
    match _definition_of(weight, elementwise)[0], _definition_of(scale, elementwise)[0]:
        case Op("exp", (Op("sub"),)), Op("div", (Const(), Load())):
            return True
    return False


def _definition_of(value: Expr, elementwise: Mapping[Buffer, Compute]) -> tuple[Expr, list[DType]]:
    """What lies behind copies and floating-point casts, and the types that it passes through, last first."""
    casts = []
    while True:
        if isinstance(value, Load) and (producer := elementwise.get(value.buffer)):
            value = substitute(producer.body, dict(zip(producer.axes, value.indices))).to(value.dtype)
        elif isinstance(value, Op) and value.name == "cast" and value.args[0].dtype.is_float:
            casts.append(value.dtype)
            value = value.args[0]
        else:
            return value, casts


def within_halves(computes: Sequence[Compute]) -> list[Compute]:
    """Where two halves of a product or a norm are joined, each side reads its own half even where it is not chosen.

    Such a read never leaves its row, and so can be made by the program that has that row.
    """
    late = _following(computes, lambda compute: compute.reducer)

    def in_range(compute: Compute) -> Compute:
        match compute.body:
            case Op("where", (Op("lt", (IndexValue(index), Const() as half)) as test, lower, upper), dtype) if (
                (axis := index.as_var) and axis.extent == 2 * half.value and not compute.reducer
            ):
                place = axis.index % (axis.extent // 2)
                sides = substitute(lower, {axis: place}), substitute(upper, {axis: place + axis.extent // 2})
                return replace(compute, body=Op("where", (test, *sides), dtype))
        return compute

    def joins_halves(compute: Compute) -> bool:
        return len(compute.loads) == 2 and late.issuperset(compute.reads) and not compute.output.run_time

    return [in_range(compute) if joins_halves(compute) else compute for compute in computes]
