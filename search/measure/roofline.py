"""The least time that any kernel could take for a task. It errs low, so a task is never given up too early."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import cycle, islice
from math import prod

from torch import Tensor

from torch_autosched.lowering.cpu.peaks import peak_flops, reader
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.launcher import allocate
from torch_autosched.lowering.schedule.winograd import sliding_windows
from torch_autosched.search.measure.timing import Call, wall_seconds
from torch_autosched.search.space.analysis import is_product
from torch_autosched.search.task import Task

_READS = 8
_peak_flops = cache(peak_flops)


def least_us(task: Task, copies: Sequence[Sequence[Tensor]]) -> float:
    """`copies` are the sets of inputs that its kernels take turns on."""
    program, target = task.program, task.target
    # Only the largest product counts, since a causal mask halves the others' work, and only inputs that are read whole.
    flops = max((_fewest_flops(task, compute) for compute in program.computes if is_product(compute)), default=0)
    loaded = {load.buffer for compute in program.computes for load in compute.loads}
    if target.kind == "cuda":
        buffers = (*loaded.intersection(program.inputs), *program.outputs)
        return target.gpu.least_us(flops, sum(min(prod(b.shape), b.span) * b.dtype.bytes for b in buffers))
    if target.kind != "cpu":
        return 0
    outputs = [allocate(buffer, "cpu").zero_() for buffer in program.outputs]
    inputs = ([tensor for tensor, buffer in zip(copy, program.inputs) if buffer in loaded] for copy in copies)
    reading = _least_seconds([reader(target.cpu, tensors + outputs) for tensors in inputs])
    forking = _least_seconds([reader(target.cpu, [])])  # which a small kernel does without
    return max(flops / _peak_flops(target.cpu), reading - forking) * 1e6


def _fewest_flops(task: Task, product: Compute) -> int:
    may_transform = task.target.kind == "cpu" and task.program.frozen and sliding_windows(product)
    return 2 * product.points * (16 if may_transform else 36) // 36


def _least_seconds(calls: Sequence[Call]) -> float:
    return min(map(wall_seconds, islice(cycle(calls), _READS)))
