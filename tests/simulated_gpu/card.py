"""The variables of the simulated libcuda.so.1, and the functions that it calls back."""

import ctypes
import os
import traceback
from ctypes import c_double, c_int, c_uint64, c_void_p

IS_DRY = os.environ.get("SIM_DRY", "") not in ("", "0")
ILLEGAL_ADDRESS, FAILED_ASSERTION, UNKNOWN_ERROR = 700, 710, 999  # CUDA's numbers
_MOST_CARDS = 16

_library = ctypes.CDLL("libcuda.so.1")
_library.bytes_used_by_others.restype = c_uint64
_callbacks = []  # ctypes frees one that Python no longer holds

launches = c_uint64.in_dll(_library, "sim_launches")
replays = c_uint64.in_dll(_library, "sim_replays")
loaded_kernels = c_uint64.in_dll(_library, "sim_loaded_kernels")
waits = (c_uint64 * _MOST_CARDS).in_dll(_library, "sim_waits")
contexts = (c_uint64 * _MOST_CARDS).in_dll(_library, "sim_contexts")
clock = c_double.in_dll(_library, "sim_clock")
sticky_error = c_int.in_dll(_library, "sim_sticky_error")
capturing_graph = c_uint64.in_dll(_library, "sim_capturing_graph")
capturing_stream = c_uint64.in_dll(_library, "sim_capturing_stream")


def current_card():
    _library.cudaGetDevice(ctypes.byref(index := c_int()))
    return index.value


def allocations(card):
    """The first address of each of this process's allocations on the card, and the one past its end."""
    count = c_int.in_dll(_library, "sim_allocation_count").value
    table = (c_uint64 * 3 * count).in_dll(_library, "sim_allocations")
    return [(start, start + size) for start, size, owner in table if owner == card]


def bytes_used_by_others(card=0):
    return _library.bytes_used_by_others(card)


def is_used_by_others(card=0):
    """Whether another process has a context there, which on a real card takes memory too."""
    return bool(_library.is_used_by_others(card))


def set_callback(name, function, *argument_types):
    """An exception cannot pass through C, so it is printed and becomes a CUDA error."""

    def reporting(*arguments):
        try:
            function(*arguments)
        except BaseException:
            traceback.print_exc()
            return UNKNOWN_ERROR
        return 0

    _callbacks.append(ctypes.CFUNCTYPE(c_int, *argument_types)(reporting))
    c_void_p.in_dll(_library, name).value = ctypes.cast(_callbacks[-1], c_void_p).value


def clear_callback(name):
    c_void_p.in_dll(_library, name).value = None
