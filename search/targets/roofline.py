"""The least time that any kernel could take for a task. It errs low, so a task is never given up too early."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import cycle, islice
from math import prod

from torch import Tensor

from torch_autosched.lowering.backends.cpu.peaks import peak_flops, reader
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.runtime.launcher import allocate
from torch_autosched.lowering.schedule.winograd import sliding_windows
from torch_autosched.search.measure.timing import Call, wall_seconds
from torch_autosched.search.rules.traits import is_product
from torch_autosched.search.task import Task

_READS = 8
_MOST_L2_BYTES_PER_CYCLE = 64  # into one multiprocessor
_peak_flops = cache(peak_flops)


def least_gpu_us(task: Task) -> float:
    """As its kernels are timed: weights come from memory, and all else from the L2 cache as far as it fits there."""
    program, gpu, loaded = task.program, task.target.gpu, _loaded(task)
    sizes = {b: min(prod(b.shape), b.span) * b.dtype.bytes for b in (*loaded, *program.outputs)}
    weights = sum(sizes.get(program.inputs[position], 0) for position in task.weights)
    cached = min(sum(sizes.values()) - weights, gpu.l2_bytes)
    through_l2_us = sum(sizes.values()) / (gpu.multiprocessors * gpu.clock_hz * _MOST_L2_BYTES_PER_CYCLE) * 1e6
    return max(gpu.least_us(_flops(task), sum(sizes.values()) - cached), through_l2_us)


def least_us(task: Task, copies: Sequence[Sequence[Tensor]]) -> float:
    """On this processor, by measuring it. `copies` are the sets of inputs that the task's kernels take turns on."""
    program, target, loaded = task.program, task.target, _loaded(task)
    if target.kind != "cpu":
        return 0
    outputs = [allocate(buffer, "cpu").zero_() for buffer in program.outputs]
    inputs = ([tensor for tensor, buffer in zip(copy, program.inputs) if buffer in loaded] for copy in copies)
    reading = _least_seconds([reader(target.cpu, tensors + outputs) for tensors in inputs])
    forking = _least_seconds([reader(target.cpu, [])])  # which a small kernel does without
    return max(_flops(task) / _peak_flops(target.cpu), reading - forking) * 1e6


def _loaded(task: Task) -> set[Buffer]:
    """The inputs that are read whole, and not just gathered from."""
    return {load.buffer for compute in task.program.computes for load in compute.loads} & set(task.program.inputs)


def _flops(task: Task) -> int:
    """Only the largest product counts, since a causal mask halves the others' work."""
    return max((_fewest_flops(task, compute) for compute in task.program.computes if is_product(compute)), default=0)


def _fewest_flops(task: Task, product: Compute) -> int:
    may_transform = task.target.kind == "cpu" and task.program.frozen and sliding_windows(product)
    return 2 * product.points * (16 if may_transform else 36) // 36


def _least_seconds(calls: Sequence[Call]) -> float:
    return min(map(wall_seconds, islice(cycle(calls), _READS)))
