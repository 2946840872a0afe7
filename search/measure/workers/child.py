"""The inside of a worker process: it calls the functions that its parent sends."""

from __future__ import annotations

import importlib
import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from math import inf
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from torch_autosched.lowering.collector import making_long_lived_objects
from torch_autosched.lowering.errors import AutoschedError, MachineError
from torch_autosched.search.measure.workers.dependent import join_parent
from torch_autosched.search.measure.workers.turns import turn

STARTING, WAITING, WORKING = "starting", "waiting", "working"


class Placement(NamedTuple):
    gpu: int = 0
    cores: tuple[int, ...] = ()  # none for any


class Stage(NamedTuple):
    """Tells the parent what a call now does, and how long that may take."""

    name: str
    seconds: float


placement = Placement()
_parent: Connection | None = None


def announce(stage: str, seconds: float) -> None:
    assert _parent is not None
    _parent.send(Stage(stage, seconds))


@contextmanager
def working(seconds: float, name: str = WORKING, is_timing: bool = False, gpus: Sequence[int] = ()) -> Iterator[None]:
    """A stage of a call, whose time starts once it is this process's turn."""
    announce(WAITING, inf)
    with turn(is_timing, gpus):
        announce(name, seconds)
        yield


def _answer(request: bytes) -> bytes | str | MachineError:
    """The pickled result, what the function did wrong, or what is wrong with the machine."""
    try:
        function, args = pickle.loads(request)
        return pickle.dumps(function(*args))
    except MachineError as error:
        return error
    except OSError as error:
        return MachineError(f"a worker process cannot go on: {error}")
    except Exception as error:
        return str(error) if isinstance(error, AutoschedError) else f"{type(error).__name__}: {error}"


def _follow(earlier: dict[str, str], variables: dict[str, str]) -> None:
    """Make the parent's changes to its environment, or this would check another compiler's kernels than it runs."""
    for name in earlier.keys() - variables.keys():
        os.environ.pop(name, None)
    os.environ.update(variables.items() - earlier.items())


def serve() -> None:
    global placement, _parent
    parent, (preload, where) = join_parent()
    with suppress(OSError):  # when memory runs out, the kernel should end this process and not the user's
        Path("/proc/self/oom_score_adj").write_text("1000")
    placement, _parent = Placement(*where), Connection(parent.detach())
    if placement.cores:
        os.sched_setaffinity(0, placement.cores)
    variables = dict(os.environ)
    with making_long_lived_objects():
        for module in preload:
            importlib.import_module(module)
    with suppress(EOFError, OSError):
        _parent.send(b"")
        while True:
            earlier, (variables, request) = variables, _parent.recv()
            _follow(earlier, variables)
            _parent.send(_answer(request))
