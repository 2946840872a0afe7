"""The Ray actor. It only passes requests on to worker processes, so no kernel and no compiler can harm it."""

from __future__ import annotations

import pickle

from torch_autosched.lowering.backends.registry import make_target
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.cluster.plan import Seat
from torch_autosched.search.measure import builder
from torch_autosched.search.measure.workers.child import Placement
from torch_autosched.search.measure.workers.worker import Worker

RUNNER = 0  # among a host's workers; the others build
_TRIALS = f"{builder.__package__}.runner_process"  # by name, since it imports torch


class Host:
    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        runner = Worker(_TRIALS, placement=Placement(cores=seat.cores))  # Ray shows it only the reserved GPU
        self._workers = [runner, *(Worker(builder.__name__) for _ in range(seat.cpus))]

    def greet(self) -> Target | None:
        """What its runner measures for, if it has one."""
        if self._seat.has_gpu:
            return pickle.loads(self._workers[RUNNER].exchange(pickle.dumps((make_target, (self._seat.gpu_kind,)))))
        if self._seat.runs:
            self._workers[RUNNER].start()
        return self._seat.runs

    def exchange(self, worker: int, request: bytes) -> bytes | AutoschedError:
        try:
            return self._workers[worker].exchange(request)
        except AutoschedError as error:
            return error

    def stop(self, worker: int) -> None:
        self._workers[worker].stop()
