"""Triton's launches. Its real launcher packs the arguments, and they are read back here for the interpreter.

So a wrong signature, a wrong order of arguments or a descriptor that the driver would refuse all show.
"""

import ctypes
import importlib
import json
import linecache
import re
import sys
import weakref
import zlib
from ctypes import POINTER, c_uint, c_uint64, c_void_p
from functools import cache, cached_property, partial
from math import prod
from pathlib import Path

from simulated_gpu import card, timeline

_SCRATCH_POINTERS = 2  # which Triton adds after a kernel's own parameters
_WARP_SIZE = 32
_kernels = {}  # by their handles, for as long as Triton keeps them loaded

# Triton's name for a type, with NumPy's and, for a scalar argument, that of ctypes.
_TYPES = {
    "i1": ("bool", ctypes.c_int8),
    "u1": ("bool", ctypes.c_uint8),
    "i8": ("int8", ctypes.c_int8),
    "u8": ("uint8", ctypes.c_uint8),
    "i16": ("int16", ctypes.c_int16),
    "i32": ("int32", ctypes.c_int32),
    "i64": ("int64", ctypes.c_int64),
    "fp8e4nv": ("float8_e4m3fn", None),
    "fp8e5": ("float8_e5m2", None),
    "fp16": ("float16", None),
    "bf16": ("bfloat16", None),
    "fp32": ("float32", ctypes.c_float),
    "fp64": ("float64", ctypes.c_double),
}


class _TensorMap(ctypes.Structure):
    """As library/driver.c writes it."""

    _fields_ = (("address", c_uint64), ("rank", c_uint64), ("sizes", c_uint64 * 5), ("strides", c_uint64 * 5))


def attach(compiler):
    """Note each kernel's source when Triton loads it, since the driver sees only the binary."""
    load = compiler.CompiledKernel._init_handles

    def load_and_note(compiled):
        load(compiled)
        if compiled.function not in _kernels:
            _kernels[compiled.function] = _Kernel(compiled)
            weakref.finalize(compiled, _kernels.pop, compiled.function).atexit = False

    compiler.CompiledKernel._init_handles = load_and_note
    card.set_callback("sim_on_launch", _launch, c_uint64, POINTER(c_uint), c_uint, c_uint64, POINTER(c_void_p))


@cache
def _interpreter():
    """The product's, also for a script that cannot import the product, as when it tests exported source."""
    is_barred = sys.modules.get("torch_autosched", "") is None
    if is_barred:
        del sys.modules["torch_autosched"]
    sys.path.append(str(Path(__file__).parents[2]))
    try:
        return importlib.import_module("torch_autosched.lowering.backends.triton.interpret")
    finally:
        sys.path.pop()
        if is_barred:
            sys.modules["torch_autosched"] = None


def _launch(handle, grid, threads, stream, values):
    kernel, grid = _kernels[handle], tuple(grid[:3])
    assert threads == kernel.threads, f"launched with {threads} threads, and compiled for {kernel.threads}"
    # The launcher's memory is gone by the time that a graph is replayed, so the values are read now.
    arguments = [] if card.IS_DRY else kernel.read_arguments(values)
    timeline.note_launch(kernel.name)
    timeline.submit(partial(_run, handle, grid, arguments, card.current_card()), kernel.seconds(grid), stream)


def _run(handle, grid, arguments, on_card):
    interpret = _interpreter()
    if handle not in _kernels:
        raise RuntimeError("a CUDA graph holds a kernel that has been unloaded")
    function, memory = _kernels[handle].function, card.allocations(on_card)
    try:
        with interpret.interpreting(function, memory, memory):
            interpret.internals.run_programs(function, grid, [make() for make in arguments])
    except interpret.OutOfBounds:
        card.sticky_error.value = card.ILLEGAL_ADDRESS
    except interpret.PositionError:
        card.sticky_error.value = card.FAILED_ASSERTION


class _Kernel:
    def __init__(self, compiled):
        self._source, self.name = compiled.src, compiled.name
        self.threads = _WARP_SIZE * compiled.metadata.num_warps
        declaration = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
        self._parameter_count = declaration.count(".param")
        self._quirk = zlib.crc32(compiled.asm["ptx"].encode()) / 2**32

    def seconds(self, grid):
        """It differs between kernels, so that a search has something to rank, and means nothing."""
        return timeline.LAUNCH_SECONDS * (1 + self._quirk) + 1e-8 * prod(grid)

    @cached_property
    def function(self):
        """In the form that the interpreter runs. It reads the source through linecache."""
        interpret = _interpreter()
        jitted = self._source.fn
        text, filename, namespace = jitted.src, f"<simulated kernel {id(self)}>", dict(jitted.fn.__globals__)
        linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
        try:
            exec(compile(text, filename, "exec"), namespace)
            return interpret.internals.interpretable(namespace[jitted.fn.__name__])
        finally:
            del linecache.cache[filename]

    def read_arguments(self, values):
        """For each parameter, a function that gives its value once the interpreter is set up."""
        arguments, read = [], 0
        for position, kind in enumerate(self._source.signature.values()):
            if kind == "constexpr":
                arguments.append(partial(_constant, self._source.constants[position,]))
            elif found := re.match(r"tensordesc<(\w+)(\[.*?\])", kind):
                tensor_map = _TensorMap.from_buffer_copy(_TensorMap.from_address(values[read]))
                arguments.append(partial(_descriptor, tensor_map, found[1], json.loads(found[2])))
                read += 1 + 2 * tensor_map.rank  # its sizes and strides follow it
            elif kind.startswith("*"):
                arguments.append(partial(_pointer, c_uint64.from_address(values[read]).value, kind[1:]))
                read += 1
            else:
                arguments.append(partial(_scalar, _TYPES[kind][1].from_address(values[read]).value, kind))
                read += 1
        packed = read + _SCRATCH_POINTERS
        assert packed == self._parameter_count, f"{packed} parameters for a binary that takes {self._parameter_count}"
        return arguments


def _constant(value):
    return value


def _scalar(value, kind):
    interpret = _interpreter()
    return interpret._integer(value, _TYPES[kind][0])


def _pointer(address, kind):
    interpret = _interpreter()
    return interpret._pointer(address, interpret.DType(_TYPES[kind][0]))


def _descriptor(tensor_map, kind, block):
    import triton.language as tl

    sizes, strides = (numbers[: tensor_map.rank][::-1] for numbers in (tensor_map.sizes, tensor_map.strides))
    return tl.make_tensor_descriptor(_pointer(tensor_map.address, kind), sizes, strides, [*map(tl.constexpr, block)])
