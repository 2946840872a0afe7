"""Call generated code on tensors: lay out the inputs as it expects, and allocate what it writes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import compress
from typing import Any, NamedTuple, NoReturn

import torch

from torch_autosched.lowering.backends.interface import backend_of
from torch_autosched.lowering.codegen.lowered import Lowered
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.index import Size
from torch_autosched.lowering.ir.signature import Signature
from torch_autosched.lowering.runtime.arena import Lifetime, plan_arena

_REMEMBERED_SIZES = 256


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def allocate(buffer: Buffer, device: torch.device | str) -> torch.Tensor:
    return torch.empty_strided(buffer.shape, buffer.strides, dtype=torch_dtype(buffer.dtype), device=device)


def check_arguments(name: str, signature: Signature, tensors: Sequence[object], device_type: str | None) -> None:
    if len(tensors) != len(signature.arguments):
        raise AutoschedError(f"{name} takes {len(signature.arguments)} tensors, not {len(tensors)}")
    devices = set()
    for position, (tensor, buffer) in enumerate(zip(tensors, signature.arguments)):
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise AutoschedError(f"input {position} of {name} must be a dense tensor, not {tensor!r}")
        if tensor.shape != buffer.shape or tensor.dtype != torch_dtype(buffer.dtype):
            raise AutoschedError(
                f"input {position} of {name} must have shape {list(buffer.shape)} and dtype {buffer.dtype}, "
                f"not shape {list(tensor.shape)} and dtype {str(tensor.dtype).removeprefix('torch.')}"
            )
        devices.add(tensor.device)
    if device_type and (len(devices) > 1 or next(iter(devices)).type != device_type):
        found = " and ".join(sorted(map(str, devices)))
        raise AutoschedError(f"the inputs of {name} must be on one {device_type} device, not on {found}")


def input_views(inputs: Sequence[Buffer], signature: Signature, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """What a program with these inputs sees of the tensors that its kernel is called with."""
    bases = [_laid_out(tensor.detach(), buffer, 1) for tensor, buffer in zip(tensors, signature.arguments)]
    return [
        bases[argument].as_strided(buffer.shape, buffer.strides, bases[argument].storage_offset() + offset)
        for buffer, (argument, offset) in zip(inputs, signature.views)
    ]


SizePositions = Mapping[Size, int]  # where each run-time size stands among those that a launcher is given


class Call(NamedTuple):
    """One kernel of a run. Each input is a value, seen from an element offset.

    Values are numbered: first the run's arguments, then the outputs of each call.
    """

    lowered: Lowered
    inputs: Sequence[tuple[int, int]]
    sizes: SizePositions
    name: str = "kernel"  # in a profile


class Plan(NamedTuple):
    """What a launcher was made from."""

    arguments: Sequence[tuple[Buffer, SizePositions]]
    calls: Sequence[Call]
    results: Sequence[int]
    layouts: Mapping[int, Buffer]
    unguarded: Sequence[int]


class Launcher:
    """Runs kernels one after another, for callers that know each tensor's shape, type and device to be right.

    Only the `results` become tensors, with the strides of their `layouts` if given. All else that the kernels write
    shares one allocation. The shapes and types of the `unguarded` arguments are checked after all.
    While it `is_profiling`, each kernel runs on its own, under its name.

    The `constants` are arguments, by position, that are given once and for all. Calls pass only the others.
    The `steady` ones are passed, but keep their layouts for as long as they keep their addresses.
    """

    def __init__(
        self,
        arguments: Sequence[tuple[Buffer, SizePositions]],
        calls: Sequence[Call],
        results: Sequence[int],
        layouts: Mapping[int, Buffer] | None = None,
        unguarded: Sequence[int] = (),
        is_profiling: Callable[[], bool] = bool,
        constants: Mapping[int, torch.Tensor] | None = None,
        steady: Collection[int] = (),
    ) -> None:
        self.plan = Plan(arguments, calls, results, layouts or {}, unguarded)
        self._backend = backend_of(calls[0].lowered.target)
        alignments = [self._backend.alignment if buffer.aligned else 1 for buffer, _ in arguments]
        self._constants = {n: _laid_out(t, arguments[n][0], alignments[n]) for n, t in (constants or {}).items()}
        passed = [position for position in range(len(arguments)) if position not in self._constants]
        values, operands = list(arguments), []
        for call in calls:
            operands.append([*call.inputs, *((len(values) + n, 0) for n in range(len(call.lowered.outputs)))])
            values += [(buffer, call.sizes) for buffer in call.lowered.outputs]
        for call, used in zip(calls, operands):
            used += [(len(values) + n, 0) for n in range(len(call.lowered.workspaces))]
            values += [(buffer, call.sizes) for buffer in call.lowered.workspaces]
        buffers = [buffer for buffer, _ in values]

        # Kernels get one list of numbers: the addresses of the passed arguments, the results and the arena; a zero,
        # from which constants are found; and then the sizes.
        places = {value: (position, 0) for position, value in enumerate([*passed, *results])}
        arena, zero = len(places), len(places) + 1
        places |= {value: (zero, tensor.data_ptr()) for value, tensor in self._constants.items()}
        lifetimes: dict[int, Lifetime] = {}
        for time, used in enumerate(operands):
            for value in (value for value, _ in used if value not in places):
                first = lifetimes[value].first if value in lifetimes else time
                lifetimes[value] = Lifetime(buffers[value].span * buffers[value].dtype.bytes, first, time)
        offsets, self._arena_bytes = plan_arena(list(lifetimes.values()))
        places |= {value: (arena, offset) for value, offset in zip(lifetimes, offsets)}
        placed = [
            [(places[n][0], places[n][1] + start * buffers[n].dtype.bytes) for n, start in used]
            + [(zero + 1 + call.sizes[size], 0) for size in call.lowered.sizes]
            for call, used in zip(calls, operands)
        ]
        self._written = {
            places[value][0]
            for call in calls
            for buffer, (value, _) in zip(call.lowered.inputs, call.inputs)
            if buffer in call.lowered.written
        }
        self._run = self._backend.load([(call.lowered, where) for call, where in zip(calls, placed)])
        self._calls, self._is_profiling = list(zip(calls, placed)), is_profiling

        @lru_cache(maxsize=_REMEMBERED_SIZES)
        def at_sizes(sizes: tuple[int, ...]) -> tuple[list[tuple[Buffer, int]], list[tuple[Any, ...]]]:
            def fixed(buffer: Buffer, where: SizePositions) -> Buffer:
                return buffer.at({size: sizes[n] for size, n in where.items()}) if buffer.run_time else buffer

            def created(value: int) -> tuple[Any, ...]:
                buffer = fixed(layouts[value] if layouts else values[value][0], values[value][1])
                return buffer.shape, buffer.strides if layouts else _without_zeros(buffer), torch_dtype(buffer.dtype)

            expected = [(fixed(*arguments[position]), alignments[position]) for position in passed]
            return expected, list(map(created, results))

        self._layouts = at_sizes
        self._unguarded = [(places[n][0], torch_dtype(arguments[n][0].dtype)) for n in unguarded if n in passed]
        self._is_steady = [position in steady for position in passed]
        self._unsteady = [n for n, is_steady in enumerate(self._is_steady) if not is_steady]
        self._checked_starts: list[int] | None = None  # of the steady arguments, when none needed a copy
        self._device = next((tensor.device for tensor in self._constants.values()), None)

    @staticmethod
    def of_kernel(lowered: Lowered, signature: Signature) -> Launcher:
        """The whole of a kernel, preparation included."""
        count, where = len(signature.arguments), {size: position for position, size in enumerate(lowered.sizes)}
        values, calls = list(signature.views), []
        for part in lowered.parts:
            calls.append(Call(part, part.select(values), where))
            results = range(count, count := count + len(part.outputs))
            values += [(value, 0) for value in results]
        return Launcher([(buffer, where) for buffer in signature.arguments], calls, results)

    @staticmethod
    def of_part(part: Lowered) -> Launcher:
        """A preparation, or a kernel without its preparation, as a function of its own inputs."""
        alone = replace(part, preparation=None, positions=tuple(range(len(part.inputs))))
        return Launcher.of_kernel(alone, Signature.of(part.inputs))

    def __call__(self, *tensors: torch.Tensor, sizes: tuple[int, ...] = ()) -> list[torch.Tensor]:
        device, (expected, created) = self._device or tensors[0].device, self._layouts(sizes)
        for position, dtype in self._unguarded:
            if tensors[position].dtype is not dtype or tensors[position].shape != expected[position][0].shape:
                _refuse(tensors[position], expected[position][0])
        starts, copies = list(map(torch.Tensor.data_ptr, tensors)), {}
        steady_starts = list(compress(starts, self._is_steady))
        is_checked = steady_starts == self._checked_starts
        for position in self._unsteady if is_checked else range(len(tensors)):
            tensor, start, (buffer, alignment) = tensors[position], starts[position], expected[position]
            if tensor.stride() != buffer.strides or not start or start % alignment or tensor.is_neg():
                copies[position] = copy = _laid_out(tensor, buffer, alignment)
                starts[position] = copy.data_ptr()
        if not is_checked and steady_starts == list(compress(starts, self._is_steady)):
            self._checked_starts = steady_starts
        results = []
        for shape, strides, dtype in created:
            results.append(tensor := torch.empty_strided(shape, strides, dtype=dtype, device=device))
            starts.append(tensor.data_ptr())
        arena = self._backend.scratch(self._arena_bytes, device) if self._arena_bytes else None
        self._backend.prepare_results(results)
        run = self._run_by_name if self._is_profiling() else self._run
        run([*starts, 0 if arena is None else arena.data_ptr(), 0, *sizes], device)
        for position, copy in copies.items():
            if position in self._written and copy is not tensors[position]:
                tensors[position].detach().copy_(copy)
        return results

    @cached_property
    def _single_runs(self) -> list[tuple[str, Callable[..., None]]]:
        return [(call.name, self._backend.load([(call.lowered, where)])) for call, where in self._calls]

    def _run_by_name(self, numbers: Sequence[int], device: torch.device) -> None:
        for name, run in self._single_runs:
            with torch.profiler.record_function(name):
                run(numbers, device)


def _without_zeros(buffer: Buffer) -> list[int]:
    """A dense result's strides as PyTorch would give them. In a program, an axis of size 1 has stride 0."""
    strides, inner = [], 1
    for size, stride in zip(reversed(buffer.shape), reversed(buffer.strides)):
        strides.append(stride or inner)
        inner = size * strides[-1]
    return strides[::-1]


