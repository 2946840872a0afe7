"""What the runner's process does: keep inputs and references for recent tasks, and try kernels on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from math import inf
from typing import Any, NamedTuple

import torch

from torch_autosched.lowering.build import load
from torch_autosched.lowering.errors import AutoschedError, MachineError
from torch_autosched.lowering.launcher import Launcher, allocate
from torch_autosched.lowering.lowered import Lowered
from torch_autosched.search.measure import child, roofline
from torch_autosched.search.measure.accuracy import check, make_cases
from torch_autosched.search.measure.results import UNCHECKABLE
from torch_autosched.search.measure.timing import (
    CHOOSING_S,
    RANKING_S,
    Call,
    Stopwatch,
    Timing,
    stopwatch,
    time_calls,
    wall_seconds,
)
from torch_autosched.search.task import Task

ANCHORING = "anchoring"
_PREPARE_S = 300.0
_COLD_BYTES = 64 << 20  # more than a processor's caches keep of one model
_MOST_COPIES = 128
_KEPT_BYTES, _KEPT_TASKS = 2 << 30, 256
_CLEARLY_SLOW = 1.5  # times the best so far: one run is enough to tell
_HICCUP_S = 0.008  # unless it is so short that one pause of a thread could explain it
# Pauses that fall on the yardstick would set a false record, so a gain of so much is timed again for so long.
_CONFIRMATIONS = ((1.0, RANKING_S), (1.15, CHOOSING_S))


class Anchor(NamedTuple):
    """A task's best kernel so far. A process that is new to the task takes its scale of times from it."""

    kernel: Lowered
    us: float


