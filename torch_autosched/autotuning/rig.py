"""Take each config of one call through the builders and the bench. The user's own functions run in this process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

from torch_autosched.autotuning import bench_worker
from torch_autosched.autotuning.bench import Bench, NoRoom, Outcome, Setup, Trial, result_path, tensors_path
from torch_autosched.autotuning.call import Call
from torch_autosched.autotuning.closeness import tolerance_for
from torch_autosched.autotuning.compiling import compile_config, first_cause
from torch_autosched.autotuning.copies import Contents, Copies, checked_parts, slots_in, tensors_in
from torch_autosched.autotuning.hooks import OwnTimer, run_hooks
from torch_autosched.autotuning.identity import jitted_in, whole_source
from torch_autosched.autotuning.reference import Expectation
from torch_autosched.autotuning.results import Result
from torch_autosched.autotuning.settings import Settings
from torch_autosched.autotuning.shipping import pickled
from torch_autosched.lowering.backends.triton.internals import JITTED, Specialisation
from torch_autosched.lowering.codegen.lowered import Resources
from torch_autosched.lowering.errors import AutoschedError, MachineError
from torch_autosched.lowering.ir.target import HOST, Target
from torch_autosched.search.measure.builder import shared_builder
from torch_autosched.search.measure.failures import CONTEXT_LOST, is_out_of_memory
from torch_autosched.search.measure.timing import CHOOSING_S, RANKING_S
from torch_autosched.search.measure.workers import pool
from torch_autosched.search.measure.workers.waiting import map_concurrently
from torch_autosched.search.measure.workers.worker import Worker, WorkerError
from torch_autosched.torch_internals import version_of

_FIRST_RUN_S, _FIRST_INTERPRETED_RUN_S = 20.0, 120.0
_LEAST_RUN_S, _SLOWEST = 5.0, 20  # later runs get so many times as long as the slowest so far
_ADDRESSES = (1 << 46, 1 << 48)  # where Linux maps memory
_MOST_ADDRESSES = 1 << 20


@cache
def _worker(kind: str) -> Worker:
    """One for each kind, since Triton decides whether to interpret when it is imported."""
    return Worker(bench_worker.__name__)


class Rig:
    def __init__(self, call: Call, settings: Settings, target: Target, folder: Path) -> None:
        self._call, self._settings, self._slowest_s = call, settings, 0.0
        self._originals = originals = Contents.of(call.arguments)
        slots = {name: slots_in(value) for name, value in originals.with_slots(call.arguments).items()}
        dtypes = (tensor.dtype for tensor in tensors_in(call.arguments))
        tolerance = settings.tolerance or tolerance_for(dtypes, whole_source(jitted_in(call.kernel)))
        self._setup = Setup(folder, target, originals.storages, checked_parts(slots, settings.unchecked), tolerance)
        self._own_timer = OwnTimer.of(call.autotuner, target)
        self._expectation = self._expect(settings.reference) if settings.reference else None
        self.note = None if settings.in_process else self._ship()
        self._is_local = bool(settings.in_process) or self.note is not None
        self.width = 1 if self._is_local or target.is_emulated else shared_builder().concurrency()

    def close(self) -> None:
        if not self._is_local:
            with suppress(AutoschedError):
                pool.call(lambda: [self._worker], bench_worker.clear_away)

    def compile(self, configs: Sequence[Any]) -> list[Resources | str | None]:
        """What each takes, or why it does not compile. None where only running it will tell."""
        if self._is_local or self._setup.target.is_emulated:
            return [None] * len(configs)
        return map_concurrently(self._compiled, list(map(self._specialised, configs)), self.width)

    def check(self, config: Any, known: Sequence[int]) -> Outcome:
        """And time it."""
        try:
            timing_s = 0.0 if self._own_timer else RANKING_S
            outcome = self._ask(Bench.check, self._trial(config), known, self._limit_s, timing_s)
            if self._own_timer and not outcome.error:
                outcome = outcome._replace(time_us=self._own_timer.time_us(self._on_copies(), config))
        except Exception as error:
            if isinstance(error, MachineError) or is_out_of_memory(error):
                raise
            if self._is_local and CONTEXT_LOST in str(error):
                raise
            return Outcome(error=f"run failed: {error if isinstance(error, WorkerError) else first_cause(error)}")
        self._slowest_s = max(self._slowest_s, outcome.run_s)
        return outcome

    def times_in_turns(self, configs: Sequence[Any]) -> list[float] | None:
        """None if that would be no better than the times so far."""
        if self._own_timer or self._setup.target.is_emulated:
            return None
        with suppress(WorkerError):
            return self._ask(Bench.times, list(map(self._trial, configs)), self._limit_s, CHOOSING_S)
        return None

    def meets_reference(self, result: int) -> bool:
        return self._expectation is None or self._expectation.is_met_by(Result.load(result_path(self._setup, result)))

    @property
    def _worker(self) -> Worker:
        return _worker(self._setup.target.kind)

    @property
    def _limit_s(self) -> float:
        first_s = _FIRST_INTERPRETED_RUN_S if self._setup.target.is_emulated else _FIRST_RUN_S
        return self._settings.timeout_s or (_LEAST_RUN_S + _SLOWEST * self._slowest_s if self._slowest_s else first_s)

    @cached_property
    def _copies(self) -> Copies:
        """Made only if one of the user's functions may write to its arguments."""
        return Copies(self._originals)

    @cached_property
    def _local_bench(self) -> Bench:
        return Bench(self._setup, self._call.kernel, self._originals, lambda seconds: nullcontext())

    def _on_copies(self) -> Call:
        self._copies.restore()
        args, kwargs = self._copies.with_tensors(self._originals.with_slots((self._call.args, dict(self._call.kwargs))))
        return replace(self._call, args=args, kwargs=kwargs)

    def _expect(self, reference: Callable[..., Any]) -> Expectation:
        copies = self._on_copies().arguments
        for tensor in tensors_in([copies.get(name) for name in self._call.autotuner.reset_to_zero]):
            tensor.zero_()
        return Expectation(reference, self._call.arguments, self._copies, self._setup)

    def _ship(self) -> str | None:
        """Why the trials cannot run in a worker, if they cannot."""
        if not isinstance(self._call.kernel, JITTED):
            return f"it is wrapped in a {type(self._call.kernel).__name__}"
        suspects = (name for name, value in self._call.arguments.items() if _holds_addresses(value))
        if self._settings.in_process is None and (name := next(suspects, None)):
            return f"{name} seems to hold addresses, and trials write to whatever they point at"
        try:
            self._kernel = pickled(self._call.kernel)
            arguments = pickled((None, self._originals.with_slots(self._call.arguments)))
            self._worker.start()
            torch.save([content.cpu() for content in self._originals.contents], tensors_path(self._setup))
            pool.call(lambda: [self._worker], bench_worker.ask, self._setup, self._kernel, arguments)
        except NoRoom:
            raise
        except Exception as error:
            return f"it cannot be sent to a worker ({first_cause(error)})"
        return None

    def _trial(self, config: Any) -> Trial:
        autotuner = self._call.autotuner
        if not (config.pre_hook or autotuner.reset_to_zero or autotuner.user_defined_pre_hook):
            return Trial(self._originals.with_slots(self._call.launch(config)), {})
        call, contents = self._on_copies(), self._copies.contents
        versions = list(map(version_of, contents))
        with run_hooks(call, config):
            written = {n for n, content in enumerate(contents) if version_of(content) != versions[n]}
            written.update(self._copies.changed())
            presets = {n: contents[n].to(HOST, copy=True) if contents[n].any() else None for n in written}
            return Trial(self._copies.with_slots(call.launch(config)), presets)

    def _specialised(self, config: Any) -> bytes | str:
        try:
            launch = self._originals.with_tensors(self._trial(config).launch)
            return pickled(Specialisation.of(self._call.kernel, launch.args, launch.kwargs))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return f"build failed: {first_cause(error)}"

    def _compiled(self, specialisation: bytes | str) -> Resources | str:
        if isinstance(specialisation, str):
            return specialisation
        try:
            return shared_builder().on_a_worker(compile_config, self._kernel, specialisation)
        except WorkerError as error:
            return f"build failed: {error}"

    def _ask(self, method: Callable[..., Any], *args: Any) -> Any:
        if self._is_local:
            return method(self._local_bench, *args)
        request = self._setup, self._kernel, pickled((method, args))
        return pool.call(lambda: [self._worker], bench_worker.ask, *request, spoils=_spoils)


def _spoils(outcome: Any) -> bool:
    """A kernel that writes beside its tensors may have hit anything."""
    return isinstance(outcome, WorkerError) or (isinstance(outcome, Outcome) and outcome.overrun is not None)


def _holds_addresses(value: Any) -> bool:
    def are_addresses(tensor: torch.Tensor) -> bool:
        if tensor.dtype not in (torch.int64, torch.uint64) or not 0 < tensor.numel() <= _MOST_ADDRESSES:
            return False
        numbers = tensor.view(torch.int64).cpu()
        numbers = numbers[numbers != 0]
        return len(numbers) > 0 and bool(((numbers >= _ADDRESSES[0]) & (numbers < _ADDRESSES[1])).all())

    is_opaque = hasattr(value, "data_ptr") and not isinstance(getattr(value, "base", value), torch.Tensor)
    return is_opaque or any(map(are_addresses, tensors_in(value)))
