"""Keeping Python's garbage collector out of work that makes many short-lived objects, and tidying up after it."""

import ctypes
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar, cast

_MOST_KEPT_ANALYSES = 1 << 15
Function = TypeVar("Function", bound=Callable[..., Any])
_caches: list[Any] = []


@contextmanager
def collector_paused() -> Iterator[None]:
    """Nests and traced graphs die young. Collected on the way, they would age, and set off scans of all of torch."""
    if was_enabled := gc.isenabled():  # else another thread may have paused it, and will resume it
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def making_long_lived_objects() -> Iterator[None]:
    """They go straight to the oldest generation. Had they aged on the way, their number would set off a full scan."""
    with collector_paused():
        yield
        if not gc.get_freeze_count():  # a server may have frozen its own objects, which must stay so
            gc.freeze()
            gc.unfreeze()


def remembered(most: int) -> Callable[[Function], Function]:
    """As `lru_cache`, for analyses that scheduling repeats and that a running model has no use for."""

    def decorate(function: Function) -> Function:
        _caches.append(cached := lru_cache(maxsize=most)(function))
        return cast(Function, cached)

    return decorate


def forget_analyses() -> None:
    """Those of a large model take over 100 MB. A few are left, as the next graph may need them again."""
    if sum(cache.cache_info().currsize for cache in _caches) > _MOST_KEPT_ANALYSES:
        for cache in _caches:
            cache.cache_clear()


def give_back_free_memory() -> None:
    """Tuning calls copies of the model, and glibc would keep the holes that they leave for as long as it runs."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
