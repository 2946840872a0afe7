"""What the worker that holds a bench is asked to do."""

from __future__ import annotations

import pickle
from typing import Any

import torch
import triton

from torch_autosched.autotuning.bench import COPYING_S, Bench, NoRoom, Setup, tensors_path
from torch_autosched.autotuning.copies import Contents
from torch_autosched.search.measure.failures import is_out_of_memory
from torch_autosched.search.measure.workers.child import working

_bench: Bench | None = None


def set_up(setup: Setup, kernel: bytes) -> Bench:
    """Again after each crash."""
    global _bench
    if _bench is None or _bench.setup.folder != setup.folder:
        clear_away()
        gpus = [] if setup.target.is_emulated else [setup.target.device_index]
        with working(COPYING_S):
            if gpus:
                torch.cuda.set_device(*gpus)
                triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=setup.target.device))
            saved = torch.load(tensors_path(setup), mmap=True, weights_only=True)
            originals = Contents(setup.storages, [content.to(s.device) for s, content in zip(setup.storages, saved)])
            _bench = Bench(setup, pickle.loads(kernel), originals, lambda s: working(s, is_timing=True, gpus=gpus))
    return _bench


def ask(setup: Setup, kernel: bytes, request: bytes) -> Any:
    """The request is one of the bench's methods and its arguments, or None to see if the kernel arrives."""
    try:
        bench, (method, args) = set_up(setup, kernel), pickle.loads(request)
        return method and method(bench, *args)
    except Exception as error:
        if is_out_of_memory(error):
            raise NoRoom(str(error)) from error
        raise


def clear_away() -> None:
    global _bench
    _bench = None
    torch.cuda.empty_cache()
