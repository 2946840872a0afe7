"""A process that cannot outlive its parent, and neither can those that it starts.

It is a fresh interpreter, and does not import the parent's main script as `multiprocessing` would.
So it works from a script with no `__main__` guard, from a notebook and from a thread.
"""

from __future__ import annotations

import atexit
import fcntl
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

from torch_autosched.lowering.errors import MachineError

FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """They block, whatever default timeout the user's program has set."""
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)
    return pair


class Dependent:
    """Runs the function `serve` of a module, which begins with `join_parent`."""

    def __init__(self, module: str, settings: object = None) -> None:
        self.socket, theirs = socket_pair()
        self._lock = threading.Lock()
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        "-c",
                        f"import {module} as m; m.serve()",
                        json.dumps([theirs.fileno(), settings]),
                    ],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,  # the parent's may be data
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                    start_new_session=True,  # so that ending it ends its compilers, and Ctrl-C does not
                )
        except OSError as error:
            raise MachineError(f"cannot start a worker process: {error}") from error
        self.pid = self._process.pid
        _living.add(self)

    @property
    def is_running(self) -> bool:
        return self in _living and self._process.poll() is None

    def status(self) -> int:
        """How it ended, once it has closed its socket."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.end()
        return self._process.returncode

    def end(self) -> None:
        with self._lock:
            if self in _living:
                with suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)
                self._let_go()
                self._process.wait()

    def _let_go(self) -> None:
        _living.discard(self)
        assert self._process.stdin is not None
        self._process.stdin.close()
        self.socket.close()


def join_parent() -> tuple[socket.socket, Any]:
    """The socket and the settings. When standard input closes, however the parent went, the kernel kills this group."""
    fcntl.fcntl(0, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(0, fcntl.F_SETFL, fcntl.fcntl(0, fcntl.F_GETFL) | os.O_ASYNC)
    if select.select([0], [], [], 0)[0]:
        sys.exit()
    descriptor, settings = json.loads(sys.argv[1])
    os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptor), settings


_living: weakref.WeakSet[Dependent] = weakref.WeakSet()


@atexit.register
def _end_all() -> None:
    for process in list(_living):
        process.end()


def _disown_all() -> None:
    """In a forked child, such as a data loader's, the processes are still the parent's."""
    for process in list(_living):
        process._lock = threading.Lock()
        process._let_go()


os.register_at_fork(after_in_child=_disown_all)
