"""Call compiled C: a whole run of kernels at a time, since each return to Python costs microseconds."""

from __future__ import annotations

import ctypes
import weakref
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch  # loaded first, so that kernels bind to its OpenMP runtime and share its threads

from torch_autosched.lowering.backends.cpu import thread_memory
from torch_autosched.lowering.backends.cpu.compile import binary, library_of, loaded_library
from torch_autosched.lowering.backends.cpu.emit import ENTRY_POINT
from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.codegen.lowered import Lowered, Places
from torch_autosched.lowering.errors import PositionError

# The table holds, for each call, its function, its number of buffers, and then the place of each.
# A kernel that meets an illegal position leaves its dimension's size and the position in `fault`. Others ignore that.
_RUN = """
int omp_get_max_threads(void);
// OpenMP's threads outlive the kernels that are unloaded.
int autosched_keep_openmp_loaded(void) { return omp_get_max_threads(); }

void autosched_run(const long *table, char *const *starts, int threads, long *fault) {
    for (; table[0] && !fault[0]; table += 2 + 2 * table[1]) {
        void *buffers[table[1]];
        for (long n = 0; n < table[1]; n++) buffers[n] = starts[table[2 + 2 * n]] + table[3 + 2 * n];
        ((void (*)(void *const *, int, long *))table[0])(buffers, threads, fault);
    }
}
"""
_RUNNER, _KERNEL = "runner.so", "kernel.so"


def native_code(lowered: Lowered) -> dict[str, bytes]:
    kernel = binary(lowered.source, cpu_of(lowered.target).compiler_flags)
    return {_RUNNER: binary(_RUN + thread_memory.SOURCE), _KERNEL: kernel}


@cache
def _run_function(content: bytes | None) -> Any:
    mode = ctypes.RTLD_GLOBAL
    library = library_of(content, mode) if content else loaded_library(_RUN + thread_memory.SOURCE, mode=mode)
    run = library.autosched_run
    run.argtypes, run.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p], None
    return run


class _Loaded:
    """A kernel in memory, for as long as this object lives. ctypes itself never unloads a library."""

    def __init__(self, source: str, flags: tuple[str, ...], content: bytes | None) -> None:
        library = library_of(content) if content else loaded_library(source, flags)
        self.address = ctypes.cast(library[ENTRY_POINT], ctypes.c_void_p).value or 0
        weakref.finalize(self, _dlclose, ctypes.c_void_p(library._handle)).atexit = False


_dlclose = ctypes.CDLL(None).dlclose
_in_use: weakref.WeakValueDictionary[tuple[str, tuple[str, ...], bytes | None], _Loaded] = weakref.WeakValueDictionary()


def _loaded(lowered: Lowered) -> _Loaded:
    key = lowered.source, cpu_of(lowered.target).compiler_flags, (lowered.native or {}).get(_KERNEL)
    return _in_use.get(key) or _in_use.setdefault(key, _Loaded(*key))


class CpuRun:
    def __init__(self, calls: Sequence[tuple[Lowered, Places]]) -> None:
        self._run, self._table = _run_function((calls[0][0].native or {}).get(_RUNNER)), array("l")
        self._kernels = [_loaded(lowered) for lowered, _ in calls]
        for kernel, (_, places) in zip(self._kernels, calls):
            self._table.extend([kernel.address, len(places)])
            self._table.extend(number for place in places for number in place)
        self._table.append(0)

    def __call__(self, starts: Sequence[int], device: object) -> None:
        numbers = array("L", (0, 0, *starts))  # the fault comes first
        fault = numbers.buffer_info()[0]
        self._run(self._table.buffer_info()[0], fault + 2 * numbers.itemsize, torch.get_num_threads(), fault)
        if numbers[0]:
            raise PositionError.of(ctypes.c_long(numbers[1]).value, size=numbers[0])
