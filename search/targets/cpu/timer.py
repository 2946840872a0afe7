"""Timing on the CPU, and its roofline, which is measured."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import cycle, islice

import torch
from torch import Tensor

from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.backends.cpu.peaks import peak_flops, reader
from torch_autosched.lowering.ir.program import Compute
from torch_autosched.lowering.runtime.launcher import allocate
from torch_autosched.lowering.schedule.winograd import sliding_windows
from torch_autosched.search.targets.roofline import inputs_read_whole, product_flops
from torch_autosched.search.targets.timer import Call, Timer, wall_seconds
from torch_autosched.search.task import Task

_READS = 8
_WINOGRAD_PRODUCTS, _DIRECT_PRODUCTS = 16, 36  # for 2×2 results of a 3×3 window
_peak_flops = cache(peak_flops)


class CpuTimer(Timer):
    @staticmethod
    def set_up(task: Task, card: int) -> None:
        torch.set_num_threads(cpu_of(task.target).threads)

    def measured_least_us(self, copies: Sequence[Sequence[Tensor]]) -> float:
        program, cpu, loaded = self.task.program, cpu_of(self.task.target), inputs_read_whole(self.task)
        outputs = [allocate(buffer, "cpu").zero_() for buffer in program.outputs]
        inputs = ([tensor for tensor, buffer in zip(copy, program.inputs) if buffer in loaded] for copy in copies)
        reading = _least_seconds([reader(cpu, tensors + outputs) for tensors in inputs])
        forking = _least_seconds([reader(cpu, [])])  # which a small kernel does without
        return max(product_flops(self.task, self._fewest_flops) / _peak_flops(cpu), reading - forking) * 1e6

    def _fewest_flops(self, product: Compute) -> int:
        if self.task.program.frozen and sliding_windows(product):
            return 2 * product.points * _WINOGRAD_PRODUCTS // _DIRECT_PRODUCTS
        return 2 * product.points


def _least_seconds(calls: Sequence[Call]) -> float:
    return min(map(wall_seconds, islice(cycle(calls), _READS)))
