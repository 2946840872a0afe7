"""Run a config on copies, see which known result it gives, and time it. This is usually in a worker."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_autosched.autotuning.call import Launch
from torch_autosched.autotuning.compiling import COMPILING_S, first_cause
from torch_autosched.autotuning.copies import Contents, Copies, Part, Storage
from torch_autosched.autotuning.results import Result
from torch_autosched.lowering.errors import MachineError
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.measure.failures import is_out_of_memory, require_sound_context
from torch_autosched.search.measure.timing import time_calls
from torch_autosched.search.targets.gpu.timer import graph_stopwatch
from torch_autosched.search.targets.timer import Stopwatch, wall_seconds

COPYING_S = 600.0
_TIMED_RUNS = 8  # at most, of a kernel that takes all the time that it may
Stage = Callable[[float], AbstractContextManager[Any]]  # of work that may take so many seconds


class NoRoom(MachineError):
    """For the copies, which is no fault of a config."""


class Setup(NamedTuple):
    """All that the trials of one call share."""

    folder: Path  # for its tensors and results
    target: Target
    storages: Sequence[Storage]
    parts: Sequence[Part]
    tolerance: float


class Trial(NamedTuple):
    launch: Launch  # with slots
    presets: Mapping[int, Tensor | None]  # what hooks have written to a storage; None for zeros


class Outcome(NamedTuple):
    result: int = 0  # the number of a known result, or of a new one
    twin: int | None = None  # a known result with the same values, of which it writes more or fewer
    written: int = 0  # elements
    overrun: str | None = None
    differs_in: str | None = None  # from the first known result
    run_s: float = 0.0
    time_us: float | None = None
    error: str | None = None


class Bench:
    def __init__(self, setup: Setup, kernel: Any, originals: Contents, stage: Stage) -> None:
        self.setup, self._kernel, self._stage = setup, kernel, stage
        self._copies = Copies(originals)

    def check(self, trial: Trial, known: Sequence[int], limit_s: float, timing_s: float) -> Outcome:
        """A result that is none of the `known` ones is saved under the next number."""
        setup, launch = self.setup, self._copies.with_tensors(trial.launch)
        try:
            with self._stage(COMPILING_S):
                if hasattr(self._kernel.run(*launch.args, grid=launch.grid, warmup=True, **launch.kwargs), "run"):
                    torch.cuda.synchronize()  # asking for `run` has loaded it, which may need a C compiler
            result, run_s = self._result(trial, limit_s)
            time_us = run_s * 1e6 if setup.target.is_emulated else None
            if timing_s and time_us is None:
                (time_us,) = self.times([trial], limit_s, timing_s)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            require_sound_context(error, setup.target)
            return Outcome(error=f"run failed: {first_cause(error)}")
        with self._stage(COPYING_S):
            number, twin, differs_in = self._numbered(result, known)
            return Outcome(number, twin, result.written, result.overrun, differs_in, run_s, time_us)

    def times(self, trials: Sequence[Trial], limit_s: float, seconds_each: float) -> list[float]:
        with self._stage(len(trials) * (_TIMED_RUNS * limit_s + seconds_each)):
            return [timing.us for timing in time_calls(list(map(self._stopwatch, trials)), seconds_each)]

    def _stopwatch(self, trial: Trial) -> Stopwatch:
        """Every run starts from the same values, as a kernel with locks or counters needs."""
        self._copies.restore()
        stopwatch = graph_stopwatch(self._runner(trial), repeats=1)

        def from_the_start() -> float:
            self._copies.restore()
            return stopwatch()

        return from_the_start

    def _runner(self, trial: Trial) -> Callable[[], None]:
        """As in Triton, what the hooks write counts towards the time."""
        copies, launch = self._copies, self._copies.with_tensors(trial.launch)
        presets = [(copies.contents[number], content) for number, content in trial.presets.items()]
        presets = [(ours, content if content is None else content.to(ours.device)) for ours, content in presets]

        def run() -> None:
            for ours, content in presets:
                ours.zero_() if content is None else ours.copy_(content)
            self._kernel.run(*launch.args, grid=launch.grid, warmup=False, **launch.kwargs)

        return run

    def _result(self, trial: Trial, limit_s: float) -> tuple[Result, float]:
        copies, setup, run = self._copies, self.setup, self._runner(trial)

        def run_to_its_end() -> None:
            run()
            if not self.setup.target.is_emulated:
                torch.cuda.synchronize()

        with self._stage(COPYING_S):
            copies.restore()
        with self._stage(limit_s):
            first_s = wall_seconds(run_to_its_end)
        with self._stage(COPYING_S):
            result = Result.of(copies, setup.parts, setup.tolerance)
            for number, content in enumerate(copies.contents):
                content.copy_(self._other_values(number))
        with self._stage(limit_s):
            second_s = wall_seconds(run_to_its_end)
        with self._stage(COPYING_S):
            for number, part in enumerate(setup.parts):
                before, after = self._other_values(part.storage), copies.contents[part.storage]
                result.add_marks(number, part.numbers(before), part.numbers(after), setup.tolerance)
        return result, min(first_s, second_s)

    def _other_values(self, storage: int) -> Tensor:
        """Floats shrink, each storage's by a factor of its own, which keeps their signs, order and range."""
        content = self._copies.originals.contents[storage]
        for part in self.setup.parts:
            if (part.storage, part.end) == (storage, None) and part.dtype.is_floating_point and part.dtype.itemsize > 1:
                part.numbers(content := content.clone()).mul_(0.9 / (1 + storage) ** 0.4)
        return content

    def _numbered(self, result: Result, known: Sequence[int]) -> tuple[int, int | None, str | None]:
        """With its twin, and where it differs from the first."""
        setup, twin, differs_in = self.setup, None, None
        for number in known:
            other = Result.load(result_path(setup, number))
            if not (difference := result.difference(other, self._copies.originals, setup.parts, setup.tolerance)):
                return number, None, differs_in
            twin, differs_in = twin if difference.is_in_values else number, differs_in or difference.name
        result.save(result_path(setup, len(known)))
        return len(known), twin, differs_in


def result_path(setup: Setup, number: int) -> Path:
    return setup.folder / f"result-{number}.pt"


def tensors_path(setup: Setup) -> Path:
    return setup.folder / "tensors.pt"
