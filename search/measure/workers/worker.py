"""A process that calls functions for its parent, and can be given up on at any moment."""

from __future__ import annotations

import os
import signal
import threading
import time
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from torch_autosched.lowering.cache import cache_folder
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.search.measure.workers import child
from torch_autosched.search.measure.workers.child import STARTING, WAITING, WORKING, Placement, Stage
from torch_autosched.search.measure.workers.dependent import FROM_OUTSIDE, Dependent
from torch_autosched.search.measure.workers.memory_use import available_bytes, is_stopped, resident_bytes
from torch_autosched.search.measure.workers.waiting import TICK_S, OutOfTime, require_time

_IDLE_S = 20.0
_START = Stage(STARTING, 300.0)  # importing torch from a cold network disk
_RECEIVING = Stage(WAITING, 300.0)
_LONGEST_TICK_S = 1.0  # a longer one means that the whole job was suspended
_MOST_CALLS = 4096  # after which a new process sheds whatever compilers and drivers have kept
_MOST_MEMORY_SHARE = 0.5  # of what is available


class WorkerError(AutoschedError):
    """The call raised, or ran out of time or memory, in this `stage`."""

    def __init__(self, message: str, stage: str = "") -> None:
        super().__init__(message)
        self.stage = stage


class Killed(WorkerError):
    """Something outside ended the process, or stopped it."""


class CrashedAfterOthers(WorkerError):
    """The process crashed, perhaps from damage that an earlier call did."""


class Worker:
    """Starts on demand, and stops when it has been idle for a while. `preload` names modules to import.

    A call may grow the process by `memory_bytes`, or by default by half of the memory that is available.
    """

    def __init__(self, *preload: str, placement: Placement | None = None, memory_bytes: int | None = None) -> None:
        self._preload, self._placement, self._memory_bytes = preload, placement or Placement(), memory_bytes
        self._reset()
        _workers.add(self)

    def _reset(self) -> None:
        self.in_use = threading.Lock()
        self._lock = threading.RLock()
        self._process: Dependent | None = None
        self._idle: threading.Timer | None = None

    def start(self) -> None:
        """Begin starting the process, without waiting for it or for a call in another thread."""
        if self._lock.acquire(blocking=False):
            try:
                self._running()
                self._restart_idle_timer()
            finally:
                self._lock.release()

    def _running(self) -> Dependent:
        if self._process is None or not self._process.is_running:
            self.stop()
            self._process = Dependent(child.__name__, [self._preload, self._placement])
            self._stage, self._calls = _START, 0
        return self._process

    def exchange(self, request: bytes) -> bytes:
        """From a pickled function and its arguments to its pickled result. It sets its own time limits by `working`."""
        with self._lock:
            process = self._running()
            try:
                with Connection(os.dup(process.socket.fileno())) as connection:
                    if self._stage is _START:
                        self._receive(connection, process.pid)
                    self._stage = _RECEIVING
                    _send(process, (os.environ | {"TORCH_AUTOSCHED_CACHE": str(cache_folder())}, request))
                    reply = self._receive(connection, process.pid)
            except (EOFError, OSError):
                raise self._death(process) from None
            except OutOfTime as interruption:
                interruption.was_running = self._stage.name == WORKING
                if self._stage is not _START:  # let it go on starting
                    self.stop()
                raise
            except BaseException:
                self.stop()
                raise
            finally:
                self._restart_idle_timer()
            self._calls += 1
            if isinstance(reply, bytes) and self._calls >= _MOST_CALLS:
                self.stop()
            if not isinstance(reply, bytes):
                raise WorkerError(reply, self._stage.name) if isinstance(reply, str) else reply
            return reply

    def stop(self) -> None:
        if self._process is not None:
            self._process.end()

    def _receive(self, connection: Connection, pid: int) -> Any:
        while isinstance(message := self._next_message(connection, pid), Stage):
            self._stage = message
        return message

    def _next_message(self, connection: Connection, pid: int) -> Any:
        (name, seconds), spent_s, limits = self._stage, 0.0, None
        while True:
            began = time.perf_counter()
            if connection.poll(TICK_S):
                return connection.recv()
            require_time()
            spent_s += min(time.perf_counter() - began, _LONGEST_TICK_S)
            if spent_s > min(seconds, _LONGEST_TICK_S) and is_stopped(pid):
                raise Killed("the worker was stopped", name)
            if spent_s > seconds:
                raise WorkerError(f"timed out after {seconds:.3g} s", name)
            used = resident_bytes(pid)
            before, most = limits = limits or (used, self._memory_bytes or _MOST_MEMORY_SHARE * available_bytes())
            if name != STARTING and used - before > most:
                raise WorkerError(f"out of memory: it took over {most / (1 << 20):,.0f} MiB", name)

    def _death(self, process: Dependent) -> WorkerError:
        status = process.status()
        ending = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
        kind = Killed if -status in FROM_OUTSIDE else CrashedAfterOthers if self._calls else WorkerError
        return kind(f"the worker died: {ending}", self._stage.name)

    def _restart_idle_timer(self) -> None:
        def stop_if_still_idle() -> None:
            with self._lock:
                if self._idle is timer:
                    self.stop()

        if self._idle:
            self._idle.cancel()
        self._idle = timer = threading.Timer(_IDLE_S, stop_if_still_idle)
        timer.daemon = True
        timer.start()


def _send(process: Dependent, message: object) -> None:
    """From a thread, since a long message to a stopped process would block for ever."""

    def send(connection: Connection) -> None:
        with connection, suppress(OSError):  # waiting for the reply will show why
            connection.send(message)

    threading.Thread(target=send, args=[Connection(os.dup(process.socket.fileno()))], daemon=True).start()


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def _reset_all() -> None:
    """In a forked child, the threads that held their locks are gone."""
    for worker in list(_workers):
        worker._reset()


os.register_at_fork(after_in_child=_reset_all)
