"""One task's inputs and references in a runner's process, and the trials of kernels on them."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import cycle
from math import inf
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from torch_autosched.lowering.backends.interface import backend_of
from torch_autosched.lowering.build import load
from torch_autosched.lowering.codegen.lowered import Entry, Lowered
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.lowering.runtime.launcher import Launcher, allocate
from torch_autosched.search.measure.checking.accuracy import check, make_cases
from torch_autosched.search.measure.checking.room import free_bytes, tensor_bytes
from torch_autosched.search.measure.failures import as_outcome
from torch_autosched.search.measure.pieces import Pieces
from torch_autosched.search.measure.timing import (
    CHOOSING_S,
    RANKING_PRECISION,
    RANKING_S,
    Timing,
    has_a_winner,
    is_decided,
    time_calls,
)
from torch_autosched.search.targets.registry import tuner_for
from torch_autosched.search.targets.timer import Stopwatch
from torch_autosched.search.task import Task

_CLEARLY_SLOW = 1.5  # times the best so far: one run is enough to tell
_CLONES_ALIGNMENT = 512  # in bytes, as PyTorch aligns a tensor on a GPU
_HICCUP_S = 0.003  # unless it is so short that one pause of a thread could explain it
# Pauses that fall on the yardstick would set a false record, so a gain of so much is timed again for so long.
_CONFIRMATIONS = ((1.0, RANKING_S), (1.15, CHOOSING_S))


class Anchor(NamedTuple):
    """A task's best kernel so far. A process that is new to the task takes its scale of times from it."""

    kernel: Lowered
    us: float


Copies = list[list[torch.Tensor]]


class _Prepared(Copies):
    """Each set of inputs, followed by what a preparation makes of it. A plain list cannot be referred to weakly."""


