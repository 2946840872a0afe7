"""Call a function on whichever worker is free, and again if what went wrong was not the function's doing."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, Protocol

from torch_autosched.lowering.errors import MachineError
from torch_autosched.search.measure.workers.child import STARTING, WORKING
from torch_autosched.search.measure.workers.waiting import TICK_S, require_time
from torch_autosched.search.measure.workers.worker import CrashedAfterOthers, Killed, WorkerError

_MOST_KILLS = 100
_KILLS_THAT_CONVICT = 3  # in the function's own work: then it is likely to be what exhausts the memory
_freed = threading.Condition()


class Station(Protocol):
    """A `Worker` here, or one on another machine."""

    in_use: threading.Lock

    def exchange(self, request: bytes) -> bytes: ...

    def stop(self) -> None: ...


class StationLost(Exception):
    """It is gone for good, and its pool no longer lists it."""


Stations = Callable[[], Sequence[Station]]  # those that there are now, the preferred one first


def call(
    stations: Stations, function: Callable[..., Any], *args: Any, spoils: Callable[[Any], bool] = lambda outcome: False
) -> Any:
    """The function's result, or its `WorkerError`, raised. After an outcome that `spoils` a process, that is ended."""
    # Plain pickle: multiprocessing's would pass tensors as shared memory, which needs a common parent.
    request = pickle.dumps((function, args))
    for _ in range(_MOST_KILLS):
        with suppress(StationLost), _borrowed(stations) as station:
            outcome = _persistently(station, request)
            if spoils(outcome):
                station.stop()
            if isinstance(outcome, WorkerError):
                raise outcome
            return outcome
    raise MachineError(f"{_MOST_KILLS} workers in a row were lost")


def _persistently(station: Station, request: bytes) -> Any:
    kills_at_work = 0
    for attempt in count(1):
        try:
            return pickle.loads(station.exchange(request))
        except CrashedAfterOthers:
            continue  # the next process is new
        except Killed as error:
            if (kills_at_work := kills_at_work + (error.stage == WORKING)) >= _KILLS_THAT_CONVICT:
                return WorkerError(f"{error}, {kills_at_work} times in a row; it may exhaust the memory", WORKING)
            if attempt >= _MOST_KILLS:
                raise MachineError(f"something keeps killing the worker processes ({error})") from error
        except WorkerError as error:
            if error.stage == STARTING:
                raise MachineError(f"cannot start a worker process: {error}") from error
            return error


@contextmanager
def _borrowed(stations: Stations) -> Iterator[Station]:
    require_time()
    while (station := next((s for s in stations() if s.in_use.acquire(blocking=False)), None)) is None:
        with _freed:
            _freed.wait(TICK_S)
        require_time()
    try:
        yield station
    finally:
        station.in_use.release()
        with _freed:
            _freed.notify_all()
