"""Frozen float32 weights that 16 bits hold exactly, as those of a checkpoint that was saved in 16 bits are.

A product with few rows waits for its weights to come from memory. Reading them in 16 bits halves that wait, and changes
no result, since the arithmetic stays in float32.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch.fx import Node

from torch_autosched.graph.partition.extraction import Extraction
from torch_autosched.graph.partition.site import Site
from torch_autosched.lowering.ir.contraction import is_product
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer, gathers
from torch_autosched.lowering.ir.program import Program
from torch_autosched.lowering.ir.retyping import with_inputs_stored_as
from torch_autosched.search.task import Task

aten = torch.ops.aten
FEWEST_ELEMENTS = 1 << 16  # a smaller weight is not worth a second kernel
_MOST_USES = 16  # of each element; with more, arithmetic sets the pace
_NARROW_TYPES = (torch.bfloat16, torch.float16)
_KEEPING_VALUES = (aten.t.default, aten.permute.default, aten.view.default, aten.clone.default, aten.cat.default)


def likely_exact_types(inputs: Sequence[Any], frozen: Collection[int]) -> frozenset[tuple[int, DType]]:
    """By position, going by each matrix's diagonal. All of a weight is checked whenever it is converted."""

    def exact_types(weight: Any) -> list[torch.dtype]:
        if type(weight) not in (torch.Tensor, torch.nn.Parameter) or weight.layout != torch.strided or weight.is_meta:
            return []
        if weight.dtype is not torch.float32 or weight.dim() != 2:
            return []
        sample = weight.detach().diagonal()
        return [dtype for dtype in _NARROW_TYPES if torch.equal(sample.to(dtype).float(), sample)]

    return frozenset((n, DType.of(dtype)) for n in frozen for dtype in exact_types(inputs[n]))


def compact_types(site: Site, extraction: Extraction) -> dict[int, DType]:
    """The narrow type for each input of the site's program that would gain by it."""
    if not extraction.weights.exact_types:
        return {}
    program, signature, types = site.task.program, site.task.signature, dict[int, DType]()
    arguments = [argument for argument, _ in signature.views]
    for position, (buffer, argument) in enumerate(zip(program.inputs, arguments)):
        is_all_of_it = arguments.count(argument) == 1 and buffer.span == signature.arguments[argument].span
        if buffer.name in program.frozen and is_all_of_it and _sets_the_pace(buffer, program):
            exact = _exact_types(site.arguments[argument], extraction)
            types |= {position: min(exact, key=str)} if exact else {}
    return types


def with_compact_weights(task: Task, types: Mapping[int, DType]) -> Task:
    program = with_inputs_stored_as(task.program, {task.program.inputs[n]: dtype for n, dtype in types.items()})
    return replace(task, program=program, signature=task.signature.with_the_types_of(program.inputs), library=None)


def _sets_the_pace(weight: Buffer, program: Program) -> bool:
    readers = [compute for compute in program.computes if weight in compute.reads]
    is_a_table = any(gather.table.buffer == weight for compute in readers for gather in gathers(compute.body))
    if weight.dtype is not DType.float32 or is_a_table or not any(map(is_product, readers)):
        return False
    uses = sum(compute.points for compute in readers)
    return FEWEST_ELEMENTS <= weight.span == prod(weight.shape) and uses <= _MOST_USES * weight.span


def _exact_types(node: Node, extraction: Extraction) -> set[DType]:
    if node.op == "placeholder":
        position = extraction.module.graph.find_nodes(op="placeholder").index(node)
        return {dtype for n, dtype in extraction.weights.exact_types if n == position}
    if node.target not in _KEEPING_VALUES:
        return set()
    return set.intersection(*(_exact_types(source, extraction) for source in node.all_input_nodes))