class Bench:
    def __init__(self, task: Task) -> None:
        self.task, start = task, time.perf_counter()
        self._yardstick: tuple[Stopwatch, float] | None = None
        self._best_us = inf
        self.timer = tuner_for(task.target).timer(task)
        self.cases = make_cases(task.program, task.target.device, task.example_inputs, task.example_sizes)
        expected = [expectation for case in self.cases for expectation in case.expected]
        # What was too large to keep is worked out again for each kernel, which must not count as its hanging.
        self.recomputing_seconds = 0 if all(e.is_kept_whole for e in expected) else time.perf_counter() - start

        inputs = self.cases[0].inputs
        weights, size = {n: task.program.inputs[n] for n in task.weights}, task.weight_bytes
        copies = self.timer.copies_to_stay_cold(size, free_bytes(task.target.device)) if size else 0
        self.bytes = size * copies + sum(expectation.bytes for expectation in expected)
        self.bytes += len({case.memory for case in self.cases}) * tensor_bytes(task.program)

        # Each run takes other copies of the weights, as each layer of a model does.
        clones = {n: self._clones(inputs[n], buffer, copies) for n, buffer in weights.items()}
        others = ([clones[n][k] if n in clones else tensor for n, tensor in enumerate(inputs)] for k in range(copies))
        self.copies = [inputs, *others]
        self._turns = cycle(range(len(self.copies)))
        self._prepared = WeakValueDictionary[Hashable, _Prepared]()  # for as long as a stopwatch has them

    def measure(self, kernels: Sequence[Lowered | None]) -> list[Timing | str]:
        watches = [self._checked(kernel) for kernel in kernels]
        passed = [watch for watch in watches if not isinstance(watch, str)]
        self.cases[0].place()  # a check that failed may have left another case's values
        if self.task.target.is_emulated:  # too slow to repeat, and the check has warmed it up
            times = iter([Timing(watch() * 1e6, 0) for watch in passed])
        elif len(kernels) == 1 or not passed:
            times = map(self._time_alone, passed)
        else:
            times = iter(time_calls(passed, CHOOSING_S, has_a_winner))
        return [watch if isinstance(watch, str) else next(times) for watch in watches]

    def adopt(self, anchor: Anchor) -> None:
        if self._yardstick is None and not self.task.target.is_emulated:
            if isinstance(watch := self._checked(anchor.kernel), str):
                raise AutoschedError(watch)
            self._yardstick = watch, anchor.us
        self._best_us = min(self._best_us, anchor.us)

    def _time_alone(self, call: Stopwatch) -> Timing:
        """A shared machine's speed drifts, so a kernel runs in turns with an earlier one, whose time sets the scale."""
        if self._yardstick is None:
            (timing,) = time_calls([call], RANKING_S / 2)
        else:
            earlier, earlier_us = self._yardstick
            scale = earlier_us / earlier()
            bar, runs = _CLEARLY_SLOW * self._best_us / scale, [call()]
            while runs[-1] > bar and sum(runs) < _HICCUP_S:
                runs.append(call())
            timing = Timing(min(runs) * scale, 0)

            def scaled(pair: Sequence[Timing]) -> Timing:
                return pair[0]._replace(us=pair[0].us * earlier_us / pair[1].us)

            def is_settled(pair: Sequence[Timing]) -> bool:
                return is_decided(scaled(pair), Timing(self._best_us, pair[1].noise), RANKING_PRECISION)

            def in_turns(seconds: float) -> Timing:
                return scaled(time_calls([call, earlier], seconds, is_settled))

            if min(runs) <= bar:
                timing = in_turns(RANKING_S)
            for gain, seconds in _CONFIRMATIONS:
                if timing.us * gain < self._best_us:
                    timing = max(timing, in_turns(seconds))
        if self._yardstick is None or timing.us < self._yardstick[1] / 2:  # a slow yardstick wastes time
            self._yardstick = call, timing.us
        self._best_us = min(self._best_us, timing.us)
        return timing

    def _checked(self, kernel: Lowered | None) -> Stopwatch | str:
        """A stopwatch for it, or why it cannot be timed."""
        if kernel is None and self.task.library is None:
            return "the task has no library call"
        try:
            if kernel is None:
                assert self.task.library is not None
                prepared = self.task.library.prepared if isinstance(self.task.library, Pieces) else list
                return self._stopwatch(self.task.library, list(map(prepared, self.copies)))
            entry = load(kernel)
            problems = (check(kernel, entry, case) for case in self.cases)
            return next(filter(None, problems), None) or self._stopwatch(*self._callable(kernel, entry), kernel.select)
        except Exception as error:
            return as_outcome(error, self.task.target)

    def _stopwatch(self, function: Callable[..., Any], copies: Copies, select: Callable[..., Any] = list) -> Stopwatch:
        self.cases[0].place()
        arguments = list(map(select, copies))

        def call(alive: Copies = copies) -> object:
            return function(*arguments[next(self._turns)])

        return self.timer.stopwatch(call)

    def _callable(self, kernel: Lowered, entry: Entry) -> tuple[Callable[..., Any], Copies]:
        """The kernel as a function, and the sets of inputs for it."""
        case, copies = self.cases[0], self.copies
        device, sizes = case.inputs[0].device, tuple(case.sizes[size] for size in kernel.sizes)
        if early := kernel.preparation:  # a model runs it once, so it is not timed
            copies = self._with_results_of(early)
        if not self.timer.reuses_outputs:
            return partial(Launcher.of_part(kernel), sizes=sizes), copies

        outputs = dict(zip(case.program.returned, case.poisoned_outputs()))
        written = [outputs[buffer].tensor for buffer in case.program.results]
        written += [allocate(buffer.at(case.sizes), device) for buffer in kernel.workspaces]

        def launch(*inputs: torch.Tensor) -> None:
            entry([*(tensor.data_ptr() for tensor in (*inputs, *written)), *sizes], device)

        return launch, copies

    def _with_results_of(self, preparation: Lowered) -> _Prepared:
        """Most candidates pack their weights alike."""
        key = preparation.source, preparation.positions
        if (found := self._prepared.get(key)) is None:
            (first, *others) = self.copies
            results = Launcher.of_part(preparation)(*preparation.select(first))
            clones = [self._clones(*pair, len(others)) for pair in zip(results, preparation.outputs)]
            found = _Prepared([first + results, *(inputs + own for inputs, *own in zip(others, *clones))])
            self._prepared[key] = found
        return found

    def _clones(self, tensor: torch.Tensor, buffer: Buffer, count: int) -> list[torch.Tensor]:
        """In one allocation, which is far quicker to fill than many small ones."""
        step = ceil_div(buffer.span * tensor.itemsize, _CLONES_ALIGNMENT) * _CLONES_ALIGNMENT // tensor.itemsize
        rows = torch.empty(count, step, dtype=tensor.dtype, device=tensor.device)
        backend_of(self.task.target).prepare_results([rows])
        rows[:, : buffer.span] = tensor.as_strided([buffer.span], [1])
        return [row.as_strided(buffer.shape, buffer.strides) for row in rows]
