"""A process that holds the connection to Ray.

Ray takes over its driver's signals, and ends that process when the head node is lost. So the user's is not the driver.
"""

from __future__ import annotations

import logging
import pickle
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from torch_autosched.lowering.errors import AutoschedError, MachineError
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.measure.workers.dependent import FROM_OUTSIDE, Dependent, join_parent, socket_pair
from torch_autosched.search.measure.workers.pool import StationLost
from torch_autosched.search.measure.workers.waiting import TICK_S, require_time

_REACHING_S = 10


class Gateway:
    """Calls the methods of a `Fleet` there, from any number of threads. Each call has a socket of its own."""

    def __init__(self, address: str, targets: Sequence[Target]) -> None:
        self.address, self._settings = address, pickle.dumps((address, targets))
        self._process, self._lock = Dependent(__name__), threading.Lock()
        self._is_closed = False

    def ask(self, method: str, *args: object) -> Any:
        process, (ours, theirs) = self._process, socket_pair()
        with Connection(ours.detach()) as connection:
            try:
                with theirs:
                    socket.send_fds(process.socket, [b"."], [theirs.fileno()])
                connection.send((self._settings, method, args))
                while not connection.poll(TICK_S):
                    require_time()
                reply = connection.recv()
            except (EOFError, OSError):
                if -process.status() not in FROM_OUTSIDE:
                    raise MachineError(f"the connection to the Ray cluster at {self.address} was lost") from None
                with self._lock:
                    if self._process is process and not self._is_closed:
                        self._process = Dependent(__name__)
                raise StationLost from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        """Ray then ends the actors, as they belong to that process."""
        with self._lock:
            self._is_closed = True
            self._process.end()


class _Server:
    def __init__(self) -> None:
        self._fleet: Any = None
        self._lock = threading.Lock()

    def answer(self, connection: Connection) -> None:
        with connection, suppress(EOFError, OSError):
            settings, method, args = connection.recv()
            try:
                with self._lock:
                    self._fleet = self._fleet or _connected(*pickle.loads(settings))
                reply = getattr(self._fleet, method)(*args)
            except (AutoschedError, StationLost) as error:
                reply = error
            except Exception as error:
                reply = MachineError(f"Ray failed: {type(error).__name__}: {error}")
            connection.send(reply)


def _connected(address: str, targets: Sequence[Target]) -> object:
    try:
        if address != "auto":  # Ray itself would go on trying for many minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _REACHING_S).close()
        import ray

        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError) as error:
        raise MachineError(f"cannot connect to a Ray cluster at {address}: {error}") from error
    from torch_autosched.search.cluster.fleet import Fleet

    return Fleet(targets)


def serve() -> None:
    (parent, _), server = join_parent(), _Server()
    while descriptors := socket.recv_fds(parent, 1, 1, socket.MSG_CMSG_CLOEXEC)[1]:
        threading.Thread(target=server.answer, args=[Connection(descriptors[0])], daemon=True).start()
