"""Work that waits for other processes: several pieces at once, and none past a deadline or a Ctrl-C."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from math import inf
from queue import SimpleQueue
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

TICK_S = 0.1  # whatever waits calls `require_time` this often
_DEADLINE = ContextVar("deadline", default=inf)
_ABANDONED: ContextVar[tuple[threading.Event, ...]] = ContextVar("abandoned", default=())
_FINISHED: Any = object()


class OutOfTime(Exception):
    """The search ended during a call, which is no fault of the candidate."""

    was_running = True  # unless its worker is known not to have begun


@contextmanager
def giving_up_at(deadline: float) -> Iterator[None]:
    """A call that is still waiting at this `time.monotonic()` raises `OutOfTime`."""
    token = _DEADLINE.set(deadline)
    try:
        yield
    finally:
        _DEADLINE.reset(token)


@contextmanager
def abandoning_when(event: threading.Event) -> Iterator[None]:
    """A call that is still waiting once this is set raises `OutOfTime`."""
    token = _ABANDONED.set((*_ABANDONED.get(), event))
    try:
        yield
    finally:
        _ABANDONED.reset(token)


def require_time() -> None:
    if time.monotonic() >= _DEADLINE.get() or any(event.is_set() for event in _ABANDONED.get()):
        raise OutOfTime


def concurrently(
    work: Callable[[Item], Result], items: Iterable[Item], width: int, take: Callable[[Item, Result], object]
) -> None:
    """Work on `width` items at a time. This thread draws each item, and `take`s each result as soon as it is there.

    After an error the work under way is still taken. Ctrl-C waits for none of it, as an executor's exit would.
    """
    finished, abandoned = SimpleQueue[tuple[Item, Any, BaseException | None]](), threading.Event()

    def attempt(item: Item) -> None:
        try:
            with abandoning_when(abandoned):
                finished.put((item, work(item), None))
        except BaseException as error:
            finished.put((item, None, error))

    remaining, running, failure = iter(items), 0, None
    if width == 1:
        for item in remaining:
            take(item, work(item))
    try:
        while True:
            while running < width and failure is None and (item := next(remaining, _FINISHED)) is not _FINISHED:
                threading.Thread(target=copy_context().run, args=(attempt, item), daemon=True).start()
                running += 1
            if not running:
                break
            (item, result, error), running = finished.get(), running - 1
            if error is None:
                take(item, result)
            failure = failure or error
    finally:
        abandoned.set()
    if failure:
        raise failure


def map_concurrently(work: Callable[[Item], Result], items: Iterable[Item], width: int) -> list[Result]:
    results: dict[int, Result] = {}
    concurrently(lambda pair: work(pair[1]), enumerate(items), width, lambda pair, got: results.update({pair[0]: got}))
    return [results[position] for position in range(len(results))]
