"""Keeping Python's garbage collector out of work that makes many short-lived objects, and tidying up after it."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager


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


def give_back_free_memory() -> None:
    """Tuning calls copies of the model, and glibc would keep the holes that they leave for as long as it runs."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
