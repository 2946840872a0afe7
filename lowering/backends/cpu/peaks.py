"""What this processor can do at best: multiply-adds in registers, and reading memory in order."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from torch_autosched.lowering.backends.cpu.compile import loaded_library
from torch_autosched.lowering.backends.cpu.hardware import Cpu

_STEPS, _RUNS = 100_000, 20
_SOURCE = """
typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef int bits __attribute__((vector_size(VECTOR_BYTES), aligned(1)));
volatile floats opaque, sink;  // not local, or GCC would see through them and drop the work

void multiply_add(long steps, int threads) {
    #pragma omp parallel num_threads(threads)
    {
        floats sums[SUMS], factor = opaque;
        for (int n = 0; n < SUMS; n++) sums[n] = opaque;
        for (long step = 0; step < steps; step++) {
            #pragma GCC unroll 32
            for (int n = 0; n < SUMS; n++) sums[n] = sums[n] * factor + factor;
        }
        for (int n = 0; n < SUMS; n++) sink = sums[n];
    }
}

void read_all(const bits *const *starts, const long *vectors, int count, int threads) {
    #pragma omp parallel num_threads(threads)
    {
        bits seen = {0};
        for (int buffer = 0; buffer < count; buffer++) {
            const long quarter = vectors[buffer] / 4;  // one stream alone does not fill the memory's queues
            #pragma omp for nowait
            for (long n = 0; n < quarter; n++) {
                const bits *at = starts[buffer] + n;
                seen |= at[0] | at[quarter] | at[2 * quarter] | at[3 * quarter];
            }
        }
        sink = (floats)seen;
    }
}
"""


def _sums(cpu: Cpu) -> int:
    return cpu.vector_registers - 2


@cache
def _library(cpu: Cpu) -> Any:
    flags = ("-ffp-contract=fast", f"-DVECTOR_BYTES={cpu.vector_bytes}", f"-DSUMS={_sums(cpu)}")
    return loaded_library(_SOURCE, cpu.compiler_flags + flags)


def peak_flops(cpu: Cpu) -> float:
    """In float32, on all the target's threads: the best of some short runs."""
    run, seconds = _library(cpu).multiply_add, []
    for _ in range(_RUNS):
        start = time.perf_counter()
        run(ctypes.c_long(_STEPS), cpu.threads)
        seconds.append(time.perf_counter() - start)
    return 2 * cpu.lanes * _sums(cpu) * _STEPS * cpu.threads / min(seconds)


def reader(cpu: Cpu, tensors: Sequence[torch.Tensor]) -> Callable[[], object]:
    """A call that reads as many bytes as each tensor has distinct ones. The caller keeps the tensors alive."""
    distinct = (tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())] for tensor in tensors)
    starts = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
    room = (tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.itemsize for tensor in tensors)
    vectors = (ctypes.c_long * len(tensors))(*(min(t.nbytes, n) // cpu.vector_bytes for t, n in zip(distinct, room)))
    return partial(_library(cpu).read_all, starts, vectors, len(tensors), cpu.threads)