class Bench:
    def __init__(self, task: Task) -> None:
        self.task = task
        self._yardstick: tuple[Stopwatch, float] | None = None
        self._best_us = inf
        self.cases = make_cases(task.program, task.target.device, task.example_inputs, task.example_sizes)
        inputs = self.cases[0].inputs
        weights = {n: task.program.inputs[n] for n in task.weights if task.target.kind != "interpreter"}
        size = sum(buffer.span * buffer.dtype.bytes for buffer in weights.values())
        cold = 3 * task.target.gpu.l2_bytes if task.target.is_triton else _COLD_BYTES
        copies = min(cold // size, _MOST_COPIES) if size else 0
        self.bytes = size * copies + 10 * len(self.cases) * task.program.bytes_moved

        def clone(position: int) -> torch.Tensor:
            copy, flat = allocate(weights[position], task.target.device), ((weights[position].span,), (1,))
            copy.as_strided(*flat).copy_(inputs[position].as_strided(*flat))
            return copy

        # Each run takes other copies of the weights, as each layer of a model does.
        others = ([clone(n) if n in weights else tensor for n, tensor in enumerate(inputs)] for _ in range(copies))
        self.copies = [inputs, *others]
        self._turns = cycle(range(len(self.copies)))

    def measure(self, kernels: Sequence[Lowered | None]) -> list[Timing | str]:
        target = self.task.target
        calls = [self._checked(kernel) for kernel in kernels]
        passed = [call for call in calls if not isinstance(call, str)]
        if target.kind == "interpreter":  # too slow to repeat, and the check has warmed it up
            times = iter([Timing(wall_seconds(call) * 1e6, 0) for call in passed])
        else:
            watches = [stopwatch(call, target.device, len(self.copies)) for call in passed]
            is_trial = len(kernels) == 1 or not watches
            times = map(self._time_alone, watches) if is_trial else iter(time_calls(watches, CHOOSING_S))
        return [call if isinstance(call, str) else next(times) for call in calls]

    def adopt(self, anchor: Anchor) -> None:
        if self._yardstick is None and self.task.target.kind != "interpreter":
            if isinstance(call := self._checked(anchor.kernel), str):
                raise AutoschedError(call)
            self._yardstick = stopwatch(call, self.task.target.device, len(self.copies)), anchor.us
        self._best_us = min(self._best_us, anchor.us)

    def _time_alone(self, call: Stopwatch) -> Timing:
        """A shared machine's speed drifts, so a kernel runs in turns with an earlier one, whose time sets the scale."""
        if self._yardstick is None:
            (timing,) = time_calls([call], RANKING_S)
        else:
            earlier, earlier_us = self._yardstick
            scale = earlier_us / earlier()
            bar, runs = _CLEARLY_SLOW * self._best_us / scale, [call()]
            while runs[-1] > bar and sum(runs) < _HICCUP_S:
                runs.append(call())
            timing = Timing(min(runs) * scale, 0)

            def in_turns(seconds: float) -> Timing:
                timing, yardstick = time_calls([call, earlier], seconds)
                return timing._replace(us=timing.us * earlier_us / yardstick.us)

            if min(runs) <= bar:
                timing = in_turns(RANKING_S)
            for gain, seconds in _CONFIRMATIONS:
                if timing.us * gain < self._best_us:
                    timing = max(timing, in_turns(seconds))
        if self._yardstick is None or timing.us < self._yardstick[1] / 2:  # a slow yardstick wastes time
            self._yardstick = call, timing.us
        self._best_us = min(self._best_us, timing.us)
        return timing

    def _rotating(self, function: Callable[..., Any], copies: Sequence[Sequence[torch.Tensor]]) -> Call:
        return lambda: function(*copies[next(self._turns)])

    def _checked(self, kernel: Lowered | None) -> Call | str:
        if kernel is None:
            library = self.task.library
            return self._rotating(library, self.copies) if library else "the task has no library call"
        try:
            entry = load(kernel)
            problem = next(filter(None, (check(kernel, entry, case) for case in self.cases)), None)
        except MachineError:
            raise
        except AutoschedError as error:
            return f"run failed: {error}"
        if problem:
            return problem
        copies = self.copies
        if early := kernel.preparation:  # a model runs it once, so it is not timed
            prepare = Launcher.of_part(early)
            copies = [inputs + prepare(*early.select(inputs)) for inputs in copies]
        launcher = partial(Launcher.of_part(kernel), sizes=tuple(self.cases[0].sizes.values()))
        return self._rotating(launcher, list(map(kernel.select, copies)))


_benches: dict[tuple[str, str], Bench] = {}


def measure(task: Task, kernels: Sequence[Lowered | None], anchor: Anchor | None, seconds: float) -> list[Timing | str]:
    """For each kernel, its time or what went wrong."""
    bench = _prepared(task)
    with child.working(seconds, ANCHORING if anchor else child.WORKING, is_timing=True, gpu=_gpu(task)):
        if anchor:
            bench.adopt(anchor)
            child.announce(child.WORKING, seconds)
        try:
            return bench.measure(kernels)
        except torch.OutOfMemoryError as error:  # the user's own tensors share the GPU
            return [f"{UNCHECKABLE}: {error}"] * len(kernels)


def least_us(task: Task, seconds: float) -> float:
    bench = _prepared(task)
    with child.working(seconds, is_timing=True, gpu=_gpu(task)):
        return roofline.least_us(task, bench.copies)


def _gpu(task: Task) -> int | None:
    return child.placement.gpu if task.target.kind == "cuda" else None


def _prepared(task: Task) -> Bench:
    torch.set_grad_enabled(False)
    if task.target.kind == "cpu":
        torch.set_num_threads(task.target.cpu.threads)
    elif task.target.kind == "cuda":
        torch.cuda.set_device(child.placement.gpu)
        torch.backends.cuda.matmul.fp32_precision = task.program.precision
    bench = _benches.pop(task.identity, None)
    if bench is None or bench.task.inputs_token != task.inputs_token:
        while len(_benches) >= _KEPT_TASKS or sum(other.bytes for other in _benches.values()) > _KEPT_BYTES:
            del _benches[next(iter(_benches))]
        with child.working(_PREPARE_S, "preparing", gpu=_gpu(task)):
            bench = Bench(task)
    _benches[task.identity] = bench
    return bench
