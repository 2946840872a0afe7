"""Run generated kernels in Triton's interpreter, with no environment variable and no lasting patch.

While a kernel runs, this repairs where the interpreter departs from the GPU, and traps accesses outside the kernel's
buffers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton.language as tl

from torch_autosched.lowering.backends.triton import float8, internals
from torch_autosched.lowering.backends.triton.compile import LANGUAGE_LOCK, python_function, size_bits
from torch_autosched.lowering.backends.triton.tiles import TYPE_NAMES
from torch_autosched.lowering.codegen.lowered import Descriptor, Lowered
from torch_autosched.lowering.errors import AutoschedError, PositionError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.index import Size

_LIBDEVICE = {
    **{name: getattr(np, name) for name in ("tanh", "expm1", "log1p", "log2", "rint", "fmod")},
    "pow": np.power,
    "log10": lambda x: np.log10(x.astype(np.float64)).astype(x.dtype),  # NumPy's float32 one misses powers of ten
}
_FOLDS = {"max_or_nan": np.max, "min_or_nan": np.min}


class OutOfBounds(AutoschedError):
    """A generated kernel touched memory outside its buffers."""


class InterpreterEntry:
    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        self._functions = []
        for launch in lowered.launches:
            with python_function(launch) as function:
                self._functions.append(internals.interpretable(function))

    def __call__(self, addresses: Sequence[int], device: object) -> None:
        sizes = dict(zip(self._lowered.sizes, addresses[len(self._lowered.buffers) :]))
        buffers = [buffer.at(sizes) for buffer in self._lowered.buffers]
        extents = [(start, start + b.span * b.dtype.bytes) for start, b in zip(addresses, buffers)]
        only_read = set(self._lowered.inputs) - set(self._lowered.written)
        writable = [extent for buffer, extent in zip(self._lowered.buffers, extents) if buffer not in only_read]
        for launch, function in zip(self._lowered.launches, self._functions):
            with interpreting(function, extents, writable):
                every = [_pointer(address, buffer.dtype) for address, buffer in zip(addresses, buffers)]
                every += [_integer(value, f"int{size_bits(size)}") for size, value in sizes.items()]
                described = [_described(every[n], descriptor, sizes) for n, descriptor in launch.descriptors]
                arguments = [every[position] for position in launch.arguments]
                internals.run_programs(function, launch.grid, arguments + described)


@contextmanager
def interpreting(
    function: Callable[..., Any], readable: Sequence[tuple[int, int]], writable: Sequence[tuple[int, int]]
) -> Iterator[None]:
    """Meanwhile the function can be run, within these ranges of addresses."""

    def load(original: Callable[..., Any], pointers: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        _require_inside(readable, pointers, mask)
        return original(pointers, mask, *rest, **named)

    def store(original: Callable[..., Any], pointers: Any, values: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        _require_inside(writable, pointers, mask)
        return original(pointers, values, mask, *rest, **named)

    library = {name: functools.partial(_elementwise, function) for name, function in _LIBDEVICE.items()}
    repairs = internals.Repairs(_cast, _dot, _binary, load, store, _all_ones, _assert, _FOLDS, library)
    with LANGUAGE_LOCK, np.errstate(all="ignore"), internals.interpreting(function, repairs):
        yield


def _integer(value: int, dtype: str) -> Any:
    return tl.tensor(internals.Handle(np.array([value], dtype=dtype), getattr(tl, dtype)), getattr(tl, dtype))


def _pointer(address: int, dtype: DType) -> Any:
    pointer_type = tl.pointer_type(getattr(tl, TYPE_NAMES.get(dtype, dtype.name)))
    return tl.tensor(internals.Handle(np.array([address], dtype=np.uint64), pointer_type), pointer_type)


def _described(pointer: Any, descriptor: Descriptor, sizes: Mapping[Size, int]) -> Any:
    view = descriptor.view.at(sizes)
    return tl.make_tensor_descriptor(pointer, [*view.shape], [*view.strides], [*map(tl.constexpr, descriptor.block)])


def _require_inside(allowed: Sequence[tuple[int, int]], pointers: Any, mask: Any) -> None:
    touched = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if touched.size:
        first, last = int(touched.min()), int(touched.max())
        if not any(start <= first and last < end for start, end in allowed):
            raise OutOfBounds("a generated kernel accessed memory outside its buffers")


def _elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    widest = max(operands, key=lambda operand: operand.handle.data.ndim + len(operand.shape))
    data = function(*(operand.handle.data for operand in operands))
    dtype = widest.dtype.scalar
    return tl.tensor(internals.Handle(data, dtype), tl.block_type(dtype, [*data.shape]) if widest.shape else dtype)


def _widened(handle: Any) -> Any:
    """The interpreter keeps bfloat16 and float8 as raw bits, and would compute on those."""
    if handle.dtype.scalar.is_fp8():
        return internals.Handle(float8.decoded(handle.data, handle.dtype.scalar.name), tl.float32)
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return internals.Handle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast(original: Callable[..., Any], source: Any, target: Any) -> Any:
    source = _widened(source)
    if target.scalar.is_fp8():
        return internals.Handle(float8.encoded(source.data, target.scalar.name), target.scalar)
    if target.scalar != tl.bfloat16:
        return original(source, target)
    values = source.data.astype(np.float32)  # round to nearest even, where the interpreter truncates
    bits = values.view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) >> 16
    return internals.Handle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _binary(original: Callable[..., Any], *operands: Any) -> Any:
    """The interpreter labels a comparison with its operands' type, and would broadcast it as that type."""
    result = original(*operands)
    return internals.Handle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


def _assert(condition: Any, *_: object) -> None:
    """Kernels assert nothing but that their positions are legal."""
    if not condition.data.all():
        raise PositionError("index out of range")


def _all_ones(dtype: Any) -> Any:
    """The interpreter makes it from -1, which NumPy 2 refuses for an unsigned type."""
    return internals.Handle(~np.zeros(1, internals.numpy_type(dtype)), dtype.scalar)


def _dot(original: Callable[..., Any], left: Any, right: Any, *rest: Any) -> Any:
    return original(_widened(left), _widened(right), *rest)
