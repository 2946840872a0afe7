"""Timing on a GPU and in the interpreter, and a GPU's roofline, which is worked out."""

from __future__ import annotations

from functools import cache, partial
from math import ceil, prod

import torch

from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.runtime.recording import captured
from torch_autosched.search.targets.gpu.footprint import L2_BYTES_PER_CYCLE
from torch_autosched.search.targets.roofline import inputs_read_whole, product_flops
from torch_autosched.search.targets.timer import Call, Stopwatch, Timer, wall_seconds
from torch_autosched.search.task import Task

_GRAPH_US = 200  # below this, launching or an event's resolution would show in a time
_MOST_REPEATS = 32
_EVICTING_BYTES = 256 << 20  # writing so much keeps a GPU busy for as long as Python takes to launch a graph


class GpuTimer(Timer):
    """It empties the L2 cache, and times one CUDA graph of several calls.

    So Python takes no part, and a call finds in the cache what the one before it has used, as in a model.
    """

    slowest_operations_per_s = 1e11
    reuses_outputs = True  # each CUDA graph would otherwise hold on to a set of its own

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        # By the roofline and not by any one kernel's time, so that all of the task's kernels are timed alike.
        self.repeats = min(_MOST_REPEATS, ceil(_GRAPH_US / max(least_gpu_us(task), 1)))

    @staticmethod
    def set_up(task: Task, card: int) -> None:
        torch.cuda.set_device(card)
        precision = "tf32" if task.program.precision == "tf32" else "ieee"
        torch.backends.cuda.matmul.fp32_precision = precision
        torch.backends.cudnn.conv.fp32_precision = precision  # type: ignore[attr-defined]

    def copies_to_stay_cold(self, weight_bytes: int, free_bytes: int) -> int:
        cold_bytes = min(3 * gpu_of(self.task.target).l2_bytes, free_bytes // 4)
        return min(cold_bytes // weight_bytes, self.repeats - 1)  # the stopwatch empties the cache between graphs

    def stopwatch(self, call: Call) -> Stopwatch:
        return graph_stopwatch(call, self.repeats)


class InterpreterTimer(Timer):
    slowest_operations_per_s = 2e6

    def copies_to_stay_cold(self, weight_bytes: int, free_bytes: int) -> int:
        return 0

    def stopwatch(self, call: Call) -> Stopwatch:
        return partial(wall_seconds, call)


def graph_stopwatch(call: Call, repeats: int) -> Stopwatch:
    def repeatedly() -> None:
        for _ in range(repeats):
            call()

    replay, _ = captured(repeatedly)
    _eviction_buffer(torch.cuda.current_device())  # if there is no room for it, that should show now
    # The graph holds only addresses, so the stopwatch keeps the call, and with it the kernel and its inputs.
    return lambda alive=call: _gpu_seconds(replay) / repeats  # type: ignore[misc]


def least_gpu_us(task: Task) -> float:
    """As its kernels are timed: weights come from memory, and all else from the L2 cache as far as it fits there."""
    program, gpu = task.program, gpu_of(task.target)
    sizes = {b: min(prod(b.shape), b.span) * b.dtype.bytes for b in (*inputs_read_whole(task), *program.outputs)}
    weights = sum(sizes.get(program.inputs[position], 0) for position in task.weights)
    cached = min(sum(sizes.values()) - weights, gpu.l2_bytes)
    through_l2_us = sum(sizes.values()) / (gpu.multiprocessors * gpu.clock_hz * L2_BYTES_PER_CYCLE) * 1e6
    return max(gpu.least_us(product_flops(task), sum(sizes.values()) - cached), through_l2_us)


@cache
def _eviction_buffer(device_index: int) -> torch.Tensor:
    size = 2 * torch.cuda.get_device_properties(device_index).L2_cache_size
    return torch.empty(max(size, _EVICTING_BYTES // 4), dtype=torch.uint8, device="cuda")


def _gpu_seconds(call: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    buffer = _eviction_buffer(torch.cuda.current_device())
    for _ in range(ceil(_EVICTING_BYTES / len(buffer))):
        buffer.zero_()
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
