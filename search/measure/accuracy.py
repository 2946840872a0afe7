"""Decide whether a kernel is right, on private inputs with the task's real strides."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from torch_autosched.lowering.build import Entry, load
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.index import Size
from torch_autosched.lowering.ir.program import Program
from torch_autosched.lowering.ir.specialise import specialise
from torch_autosched.lowering.lowered import Lowered
from torch_autosched.search.measure.fences import POISON, Fenced
from torch_autosched.search.measure.reference import Bounded, evaluate
from torch_autosched.search.task import fits_reference

STRAY_WRITE = "wrong result: it wrote outside its buffers"
_WRITE_FENCE = 0x5A  # not the poison, which a stray read could copy to a stray write unnoticed
_DECISIVE_SHARE = 0.9
_LEAST_DECISIVE_SHARE = 0.25
_LONG_SUM = 1024  # past this, one term can hide in the bound for random terms

Draw = Callable[[Sequence[int], torch.Generator], Tensor]


def _uniform(low: float, high: float) -> Draw:
    return lambda shape, rng: torch.empty(shape).uniform_(low, high, generator=rng)


def _normal(scale: float) -> Draw:
    return lambda shape, rng: torch.randn(shape, generator=rng) * scale


def _small_integers(shape: Sequence[int], rng: torch.Generator) -> Tensor:
    return torch.tensor([-2.0, -1.0, 1.0, 2.0])[torch.randint(4, tuple(shape), generator=rng)]


# Tried in turn, until the results are mostly finite: roots need positive inputs, and exp small ones.
_DOMAINS = (_normal(1), _uniform(0.5, 1.5), _normal(0.05), _uniform(0.01, 0.1), _uniform(2, 4))


def _placed(buffer: Buffer, values: Tensor, device: str) -> Fenced:
    fenced = Fenced(buffer, device, POISON)
    distinct = tuple(slice(None) if stride else slice(1) for stride in buffer.strides)
    fenced.tensor[distinct].copy_(values[distinct])
    fenced.seal()
    return fenced


@dataclass(frozen=True)
class Case:
    placed: list[Fenced]
    expected: list[Bounded]
    sizes: Mapping[Size, int]

    @property
    def inputs(self) -> list[Tensor]:
        return [fenced.tensor for fenced in self.placed]

    @property
    def decisive_share(self) -> float:
        """Of the least telling output, the share of elements that a wrong kernel would get visibly wrong."""
        return min(float((error.isfinite() & ~value.isnan()).double().mean()) for value, error in self.expected)


def make_cases(
    program: Program, device: str, given: Sequence[Tensor] | None = None, example_sizes: Sequence[int] = ()
) -> list[Case]:
    """The inputs to check on. The first case is also the one to time, and has the largest sizes."""
    settings = dict.fromkeys([tuple(size.hi for size in program.sizes), *filter(None, [tuple(example_sizes)])])
    sizes = (dict(zip(program.sizes, values)) for values in settings)
    return [case for values in sizes for case in _fixed_cases(specialise(program, values), device, given, values)]


def _fixed_cases(
    program: Program, device: str, given: Sequence[Tensor] | None, sizes: Mapping[Size, int]
) -> list[Case]:
    if not fits_reference(program):
        raise AutoschedError("a float64 reference of its intermediate results would be too large")
    rng = torch.Generator().manual_seed(0)

    def case(values: Sequence[Tensor]) -> Case:
        placed = [_placed(buffer, value, device) for buffer, value in zip(program.inputs, values)]
        return Case(placed, evaluate(program, [fenced.tensor for fenced in placed]), sizes)

    def drawn(draw: Draw) -> Case:
        return case([draw(b.shape, rng) if b.dtype.is_float else _integers(b, program, rng) for b in program.inputs])

    best = case(given) if given is not None else drawn(_DOMAINS[0])
    for draw in _DOMAINS[1:] if given is None else ():
        if best.decisive_share < _DECISIVE_SHARE:
            best = max(best, drawn(draw), key=lambda option: option.decisive_share)
    if best.decisive_share < _LEAST_DECISIVE_SHARE:
        raise AutoschedError(
            "its results are mostly NaN on the inputs tried; give real ones with tas.tune(task.with_inputs(...))"
        )
    sums = (compute for compute in program.computes if compute.reducer == "add")
    if any(prod(axis.extent for axis in compute.reduce_axes) > _LONG_SUM for compute in sums):
        return [best, drawn(_small_integers)]
    return [best]


def _integers(buffer: Buffer, program: Program, rng: torch.Generator) -> Tensor:
    low, high = {DType.bool: (0, 2), DType.uint8: (0, 17)}.get(buffer.dtype, (-8, 9))
    allowed = program.allowed_values().get(buffer)
    if buffer.name in program.trusted_positions:
        low, high = 0, program.trusted_positions[buffer.name]
    elif allowed and allowed.zero:  # positions, which should reach a whole table
        low, high = allowed.start, allowed.stop
    elif allowed:
        low, high = max(low, allowed.start), min(high, allowed.stop)
    values = torch.randint(low, high, buffer.shape, generator=rng)
    return values.masked_fill(values == 0, 1) if allowed and not allowed.zero else values


def check(lowered: Lowered, entry: Entry, case: Case) -> str | None:
    """Run the kernel once, after its preparation. Returns what it did wrong, if anything."""
    device, values = case.inputs[0].device, list(case.inputs)
    for part in lowered.parts:
        written = [
            Fenced(buffer.at(case.sizes), str(device), _WRITE_FENCE) for buffer in part.outputs + part.workspaces
        ]
        addresses = [tensor.data_ptr() for tensor in (*part.select(values), *(fenced.tensor for fenced in written))]
        (entry if part is lowered else load(part))([*addresses, *(case.sizes[size] for size in part.sizes)], device)
        if not all(fenced.is_intact() for fenced in (*written, *case.placed)):
            return STRAY_WRITE
        values += [fenced.tensor for fenced in written[: len(part.outputs)]]
    for buffer, fenced, expected in zip(lowered.outputs, written, case.expected):
        if problem := compare(fenced.tensor, expected):
            return f"wrong result in {buffer.name}: {problem}"
    return None


def compare(actual: Tensor, expected: Bounded) -> str | None:
    value, error = expected
    if actual.dtype == torch.bool:
        actual = actual.view(torch.uint8)
    if actual.is_floating_point():
        actual = actual.double()
        right = (actual - value).abs_() <= error
        if not right.all():
            right |= (actual == value) | (actual.isnan() & value.isnan()) | error.isinf()
    else:
        right = (actual == value) | (((actual.double() - value.double()).abs() <= error) & (error > 0))
    if right.all():
        return None
    at = tuple((~right).nonzero()[0].tolist())
    return (
        f"{int((~right).sum())} of {right.numel()} elements are off, "
        f"the first at {list(at)}: {actual[at].item()} instead of {value[at].item()} ± {error[at].item():.2g}"
    )
