"""A process that calls functions for its parent, and can be given up on at any moment.

It is a fresh interpreter that imports this module, not the parent's main script as `multiprocessing` would.
So it works from a script with no `__main__` guard, from a notebook and from a thread.
"""

from __future__ import annotations

import atexit
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from math import inf
from multiprocessing.connection import Connection
from typing import Any

from torch_autosched.lowering.cache import cache_folder
from torch_autosched.lowering.errors import AutoschedError

_IDLE_S = 20.0
_START_S = 120.0  # importing torch from a cold network disk
_DEADLINE = ContextVar("deadline", default=inf)


class WorkerError(AutoschedError):
    """The call raised, crashed its process or ran out of time."""


class OutOfTime(Exception):
    """The search's time ran out during a call, which is no fault of the candidate."""


@contextmanager
def giving_up_at(deadline: float) -> Iterator[None]:
    """A call that is still waiting at this `time.monotonic()` raises `OutOfTime`."""
    token = _DEADLINE.set(deadline)
    try:
        yield
    finally:
        _DEADLINE.reset(token)


class Worker:
    """Starts on demand, and stops when it has been idle for a while. `preload` names modules to import."""

    def __init__(self, *preload: str) -> None:
        self._preload = preload
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._idle: threading.Timer | None = None
        atexit.register(self.stop)
        os.register_at_fork(after_in_child=self._disown)

    def start(self) -> None:
        """Begin starting the process, without waiting for it."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                ours, theirs = socket.socketpair()
                with theirs:
                    self._process = subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), *self._preload],
                        pass_fds=[theirs.fileno()],
                        stdin=subprocess.PIPE,
                        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                        start_new_session=True,  # so that stopping it stops its compilers, and Ctrl-C does not
                    )
                self._connection = Connection(ours.detach())
                self._is_ready = False
            self._restart_idle_timer()

    def call(self, function: Callable[..., Any], *args: Any, timeout_s: float) -> Any:
        # Plain pickle: the connection's own would pass tensors as shared memory, which needs a common parent.
        request = pickle.dumps((str(cache_folder()), function, args))
        with self._lock:
            self.start()
            try:
                if not self._is_ready:
                    self._is_ready = self._receive(_START_S)
                self._connection.send_bytes(request)
                error, result = self._receive(timeout_s)
            except (EOFError, OSError):
                raise WorkerError(f"the worker died: {self.stop()}") from None
            except BaseException as interruption:
                if self._is_ready or not isinstance(interruption, OutOfTime):  # let it go on starting
                    self.stop()
                raise
            self._restart_idle_timer()
        if error:
            raise WorkerError(error)
        return result

    def stop(self) -> str:
        """End the process, and say how it ended."""
        process, self._process = self._process, None
        if process is None:
            return "it was not running"
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        self._connection.close()
        status = process.returncode
        return f"exit status {status}" if status >= 0 else signal.strsignal(-status) or f"signal {-status}"

    def _receive(self, timeout_s: float) -> Any:
        left_s = max(0, _DEADLINE.get() - time.monotonic())
        if not self._connection.poll(min(timeout_s, left_s)):
            raise OutOfTime if left_s < timeout_s else WorkerError(f"timed out after {timeout_s:.3g} s")
        return self._connection.recv()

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

    def _disown(self) -> None:
        """In a forked child, such as a data loader's, the process is still the parent's."""
        if self._process is not None and self._process.stdin is not None:
            self._process.stdin.close()
        self._process, self._idle, self._lock = None, None, threading.RLock()


def _die_with_parent() -> None:
    """Standard input closes when the parent is gone, however it went and whatever this process is doing."""
    select.select([sys.stdin], [], [])
    os.killpg(0, signal.SIGKILL)


def _serve(descriptor: str, *preload: str) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    for module in preload:
        __import__(module)
    connection = Connection(int(descriptor))
    with suppress(EOFError, OSError):
        connection.send(True)
        while connection.poll(None):
            reply: tuple[str | None, Any]
            try:
                os.environ["TORCH_AUTOSCHED_CACHE"], function, args = connection.recv()
                reply = None, function(*args)
            except EOFError:
                return
            except Exception as error:
                reply = str(error) if isinstance(error, AutoschedError) else f"{type(error).__name__}: {error}", None
            connection.send(reply)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
