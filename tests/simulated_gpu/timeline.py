"""Work on the card: done at once, or recorded in a CUDA graph. Each piece moves the clock by an invented time."""

import atexit
import sys
from collections import defaultdict
from contextlib import contextmanager
from ctypes import c_uint64
from typing import NamedTuple

from simulated_gpu import card

LAUNCH_SECONDS = 2e-6
_graphs = defaultdict(list)
_ledgers = []


class Launch(NamedTuple):
    """An ATen operator with its tensors, or a Triton kernel, of which only the name is known."""

    name: str
    arguments: list | None
    results: list | None


@contextmanager
def ledger():
    """A list that gains each launch meanwhile. Those that a CUDA graph repeats count once, when it is recorded."""
    _ledgers.append([])
    try:
        yield _ledgers[-1]
    finally:
        _ledgers.pop()


def note_launch(name, arguments=None, results=None):
    for launches in _ledgers:
        launches.append(Launch(name, arguments, results))


def submit(work, seconds, stream):
    if not card.capturing_graph.value:
        _do([(work, seconds)])
    elif stream != card.capturing_stream.value:
        raise RuntimeError("work went to another stream than the one being captured, so the graph would lack it")
    else:
        _graphs[card.capturing_graph.value].append((work, seconds))


def computes_now():
    """Whether work that is submitted now has its results at once."""
    # The product's stopwatch and Triton's run a kernel hundreds of times, and never look at its results.
    stopwatches = "search/targets/gpu/timer.py", "triton/testing.py"
    return not (card.IS_DRY or card.capturing_graph.value or is_called_from(stopwatches))


def is_called_from(file):
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith(file):
        frame = frame.f_back
    return frame is not None


def _do(pieces):
    computes = computes_now()
    for work, seconds in pieces:
        card.clock.value += seconds
        if computes and not card.sticky_error.value:
            work()


def _replay(graph):
    if card.capturing_graph.value:
        _graphs[card.capturing_graph.value] += _graphs[graph]
    else:
        _do(_graphs[graph])


card.set_callback("sim_on_replay", _replay, c_uint64)
card.set_callback("sim_on_destroy", lambda graph: _graphs.pop(graph, None), c_uint64)
atexit.register(card.clear_callback, "sim_on_destroy")  # graphs may outlive this module
