"""CUDA graphs: record the launches of a call once, and repeat them with no Python in between."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


@cache
def _side_stream(device_index: int) -> torch.cuda.Stream:
    """The default stream cannot be captured, and graphs that share a pool must be captured on one stream."""
    return torch.cuda.Stream(device_index)


def captured(call: Callable[[], Result], pool: Any = None) -> tuple[Callable[[], None], Result]:
    """A function that repeats the call's work on the current stream, and the result that it will write.

    The call runs once first, since loading a kernel or a library's workspace cannot be recorded.
    """
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        result = call()
    return graph.replay, result
