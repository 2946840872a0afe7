"""Run generated kernels in Triton's interpreter, with no environment variable and no lasting patch.

This is the one file that uses Triton's private names. While a kernel runs, it also repairs where the
interpreter departs from the GPU, and traps accesses outside the kernel's buffers.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from torch_autosched.lowering.backends.triton.compile import LANGUAGE_LOCK, python_function, size_bits
from torch_autosched.lowering.codegen.lowered import Descriptor, Lowered
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.index import Size

_builder = interpreter.interpreter_builder
_LIBDEVICE = {
    **{name: getattr(np, name) for name in ("tanh", "expm1", "log1p", "log2")},
    "pow": np.power,
    "log10": lambda x: np.log10(x.astype(np.float64)).astype(x.dtype),  # NumPy's float32 one misses powers of ten
}


class OutOfBounds(AutoschedError):
    """A generated kernel touched memory outside its buffers."""


class InterpreterEntry:
    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        self._functions = []
        for launch in lowered.launches:
            with python_function(launch) as function:
                self._functions.append(_rewritten(function))

    def __call__(self, addresses: Sequence[int], device: object) -> None:
        sizes = dict(zip(self._lowered.sizes, addresses[len(self._lowered.buffers) :]))
        buffers = [buffer.at(sizes) for buffer in self._lowered.buffers]
        extents = [(start, start + b.span * b.dtype.bytes) for start, b in zip(addresses, buffers)]
        for launch, function in zip(self._lowered.launches, self._functions):
            with _interpreting(function, extents, extents[len(self._lowered.inputs) :]):
                every = [_pointer(address, buffer.dtype) for address, buffer in zip(addresses, buffers)]
                every += [_integer(value, f"int{size_bits(size)}") for size, value in sizes.items()]
                described = [_described(every[n], descriptor, sizes) for n, descriptor in launch.descriptors]
                _builder.set_grid_dim(*launch.grid)
                for program in product(*map(range, launch.grid)):
                    _builder.set_grid_idx(*program)
                    function(*(every[position] for position in launch.arguments), *described)


def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.FunctionRewriter(function).rewrite_ast()


_rewritten_helper = functools.cache(_rewritten)


def _integer(value: int, dtype: str) -> Any:
    return tl.tensor(interpreter.TensorHandle(np.array([value], dtype=dtype), getattr(tl, dtype)), getattr(tl, dtype))


def _pointer(address: int, dtype: DType) -> Any:
    pointer_type = tl.pointer_type(tl.int1 if dtype is DType.bool else getattr(tl, dtype.name))
    return tl.tensor(interpreter.TensorHandle(np.array([address], dtype=np.uint64), pointer_type), pointer_type)


def _described(pointer: Any, descriptor: Descriptor, sizes: Mapping[Size, int]) -> Any:
    view = descriptor.view.at(sizes)
    return tl.make_tensor_descriptor(pointer, [*view.shape], [*view.strides], [*map(tl.constexpr, descriptor.block)])


def _patch_tensor(original: Callable[..., None], tensor: Any, patches: Any) -> None:
    """Triton 3.6 takes a loop's bound from an array in a way that NumPy 2.4 refuses."""
    original(tensor, patches)
    patches.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))


@contextmanager
def _interpreting(
    function: Callable[..., Any], readable: Sequence[tuple[int, int]], writable: Sequence[tuple[int, int]]
) -> Iterator[None]:
    with LANGUAGE_LOCK, np.errstate(all="ignore"), ExitStack() as undo:
        patches = interpreter._LangPatchScope()
        undo.callback(patches.restore)
        # tl.sum and its kin are jitted functions, which refuse to be called outside the compiler.
        patches.set_attr(JITFunction, "__call__", lambda f, *args, **kw: _rewritten_helper(f.fn)(*args, **kw))
        patches.set_attr(_builder, "options", dataclasses.replace(_builder.options, sanitize_overflow=False))
        patches.set_attr(
            interpreter, "_patch_lang_tensor", functools.partial(_patch_tensor, interpreter._patch_lang_tensor)
        )
        patches.set_attr(_builder, "cast_impl", functools.partial(_cast, _builder.cast_impl))
        patches.set_attr(_builder, "create_dot", functools.partial(_dot, _builder.create_dot))
        patches.set_attr(_builder, "binary_op", functools.partial(_binary, _builder.binary_op))
        patches.set_attr(_builder, "get_all_ones_value", _all_ones)
        for name, allowed, mask in (("create_masked_load", readable, 1), ("create_masked_store", writable, 2)):
            patches.set_attr(_builder, name, functools.partial(_checked, getattr(_builder, name), allowed, mask))
        for name, numpy_function in _LIBDEVICE.items():
            patches.set_attr(libdevice, name, functools.partial(_elementwise, numpy_function))
        for user in (tl.sum.fn, function):  # one reaches the language as tl.core, the other as tl
            undo.callback(interpreter._patch_lang(user).restore)
        yield


def _checked(
    access: Callable[..., Any], allowed: Sequence[tuple[int, int]], mask: int, *args: Any, **named: Any
) -> Any:
    touched = args[0].data[np.broadcast_to(args[mask].data, args[0].data.shape).astype(bool)]
    if touched.size:
        first, last = int(touched.min()), int(touched.max())
        if not any(start <= first and last < end for start, end in allowed):
            raise OutOfBounds("a generated kernel accessed memory outside its buffers")
    return access(*args, **named)


def _elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    widest = max(operands, key=lambda operand: operand.handle.data.ndim + len(operand.shape))
    data = function(*(operand.handle.data for operand in operands))
    dtype = widest.dtype.scalar
    return tl.tensor(
        interpreter.TensorHandle(data, dtype), tl.block_type(dtype, [*data.shape]) if widest.shape else dtype
    )


def _widened(handle: Any) -> Any:
    """The interpreter keeps bfloat16 as raw bits, and would compute on those."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast(original: Callable[..., Any], source: Any, target: Any) -> Any:
    source = _widened(source)
    if target.scalar != tl.bfloat16:
        return original(source, target)
    values = source.data.astype(np.float32)  # round to nearest even, where the interpreter truncates
    bits = values.view(np.uint32)
    rounded = (bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) >> 16
    return interpreter.TensorHandle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _binary(original: Callable[..., Any], *operands: Any) -> Any:
    """The interpreter labels a comparison with its operands' type, and would broadcast it as that type."""
    result = original(*operands)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result


def _all_ones(dtype: Any) -> Any:
    """The interpreter makes it from -1, which NumPy 2 refuses for an unsigned type."""
    return interpreter.TensorHandle(~np.zeros(1, interpreter._get_np_dtype(dtype)), dtype.scalar)


def _dot(original: Callable[..., Any], left: Any, right: Any, *rest: Any) -> Any:
    return original(_widened(left), _widened(right), *rest)