def _refuse(tensor: torch.Tensor, buffer: Buffer) -> NoReturn:
    raise AutoschedError(
        f"an operator returned shape {list(tensor.shape)} and {tensor.dtype}, where its fake version had promised "
        f"shape {list(buffer.shape)} and torch.{buffer.dtype}; if it is a custom one, correct its register_fake"
    )


def _laid_out(tensor: torch.Tensor, buffer: Buffer, alignment: int) -> torch.Tensor:
    same_steps = all(size == 1 or a == b for size, a, b in zip(buffer.shape, buffer.strides, tensor.stride()))
    if same_steps and tensor.data_ptr() and tensor.data_ptr() % alignment == 0 and not tensor.is_neg():
        return tensor
    tensor, copy = tensor.detach(), allocate(buffer, tensor.device)
    distinct = tuple(slice(None) if stride else slice(1) for stride in buffer.strides)
    copy[distinct].copy_(tensor[distinct])
    if may_overlap(buffer) and not torch.allclose(copy, tensor, rtol=0, atol=0, equal_nan=True):
        raise AutoschedError(
            f"this kernel was built for an input whose elements share memory (strides {buffer.strides}), "
            "and was given one whose elements differ; extract the task from tensors like these"
        )
    return copy


def may_overlap(buffer: Buffer) -> bool:
    reach = 0
    for stride, size in sorted((stride, size) for stride, size in zip(buffer.strides, buffer.shape) if size > 1):
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False
