"""What the runner's process does: keep a bench for each recent task, and answer its parent's requests on them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torch_autosched.lowering.codegen.lowered import Lowered
from torch_autosched.search.measure.bench import Anchor, Bench
from torch_autosched.search.measure.checking.room import free_bytes, most_bytes
from torch_autosched.search.measure.failures import is_out_of_memory, no_room, require_sound_context
from torch_autosched.search.measure.results import NO_ROOM
from torch_autosched.search.measure.timing import Timing
from torch_autosched.search.measure.workers import child
from torch_autosched.search.targets.registry import tuner_for
from torch_autosched.search.task import Task

ANCHORING = "anchoring"
_PREPARE_S = 300.0
_RECOMPUTING_SLACK = 4
_KEPT_BYTES, _KEPT_TASKS = 2 << 30, 256
_KEPT_SHARE_OF_A_GPU = 0.25  # of what is free: its rounds go from task to task, and references are slow to make

_benches: dict[tuple[str, str], Bench] = {}


def measure(task: Task, kernels: Sequence[Lowered | None], anchor: Anchor | None, seconds: float) -> list[Timing | str]:
    """For each kernel, its time or what went wrong."""
    outcomes = _attempt(task, kernels, anchor, seconds)
    if _lacked_room(outcomes) and _benches:  # this process may be what fills the card
        _benches.clear()
        torch.cuda.empty_cache()
        outcomes = _attempt(task, kernels, anchor, seconds)
    if _lacked_room(outcomes):  # others need the room more
        torch.cuda.empty_cache()
    return outcomes


def _lacked_room(outcomes: Sequence[Timing | str]) -> bool:
    return any(isinstance(outcome, str) and outcome.startswith(NO_ROOM) for outcome in outcomes)


def _attempt(
    task: Task, kernels: Sequence[Lowered | None], anchor: Anchor | None, seconds: float
) -> list[Timing | str]:
    try:
        bench = _prepared(task)
        seconds += _RECOMPUTING_SLACK * len(kernels) * bench.recomputing_seconds
        with child.working(seconds, ANCHORING if anchor else child.WORKING, is_timing=True, gpus=_gpus(task)):
            if anchor:
                bench.adopt(anchor)
                child.announce(child.WORKING, seconds)
            return bench.measure(kernels)
    except Exception as error:
        if is_out_of_memory(error):  # the user's own tensors share the GPU
            return [no_room(error)] * len(kernels)
        require_sound_context(error, task.target)
        raise


def least_us(task: Task, seconds: float) -> float:
    bench = _prepared(task)
    with child.working(seconds, is_timing=True, gpus=_gpus(task)):
        bench.cases[0].place()
        return bench.timer.measured_least_us(bench.copies)


def _gpus(task: Task) -> list[int]:
    return [] if task.target.is_on_host else [child.placement.gpu]


def _prepared(task: Task) -> Bench:
    torch.set_grad_enabled(False)
    tuner_for(task.target).timer.set_up(task, child.placement.gpu)
    bench = _benches.pop(task.identity, None)
    if bench is None or bench.task.inputs_token != task.inputs_token:
        del bench
        with child.working(_PREPARE_S, "preparing", gpus=_gpus(task)):
            _make_room_for(task)
            bench = Bench(task)
    _benches[task.identity], bench.task = bench, task  # it may have another rival in the library's place
    return bench


def _make_room_for(task: Task) -> None:
    """Forget the tasks that were used longest ago."""
    allowed = float(_KEPT_BYTES)
    if not task.target.is_on_host:
        usable = free_bytes(task.target.device) + _kept_bytes()
        allowed = min(_KEPT_SHARE_OF_A_GPU * usable, usable - 2 * most_bytes(task.program))
    while _benches and (len(_benches) >= _KEPT_TASKS or _kept_bytes() > allowed):
        del _benches[next(iter(_benches))]
    torch.cuda.empty_cache()


def _kept_bytes() -> int:
    return sum(bench.bytes for bench in _benches.values())
