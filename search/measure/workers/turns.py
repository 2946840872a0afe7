"""Processes on one machine take turns, so that nothing of ours runs on the cores or the GPU where something is timed.

Each core and each GPU is a byte of one file. Its locks end with their process, and forked children do not inherit them.
"""

from __future__ import annotations

import fcntl
import os
import tempfile
import threading
import zlib
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

from torch_autosched.lowering.errors import MachineError

_FIRST_GPU, _GATES = 1 << 20, 1 << 40
_among_threads = threading.Lock()  # a file's locks belong to the whole process


@contextmanager
def turn(is_timing: bool, gpus: Collection[int] = ()) -> Iterator[None]:
    """Wait for those GPUs, or else for the cores that this process may use. Work that is not timed shares them."""
    spans = list(_spans(set(map(_place_of, gpus)) if gpus else os.sched_getaffinity(0)))
    path = Path(tempfile.gettempdir(), f"torch-autosched-{os.getuid()}.lock")
    with _among_threads:
        try:
            file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise MachineError(f"cannot open {path}: {error.strerror}; set TMPDIR to a writable folder") from error
        try:
            # Whoever waits holds the gates, or a stream of compilers could keep a runner waiting for ever.
            for offset, kind in ((_GATES, fcntl.LOCK_EX), (0, fcntl.LOCK_EX if is_timing else fcntl.LOCK_SH)):
                for first, count in spans:
                    fcntl.lockf(file, kind, count, offset + first)
            fcntl.lockf(file, fcntl.LOCK_UN, 0, _GATES)
            yield
        finally:
            os.close(file)


@contextmanager
def timing_turn_within(seconds: float, gpus: Collection[int]) -> Iterator[None]:
    """For the user's own process, which must not wait for ever on one that has been suspended."""
    granted, is_over = Future[None](), threading.Event()

    def hold() -> None:
        try:
            with turn(True, gpus):
                granted.set_result(None)
                is_over.wait()
        except Exception as error:
            granted.set_exception(error)

    (holder := threading.Thread(target=hold, daemon=True)).start()
    try:
        if not wait([granted], seconds).done:
            raise MachineError(f"another process kept the hardware to itself for {seconds:.3g} s")
        yield granted.result()
    finally:
        is_over.set()
        if granted.done():
            holder.join()


def _place_of(gpu: int) -> int:
    """Its index will not do, since processes may see different sets of GPUs."""
    import torch

    return _FIRST_GPU + zlib.crc32(str(torch.cuda.get_device_properties(gpu).uuid).encode())


def _spans(places: Iterable[int]) -> Iterator[tuple[int, int]]:
    """The first and the length of each run, in ascending order, so that no two processes wait for each other."""
    for _, pairs in groupby(enumerate(sorted(places)), key=lambda pair: pair[1] - pair[0]):
        run = [place for _, place in pairs]
        yield run[0], len(run)
